//! The receiving half of a datagram flow: drops duplicates, joins fragments and restores order.

use std::collections::VecDeque;

use super::chunks::Pool;
use super::held;
use crate::Time;
use crate::ranges::RangeSet;
use crate::wire::DatagramHead;
use model::time::earliest;

/// How long a datagram of a spread flow waits for those before it, in seconds.
pub(crate) const HOLD: f64 = 0.045;
const MAX_HELD: usize = 8192;
const MAX_PARTIAL: usize = 32;
const MAX_FRAGMENT_GAPS: usize = 128;
/// How long a datagram waits for its next fragment.
const PARTIAL_SECONDS: f64 = 30.0;
const MAX_GAPS: usize = 256;

struct Partial {
    number: u64,
    expires: Time,
    message: Vec<u8>,
    have: RangeSet,
}

#[derive(Default)]
pub(crate) struct Inbox {
    seen: RangeSet,
    partial: VecDeque<Partial>,
    /// By number, each with the time at which it stops waiting.
    early: VecDeque<(u64, Time, Vec<u8>)>,
    ready: VecDeque<Vec<u8>>,
    next: u64,
    pub held: u64,
    pub received: u64,
}

impl Inbox {
    pub fn is_readable(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Makes sure that the frame can be inserted with no more than `most` held, at the cost of unfinished datagrams.
    pub fn make_room(&mut self, head: &DatagramHead, len: usize, most: u64) -> bool {
        let begun = head.fragment.is_some() && self.partial.iter().any(|partial| partial.number == head.number);
        if begun || self.seen.contains(head.number) {
            return true;
        }
        let size = head.fragment.map_or(len, |(_, total)| total) as u64;
        while self.held + size > most && self.take_partial(0).is_some() {}
        self.held + size <= most
    }

    pub fn insert(&mut self, now: Time, pool: &mut Pool, head: &DatagramHead, data: &[u8]) {
        if self.seen.contains(head.number) {
            return;
        }
        let whole = match head.fragment {
            None => Some(pool.message(data)),
            Some((offset, total)) => self.join(now, head.number, offset, total, data),
        };
        let Some(message) = whole else { return };
        self.seen.insert(head.number..head.number + 1);
        self.seen.fill_gaps_beyond(MAX_GAPS);
        self.held += held(&message);
        self.received += message.len() as u64;
        if head.number < self.next {
            self.ready.push_back(message);
            return;
        }
        let at = self.early.partition_point(|(number, ..)| *number < head.number);
        self.early.insert(at, (head.number, now.plus_seconds(HOLD), message));
        if !head.ordered {
            self.release(at + 1);
        }
        self.release_due(now);
    }

    fn join(&mut self, now: Time, number: u64, offset: usize, total: usize, data: &[u8]) -> Option<Vec<u8>> {
        let at = self.partial.iter().position(|partial| partial.number == number).unwrap_or_else(|| {
            if self.partial.len() == MAX_PARTIAL {
                self.take_partial(0);
            }
            let message = vec![0; total];
            self.held += held(&message);
            self.partial.push_back(Partial { number, expires: now, message, have: RangeSet::default() });
            self.partial.len() - 1
        });
        let partial = &mut self.partial[at];
        partial.expires = now.plus_seconds(PARTIAL_SECONDS);
        if partial.message.len() != total || partial.have.pieces() > MAX_FRAGMENT_GAPS {
            return None;
        }
        partial.message[offset..offset + data.len()].copy_from_slice(data);
        partial.have.insert(offset as u64..(offset + data.len()) as u64);
        (partial.have.total() == total as u64).then(|| self.take_partial(at))?
    }

    fn take_partial(&mut self, at: usize) -> Option<Vec<u8>> {
        let message = self.partial.remove(at)?.message;
        self.held -= held(&message);
        Some(message)
    }

    fn release(&mut self, count: usize) {
        for (number, _, message) in self.early.drain(..count) {
            self.next = number + 1;
            self.ready.push_back(message);
        }
    }

    pub fn release_due(&mut self, now: Time) {
        while let Some(&(number, due, _)) = self.early.front()
            && (number == self.next || due <= now || self.early.len() > MAX_HELD)
        {
            self.release(1);
        }
        while let Some(at) = self.partial.iter().position(|partial| partial.expires <= now) {
            self.take_partial(at);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        let partial = self.partial.iter().map(|partial| partial.expires).min();
        earliest(self.early.front().map(|&(_, due, _)| due), partial)
    }

    /// Copies the next datagram out, cut to the buffer's length.
    pub fn pop(&mut self, pool: &mut Pool, buffer: &mut [u8]) -> Option<usize> {
        let message = self.ready.pop_front()?;
        let len = message.len().min(buffer.len());
        buffer[..len].copy_from_slice(&message[..len]);
        self.held -= held(&message);
        pool.keep_message(message);
        Some(len)
    }
}
