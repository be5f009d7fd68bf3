use std::io::{self, Write};

use serde::Serialize;

use super::{Document, opening};
use crate::mptcp::{Analysis, Connection, Event, Outline, Side, SubflowDirection};
use crate::text::{self, Table, counted, or_dash};
use crate::time::Span;
use crate::{Report, Result};

/// Events beyond this are shown only with all the other detail.
const EVENTS_SHOWN: usize = 20;

/// The figures of each subflow and direction.
#[derive(Serialize)]
pub struct Stats<'a> {
    #[serde(flatten)]
    document: Document<'a>,
    #[serde(skip)]
    full: bool,
}

impl<'a> Stats<'a> {
    /// No `numbers` means every connection. `full` adds keys, sequence numbers and times to the tables.
    pub fn new(analysis: &'a Analysis, numbers: &[usize], full: bool) -> Result<Self> {
        Ok(Self { document: Document::new(analysis, numbers, true)?, full })
    }
}

impl Report for Stats<'_> {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        for connection in self.document.connections.load() {
            let connection = connection?;
            write_heading(out, &connection)?;
            write_subflows(out, &connection)?;
            for side in Side::BOTH {
                write_direction(out, &connection, side)?;
            }
            write_events(out, &connection, if self.full { usize::MAX } else { EVENTS_SHOWN })?;
            if self.full {
                write_numbers(out, &connection)?;
                write_counts_and_times(out, &connection)?;
            }
            writeln!(out)?;
        }
        self.document.write_totals(out)
    }

    fn warnings(&self) -> &[String] {
        self.document.warnings
    }
}

fn write_heading(out: &mut dyn Write, connection: &Connection) -> io::Result<()> {
    let Outline { number, origin, remote, first_time, duration_seconds, .. } = &connection.outline;
    let version = connection.version.map_or(String::new(), |version| format!(", version {version}"));
    let duration = text::seconds(*duration_seconds);
    writeln!(out, "Connection {number}: {origin} -> {remote}{version}, {duration} from {first_time}")?;
    connection.notes().iter().try_for_each(|note| writeln!(out, "Note: {note}"))
}

fn write_subflows(out: &mut dyn Write, connection: &Connection) -> io::Result<()> {
    writeln!(out)?;
    let headings = ["Subflow", "Origin", "Remote", "Opened by", ">At", ">Duration", ">Handshake", ">Packets"];
    let mut table = Table::new(out, &headings);
    for subflow in &connection.subflows {
        let Outline { number, origin, remote, first_time, duration_seconds, packets, .. } = &subflow.outline;
        let [start, duration] = [first_time.since(connection.outline.first_time), *duration_seconds].map(text::seconds);
        let handshake = or_dash(subflow.handshake_seconds.map(text::seconds));
        table.row(&[number, origin, remote, &opening(subflow), &start, &duration, &handshake, packets])?;
    }
    table.finish()
}

