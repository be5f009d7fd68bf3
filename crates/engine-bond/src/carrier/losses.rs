//! Packets that the carriers' own sockets lost.
//!
//! Sockets come and go, and all belong to the data path's one thread, so the tally is that thread's.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// Packets that the kernel refused to send. The protocol takes them for lost, and sends their data again.
    pub unsent: u64,
    /// The size of a buffer that overflowed, and that the system had kept smaller than was asked.
    pub small_buffer: Option<usize>,
}

thread_local! {
    static TALLY: Cell<Losses> = Cell::default();
}

impl Losses {
    /// Those since the last call.
    pub fn take() -> Self {
        TALLY.take()
    }

    pub(super) fn count_unsent(packets: &[u8], segment: usize) {
        let tally = TALLY.get();
        TALLY.set(Self { unsent: tally.unsent + packets.len().div_ceil(segment.max(1)) as u64, ..tally });
    }

    pub(super) fn blame_small_buffer(bytes: usize) {
        TALLY.set(Self { small_buffer: Some(bytes), ..TALLY.get() });
    }
}
