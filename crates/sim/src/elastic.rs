//! A CUBIC download inside a datagram flow, as in HTTP/3 or a VPN. It takes loss, reordering and ECN marks for
//! congestion. It resends nothing, since only its rate is of interest.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use bond::TrafficClass;

/// CUBIC's constants (RFC 9438).
const BETA: f64 = 0.7;
const GROWTH: f64 = 0.4;
const INITIAL_WINDOW: f64 = 10.0;
/// A packet that this many later ones have overtaken is lost (RFC 9002).
const REORDERING: u64 = 3;
/// HyStart judges a round by this many samples, once the window is twice as large (RFC 9406).
const HYSTART_SAMPLES: u32 = 8;
/// An acknowledgement's length, with the headers of a VPN.
const ACK_LEN: usize = 100;

/// Real senders differ in ways that decide how they fare on a bond.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// Linux's TCP in a VPN. It is not paced, its packets are too large to cross whole, and HyStart ends its slow
    /// start early. Until its first loss it grows by at least 5% a round trip.
    Vpn,
    /// A paced QUIC with HyStart. Like BBR, it keeps its window within a multiple of the least round trip.
    Quic,
    /// A paced QUIC that stays in slow start until it is told to slow down, and takes ECN marks.
    PlainQuic,
}

impl Sender {
    pub(crate) fn class(self) -> TrafficClass {
        TrafficClass(if self == Sender::PlainQuic { 0b10 } else { 0 })
    }

    /// A packet's length, and how much of that is the download.
    pub(crate) fn sizes(self) -> (usize, u64) {
        if self == Sender::Vpn { (1460, 1356) } else { (1400, 1360) }
    }
}

#[derive(Clone, Copy)]
struct Sent {
    at: f64,
    /// How many packets had been acknowledged by then.
    delivered: u64,
}

pub(crate) struct Source {
    kind: Sender,
    /// The download has been asked for.
    asked: bool,
    window: f64,
    threshold: f64,
    /// The window at the last congestion event, and when growth began after it.
    plateau: Option<f64>,
    epoch: Option<(f64, f64)>,
    /// Packets from `acked` on.
    flight: VecDeque<Sent>,
    acked: u64,
    recovery_ends: u64,
    signals: u64,
    pub slowdowns: u64,
    rtt: f64,
    least_rtt: f64,
    best_rate: f64,
    /// HyStart's round: its last packet, its samples, its least round trip and that of the round before.
    round: (u64, u32, f64, f64),
    next_send: f64,
    last_heard: f64,
}

impl Source {
    pub fn new(kind: Sender) -> Source {
        Source {
            kind,
            asked: false,
            window: INITIAL_WINDOW,
            threshold: f64::INFINITY,
            plateau: None,
            epoch: None,
            flight: VecDeque::new(),
            acked: 0,
            recovery_ends: 0,
            signals: 0,
            slowdowns: 0,
            rtt: 0.0,
            least_rtt: f64::INFINITY,
            best_rate: 0.0,
            round: (0, 0, f64::INFINITY, f64::INFINITY),
            next_send: 0.0,
            last_heard: 0.0,
        }
    }

    fn next_number(&self) -> u64 {
        self.acked + self.flight.len() as u64
    }

    /// The number of a packet to send now.
    pub fn poll(&mut self, now: Duration) -> Option<u64> {
        let now = now.as_secs_f64();
        if !self.asked {
            return None;
        }
        let probes = now > self.last_heard + 1.0 + 2.0 * self.rtt;
        if !probes && (self.flight.len() as f64 >= self.window || now < self.next_send) {
            return None;
        }
        if probes {
            self.last_heard = now;
        }
        if self.kind != Sender::Vpn {
            self.next_send = self.next_send.max(now - 0.002) + self.rtt / self.window / 1.25;
        }
        self.flight.push_back(Sent { at: now, delivered: self.acked });
        Some(self.next_number() - 1)
    }

