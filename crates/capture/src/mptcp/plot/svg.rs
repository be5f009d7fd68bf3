//! Drawing figures as SVG, alone or in a page of HTML.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use super::figure::{Detail, Figure, Measure};
use crate::mptcp::sample::DataKind;
use crate::mptcp::{Analysis, Side, Stats};
use crate::{Error, Report, Result, text};

pub const DETAIL: Detail = Detail { segments: 2500, columns: 500, series: COLORS.len() };

/// The first five stay apart under the common kinds of colour blindness.
pub const COLORS: [RGBColor; 9] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 140, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 101, 167),
    RGBColor(86, 180, 233),
    RGBColor(200, 40, 30),
    RGBColor(110, 60, 170),
    RGBColor(140, 100, 40),
    RGBColor(150, 150, 150),
];
const INK: RGBColor = RGBColor(40, 40, 40);
const GRID: RGBColor = RGBColor(232, 232, 232);

const WIDTH: u32 = 1120;
const AXIS_WIDTH: u32 = 90;
const LINE_HEIGHT: u32 = 18;
const SEQUENCE_HEIGHT: u32 = 420;
const MEASURE_HEIGHT: u32 = 170;
const EVENT_ROWS: usize = 5;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
type Drawn<T = ()> = std::result::Result<T, DrawingAreaErrorKind<std::io::Error>>;

pub fn draw(figures: &[Figure]) -> Result<String> {
    let mut svg = String::new();
    let size = (WIDTH, figures.iter().map(height).sum());
    let paint = |mut rest: Area<'_>| {
        rest.fill(&WHITE)?;
        for figure in figures {
            draw_legend(&take(&mut rest, legend_height(figure)), figure)?;
            for side in figure.senders() {
                draw_sequence(&take(&mut rest, SEQUENCE_HEIGHT), figure, side)?;
                for measure in Measure::ALL {
                    draw_measure(&take(&mut rest, MEASURE_HEIGHT), figure, side, measure)?;
                }
            }
        }
        rest.present()
    };
    paint(SVGBackend::with_string(&mut svg, size).into_drawing_area())
        .map_err(|error| Error::Draw(error.to_string()))?;
    Ok(svg)
}

/// Each figure with its tables, needing no other file.
pub fn page(title: &str, analysis: &Analysis, figures: &[Figure]) -> Result<String> {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let style = "body{font-family:sans-serif;max-width:1120px;margin:auto;color:#282828;background:#fff}\
                 svg{max-width:100%;height:auto}pre{overflow:auto}";
    let title = escape(title);
    let mut page = format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><meta charset=\"utf-8\"><title>{title}</title><style>{style}</style>\n\
         <h1>{title}</h1>\n"
    );
    page.extend(analysis.warnings.iter().map(|warning| format!("<p>Warning: {}</p>\n", escape(warning))));
    for figure in figures {
        let mut tables = Vec::new();
        Stats::new(analysis, &[figure.connection.outline.number], false)?
            .write_text(&mut tables)
            .map_err(Error::Temporary)?;
        let tables = escape(&String::from_utf8_lossy(&tables));
        page += &format!("<hr>{}<pre>{tables}</pre>\n", draw(std::slice::from_ref(figure))?);
    }
    Ok(page + "</html>\n")
}

fn take<'a>(rest: &mut Area<'a>, height: u32) -> Area<'a> {
    let (top, below) = rest.split_vertically(height);
    *rest = below;
    top
}

fn legend_height(figure: &Figure) -> u32 {
    LINE_HEIGHT * (3 + figure.labels.len().max(4) as u32)
}

fn height(figure: &Figure) -> u32 {
    legend_height(figure) + figure.senders().len() as u32 * (SEQUENCE_HEIGHT + 3 * MEASURE_HEIGHT)
}

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

fn draw_legend(area: &Area<'_>, figure: &Figure) -> Drawn {
    let outline = &figure.connection.outline;
    let title = format!("Connection {}, in seconds from {}", outline.number, outline.first_time);
    let (left, right) = (AXIS_WIDTH as i32, WIDTH as i32 - 220);
    area.draw_text(&title, &font(21), (left, 16))?;
    let middle = |row: usize| (LINE_HEIGHT * (3 + row as u32)) as i32;
    let label = |text: &str, x: i32, row: usize| area.draw_text(text, &font(15), (x + 26, middle(row) - 5));
    let dash = |x: i32, row: usize, style: ShapeStyle| {
        area.draw(&PathElement::new([(x, middle(row)), (x + 18, middle(row))], style))
    };
    for (row, text) in figure.labels.iter().enumerate() {
        dash(left, row, COLORS[row].stroke_width(5))?;
        label(text, left, row)?;
    }
    dash(right, 0, INK.into())?;
    area.draw(&Cross::new((right + 9, middle(1)), 3, INK))?;
    area.draw(&Circle::new((right + 9, middle(2)), 4, INK))?;
    area.draw(&TriangleMarker::new((right + 9, middle(3)), 5, INK))?;
    let keys = ["data acknowledged", "retransmission", "reinjection", "DATA_FIN"];
    keys.into_iter().enumerate().try_for_each(|(row, text)| label(text, right, row))
}

