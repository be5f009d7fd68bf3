//! The files that pppd's `record` option writes.
//!
//! There is no header. Each record starts with its type, and integers are big-endian. The data is the raw serial
//! stream, modem chat included, cut without regard to frames.

use super::frame::{Direction, Frame};
use super::hdlc::Deframer;
use crate::Time;
use crate::packet::be16;

const SENT: u8 = 1;
const RECEIVED: u8 = 2;
const END_OF_SENT: u8 = 3;
const END_OF_RECEIVED: u8 = 4;
const LONG_STEP: u8 = 5;
const SHORT_STEP: u8 = 6;
pub const SET_CLOCK: u8 = 7;

pub enum Event<'a> {
    /// The recorder was running at this time.
    Clock(Time),
    /// Bytes on the line, whatever they were.
    Bytes {
        time: Time,
        direction: Direction,
        count: usize,
    },
    Frame(Frame<'a>),
    HangUp(Time),
}

/// Takes a file in pieces of any size, so that it can follow one that is being written.
#[derive(Default)]
pub struct RecordParser {
    /// The start of a record, which is at most 65,538 bytes long.
    unfinished: Vec<u8>,
    clock: Time,
    deframers: [Deframer; 2],
    /// Bytes that began no known record.
    pub skipped: u64,
}

impl RecordParser {
    pub fn feed(&mut self, bytes: &[u8], emit: &mut dyn FnMut(Event<'_>)) {
        let mut buffer = std::mem::take(&mut self.unfinished);
        buffer.extend_from_slice(bytes);
        let mut used = 0;
        while let Some(length) = self.record(&buffer[used..], emit) {
            used += length;
        }
        buffer.drain(..used);
        self.unfinished = buffer;
    }

    pub fn drop_unfinished(&mut self) {
        self.unfinished.clear();
    }

    pub fn is_inside_record(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Takes the first record if it is all there, and returns its length.
    fn record(&mut self, bytes: &[u8], emit: &mut dyn FnMut(Event<'_>)) -> Option<usize> {
        let (&kind, body) = bytes.split_first()?;
        let word = || body.first_chunk().copied().map(u32::from_be_bytes);
        let direction = if matches!(kind, SENT | END_OF_SENT) { Direction::Sent } else { Direction::Received };
        let (time, deframer) = (self.clock, &mut self.deframers[direction as usize]);
        let (clock, length) = match kind {
            SENT | RECEIVED => {
                let count = usize::from(be16(body)?);
                let data = body.get(2..2 + count)?;
                emit(Event::Bytes { time, direction, count });
                deframer.feed(data, time, direction, |frame| emit(Event::Frame(frame)));
                return Some(3 + count);
            }
            END_OF_SENT | END_OF_RECEIVED => {
                deframer.reset();
                emit(Event::HangUp(time));
                return Some(1);
            }
            LONG_STEP => (time.plus(f64::from(word()?) / 10.0), 5),
            SHORT_STEP => (time.plus(f64::from(*body.first()?) / 10.0), 2),
            SET_CLOCK => (Time::from_seconds(word()?), 5),
            _ => {
                self.skipped += 1;
                return Some(1);
            }
        };
        self.clock = clock;
        emit(Event::Clock(clock));
        Some(length)
    }
}
