//! Reading the frames of a record file or of a capture.

use super::frame::{Direction, Frame, Status};
use super::record::{Event, RecordParser};
use crate::input::{Kind, Stream, describe_failure, read_some};
use crate::packet::{Carried, unwrap_link};
use crate::text::counted;
use crate::{Error, Input, Result, pcap};

/// Calls `visit` with each event until it fails. Returns warnings.
pub fn read(input: &Input, visit: impl FnMut(Event<'_>) -> Result<()>) -> Result<Vec<String>> {
    let stream = input.open()?;
    match stream.kind {
        Kind::PppdRecord => read_records(stream, visit),
        Kind::Pcap | Kind::PcapNg => read_capture(stream, visit),
        Kind::Other => Err(stream.wrong_kind("pppd record files and captures of PPP")),
    }
}

fn read_records(mut stream: Stream, mut visit: impl FnMut(Event<'_>) -> Result<()>) -> Result<Vec<String>> {
    let mut parser = RecordParser::default();
    let mut buffer = vec![0; 64 * 1024];
    let problem = loop {
        match read_some(&mut stream.reader, &mut buffer) {
            Ok(0) => break parser.is_inside_record().then(|| "is cut short".to_owned()),
            Ok(count) => {
                let mut outcome = Ok(());
                parser.feed(&buffer[..count], &mut |event| {
                    if outcome.is_ok() {
                        outcome = visit(event);
                    }
                });
                outcome?;
            }
            Err(error) => break Some(describe_failure(&error)),
        }
    };
    let name = &stream.name;
    let skipped =
        (parser.skipped > 0).then(|| format!("{name} is damaged: {} skipped", counted(parser.skipped, "byte")));
    let ending = problem.map(|problem| format!("{name} {problem}; the results cover the records before that"));
    Ok(skipped.into_iter().chain(ending).collect())
}

fn read_capture(stream: Stream, mut visit: impl FnMut(Event<'_>) -> Result<()>) -> Result<Vec<String>> {
    let name = stream.name.clone();
    let (mut any_packet, mut any_frame) = (false, false);
    let ending = pcap::read_packets(stream, |packet| {
        any_packet = true;
        let Carried::Ppp { frame: data, outbound } = unwrap_link(&packet) else { return Ok(()) };
        any_frame = true;
        let direction = outbound
            .map_or(Direction::Unknown, |outbound| if outbound { Direction::Sent } else { Direction::Received });
        let length = data.len() + (packet.length as usize - packet.data.len());
        visit(Event::Frame(Frame { time: packet.time, direction, status: Status::Good, data, length }))
    })?;
    if any_packet && !any_frame {
        return Err(Error::Unusable {
            name,
            problem: "is a capture with no PPP frames (see `hawser capture`)".to_owned(),
        });
    }
    Ok(ending.into_iter().collect())
}
