//! The sending half of a datagram flow: a short queue that drops its oldest.

use std::collections::VecDeque;

use super::chunks::Pool;
use super::held;
use crate::wire::{DatagramHead, Writer};
use crate::{FlowId, Time};

/// The room that a frame has.
#[derive(Clone, Copy)]
pub(crate) struct Space {
    pub room: usize,
    /// The room that an empty packet would have.
    pub most: usize,
    pub may_end_packet: bool,
}

#[derive(Default)]
pub(crate) struct Outbox {
    queue: VecDeque<(Time, Vec<u8>)>,
    /// How much of the first datagram has gone out as fragments.
    started: usize,
    number: u64,
    /// Memory held by the queue.
    pub held: u64,
    /// What waits, counting a byte more for each datagram so that an empty one counts.
    pub waiting: u64,
    pub sent: u64,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn oldest(&self) -> Option<Time> {
        self.unstarted().map(|at| self.queue[at].0)
    }

    pub fn push(&mut self, now: Time, message: Vec<u8>) {
        self.held += held(&message);
        self.waiting += message.len() as u64 + 1;
        self.queue.push_back((now, message));
    }

    fn unstarted(&self) -> Option<usize> {
        Some(usize::from(self.started > 0)).filter(|&at| at < self.queue.len())
    }

    /// Drops the oldest datagram of which nothing has been sent.
    pub fn drop_oldest(&mut self, pool: &mut Pool) -> bool {
        self.unstarted().map(|at| self.remove(pool, at)).is_some()
    }

    fn remove(&mut self, pool: &mut Pool, at: usize) {
        if let Some((_, message)) = self.queue.remove(at) {
            self.held -= held(&message);
            self.waiting -= message.len() as u64 + 1;
            pool.keep_message(message);
        }
    }

    /// Writes the next datagram, or a piece of one that no packet would hold. Returns the bytes of it written.
    pub fn emit(
        &mut self,
        pool: &mut Pool,
        flow: FlowId,
        writer: &mut Writer,
        space: Space,
        ordered: bool,
    ) -> Option<usize> {
        let (_, message) = self.queue.front()?;
        let rest = &message[self.started..];
        let whole = DatagramHead { flow, number: self.number, ordered, fragment: None };
        let piece = DatagramHead { fragment: Some((self.started, message.len())), ..whole };
        let mut write = |head: DatagramHead| head.write(writer, space.room, rest.len(), space.may_end_packet);
        let len = match self.started {
            0 => write(whole).or_else(|| (whole.size(rest.len()) > space.most).then(|| write(piece))?),
            _ => write(piece),
        }?;
        writer.bytes(&rest[..len]);
        self.sent += len as u64;
        self.started += len;
        if self.started == message.len() {
            // Numbers are given as datagrams leave, so that a drop here makes no gap to wait for.
            (self.started, self.number) = (0, self.number + 1);
            self.remove(pool, 0);
        }
        Some(len)
    }
}
