//! Writing figures for xplot, which can zoom, and so gets far more detail than SVG.

use super::PlotOptions;
use super::figure::{Detail, Figure, Measure, Point};
use crate::Time;
use crate::mptcp::Side;
use crate::mptcp::sample::DataKind;

/// Green is kept for acknowledgements.
const COLORS: [&str; 8] = ["red", "blue", "yellow", "magenta", "orange", "purple", "pink", "white"];
const TOKENS: usize = 100;

/// The detail is shared among the connections, to bound the total.
pub fn detail(options: &PlotOptions, connections: usize) -> Detail {
    Detail {
        segments: (100_000 / connections).max(2500),
        columns: (20_000 / connections).max(500),
        series: if options.color_tokens { TOKENS } else { COLORS.len() },
    }
}

/// Names and contents.
pub fn files(figure: &Figure, options: &PlotOptions) -> Vec<(String, String)> {
    let color = |series: usize| match options.color_tokens {
        true => format!("TOKEN{:03}", series + 1),
        false => COLORS[series].to_owned(),
    };
    let colors: Vec<String> = (0..figure.labels.len()).map(color).collect();
    let outline = &figure.connection.outline;
    let stem = format!("connection_{}", outline.number);
    let mapping = figure.connection.subflows.iter().zip(&figure.series).map(|(subflow, &series)| {
        format!("{} {} {}\n", subflow.outline.origin, subflow.outline.remote, colors[series])
    });
    let mut files = vec![(format!("{stem}-MAPPING.txt"), mapping.collect())];
    let start = if options.absolute { outline.first_time } else { Time::default() };
    for side in Side::BOTH {
        let name = format!("{stem}-{}", side.to_string().to_uppercase());
        let canvas = |title: &str, unit: &str, offset: f64| {
            let title = format!("Connection {}, sent by {side}: {title}", outline.number);
            Canvas { text: format!("timeval double\ntitle\n{title}\nxlabel\ntime\nylabel\n{unit}\n"), start, offset }
        };
        let initial = figure.connection.sent_by[side].initial_sequence.filter(|_| options.absolute);
        let mut sequence = canvas("Data sequence", "B", initial.map_or(0.0, |number| f64::from(number as u32)));
        draw_sequence(&mut sequence, figure, side, &colors);
        files.push((format!("{name}.xpl"), sequence.finish()));
        for measure in Measure::ALL.into_iter().filter(|_| figure.senders().contains(&side)) {
            let mut plot = canvas(measure.title(), measure.unit(), 0.0);
            for (series, line) in figure.lines(side, measure) {
                plot.line(&line, &colors[series]);
            }
            let suffix = measure.title().to_lowercase().replace(' ', "-");
            files.push((format!("{name}-{suffix}.xpl"), plot.finish()));
        }
    }
    files
}

fn draw_sequence(canvas: &mut Canvas, figure: &Figure, side: Side, colors: &[String]) {
    if figure.connection.start_captured && figure.seconds.start == 0.0 {
        canvas.label((0.0, 0.0), "SYN", &colors[figure.series[0]]);
    }
    for stroke in figure.strokes(side) {
        let color = &colors[stroke.series];
        let [low, high] = [stroke.range.start, stroke.range.end].map(|position| (stroke.seconds, position as f64));
        canvas.mark("darrow", low, color);
        canvas.mark("uarrow", high, color);
        canvas.line(&[low, high], color);
        match stroke.kind {
            DataKind::First => {}
            DataKind::Retransmitted => canvas.label(high, "R", color),
            DataKind::Reinjected => canvas.label(high, "I", color),
        }
    }
    for (point, series) in figure.data_acks(side) {
        canvas.mark("box", point, &colors[series]);
    }
    let staircase = figure.staircase(side);
    canvas.line(&staircase, "green");
    if let Some((point, series)) = figure.panels[side].data_fin {
        canvas.mark("diamond", point, &colors[series]);
        canvas.label(point, "DATA_FIN", &colors[series]);
    }
    for (seconds, event) in figure.events() {
        let step = staircase.partition_point(|step| step.0 <= seconds).saturating_sub(1);
        let point = (seconds, staircase.get(step).map_or(0.0, |step| step.1));
        let color = &colors[figure.series[event.subflow]];
        canvas.mark("utick", point, color);
        canvas.label(point, &event.signal.to_string(), color);
    }
}

struct Canvas {
    text: String,
    start: Time,
    /// Added to every value.
    offset: f64,
}

impl Canvas {
    fn place(&self, (seconds, value): Point) -> String {
        format!("{} {:.0}", self.start.plus(seconds).unix(), value + self.offset)
    }

    fn mark(&mut self, shape: &str, point: Point, color: &str) {
        self.text += &format!("{shape} {} {color}\n", self.place(point));
    }

    fn label(&mut self, point: Point, text: &str, color: &str) {
        self.text += &format!("atext {} {color}\n{text}\n", self.place(point));
    }

    fn line(&mut self, points: &[Point], color: &str) {
        for pair in points.windows(2) {
            self.text += &format!("line {} {} {color}\n", self.place(pair[0]), self.place(pair[1]));
        }
    }

    fn finish(self) -> String {
        self.text + "go\n"
    }
}
