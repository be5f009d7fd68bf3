//! Plots of connections: `figure` gathers a bounded number of points, and `svg` and `xplot` draw them.

mod figure;
mod svg;
mod xplot;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::{Analysis, Connection};
use crate::output::{Guard, unwritable};
use crate::{Error, Input, Report, Result, pcap};
use figure::{Detail, Figure};
pub use svg::COLORS;

/// Unless connections are chosen, only this many of the largest are drawn.
const MAX_UNCHOSEN: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlotFormat {
    Svg,
    Html,
    Xplot,
}

#[derive(Clone, Default)]
pub struct PlotOptions {
    /// Taken from the output's name if not given.
    pub format: Option<PlotFormat>,
    /// A file, or for xplot a folder.
    pub output: Option<PathBuf>,
    pub overwrite: bool,
    pub connections: Vec<usize>,
    /// Seconds from each connection's first packet.
    pub from: Option<f64>,
    pub to: Option<f64>,
    /// Give subflows between the same two addresses one colour.
    pub by_address: bool,
    pub hide_events: bool,
    /// In xplot files: Unix time, and sequence numbers that start from the low half of the initial one.
    pub absolute: bool,
    /// In xplot files: `TOKEN001` and so on in place of colours.
    pub color_tokens: bool,
}

#[derive(Serialize)]
pub struct Plotted {
    pub connections: Vec<usize>,
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn plot(mut input: Input, options: &PlotOptions) -> Result<Plotted> {
    let format = options.format()?;
    input.make_repeatable()?;
    let analysis = Analysis::of(&input)?;
    let mut warnings = analysis.warnings.clone();
    let connections = choose(&analysis, &options.connections, &mut warnings)?;
    if connections.is_empty() {
        return Err(Error::Unusable { name: input.name(), problem: "holds no MPTCP connection to plot".to_owned() });
    }
    let detail = match format {
        PlotFormat::Xplot => xplot::detail(options, connections.len()),
        PlotFormat::Svg | PlotFormat::Html => svg::DETAIL,
    };
    let figures = gather(&input, &analysis, connections, options, detail)?;

    let named = |extension| options.output.clone().unwrap_or_else(|| format!("{}.{extension}", input.stem()).into());
    let files = match format {
        PlotFormat::Svg => vec![(named("svg"), svg::draw(&figures)?)],
        PlotFormat::Html => vec![(named("html"), svg::page(&input.stem(), &analysis, &figures)?)],
        PlotFormat::Xplot => {
            let folder = options.output.clone().unwrap_or_default();
            let files = figures.iter().flat_map(|figure| xplot::files(figure, options));
            files.map(|(name, text)| (folder.join(name), text)).collect()
        }
    };
    let guard = Guard { input: &input, overwrite: options.overwrite };
    files.iter().try_for_each(|(path, _)| guard.check(path))?;
    for (path, text) in &files {
        guard.create(path)?.write_all(text.as_bytes()).map_err(unwritable(path))?;
    }
    let connections = figures.iter().map(|figure| figure.connection.outline.number).collect();
    Ok(Plotted { connections, files: files.into_iter().map(|(path, _)| path).collect(), warnings })
}

impl PlotOptions {
    /// Also checks that the options agree.
    fn format(&self) -> Result<PlotFormat> {
        let refuse = |problem: &str| Err(Error::Request(problem.to_owned()));
        let ending = self.output.as_ref().map(|path| path.extension().unwrap_or_default().to_ascii_lowercase());
        let format = match (self.format, ending.as_ref().and_then(|ending| ending.to_str())) {
            (Some(format), _) => format,
            (None, None | Some("svg")) => PlotFormat::Svg,
            (None, Some("html" | "htm")) => PlotFormat::Html,
            (None, Some(_)) => return refuse("name the output .svg or .html, or give --format"),
        };
        let from = self.from.unwrap_or(0.0);
        if !(from >= 0.0 && from.is_finite() && self.to.is_none_or(|to| to > from)) {
            return refuse("--from must be 0 or more seconds, and --to later than it");
        }
        if (self.absolute || self.color_tokens) && format != PlotFormat::Xplot {
            return refuse("--absolute and --color-tokens apply only to --format xplot");
        }
        Ok(format)
    }
}

fn choose(analysis: &Analysis, chosen: &[usize], warnings: &mut Vec<String>) -> Result<Vec<Connection>> {
    let mut numbers = analysis.select(chosen)?;
    if chosen.is_empty() && numbers.len() > MAX_UNCHOSEN {
        warnings.push(format!("drew the {MAX_UNCHOSEN} largest of {} connections; see --connection", numbers.len()));
        let sizes = analysis.connections().map(|connection| Ok(connection?.outline.payload_bytes));
        let sizes = sizes.collect::<Result<Vec<u64>>>()?;
        numbers.sort_by_key(|&number| std::cmp::Reverse(sizes[number]));
        numbers.truncate(MAX_UNCHOSEN);
    }
    numbers.into_iter().map(|number| analysis.connection(number)).collect()
}

fn gather(
    input: &Input,
    analysis: &Analysis,
    connections: Vec<Connection>,
    options: &PlotOptions,
    detail: Detail,
) -> Result<Vec<Figure>> {
    let mut figures: BTreeMap<usize, Figure> = connections
        .into_iter()
        .filter(|connection| options.from.is_none_or(|from| from <= connection.outline.duration_seconds))
        .map(|connection| (connection.outline.number, Figure::new(connection, options, detail)))
        .collect();
    if figures.is_empty() {
        return Err(Error::Request("--from is after the end of every connection to be drawn".to_owned()));
    }
    let mut replay = analysis.replay();
    pcap::read_packets(input.open()?, |packet| {
        replay.add(&packet, |number, sample| {
            if let Some(figure) = figures.get_mut(&number) {
                figure.add(sample);
            }
        });
        Ok(())
    })?;
    Ok(figures.into_values().collect())
}

impl Report for Plotted {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.files.iter().try_for_each(|path| writeln!(out, "Wrote {}", path.display()))
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
