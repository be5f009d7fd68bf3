//! What a flow carries.

use std::time::Duration;

use bond::FlowKind;

use crate::{Direction, Sender};

/// The bytes in a line of chat.
pub(crate) const LINE: u64 = 60;
/// The bytes in a datagram of video, and the time between frames.
pub(crate) const VIDEO_DATAGRAM: usize = 1200;
const FRAME: Duration = Duration::from_nanos(1_000_000_000 / 30);
/// How often an elastic sender looks at its pacer.
const PACER_TICK: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// The router sends `up` bytes and half-closes; the hub then sends `down` bytes and closes.
    Exchange { up: u64, down: u64 },
    /// A 60-byte line from the router at each interval, on one stream, echoed by the hub.
    Chat { every: Duration },
    /// Datagrams of at least 8 bytes, one way.
    Datagrams { direction: Direction, size: usize, every: Duration },
    /// Thirty frames a second, each a burst of `parts` datagrams. In a `call` as much comes back, unrecorded.
    Video { direction: Direction, parts: u64, call: bool },
    /// An endless download with a congestion controller of its own. Its record's messages are round trips.
    Elastic { direction: Direction, sender: Sender },
}

impl Traffic {
    pub const ENDLESS: u64 = 1 << 50;

    pub fn download(bytes: u64) -> Traffic {
        Traffic::Exchange { up: 32, down: bytes }
    }

    pub fn upload(bytes: u64) -> Traffic {
        Traffic::Exchange { up: bytes, down: 0 }
    }

    /// An endless transfer.
    pub fn bulk(direction: Direction) -> Traffic {
        match direction {
            Direction::Down => Traffic::download(Traffic::ENDLESS),
            Direction::Up => Traffic::upload(Traffic::ENDLESS),
        }
    }

    /// Video of about this many bits a second.
    pub fn video(direction: Direction, rate: f64, call: bool) -> Traffic {
        let parts = (rate * FRAME.as_secs_f64() / 8.0 / VIDEO_DATAGRAM as f64).round().max(1.0) as u64;
        Traffic::Video { direction, parts, call }
    }

    pub(crate) fn kind(&self) -> FlowKind {
        if matches!(self, Traffic::Exchange { .. } | Traffic::Chat { .. }) {
            FlowKind::Stream
        } else {
            FlowKind::Datagram
        }
    }

    pub(crate) fn interval(&self) -> Option<Duration> {
        match *self {
            Traffic::Exchange { .. } => None,
            Traffic::Chat { every } | Traffic::Datagrams { every, .. } => Some(every),
            Traffic::Video { .. } => Some(FRAME),
            Traffic::Elastic { .. } => Some(PACER_TICK),
        }
    }

    /// When a flow that began at `started` sends this message.
    pub(crate) fn sent_at(&self, started: Duration, message: u64) -> Duration {
        let together = if let Traffic::Video { parts, .. } = *self { parts } else { 1 };
        started + self.interval().unwrap_or_default() * (message / together) as u32
    }

    /// The length of each datagram, if it sends them on a schedule.
    pub(crate) fn datagram_size(&self) -> Option<usize> {
        match *self {
            Traffic::Datagrams { size, .. } => Some(size),
            Traffic::Video { .. } => Some(VIDEO_DATAGRAM),
            _ => None,
        }
    }

    /// The direction in which progress is recorded.
    pub(crate) fn main_direction(&self) -> Direction {
        match *self {
            Traffic::Exchange { up, down } if up > down => Direction::Up,
            Traffic::Datagrams { direction, .. }
            | Traffic::Video { direction, .. }
            | Traffic::Elastic { direction, .. } => direction,
            _ => Direction::Down,
        }
    }
}
