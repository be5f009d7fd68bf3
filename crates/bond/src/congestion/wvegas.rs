//! Weighted Vegas (draft-xu-mptcp-congestion-control-05): the links share a fixed backlog in proportion to their rates.

use super::window::{MIN_WINDOW, Window, sends_by_window};
use super::{Acked, Controller, Lost, Sibling};
use crate::Time;
use crate::rtt::Rtt;

/// Packets kept queued: on all links together, and at least on each. The draft leaves both open; these are Linux's.
const TOTAL_ALPHA: f64 = 10.0;
const MIN_ALPHA: f64 = 2.0;
/// Slow start ends once this many packets are queued.
const GAMMA: f64 = 1.0;

/// A round ends when a packet sent during it is acknowledged.
#[derive(Default)]
struct Round {
    began: Time,
    rtt_sum: f64,
    samples: u32,
    used: bool,
}

pub(super) struct Wvegas {
    window: Window,
    round: Round,
    base_rtt: f64,
    /// This link's share of the backlog.
    alpha: f64,
    settled_rate: f64,
    /// The least queueing delay at which the link has held its share since it last backed off.
    least_delay: f64,
}

impl Wvegas {
    pub fn new(packet: f64) -> Wvegas {
        Wvegas {
            window: Window::new(packet),
            round: Round::default(),
            base_rtt: f64::INFINITY,
            alpha: MIN_ALPHA,
            settled_rate: 0.0,
            least_delay: f64::INFINITY,
        }
    }

    /// `rtt` is the round's mean.
    fn end_round(&mut self, now: Time, rtt: f64, siblings: &[Sibling]) {
        let (size, delay) = (self.window.size, rtt - self.base_rtt);
        let queued = size * delay / rtt;
        if self.window.in_slow_start() {
            if queued > GAMMA {
                // Shedding the overshoot one packet a round would take minutes on a long path.
                self.window.reduce_to(now, (size - queued + 1.0).min(size - 1.0).max(MIN_WINDOW));
            }
            return;
        }
        if queued >= self.alpha {
            self.settled_rate = self.window.bytes() / rtt;
            let total = self.settled_rate + siblings.iter().map(|other| other.settled_rate).sum::<f64>();
            self.alpha = (TOTAL_ALPHA * self.settled_rate / total).max(MIN_ALPHA);
        }
        let mut size = size + if queued < self.alpha { 1.0 } else { -1.0 };
        // Counting the rounds in which the queue is still being built would make every climb end in a back-off.
        if queued >= self.alpha {
            self.least_delay = self.least_delay.min(delay);
        }
        if delay >= 2.0 * self.least_delay {
            // Drains the queue, so that every flow in it can see the true base.
            (size, self.least_delay) = (size * 0.5 * self.base_rtt / rtt, f64::INFINITY);
        }
        self.window.size = size.max(MIN_WINDOW);
        self.window.threshold = self.window.threshold.min(self.window.size);
    }

    fn halve(&mut self, now: Time) {
        self.window.reduce_to(now, (self.window.size / 2.0).max(MIN_WINDOW));
        (self.settled_rate, self.least_delay) = (0.0, f64::INFINITY);
        self.round = Round { began: now, ..Round::default() };
    }
}

impl Controller for Wvegas {
    fn on_ack(&mut self, acked: &Acked, siblings: &[Sibling]) {
        self.window.packet = acked.packet;
        self.base_rtt = self.base_rtt.min(acked.rtt.latest);
        if self.window.predates(acked.sent_at) {
            return;
        }
        let used = self.window.is_used(acked);
        self.round.used |= used;
        self.round.rtt_sum += acked.rtt.latest;
        self.round.samples += 1;
        if acked.sent_at >= self.round.began {
            // With a few stray packets in flight, their delay says nothing about the window.
            if self.round.used {
                self.end_round(acked.now, self.round.rtt_sum / f64::from(self.round.samples), siblings);
            }
            self.round = Round { began: acked.now, ..Round::default() };
        }
        if used {
            self.window.slow_start(acked.bytes);
        }
    }

    fn on_loss(&mut self, lost: &Lost, _: &[Sibling]) {
        if !self.window.predates(lost.sent_at) {
            self.halve(lost.now);
        }
    }

    fn on_return(&mut self, now: Time, _: f64, dropped: bool) {
        if dropped {
            self.halve(now);
            self.window.restart();
            // The link may have come back by another route.
            self.base_rtt = f64::INFINITY;
        }
    }

    fn sibling(&self, rtt: &Rtt) -> Option<Sibling> {
        let (window, settled_rate) = (self.window.bytes(), self.settled_rate);
        Some(Sibling { window, rtt: rtt.smoothed, settled_rate, ..Sibling::default() })
    }

    sends_by_window!();
}

#[cfg(test)]
mod tests {
    use super::super::fixture::*;
    use super::*;

    /// In congestion avoidance, on a path of 100 ms.
    fn avoiding(size: f64) -> Wvegas {
        let mut wvegas = Wvegas { base_rtt: 0.1, ..Wvegas::new(PACKET) };
        wvegas.window.reduce_to(Time::ZERO, size);
        wvegas
    }

    /// The window after one more round.
    fn round(wvegas: &mut Wvegas, rtt: f64, others_rate: f64) -> f64 {
        let other = Sibling { settled_rate: others_rate * PACKET, ..Sibling::default() };
        wvegas.on_ack(&acked(wvegas.round.began.seconds() + 1.0, rtt, 1.0), &[other]);
        wvegas.window.size
    }

    #[test]
    fn alone_it_steers_towards_ten_queued_packets() {
        // 100 * 5 / 105 = 4.8 packets are queued, and 100 * 25 / 125 = 20.
        assert_eq!(round(&mut avoiding(100.0), 0.105, 0.0), 101.0);
        assert_eq!(round(&mut avoiding(100.0), 0.125, 0.0), 99.0);
    }

    #[test]
    fn the_backlog_is_shared_by_rate_with_two_packets_at_least() {
        // It sends 800 packets a second.
        for (others_rate, alpha) in [(0.0, 10.0), (800.0, 5.0), (1200.0, 4.0), (80_000.0, 2.0)] {
            let mut wvegas = avoiding(100.0);
            round(&mut wvegas, 0.125, others_rate);
            assert_near(wvegas.alpha, alpha, 1e-9);
        }
    }

    #[test]
    fn it_backs_off_when_the_queueing_delay_doubles() {
        let mut wvegas = avoiding(102.0);
        assert_eq!([round(&mut wvegas, 0.101, 0.0), round(&mut wvegas, 0.112, 0.0)], [103.0, 102.0]);
        assert_near(round(&mut wvegas, 0.125, 0.0), 101.0 * 0.5 * 0.8, 1e-9);
        assert!(!wvegas.window.in_slow_start());
    }

    #[test]
    fn slow_start_ends_at_the_first_queue() {
        let mut wvegas = Wvegas::new(PACKET);
        wvegas.on_ack(&acked(1.0, 0.1, 30.0), &[]);
        assert_eq!(wvegas.window.size, 40.0);
        assert_near(round(&mut wvegas, 0.125, 0.0), 33.0, 1e-9);
        assert!(!wvegas.window.in_slow_start());
    }

    #[test]
    fn a_loss_halves_the_window_and_gives_up_its_weight() {
        let mut wvegas = avoiding(101.0);
        round(&mut wvegas, 0.125, 0.0);
        wvegas.on_loss(&lost(2.0, 0.1), &[]);
        assert_eq!((wvegas.window.size, wvegas.settled_rate), (50.0, 0.0));
    }
}
