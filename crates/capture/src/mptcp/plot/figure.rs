//! The points of one connection's plots. However many packets there are, [`Detail`] bounds their number.

use std::collections::BTreeMap;
use std::ops::Range;

use super::PlotOptions;
use crate::mptcp::sample::{DataKind, Mark, Sample};
use crate::mptcp::{Connection, Event, Side, Sides, Signal, Subflow};

/// Goodput over shorter intervals than this many packets only shows the packets.
const PACKETS_PER_INTERVAL: usize = 40;

#[derive(Clone, Copy)]
pub struct Detail {
    /// Segments drawn one by one. More are merged by column.
    pub segments: usize,
    /// Divisions of the time axis.
    pub columns: usize,
    /// Colours. With more subflows than this, the smallest share the last.
    pub series: usize,
}

/// Seconds from the connection's first packet, and a value.
pub type Point = (f64, f64);

/// One segment, or those of one series and kind in one column.
#[derive(Clone)]
pub struct Stroke {
    pub seconds: f64,
    pub series: usize,
    pub kind: DataKind,
    pub range: Range<i64>,
    bytes: i64,
}

#[derive(Clone, Copy)]
pub enum Measure {
    Goodput,
    Window,
    InFlight,
}

impl Measure {
    pub const ALL: [Self; 3] = [Self::Goodput, Self::Window, Self::InFlight];

    pub fn title(self) -> &'static str {
        match self {
            Self::Goodput => "Goodput",
            Self::Window => "Receive window",
            Self::InFlight => "Bytes in flight",
        }
    }

    pub fn unit(self) -> &'static str {
        if matches!(self, Self::Goodput) { "bit/s" } else { "B" }
    }
}

/// The highest and the last value in each column.
#[derive(Clone, Default)]
struct Trace(BTreeMap<usize, [Point; 2]>);

impl Trace {
    fn add(&mut self, column: usize, point: Point) {
        let [highest, last] = self.0.entry(column).or_insert([point; 2]);
        if point.1 > highest.1 {
            *highest = point;
        }
        *last = point;
    }

    /// The peaks, joined directly where they are adjacent and held level across idle columns.
    fn line(&self) -> Vec<Point> {
        let mut line = Vec::new();
        let mut previous: Option<(usize, Point)> = None;
        for (&column, &[highest, last]) in &self.0 {
            if let Some((_, held)) = previous.filter(|&(before, _)| before + 1 < column) {
                line.extend([held, (highest.0, held.1)]);
            }
            line.push(highest);
            previous = Some((column, last));
        }
        line.extend(previous.map(|(_, last)| last));
        line.dedup();
        line
    }
}

/// What one end sent.
#[derive(Default)]
pub struct Panel {
    segments: Vec<Stroke>,
    segment_count: usize,
    merged: BTreeMap<(usize, usize, DataKind), Stroke>,
    /// The highest in each column, with its series.
    data_acks: BTreeMap<usize, (Point, usize)>,
    pub data_fin: Option<(Point, usize)>,
    /// By series and column.
    new_bytes: BTreeMap<(usize, usize), u64>,
    windows: BTreeMap<usize, Trace>,
    in_flight: BTreeMap<usize, Trace>,
}

pub struct Figure {
    pub connection: Connection,
    pub seconds: Range<f64>,
    pub labels: Vec<String>,
    /// By subflow.
    pub series: Vec<usize>,
    pub panels: Sides<Panel>,
    detail: Detail,
    hide_events: bool,
}

impl Figure {
    pub fn new(connection: Connection, options: &PlotOptions, detail: Detail) -> Self {
        let from = options.from.unwrap_or(0.0);
        let to = options.to.unwrap_or(f64::INFINITY).min(connection.outline.duration_seconds).max(from + 1e-5);
        let (labels, series) = assign_series(&connection.subflows, options.by_address, detail.series);
        let hide_events = options.hide_events;
        Self { connection, seconds: from..to, labels, series, panels: Sides::default(), detail, hide_events }
    }

