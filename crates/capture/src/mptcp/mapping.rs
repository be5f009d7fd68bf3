//! Placing a subflow's payload in the connection's data sequence.
//!
//! A mapping may cover many segments, and may come on any of them, so payload waits here until its mapping is seen.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Time;

const MAX_MAPPINGS: usize = 32;
const MAX_WAITING: usize = 128;

/// A segment's payload.
#[derive(Clone, Copy)]
pub struct Payload {
    pub time: Time,
    pub sequence: u32,
    /// `sequence` unwrapped, and counted from the subflow's first.
    pub position: i64,
    pub length: u32,
    /// How much of it the capture had not yet seen on this subflow.
    pub new_bytes: u64,
    pub retransmitted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    /// Relative to the subflow's initial sequence number.
    pub subflow_sequence: u32,
    pub length: u32,
    pub position: i64,
}

#[derive(Default)]
pub struct Mappings {
    initial_sequence: Option<u32>,
    /// Until that is known: the highest value that the segments so far allow, and where the last one ended.
    guess: Option<(u32, u32)>,
    recent: VecDeque<Placement>,
    waiting: VecDeque<Payload>,
    /// Data position less subflow position. After fallback it no longer changes.
    pub shift: i64,
}

impl Mappings {
    pub fn set_initial_sequence(&mut self, number: u32) {
        self.initial_sequence.get_or_insert(number);
    }

    /// Takes a mapping that came on a segment with this sequence number and payload.
    pub fn add(&mut self, placement: Placement, sequence: u32, payload_bytes: u32) {
        if self.initial_sequence.is_none() && payload_bytes > 0 {
            self.infer_initial_sequence(placement, sequence, payload_bytes);
        }
        if self.recent.back() != Some(&placement) {
            if self.recent.len() == MAX_MAPPINGS {
                self.recent.pop_front();
            }
            self.recent.push_back(placement);
        }
    }

    /// Mappings count from a SYN that the capture missed, so look for a segment that starts its mapping.
    fn infer_initial_sequence(&mut self, placement: Placement, sequence: u32, payload_bytes: u32) {
        let implied = sequence.wrapping_sub(placement.subflow_sequence);
        let follows_last = self.guess.is_some_and(|(_, end)| end == sequence)
            && self
                .recent
                .back()
                .is_some_and(|last| last.subflow_sequence.wrapping_add(last.length) == placement.subflow_sequence);
        let lowest =
            self.guess.map(|(best, _)| best).filter(|best| implied.wrapping_sub(*best) as i32 > 0).unwrap_or(implied);
        self.guess = Some((lowest, sequence.wrapping_add(payload_bytes)));
        if payload_bytes == placement.length || follows_last || self.waiting.len() == MAX_WAITING {
            self.initial_sequence = Some(lowest);
        }
    }

    pub fn hold(&mut self, payload: Payload) {
        if self.waiting.len() == MAX_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(payload);
    }

    /// Payload that was held and can now be placed.
    pub fn release(&mut self) -> Option<(Payload, Vec<Range<i64>>)> {
        let (index, pieces) =
            self.waiting.iter().enumerate().find_map(|(index, held)| Some((index, self.locate(held)?)))?;
        Some((self.waiting.remove(index)?, pieces))
    }

    /// The data positions of a segment's payload, if mappings cover all of it.
    pub fn locate(&self, payload: &Payload) -> Option<Vec<Range<i64>>> {
        let mut next = payload.sequence.wrapping_sub(self.initial_sequence?);
        let mut remaining = payload.length;
        let mut pieces = Vec::new();
        while remaining > 0 {
            let offset_in = |placement: &Placement| next.wrapping_sub(placement.subflow_sequence);
            let placement = self.recent.iter().rev().find(|placement| offset_in(placement) < placement.length)?;
            let start = placement.position + i64::from(offset_in(placement));
            let length = remaining.min(placement.length - offset_in(placement));
            pieces.push(start..start + i64::from(length));
            next = next.wrapping_add(length);
            remaining -= length;
        }
        Some(pieces)
    }
}
