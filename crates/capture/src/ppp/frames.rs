//! Listing frames as they are read.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;

use super::describe::{describe, protocol_name};
use super::frame::{Direction, Frame, Status};
use super::record::Event;
use super::sequence::SequenceFormat;
use super::source;
use crate::output::unwritable;
use crate::text::{Table, counted, or_dash};
use crate::{FORMAT_VERSION, Input, Result, Time};

#[derive(Clone, Copy, Default)]
pub struct FramesOptions {
    pub json: bool,
    pub hex: bool,
    /// Swap sent and received, to line up with the other end's file.
    pub reverse: bool,
    /// Of Multilink fragments, if not as negotiated in the file.
    pub sequence_format: Option<SequenceFormat>,
}

#[derive(Serialize)]
struct Row {
    number: u64,
    time: Time,
    direction: Direction,
    bytes: usize,
    status: Status,
    protocol: Option<u16>,
    protocol_name: Option<String>,
    summary: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    hex: Option<String>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Count {
    good: u64,
    damaged: u64,
    bytes: u64,
}

/// Writes the list to `out`, and returns warnings.
pub fn list_frames(input: &Input, options: FramesOptions, out: &mut dyn Write) -> Result<Vec<String>> {
    let failed = || unwritable(Path::new("the output"));
    if options.json {
        let opening = format!("{{\"format_version\":{FORMAT_VERSION},\"frames\":[");
        let (counts, warnings) = visit_rows(input, options, |row| {
            writeln!(out, "{}", if row.number == 1 { &opening } else { "," })?;
            Ok(serde_json::to_writer(&mut *out, &row)?)
        })?;
        let [sent, received, unknown] = counts;
        let totals = serde_json::json!({ "sent": sent, "received": received, "unknown": unknown });
        let opening = if counts.iter().all(|count| count.good + count.damaged == 0) { &opening } else { "" };
        writeln!(out, "{opening}\n],\"totals\":{totals},\"warnings\":{}}}", serde_json::json!(warnings))
            .map_err(failed())?;
        return Ok(warnings);
    }
    let mut table = Table::new(out, &[">#", "Time", "Direction", ">Bytes", "Protocol", "Summary"]);
    let (counts, warnings) = visit_rows(input, options, |row| {
        table.row(&[&row.number, &row.time, &row.direction, &row.bytes, &or_dash(row.protocol_name), &row.summary])?;
        let hex = row.hex.unwrap_or_default();
        let mut lines = hex.as_bytes().chunks(64).map(String::from_utf8_lossy);
        lines.try_for_each(|line| table.row(&[&"", &"", &"", &"", &"", &line]))
    })?;
    table.finish().and_then(|()| write_totals(out, counts)).map_err(failed())?;
    Ok(warnings)
}

fn write_totals(out: &mut dyn Write, counts: [Count; 3]) -> io::Result<()> {
    let frames = counts.map(|count| count.good + count.damaged);
    write!(out, "{}", counted(frames.iter().sum(), "frame"))?;
    for direction in Direction::ALL.into_iter().filter(|&direction| frames[direction as usize] > 0) {
        let Count { good, damaged, bytes } = counts[direction as usize];
        write!(out, "; {direction}: {good} good, {damaged} damaged, {bytes} bytes")?;
    }
    writeln!(out)
}

fn visit_rows(
    input: &Input,
    options: FramesOptions,
    mut write: impl FnMut(Row) -> io::Result<()>,
) -> Result<([Count; 3], Vec<String>)> {
    let mut counts = [Count::default(); 3];
    let mut formats = [SequenceFormat::Long; 3];
    let mut number = 0;
    let warnings = source::read(input, |event| {
        let Event::Frame(frame) = event else { return Ok(()) };
        let frame =
            Frame { direction: if options.reverse { frame.direction.reversed() } else { frame.direction }, ..frame };
        let (count, format) = (&mut counts[frame.direction as usize], &mut formats[frame.direction as usize]);
        *format = options.sequence_format.or(SequenceFormat::agreed_in(&frame)).unwrap_or(*format);
        *(if frame.status == Status::Good { &mut count.good } else { &mut count.damaged }) += 1;
        count.bytes += frame.length as u64;
        number += 1;
        let protocol = frame.packet().map(|(protocol, _)| protocol);
        let row = Row {
            number,
            time: frame.time,
            direction: frame.direction,
            bytes: frame.length,
            status: frame.status,
            protocol,
            protocol_name: protocol.map(protocol_name),
            summary: describe(&frame, *format),
            hex: options.hex.then(|| frame.data.iter().map(|byte| format!("{byte:02x}")).collect()),
        };
        write(row).map_err(unwritable(Path::new("the output")))
    })?;
    Ok((counts, warnings))
}