    /// Returns the newest packet acknowledged and its round trip, if it is news.
    pub fn on_ack(&mut self, now: Duration, ack: &[u8]) -> Option<(u64, Duration)> {
        let word = |at: usize| u64::from_be_bytes(ack[at..at + 8].try_into().expect("eight bytes"));
        let (now, end, signals) = (now.as_secs_f64(), word(0), word(8));
        self.asked = true;
        let count = end.checked_sub(self.acked)?;
        let newest = self.flight.drain(..count as usize).next_back()?;
        let sample = now - newest.at;
        (self.acked, self.last_heard, self.least_rtt) = (end, now, self.least_rtt.min(sample));
        self.rtt = if self.rtt == 0.0 { sample } else { self.rtt + (sample - self.rtt) / 8.0 };
        self.best_rate = self.best_rate.max((end - newest.delivered) as f64 / sample);

        let congested = signals > std::mem::replace(&mut self.signals, signals);
        if end <= self.recovery_ends {
        } else if congested {
            // Fast convergence gives up more if the last plateau was not regained.
            let shrank = self.plateau.is_some_and(|plateau| self.window < plateau);
            self.plateau = Some(self.window * if shrank { (1.0 + BETA) / 2.0 } else { 1.0 });
            self.window = (self.window * BETA).max(2.0);
            (self.threshold, self.epoch, self.recovery_ends) = (self.window, None, self.next_number());
            self.slowdowns += 1;
        } else if self.kind != Sender::Quic || self.window < 2.89 * (self.best_rate * self.least_rtt).max(10.0) {
            self.grow(now, count as f64, sample);
        }
        Some((end - 1, Duration::from_secs_f64(sample)))
    }

    fn grow(&mut self, now: f64, acked: f64, sample: f64) {
        if self.window < self.threshold {
            self.window += acked;
            return self.hystart(sample);
        }
        let plateau = self.plateau.unwrap_or(self.threshold);
        let (began, from) = *self.epoch.get_or_insert((now, self.window));
        let time = now - began + self.least_rtt - ((plateau - from).max(0.0) / GROWTH).cbrt();
        let reno = from + 3.0 * (1.0 - BETA) / (1.0 + BETA) * (now - began) / self.rtt;
        let target = (plateau + GROWTH * time.powi(3)).max(reno);
        let least = if self.kind == Sender::Vpn && self.plateau.is_none() { 0.05 } else { 0.0 };
        self.window += acked * (target / self.window - 1.0).clamp(least, 0.5);
    }

    fn hystart(&mut self, sample: f64) {
        if self.acked > self.round.0 {
            self.round = (self.next_number(), 0, f64::INFINITY, self.round.2);
        }
        let (_, samples, least, before) = &mut self.round;
        (*samples, *least) = (*samples + 1, least.min(sample));
        let base = if self.kind == Sender::Vpn { self.least_rtt } else { *before };
        let judged = *samples >= HYSTART_SAMPLES && self.window >= 2.0 * f64::from(HYSTART_SAMPLES);
        if self.kind != Sender::PlainQuic && judged && *least >= base + (base / 8.0).clamp(0.004, 0.016) {
            self.threshold = self.window;
        }
    }
}

pub(crate) struct Sink {
    end: u64,
    missing: BTreeSet<u64>,
    /// Packets lost, overtaken or marked so far.
    signals: u64,
    unanswered: u32,
}

impl Default for Sink {
    /// Its first acknowledgement stands for the request.
    fn default() -> Sink {
        Sink { end: 0, missing: BTreeSet::new(), signals: 0, unanswered: 1 }
    }
}

impl Sink {
    pub fn on_packet(&mut self, number: u64, marked: bool) {
        assert!(number >= self.end || self.missing.remove(&number) || number + REORDERING < self.end, "a duplicate");
        self.missing.extend(self.end..number);
        self.end = self.end.max(number + 1);
        let recent = self.missing.split_off(&self.end.saturating_sub(REORDERING));
        self.signals += std::mem::replace(&mut self.missing, recent).len() as u64 + u64::from(marked);
        self.unanswered += 1;
    }

    /// An acknowledgement, if at least `packets` wait for one.
    pub fn poll(&mut self, packets: u32) -> Option<[u8; ACK_LEN]> {
        (self.unanswered >= packets).then(|| {
            let mut ack = [0; ACK_LEN];
            ack[..16].copy_from_slice([self.end, self.signals].map(u64::to_be_bytes).as_flattened());
            self.unanswered = 0;
            ack
        })
    }
}
