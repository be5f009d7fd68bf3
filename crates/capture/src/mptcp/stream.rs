//! One direction of a connection's data, across all subflows.
//!
//! Data is addressed by position: its sequence number unwrapped and counted from the initial one, so that the first
//! byte is at 1. Where the key was not captured, the first number seen is put at 1.

use std::ops::Range;

use rangemap::RangeMap;

use super::options::DataNumber;
use super::ranges::{Ranges, length, unwrap};
use crate::Time;

/// A 64-bit number further than this from the last is corrupt, and only its low half is believed.
const MAX_JUMP: u64 = 1 << 38;
const MAX_POSITION: u64 = 1 << 60;
/// Runs of unacknowledged data whose first subflow is remembered.
const MAX_CARRIERS: usize = 16_384;
/// Runs remembered even once acknowledged, since a reinjection may cross the acknowledgement.
const CARRIERS_KEPT: usize = 128;

#[derive(Default)]
pub struct Stream {
    /// The sequence number at position 0.
    origin: Option<u64>,
    /// Whether the high half of `origin` is known.
    wide: bool,
    keyed: bool,
    /// The lowest and highest position that any option has named.
    named: Option<Range<i64>>,
    data_ack: Option<i64>,
    /// When data was last newly acknowledged.
    pub latest_delivery: Option<Time>,
    carriers: RangeMap<i64, usize>,
    /// Gaps in the captured data. They are the receiver's gaps only if the capture was made at the receiver.
    captured: Gaps,
    /// Gaps in the data that the subflows have acknowledged. These are valid for any capture, but less exact.
    arrived: Gaps,
}

impl Stream {
    pub fn set_initial_sequence(&mut self, number: u64) {
        if self.named.is_none() {
            (self.origin, self.wide, self.keyed) = (Some(number), true, true);
            (self.captured.next, self.arrived.next) = (Some(1), Some(1));
        }
    }

    pub fn locate(&mut self, number: DataNumber) -> i64 {
        let (value, wide) = match number {
            DataNumber::Short(value) => (value.into(), false),
            DataNumber::Long(value) => (value, true),
        };
        let origin = *self.origin.get_or_insert(value.wrapping_sub(1));
        let exact = value.wrapping_sub(origin) as i64;
        let believable = exact.abs_diff(self.highest()) < MAX_JUMP && exact.unsigned_abs() < MAX_POSITION;
        let position =
            if wide && self.wide && believable { exact } else { unwrap(value as u32, origin as u32, self.highest()) };
        if wide && !self.wide {
            (self.origin, self.wide) = (Some(value.wrapping_sub(position as u64)), true);
        }
        self.note_position(position);
        position
    }

    /// Widens the range of positions that the capture has mentioned.
    pub fn note_position(&mut self, position: i64) {
        let named = self.named.get_or_insert(position..position);
        *named = named.start.min(position)..named.end.max(position);
    }

    fn highest(&self) -> i64 {
        self.named.as_ref().map_or(1, |named| named.end)
    }

    /// The chance that a number from an unrelated connection would lie as near to this stream as `number` does.
    pub fn coincidence(&self, number: DataNumber) -> Option<f64> {
        let latest = self.origin?.wrapping_add(self.highest() as u64);
        let (distance, bits) = match number {
            DataNumber::Long(value) if self.wide => ((value.wrapping_sub(latest) as i64).unsigned_abs(), 64),
            DataNumber::Long(value) => (u64::from((value.wrapping_sub(latest) as i32).unsigned_abs()), 32),
            DataNumber::Short(value) => (u64::from((value.wrapping_sub(latest as u32) as i32).unsigned_abs()), 32),
        };
        // No window is this large, so the two are certainly unrelated.
        Some(if distance > 1 << 28 { f64::INFINITY } else { (2 * distance + 1) as f64 / 2f64.powi(bits) })
    }

    /// Takes data seen on a subflow, and returns how many of its bytes are new to the connection.
    pub fn carry(&mut self, data: Range<i64>, subflow: usize, now: Time) -> u64 {
        self.note_position(data.start);
        self.note_position(data.end);
        let new_bytes = self.captured.ranges.insert(data.clone());
        if new_bytes == length(&data) && self.carriers.len() < MAX_CARRIERS {
            self.carriers.insert(data.clone(), subflow);
        }
        self.captured.next.get_or_insert(data.start);
        self.captured.settle(now, None, |_| Some(subflow));
        new_bytes
    }

