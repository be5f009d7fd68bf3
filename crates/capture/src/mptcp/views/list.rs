use std::io::{self, Write};

use serde::Serialize;

use super::{Document, opening};
use crate::mptcp::{Analysis, Connection, Outline};
use crate::text::{self, Table, counted, joined, or_dash};
use crate::{Report, Result};

/// One line for each connection, and perhaps for each of its subflows.
#[derive(Serialize)]
pub struct List<'a> {
    #[serde(flatten)]
    document: Document<'a>,
    #[serde(skip)]
    subflows: bool,
}

impl<'a> List<'a> {
    pub fn new(analysis: &'a Analysis, subflows: bool) -> Result<Self> {
        Ok(Self { document: Document::new(analysis, &[], false)?, subflows })
    }
}

impl Report for List<'_> {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.document.connections.numbers.is_empty() {
            return self.document.write_totals(out);
        }
        let headings =
            ["#", "Origin", "Remote", "Start", ">Duration", ">Packets", ">Payload", ">Ver", ">Subflows", "Notes"];
        let mut table = Table::new(out, &headings);
        let mut row = |label: String, outline: &Outline, version: String, subflows: String, notes: String| {
            let Outline { origin, remote, first_time, packets, .. } = outline;
            let (duration, payload) = (text::seconds(outline.duration_seconds), text::bytes(outline.payload_bytes));
            table.row(&[&label, origin, remote, first_time, &duration, packets, &payload, &version, &subflows, &notes])
        };
        for connection in self.document.connections.load() {
            let connection = connection?;
            let (number, count) = (connection.outline.number, connection.subflows.len().to_string());
            row(number.to_string(), &connection.outline, or_dash(connection.version), count, brief_notes(&connection))?;
            for subflow in connection.subflows.iter().filter(|_| self.subflows) {
                let label = format!("{number}.{}", subflow.outline.number);
                row(label, &subflow.outline, String::new(), String::new(), opening(subflow))?;
            }
        }
        table.finish()?;
        self.document.write_totals(out)
    }

    fn warnings(&self) -> &[String] {
        self.document.warnings
    }
}

fn brief_notes(connection: &Connection) -> String {
    let never_established = connection.start_captured && connection.subflows[0].handshake.failure().is_some();
    let notes = [
        (!connection.start_captured, "start not captured".to_owned()),
        (never_established, "never established".to_owned()),
        (connection.fallback.is_some(), "fell back to TCP".to_owned()),
        (connection.failed_joins() > 0, counted(connection.failed_joins() as u64, "failed join")),
    ];
    joined(notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)), ", ")
}