fn write_direction(out: &mut dyn Write, connection: &Connection, side: Side) -> io::Result<()> {
    let all = &connection.sent_by[side];
    if all.traffic.payload_bytes == 0 {
        return writeln!(out, "\nSent by {side}: no data");
    }
    write!(out, "\nSent by {side}: {} of data", text::bytes(all.traffic.unique_bytes))?;
    if all.longest_wait_seconds > 0.0 {
        write!(out, "; longest wait for missing data {}", text::seconds(all.longest_wait_seconds))?;
    }
    if all.traffic.unmapped_bytes > 0 {
        write!(out, "; no mapping captured for {}", text::bytes(all.traffic.unmapped_bytes))?;
    }
    writeln!(out)?;
    let headings = [
        "Subflow",
        ">Payload",
        ">Share",
        ">Goodput",
        ">RTT min/mean/max",
        ">Retransmitted",
        ">Reinjected here",
        ">Elsewhere",
        ">Waited for",
    ];
    let mut table = Table::new(out, &headings);
    let mut row = |label: &dyn ToString, sent: &SubflowDirection| {
        let repeats =
            |packets, bytes| if packets == 0 { "0".to_owned() } else { format!("{packets} ({})", text::bytes(bytes)) };
        table.row(&[
            label,
            &text::bytes(sent.traffic.payload_bytes),
            &or_dash(sent.share.map(text::percent)),
            &or_dash(sent.goodput_bits_per_second.map(text::rate)),
            &or_dash(sent.round_trip.map(text::spread)),
            &repeats(sent.traffic.retransmitted_packets, sent.traffic.retransmitted_bytes),
            &repeats(sent.traffic.reinjected_packets, sent.traffic.reinjected_bytes),
            &text::bytes(sent.reinjected_elsewhere_bytes),
            &text::seconds(sent.waiting_seconds),
        ])
    };
    for subflow in &connection.subflows {
        row(&subflow.outline.number, &subflow.sent_by[side])?;
    }
    if connection.subflows.len() > 1 {
        let sum = SubflowDirection {
            traffic: all.traffic.clone(),
            share: Some(1.0),
            goodput_bits_per_second: all.goodput_bits_per_second,
            round_trip: None,
            reinjected_elsewhere_bytes: connection
                .subflows
                .iter()
                .map(|s| s.sent_by[side].reinjected_elsewhere_bytes)
                .sum(),
            waiting_seconds: all.waiting_seconds,
            max_in_flight_bytes: 0,
        };
        row(&"all", &sum)?;
    }
    table.finish()
}

fn write_events(out: &mut dyn Write, connection: &Connection, limit: usize) -> io::Result<()> {
    if connection.events.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    let mut table = Table::new(out, &[">At", "Subflow", "Sender", "Event"]);
    for Event { time, subflow, sender, signal } in connection.events.iter().take(limit) {
        table.row(&[&text::seconds(time.since(connection.outline.first_time)), subflow, sender, signal])?;
    }
    table.finish()?;
    match connection.events.len().saturating_sub(limit) as u64 + connection.events_omitted {
        0 => Ok(()),
        more => writeln!(out, "and {}", counted(more, "later event")),
    }
}

fn write_numbers(out: &mut dyn Write, connection: &Connection) -> io::Result<()> {
    writeln!(out)?;
    let mut table = Table::new(out, &["End", "Key", "Token", ">Initial sequence", ">Final sequence"]);
    for side in Side::BOTH {
        table.row(&[
            &side,
            &or_dash(connection.keys[side].map(|key| format!("{key:016x} ({key})"))),
            &or_dash(connection.tokens[side].map(|token| format!("{token:08x} ({token})"))),
            &or_dash(connection.sent_by[side].initial_sequence),
            &or_dash(connection.sent_by[side].final_sequence),
        ])?;
    }
    table.finish()
}

fn write_counts_and_times(out: &mut dyn Write, connection: &Connection) -> io::Result<()> {
    let mut senders = Vec::from(Side::BOTH.map(|side| ("all".to_owned(), side, &connection.sent_by[side].traffic)));
    for subflow in &connection.subflows {
        senders
            .extend(Side::BOTH.map(|side| (subflow.outline.number.to_string(), side, &subflow.sent_by[side].traffic)));
    }
    writeln!(out)?;
    let mut table =
        Table::new(out, &["Subflow", "Sender", ">Packets", ">With data", ">Payload bytes", ">Unique bytes"]);
    for (label, side, sent) in &senders {
        table.row(&[label, side, &sent.packets, &sent.data_packets, &sent.payload_bytes, &sent.unique_bytes])?;
    }
    table.finish()?;
    writeln!(out)?;
    let mut table = Table::new(out, &["Subflow", "Sender", "Unix time of", ">First", ">Last"]);
    for (label, side, sent) in &senders {
        let spans = [
            ("packets", sent.packet_times),
            ("data", sent.data_times),
            ("DATA_FIN", sent.data_fin_times),
            ("MP_FASTCLOSE", sent.fast_close_times),
            ("FIN or RST", sent.fin_or_rst_times),
        ];
        for (what, span) in spans {
            if let Some(Span { first, last }) = span {
                table.row(&[label, side, &what, &first.unix(), &last.unix()])?;
            }
        }
    }
    table.finish()
}