    fn column_seconds(&self) -> f64 {
        (self.seconds.end - self.seconds.start) / self.detail.columns as f64
    }

    fn column(&self, seconds: f64) -> Option<usize> {
        let column = ((seconds - self.seconds.start) / self.column_seconds()) as usize;
        (self.seconds.start..=self.seconds.end).contains(&seconds).then(|| column.min(self.detail.columns - 1))
    }

    pub fn add(&mut self, sample: Sample) {
        let seconds = sample.time.since(self.connection.outline.first_time);
        let (Some(column), Some(&series)) = (self.column(seconds), self.series.get(sample.subflow)) else { return };
        let panel = &mut self.panels[sample.sender];
        match sample.mark {
            Mark::Data { range, kind, new_bytes } => {
                *panel.new_bytes.entry((series, column)).or_default() += new_bytes;
                let stroke = Stroke { seconds, series, kind, bytes: range.end - range.start, range };
                let merged =
                    panel.merged.entry((column, series, kind)).or_insert(Stroke { bytes: 0, ..stroke.clone() });
                merged.range = merged.range.start.min(stroke.range.start)..merged.range.end.max(stroke.range.end);
                merged.bytes += stroke.bytes;
                panel.segment_count += 1;
                if panel.segment_count <= self.detail.segments {
                    panel.segments.push(stroke);
                }
            }
            Mark::DataAck(position) => {
                let ack = ((seconds, position as f64), series);
                let highest = panel.data_acks.entry(column).or_insert(ack);
                if ack.0.1 > highest.0.1 {
                    *highest = ack;
                }
            }
            Mark::DataFin(position) => panel.data_fin = panel.data_fin.or(Some(((seconds, position as f64), series))),
            Mark::Window(bytes) => panel.windows.entry(series).or_default().add(column, (seconds, bytes as f64)),
            Mark::InFlight(bytes) => panel.in_flight.entry(series).or_default().add(column, (seconds, bytes as f64)),
        }
    }

    /// The ends that sent data in the time shown, the busier first; or else the origin.
    pub fn senders(&self) -> Vec<Side> {
        let mut senders: Vec<_> = Side::BOTH.into_iter().filter(|&side| self.panels[side].segment_count > 0).collect();
        senders.sort_by_key(|&side| std::cmp::Reverse(self.connection.sent_by[side].traffic.payload_bytes));
        if senders.is_empty() { vec![Side::Origin] } else { senders }
    }

    pub fn is_merged(&self, side: Side) -> bool {
        self.panels[side].segment_count > self.detail.segments
    }

    /// In the order to draw them.
    pub fn strokes(&self, side: Side) -> Vec<Stroke> {
        let panel = &self.panels[side];
        if !self.is_merged(side) {
            return panel.segments.clone();
        }
        // Merged strokes cover each other, so the series take turns on top in proportion to their bytes.
        let merged: Vec<_> = panel.merged.iter().collect();
        let mut credit = vec![0.0; self.labels.len()];
        let mut strokes = Vec::new();
        for column in merged.chunk_by(|a, b| a.0.0 == b.0.0) {
            let mut column: Vec<Stroke> = column.iter().map(|&(_, stroke)| stroke.clone()).collect();
            let total: i64 = column.iter().map(|stroke| stroke.bytes).sum();
            column.iter().for_each(|stroke| credit[stroke.series] += stroke.bytes as f64 / total as f64);
            column.sort_by(|a, b| f64::total_cmp(&credit[a.series], &credit[b.series]));
            column.last().into_iter().for_each(|top| credit[top.series] -= 1.0);
            strokes.append(&mut column);
        }
        strokes
    }

    pub fn data_acks(&self, side: Side) -> impl Iterator<Item = (Point, usize)> {
        self.panels[side].data_acks.values().copied()
    }

