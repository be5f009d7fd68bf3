//! The page's charts, as SVG that stretches to its box. Each track has a colour, and also a hatching and a dash.

use std::fmt::Write;

use maud::{Markup, html};
use model::units::Rate;

use super::timeline::{SAMPLES, Sample, Track};

const WIDTH: f64 = 476.0;
const HEIGHT: f64 = 160.0;
/// The strokes of each hatching, in a tile of 8 by 8. The style sheet has as many colours and dashes.
const HATCHES: [&str; 6] =
    ["", "M-2 2l4-4M0 8l8-8M6 10l4-4", "M4 3v2", "M0 4h8", "M-2 6l4 4M0 0l8 8M6-2l4 4", "M4 0v8"];

fn style(track: usize) -> String {
    format!("s{}", track % HATCHES.len())
}

fn fill(track: usize) -> String {
    format!("url(#{})", style(track))
}

/// The fills that the charts and the keys refer to.
pub(super) fn patterns() -> Markup {
    html! {
        svg.patterns aria-hidden="true" {
            @for (track, hatch) in HATCHES.iter().enumerate() {
                pattern id=(style(track)) class=(style(track)) width="8" height="8" patternUnits="userSpaceOnUse" {
                    rect width="8" height="8" {}
                    path d=(hatch) {}
                }
            }
            pattern #broken width="8" height="8" patternUnits="userSpaceOnUse" {
                rect width="8" height="8" {}
                path d=(HATCHES[1]) {}
            }
        }
    }
}

/// How a track looks in the charts.
pub(super) fn key(track: usize) -> Markup {
    html! {
        svg.key width="28" height="16" aria-hidden="true" {
            rect width="28" height="10" fill=(fill(track)) {}
            path class={ "line " (style(track)) } d="M0 14h28" {}
        }
    }
}

/// The least of 1, 2, 4, 6, 8, 10, 20, ... that is at least `value`, so that half of it is round too.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 4.0, 6.0, 8.0].map(|step| step * power).into_iter().find(|&top| top >= value).unwrap_or(10.0 * power)
}

fn point(column: usize, height: f64) -> String {
    format!("{:.0},{:.1}", column as f64 * WIDTH / (SAMPLES - 1) as f64, HEIGHT * (1.0 - height))
}

/// A track's samples by column, the newest at the right edge.
fn columns(track: &Track) -> impl Iterator<Item = (usize, &Sample)> {
    (SAMPLES - track.samples.len()..).zip(&track.samples)
}

fn figure(title: &str, labels: [String; 2], marks: Markup) -> Markup {
    html! {
        figure.card {
            figcaption { (title) }
            .plot {
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                    aria-label={ (title) ", over the last two minutes" } {
                    path.grid d={ "M0 0h" (WIDTH) "M0 " (HEIGHT / 2.0) "h" (WIDTH) "M0 " (HEIGHT) "h" (WIDTH) } {}
                    (marks)
                }
                span.top { (labels[0]) }
                span.middle { (labels[1]) }
            }
            .axis { span { "2 min ago" } span { "now" } }
        }
    }
}

pub(super) fn stacked(title: &str, tracks: &[Track], rate: fn(&Sample) -> u64) -> Markup {
    let mut levels = vec![[0; SAMPLES]];
    for track in tracks {
        let mut level = levels[levels.len() - 1];
        columns(track).for_each(|(column, sample)| level[column] += rate(sample));
        levels.push(level);
    }
    let top = round_up(levels.iter().flatten().copied().fold(1000, u64::max) as f64);
    let edge =
        |level: &[u64; SAMPLES]| -> Vec<_> { (0..SAMPLES).map(|at| point(at, level[at] as f64 / top)).collect() };
    let bands = levels.windows(2).map(|pair| {
        let outline: Vec<_> = edge(&pair[1]).into_iter().chain(edge(&pair[0]).into_iter().rev()).collect();
        outline.join(" ")
    });
    let marks = html! {
        @for (track, outline) in bands.enumerate() {
            polygon points=(outline) fill=(fill(track)) { title { (tracks[track].name) } }
        }
    };
    figure(title, [top, top / 2.0].map(|rate| Rate(rate as u64).to_string()), marks)
}

/// On a square-root scale, so that a satellite's delay does not flatten the others'.
pub(super) fn delays(title: &str, tracks: &[Track]) -> Markup {
    let longest = tracks.iter().flat_map(|track| &track.samples).filter_map(|sample| sample.rtt_ms).fold(4.0, f64::max);
    let top = round_up(longest);
    let line = |track| {
        let (mut path, mut verb) = (String::new(), 'M');
        for (column, sample) in columns(track) {
            if let Some(rtt) = sample.rtt_ms {
                let _ = write!(path, "{verb}{}", point(column, (rtt / top).sqrt()));
            }
            verb = if sample.rtt_ms.is_some() { 'L' } else { 'M' };
        }
        path
    };
    let marks = html! {
        @for (number, track) in tracks.iter().enumerate() {
            path class={ "line " (style(number)) } d=(line(track)) { title { (track.name) } }
        }
    };
    figure(title, [top, top / 4.0].map(|rtt| format!("{rtt} ms")), marks)
}

/// A bar of the track's states over the `span_s` seconds up to `now_s`. Each state has a height of its own.
pub(super) fn states(track: &Track, now_s: u64, span_s: u64) -> Markup {
    let place = |uptime_s: u64| (uptime_s + span_s).saturating_sub(now_s) as f64 * 100.0 / span_s as f64;
    let ends = track.changes.iter().skip(1).map(|next| next.uptime_s).chain([now_s]);
    html! {
        svg.states role="img" aria-label={ "The states of " (track.name) ", as listed below" } {
            @for (change, end) in track.changes.iter().zip(ends).filter(|(_, end)| place(*end) > 0.0) {
                @let start = place(change.uptime_s);
                rect class=(change.state.name()) x=(format!("{start:.2}%")) height="16"
                    width=(format!("{:.2}%", (place(end) - start).max(0.3))) {
                    title { (change.state.name()) ": " (change.detail) }
                }
            }
        }
    }
}