fn axes<'a, 'b>(
    area: &'a Area<'b>,
    figure: &Figure,
    title: &str,
    values: Range<f64>,
    unit: &str,
) -> Drawn<Chart<'a, 'b>> {
    area.draw_text(title, &font(17), (AXIS_WIDTH as i32, 10))?;
    let mut chart = ChartBuilder::on(area)
        .margin_top(28)
        .margin_right(30)
        .x_label_area_size(24)
        .y_label_area_size(AXIS_WIDTH)
        .build_cartesian_2d(figure.seconds.clone(), values.clone())?;
    // Enough decimals to tell ticks apart, however narrow the range is.
    let decimals = |span: f64| (1.0 - span.log10().floor()).clamp(0.0, 9.0) as usize;
    let (scale, prefix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|&(scale, _)| values.end >= 2.0 * scale)
        .unwrap_or((1.0, ""));
    let (time_decimals, value_decimals) =
        (decimals(figure.seconds.end - figure.seconds.start), decimals((values.end - values.start) / scale));
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style(font(14))
        .y_labels(if area.dim_in_pixel().1 > MEASURE_HEIGHT { 8 } else { 5 })
        .x_label_formatter(&|seconds| format!("{seconds:.time_decimals$} s"))
        .y_label_formatter(&|value| format!("{:.value_decimals$} {prefix}{unit}", value / scale))
        .draw()?;
    Ok(chart)
}

fn draw_sequence(area: &Area<'_>, figure: &Figure, side: Side) -> Drawn {
    let (strokes, staircase) = (figure.strokes(side), figure.staircase(side));
    let data_fin = figure.panels[side].data_fin;
    let ends = strokes.iter().flat_map(|stroke| [stroke.range.start as f64, stroke.range.end as f64]);
    let positions = ends.chain(staircase.iter().chain(data_fin.as_ref().map(|(point, _)| point)).map(|point| point.1));
    let (low, high) =
        positions.map(|position| (position, position)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
    let low = if low == 1.0 { 0.0 } else { low };
    let span = (high - low).max(10.0).max(high.abs() * 1e-9);
    let sent = text::bytes(figure.connection.sent_by[side].traffic.unique_bytes);
    let title = format!("Data sequence sent by {side} ({sent})");
    let mut chart = axes(area, figure, &title, low..low + span * 1.04, "B")?;

    draw_events(&mut chart, figure)?;
    chart.draw_series(LineSeries::new(staircase, INK))?;
    // A segment is drawn at least this tall, or it would vanish.
    let least = span / f64::from(SEQUENCE_HEIGHT) * 3.0;
    chart.draw_series(strokes.iter().map(|stroke| {
        let (start, end) = (stroke.range.start as f64, stroke.range.end as f64);
        let ends = [(stroke.seconds, start), (stroke.seconds, end.max(start + least))];
        PathElement::new(ends, COLORS[stroke.series].stroke_width(2))
    }))?;
    let repeats = |kind| {
        let chosen = strokes.iter().filter(move |stroke| stroke.kind == kind);
        chosen.map(|stroke| ((stroke.seconds, stroke.range.start as f64), COLORS[stroke.series]))
    };
    // On a lossy link a mark in every column would hide the data.
    let sparse = |kind| repeats(kind).step_by(repeats(kind).count().div_ceil(150).max(1));
    chart.draw_series(sparse(DataKind::Retransmitted).map(|(point, color)| Cross::new(point, 3, color)))?;
    chart.draw_series(sparse(DataKind::Reinjected).map(|(point, color)| Circle::new(point, 4, color)))?;
    chart.draw_series(data_fin.map(|(point, series)| TriangleMarker::new(point, 5, COLORS[series])))?;
    Ok(())
}

/// A line for each event, and a label where there is room.
fn draw_events(chart: &mut Chart<'_, '_>, figure: &Figure) -> Drawn {
    let values = chart.y_range();
    let mut free_from = [i32::MIN; EVENT_ROWS];
    for (seconds, event) in figure.events() {
        let color = COLORS[figure.series[event.subflow]];
        let top = (seconds, values.end);
        chart.draw_series([PathElement::new([(seconds, values.start), top], color.mix(0.35))])?;
        let (name, x) = (event.signal.name(), chart.backend_coord(&top).0);
        let width = 8 * name.len() as i32 + 4;
        let shift = if x + width > WIDTH as i32 { -width } else { 3 };
        if let Some(row) = free_from.iter().position(|&free| free <= x + shift) {
            free_from[row] = x + shift + width;
            let label = Text::new(name, (shift, 2 + 13 * row as i32), font(13).color(&color));
            chart.plotting_area().draw(&(EmptyElement::at(top) + label))?;
        }
    }
    Ok(())
}

fn draw_measure(area: &Area<'_>, figure: &Figure, side: Side, measure: Measure) -> Drawn {
    let lines = figure.lines(side, measure);
    let highest = lines.iter().flat_map(|(_, line)| line).map(|point| point.1).fold(10.0, f64::max);
    let mut chart = axes(area, figure, measure.title(), 0.0..highest * 1.05, measure.unit())?;
    for (series, line) in lines {
        chart.draw_series(LineSeries::new(line, COLORS[series]))?;
    }
    Ok(())
}