    /// The highest data acknowledgement so far, as steps.
    pub fn staircase(&self, side: Side) -> Vec<Point> {
        let mut steps: Vec<Point> = Vec::new();
        for (ack, _) in self.data_acks(side) {
            match steps.last() {
                None => steps.push(ack),
                Some(&(_, level)) if ack.1 > level => steps.extend([(ack.0, level), ack]),
                Some(_) => {}
            }
        }
        let end = steps.last().zip(self.data_acks(side).last()).map(|(step, (ack, _))| (ack.0, step.1));
        steps.extend(end);
        steps
    }

    /// A line for each series that has one.
    pub fn lines(&self, side: Side, measure: Measure) -> Vec<(usize, Vec<Point>)> {
        let traces = match measure {
            Measure::Goodput => return self.goodput(side),
            Measure::Window => &self.panels[side].windows,
            Measure::InFlight => &self.panels[side].in_flight,
        };
        traces.iter().map(|(&series, trace)| (series, trace.line())).collect()
    }

    fn goodput(&self, side: Side) -> Vec<(usize, Vec<Point>)> {
        let (panel, columns) = (&self.panels[side], self.detail.columns);
        let intervals = (panel.segment_count / PACKETS_PER_INTERVAL).clamp(20, columns / 4);
        let first_column = |interval: usize| (interval * columns).div_ceil(intervals);
        let mut bytes: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
        for (&(series, column), &count) in &panel.new_bytes {
            bytes.entry(series).or_insert_with(|| vec![0; intervals])[column * intervals / columns] += count;
        }
        let level = |(interval, count): (usize, u64)| {
            let edges = [interval, interval + 1]
                .map(|edge| self.seconds.start + first_column(edge) as f64 * self.column_seconds());
            edges.map(|seconds| (seconds, count as f64 * 8.0 / (edges[1] - edges[0])))
        };
        bytes
            .into_iter()
            .map(|(series, counts)| (series, counts.into_iter().enumerate().flat_map(level).collect()))
            .collect()
    }

    /// Joins, address changes and the like in the time shown: at most one of a kind in each column.
    pub fn events(&self) -> Vec<(f64, &Event)> {
        let mut shown = BTreeMap::new();
        for event in self.connection.events.iter().filter(|_| !self.hide_events) {
            let seconds = event.time.since(self.connection.outline.first_time);
            if let Some(column) =
                self.column(seconds).filter(|_| !matches!(event.signal, Signal::AddAddress { echo: true, .. }))
            {
                shown.entry((column, event.signal.name())).or_insert((seconds, event));
            }
        }
        shown.into_values().collect()
    }
}

/// The label of each series, and the series of each subflow.
fn assign_series(subflows: &[Subflow], by_address: bool, limit: usize) -> (Vec<String>, Vec<usize>) {
    let label = |Subflow { outline, .. }: &Subflow| match by_address {
        true => format!("{} - {}", outline.origin.ip(), outline.remote.ip()),
        false => format!("{}: {} - {}", outline.number, outline.origin, outline.remote),
    };
    let mut groups: BTreeMap<String, (usize, u64)> = BTreeMap::new();
    for subflow in subflows {
        groups.entry(label(subflow)).or_insert((subflow.outline.number, 0)).1 += subflow.outline.payload_bytes;
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    let left_over = if groups.len() > limit { groups.len() - (limit - 1) } else { 0 };
    groups.sort_by_key(|&(_, (first, bytes))| (std::cmp::Reverse(bytes), first));
    groups.truncate(groups.len() - left_over);
    groups.sort_by_key(|&(_, (first, _))| first);
    let mut labels: Vec<String> = groups.into_iter().map(|(label, _)| label).collect();
    let series_of = |own: String| labels.iter().position(|label| *label == own).unwrap_or(labels.len());
    let series = subflows.iter().map(label).map(series_of).collect();
    labels.extend((left_over > 0).then(|| format!("{left_over} others")));
    (labels, series)
}
