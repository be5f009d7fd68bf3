//! The rate at which a link delivers, by the receiver's clock, so that the way back does not distort it.

use std::collections::VecDeque;

use super::Acked;
use super::units::{Rate, Seconds};
use crate::Time;

/// Enough marks to place the start of a reading finely, and to look back four times as far.
const MARKS_PER_SPAN: f64 = 64.0;
const MAX_MARKS: usize = 256;
/// Packets sent in one burst count as having taken this long, so that their rate is finite.
const INSTANT: Seconds = Seconds(1e-6);
/// The most of a stretch that counts as lost. Losses are noticed late, and may belong to the stretch before.
const MOST_LOST: f64 = 0.9;

#[derive(Clone, Copy)]
struct Mark {
    sent_at: Time,
    one_way: f64,
    sent_total: u64,
    lost_total: u64,
    idle_marks: u32,
}

impl Mark {
    fn arrived(&self) -> Seconds {
        Seconds(self.sent_at.seconds() + self.one_way)
    }
}

/// A stretch of a link's recent past.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reading {
    bytes: f64,
    lost: f64,
    /// How long it took to send, and to arrive.
    pub sending: Seconds,
    pub arriving: Seconds,
    /// The sender ran out of data at some point.
    pub app_limited: bool,
}

impl Reading {
    pub fn sent(&self) -> Rate {
        self.bytes / self.sending.max(INSTANT)
    }

    /// Counts up to a share `tolerated` of lost bytes as delivered, since random loss uses capacity too.
    pub fn delivered(&self, tolerated: f64) -> Rate {
        (self.bytes - (self.lost - tolerated * self.bytes).clamp(0.0, MOST_LOST * self.bytes)) / self.arriving
    }
}

#[derive(Default)]
pub(super) struct Meter {
    marks: VecDeque<Mark>,
    latest: Option<Mark>,
}

impl Meter {
    /// `span` is the longest stretch that will be read.
    pub fn add(&mut self, acked: &Acked, span: Seconds) {
        let &Acked { sent_at, one_way, sent_total, lost_total, idle_marks, .. } = acked;
        if self.latest.is_some_and(|latest| latest.sent_total >= sent_total) {
            return;
        }
        let mark = Mark { sent_at, one_way, sent_total, lost_total, idle_marks };
        self.latest = Some(mark);
        if self.marks.back().is_none_or(|last| mark.arrived() - last.arrived() >= span / MARKS_PER_SPAN) {
            if self.marks.len() == MAX_MARKS {
                self.marks.pop_front();
            }
            self.marks.push_back(mark);
        }
    }

    /// The last `span` of arrivals, or less down to `least` if it would reach back to packets sent before `since`.
    /// It is lengthened to hold `bytes`.
    pub fn read(&self, span: Seconds, least: Seconds, bytes: f64, since: Time) -> Option<Reading> {
        let latest = self.latest?;
        let enough = |mark: &Mark, span| {
            latest.arrived() - mark.arrived() >= span && (latest.sent_total - mark.sent_total) as f64 >= bytes
        };
        let first_allowed = self.marks.partition_point(|mark| mark.sent_at < since);
        let wanted = self.marks.partition_point(|mark| enough(mark, span)).saturating_sub(1);
        let from = self.marks.get(wanted.max(first_allowed)).filter(|mark| enough(mark, least))?;
        Some(Reading {
            bytes: (latest.sent_total - from.sent_total) as f64,
            lost: latest.lost_total.saturating_sub(from.lost_total) as f64,
            sending: Seconds::between(from.sent_at, latest.sent_at),
            arriving: latest.arrived() - from.arrived(),
            app_limited: latest.idle_marks != from.idle_marks,
        })
    }
}
