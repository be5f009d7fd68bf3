//! What a flow carries.

use std::time::Duration;

use bond::FlowKind;

use crate::Direction;

/// The bytes in a line of chat.
pub(crate) const LINE: u64 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// The router sends `up` bytes and half-closes; the hub then sends `down` bytes and closes.
    Exchange { up: u64, down: u64 },
    /// A 60-byte line from the router at each interval, on one stream, echoed by the hub.
    Chat { every: Duration },
    /// Datagrams of at least 8 bytes, one way.
    Datagrams { direction: Direction, size: usize, every: Duration },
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

    pub(crate) fn kind(&self) -> FlowKind {
        if matches!(self, Traffic::Datagrams { .. }) { FlowKind::Datagram } else { FlowKind::Stream }
    }

    pub(crate) fn interval(&self) -> Option<Duration> {
        match *self {
            Traffic::Exchange { .. } => None,
            Traffic::Chat { every } | Traffic::Datagrams { every, .. } => Some(every),
        }
    }

    /// When a flow that began at `started` sends this message.
    pub(crate) fn sent_at(&self, started: Duration, message: u64) -> Duration {
        started + self.interval().unwrap_or_default() * message as u32
    }

    /// The direction in which progress is recorded.
    pub(crate) fn main_direction(&self) -> Direction {
        match *self {
            Traffic::Exchange { up, down } if up > down => Direction::Up,
            Traffic::Datagrams { direction, .. } => direction,
            _ => Direction::Down,
        }
    }
}
