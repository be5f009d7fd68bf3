//! One direction of an ordinary TCP connection: NewReno (RFC 6582) with the timer of RFC 6298 and Linux's limits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// An MTU of 1,500 bytes, less [`HEADERS`].
const SEGMENT: u64 = 1448;
/// IP and TCP, with timestamps.
pub(super) const HEADERS: usize = 52;
/// Chosen to give the timeout of just under 20 s that the blackout in the report's Figure 10 implies.
const RECEIVE_WINDOW: u64 = 14 * SEGMENT;
const FIRST_TIMEOUT: f64 = 3.0;
const LONGEST_TIMEOUT: f64 = 120.0;
const LEAST_MARGIN: f64 = 0.2;
/// What Linux's 15 retries come to.
const RETRANSMISSION_LIMIT: Duration = Duration::from_secs(924);

pub(super) struct Sender {
    pub written: u64,
    acked: u64,
    next: u64,
    highest: u64,
    window: u64,
    threshold: u64,
    duplicates: u32,
    /// Losses below this offset are being repaired.
    recover: u64,
    fast_recovery: bool,
    repair: bool,
    /// When the timer first ran out, and the window and threshold before, in case nothing was lost (RFC 3522).
    undo: Option<(Duration, u64, u64)>,
    /// Smoothed, and its variation.
    rtt: Option<(f64, f64)>,
    timeout: f64,
    pub deadline: Option<Duration>,
    waiting_since: Duration,
}

impl Sender {
    pub fn new() -> Sender {
        Sender {
            written: 0,
            acked: 0,
            next: 0,
            highest: 0,
            window: 10 * SEGMENT,
            threshold: RECEIVE_WINDOW,
            duplicates: 0,
            recover: 0,
            fast_recovery: false,
            repair: false,
            undo: None,
            rtt: None,
            timeout: FIRST_TIMEOUT,
            deadline: None,
            waiting_since: Duration::ZERO,
        }
    }

    pub fn poll_segment(&mut self, now: Duration) -> Option<Range<u64>> {
        if std::mem::take(&mut self.repair) {
            return Some(self.acked..self.highest.min(self.acked + SEGMENT));
        }
        let segment = self.next..self.written.min(self.next + SEGMENT);
        if segment.is_empty() || segment.end > self.acked + self.window.min(RECEIVE_WINDOW) {
            return None;
        }
        if self.deadline.is_none() {
            self.restart_timer(now);
        }
        (self.next, self.highest) = (segment.end, self.highest.max(segment.end));
        Some(segment)
    }

    fn restart_timer(&mut self, now: Duration) {
        (self.waiting_since, self.deadline) = (now, Some(now + Duration::from_secs_f64(self.timeout)));
    }

    /// `echo` is when the segment that caused the acknowledgement was sent.
    pub fn on_ack(&mut self, now: Duration, offset: u64, echo: Duration) {
        if offset <= self.acked {
            self.duplicates += u32::from(self.acked < self.highest);
            if self.duplicates == 3 && self.acked >= self.recover {
                self.halve();
                (self.window, self.fast_recovery, self.repair) = (self.threshold, true, true);
            }
            return;
        }
        self.measure((now - echo).as_secs_f64());
        if let Some((_, window, threshold)) = self.undo.take().filter(|&(at, ..)| echo < at) {
            (self.window, self.threshold, self.next, self.recover) = (window, threshold, self.highest, offset);
        }
        self.fast_recovery &= offset < self.recover;
        self.repair = self.fast_recovery;
        self.window += if self.window < self.threshold { SEGMENT } else { SEGMENT * SEGMENT / self.window };
        (self.acked, self.next, self.duplicates, self.deadline) = (offset, self.next.max(offset), 0, None);
        if self.acked < self.highest {
            self.restart_timer(now);
        }
    }

    fn measure(&mut self, sample: f64) {
        let (smoothed, variation) = self.rtt.map_or((sample, sample / 2.0), |(smoothed, variation)| {
            (smoothed + (sample - smoothed) / 8.0, variation + ((sample - smoothed).abs() - variation) / 4.0)
        });
        self.rtt = Some((smoothed, variation));
        self.timeout = (smoothed + (4.0 * variation).max(LEAST_MARGIN)).min(LONGEST_TIMEOUT);
    }

    fn halve(&mut self) {
        (self.threshold, self.recover) = (((self.highest - self.acked) / 2).max(2 * SEGMENT), self.highest);
    }

    /// Returns false once the connection is given up.
    pub fn handle_timeout(&mut self, now: Duration) -> bool {
        if self.deadline.is_none_or(|deadline| deadline > now) {
            return true;
        }
        self.undo.get_or_insert((now, self.window, self.threshold));
        self.fast_recovery = false;
        self.halve();
        (self.window, self.next, self.timeout) = (SEGMENT, self.acked, (2.0 * self.timeout).min(LONGEST_TIMEOUT));
        self.deadline = Some(now + Duration::from_secs_f64(self.timeout));
        now - self.waiting_since < RETRANSMISSION_LIMIT
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    pub in_order: u64,
    /// The ends of early segments, by their starts. The sender's window bounds it.
    early: BTreeMap<u64, u64>,
}

impl Receiver {
    pub fn insert(&mut self, segment: Range<u64>) {
        let end = self.early.entry(segment.start).or_default();
        *end = segment.end.max(*end);
        while let Some(first) = self.early.first_entry().filter(|first| *first.key() <= self.in_order) {
            self.in_order = self.in_order.max(first.remove());
        }
    }
}