    /// The subflows that first carried any of `data`, if they are remembered, and how much.
    pub fn first_carriers<'a>(&'a self, data: &'a Range<i64>) -> impl Iterator<Item = (usize, u64)> + 'a {
        let overlap = |run: &Range<i64>| length(&(run.start.max(data.start)..run.end.min(data.end)));
        self.carriers.overlapping(data).map(move |(run, &subflow)| (subflow, overlap(run)))
    }

    pub fn arrive(&mut self, data: Range<i64>) {
        if self.arrived.next.is_some_and(|next| data.end > next) {
            self.arrived.ranges.insert(data);
        }
    }

    /// Call after [`Self::arrive`] has been told of all else that the same segment acknowledges.
    pub fn acknowledge(&mut self, data_ack: i64, now: Time) {
        let before = self.data_ack;
        self.data_ack = before.max(Some(data_ack));
        self.arrived.settle(now, self.data_ack, |position| self.carriers.get(&position).copied());
        if before >= Some(data_ack) {
            return;
        }
        // Data that is acknowledged without having been seen was missed by the capture, not by the receiver.
        self.captured.settle(now, self.data_ack, |_| None);
        self.arrived.ranges.forget_before(data_ack);
        if before < self.captured.ranges.end() {
            self.latest_delivery = Some(now);
        }
        while self.carriers.len() > CARRIERS_KEPT
            && let Some((oldest, _)) = self.carriers.first_range_value().filter(|(run, _)| run.end <= data_ack)
        {
            self.carriers.remove(oldest.clone());
        }
    }

    pub fn waiting(&self) -> &Waiting {
        let (captured, arrived) = (&self.captured.waiting, &self.arrived.waiting);
        if arrived.total() > captured.total() { arrived } else { captured }
    }

    /// The initial sequence number, or else the lowest seen, and the highest seen.
    pub fn sequence_numbers(&self) -> Option<(u64, u64)> {
        let named = self.named.clone().unwrap_or(1..1);
        let mask = if self.wide { u64::MAX } else { u32::MAX.into() };
        let number = |position: i64| Some(self.origin?.wrapping_add(position as u64) & mask);
        number(if self.keyed { 0 } else { named.start }).zip(number(named.end))
    }
}

#[derive(Default)]
pub struct Waiting {
    /// By the subflow whose data was awaited.
    by_subflow: Vec<f64>,
    pub longest: f64,
}

impl Waiting {
    pub fn total(&self) -> f64 {
        self.by_subflow.iter().fold(0.0, |sum, seconds| sum + seconds)
    }

    pub fn for_subflow(&self, subflow: usize) -> f64 {
        self.by_subflow.get(subflow).copied().unwrap_or(0.0)
    }
}

/// Times how long data lies beyond a gap.
#[derive(Default)]
struct Gaps {
    ranges: Ranges,
    /// Everything before this has come.
    next: Option<i64>,
    blocked_since: Option<Time>,
    waiting: Waiting,
}

impl Gaps {
    /// Moves on as far as the ranges and `floor` allow. `culprit` names the subflow that owed a position.
    fn settle(&mut self, now: Time, floor: Option<i64>, culprit: impl FnOnce(i64) -> Option<usize>) {
        let Some(from) = self.next.max(floor) else { return };
        let next = self.ranges.next_missing(from);
        if let Some(awaited) = self.next.replace(next).filter(|&awaited| awaited < next)
            && let Some(since) = self.blocked_since.take()
            && let Some(subflow) = culprit(awaited)
        {
            let (seconds, waiting) = (now.since(since).max(0.0), &mut self.waiting);
            waiting.by_subflow.resize(waiting.by_subflow.len().max(subflow + 1), 0.0);
            waiting.by_subflow[subflow] += seconds;
            waiting.longest = waiting.longest.max(seconds);
        }
        if self.ranges.end() > Some(next) {
            self.blocked_since.get_or_insert(now);
        }
    }
}
