//! Reno with its windows coupled across links, so that all together take no more than one TCP flow would.
//!
//! LIA is RFC 6356, OLIA is draft-khalili-mptcp-congestion-control-05, and Balia is
//! draft-walid-mptcp-congestion-control-04.

use super::window::{MIN_WINDOW, Window, sends_by_window};
use super::{Acked, Controller, Lost, Sibling};
use crate::Time;
use crate::rtt::Rtt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Law {
    Lia,
    Olia,
    Balia,
}

/// One link among those that it is coupled with.
struct Paths<'a> {
    own: Sibling,
    others: &'a [Sibling],
}

fn rate(path: &Sibling) -> f64 {
    path.window / path.rtt
}

impl Paths<'_> {
    fn all(&self) -> impl Iterator<Item = &Sibling> {
        std::iter::once(&self.own).chain(self.others)
    }

    fn max(&self, of: impl Fn(&Sibling) -> f64) -> f64 {
        self.all().map(of).fold(0.0, f64::max)
    }

    /// OLIA's alpha, which moves window from the largest paths to the best ones that are not among them.
    fn olia_alpha(&self, packet: f64) -> f64 {
        // TCP's rate goes with sqrt(l) / rtt. The draft says so too, but then writes the square on the wrong term.
        let quality = |path: &Sibling| path.between_losses / path.rtt.powi(2);
        let packets = |path: &Sibling| (path.window / packet).floor();
        let (best, most) = (self.max(quality), self.max(packets));
        let largest = |path: &&Sibling| packets(path) == most;
        let collected = |path: &&Sibling| quality(path) == best && !largest(path);
        let paths = self.all().count();
        match self.all().filter(collected).count() {
            0 => 0.0,
            count if collected(&&self.own) => 1.0 / (paths * count) as f64,
            _ if largest(&&self.own) => -1.0 / (paths * self.all().filter(largest).count()) as f64,
            _ => 0.0,
        }
    }

    fn balia_alpha(&self) -> f64 {
        self.max(rate) / rate(&self.own)
    }
}

impl Law {
    /// Packets gained for each packet acknowledged. Reno's is one over its window in packets.
    fn increase(self, paths: &Paths, packet: f64) -> f64 {
        let total_squared = paths.all().map(rate).sum::<f64>().powi(2);
        let linked = |path: &Sibling| packet * rate(path) / path.rtt / total_squared;
        let reno = packet / paths.own.window;
        match self {
            // Equations 1 and 2, in which the total window cancels out.
            Law::Lia => paths.max(linked).min(reno),
            Law::Olia => linked(&paths.own) + paths.olia_alpha(packet) * reno,
            Law::Balia => {
                let alpha = paths.balia_alpha();
                linked(&paths.own) * (1.0 + alpha) / 2.0 * (4.0 + alpha) / 5.0
            }
        }
    }

    /// The share of the window that a loss takes.
    fn decrease(self, paths: &Paths) -> f64 {
        if self == Law::Balia { paths.balia_alpha().min(1.5) / 2.0 } else { 0.5 }
    }

    fn min_window(self, paths: &Paths) -> f64 {
        if self == Law::Lia || paths.others.is_empty() { MIN_WINDOW } else { 1.0 }
    }
}

pub(super) struct Coupled {
    law: Law,
    window: Window,
    /// Bytes delivered between the last two losses, and since the last.
    delivered: (f64, f64),
}

impl Coupled {
    pub fn new(law: Law, packet: f64) -> Coupled {
        Coupled { law, window: Window::new(packet), delivered: (0.0, 0.0) }
    }

    fn own(&self, rtt: &Rtt) -> Sibling {
        let between_losses = self.delivered.0.max(self.delivered.1);
        Sibling { window: self.window.bytes(), rtt: rtt.smoothed, between_losses, ..Sibling::default() }
    }

    fn reduce_to(&mut self, now: Time, size: f64) {
        self.window.reduce_to(now, size);
        self.delivered = (self.delivered.1, 0.0);
    }
}

impl Controller for Coupled {
    fn on_ack(&mut self, acked: &Acked, siblings: &[Sibling]) {
        self.window.packet = acked.packet;
        self.delivered.1 += acked.bytes as f64;
        if self.window.is_used(acked) && !self.window.predates(acked.sent_at) {
            let packets = self.window.slow_start(acked.bytes);
            let paths = Paths { own: self.own(&acked.rtt), others: siblings };
            let size = self.window.size + packets * self.law.increase(&paths, acked.packet);
            self.window.size = size.max(self.law.min_window(&paths));
            // OLIA's increase can be negative, which must not lead back into slow start.
            if packets > 0.0 {
                self.window.threshold = self.window.threshold.min(self.window.size);
            }
        }
    }

    fn on_loss(&mut self, lost: &Lost, siblings: &[Sibling]) {
        if !self.window.predates(lost.sent_at) {
            let paths = Paths { own: self.own(&lost.rtt), others: siblings };
            let size = self.window.size * (1.0 - self.law.decrease(&paths));
            self.reduce_to(lost.now, size.max(self.law.min_window(&paths)));
        }
    }

    fn on_return(&mut self, now: Time, _: f64, dropped: bool) {
        if dropped {
            self.reduce_to(now, (self.window.size / 2.0).max(MIN_WINDOW));
            self.window.restart();
        }
    }

    fn sibling(&self, rtt: &Rtt) -> Option<Sibling> {
        Some(self.own(rtt))
    }

    sends_by_window!();
}

#[cfg(test)]
mod tests {
    use super::super::fixture::*;
    use super::*;

    const LAWS: [Law; 3] = [Law::Lia, Law::Olia, Law::Balia];

    fn path(packets: f64, rtt: f64, between_losses: f64) -> Sibling {
        Sibling { window: packets * PACKET, rtt, between_losses, ..Sibling::default() }
    }

    fn avoiding(law: Law, own: Sibling) -> Coupled {
        let mut coupled = Coupled::new(law, PACKET);
        coupled.reduce_to(Time::ZERO, own.window / PACKET);
        coupled.delivered.0 = own.between_losses;
        coupled
    }

    /// What one acknowledged packet adds.
    fn gain(law: Law, own: Sibling, others: &[Sibling]) -> f64 {
        let mut coupled = avoiding(law, own);
        coupled.on_ack(&acked(1.0, own.rtt, 1.0), others);
        assert!(!coupled.window.in_slow_start());
        coupled.window.size - own.window / PACKET
    }

    fn after_loss(law: Law, own: Sibling, others: &[Sibling]) -> f64 {
        let mut coupled = avoiding(law, own);
        coupled.on_loss(&lost(1.0, own.rtt), others);
        coupled.on_loss(&lost(1.001, own.rtt), others);
        coupled.window.size
    }

    #[test]
    fn alone_each_is_reno() {
        for law in LAWS {
            assert_near(gain(law, path(20.0, 0.1, 0.0), &[]), 0.05, 1e-9);
            assert_near(after_loss(law, path(20.0, 0.1, 0.0), &[]), 10.0, 1e-9);
        }
    }

    #[test]
    fn slow_start_is_not_coupled_and_needs_a_used_window() {
        for law in LAWS {
            let mut coupled = Coupled::new(law, PACKET);
            coupled.on_ack(&acked(1.0, 0.1, 10.0), &[path(500.0, 0.01, 1e9)]);
            coupled.on_ack(&Acked { in_flight: 3000, ..acked(1.1, 0.1, 3.0) }, &[]);
            assert_eq!(coupled.window(), 20_000);
        }
    }

    #[test]
    fn on_two_equal_paths_each_gains_a_quarter_of_renos() {
        let twin = path(20.0, 0.1, 1e5);
        LAWS.into_iter().for_each(|law| assert_near(gain(law, twin, &[twin]), 0.0125, 1e-9));
    }

    #[test]
    fn lia_follows_the_best_path_but_never_outdoes_reno() {
        // alpha = 30 * max(10 / 0.1^2, 20 / 0.05^2) / (100 + 400)^2 = 0.96, over a total window of 30.
        assert_near(gain(Law::Lia, path(10.0, 0.1, 0.0), &[path(20.0, 0.05, 0.0)]), 0.032, 1e-9);
        // The linked term is 100,000 / 1,200^2 = 0.069.
        assert_near(gain(Law::Lia, path(100.0, 0.5, 0.0), &[path(10.0, 0.01, 0.0)]), 0.01, 1e-9);
    }

    #[test]
    fn olia_moves_window_from_the_largest_path_to_the_best() {
        let (best, largest, plain) = (path(10.0, 0.1, 9e5), path(30.0, 0.1, 1e5), path(10.0, 0.1, 1e5));
        // The first terms are w / 50^2, and alpha is 1/3, -1/3 and 0.
        assert_near(gain(Law::Olia, best, &[largest, plain]), 0.004 + 1.0 / 30.0, 1e-9);
        assert_near(gain(Law::Olia, largest, &[best, plain]), 0.012 - 1.0 / 90.0, 1e-9);
        assert_near(gain(Law::Olia, plain, &[best, largest]), 0.004, 1e-9);
        assert_near(gain(Law::Olia, path(30.0, 0.1, 1e5), &[path(20.0, 0.1, 9e5)]), 0.012 - 1.0 / 60.0, 1e-9);
    }

    #[test]
    fn olia_ranks_paths_by_the_rate_that_tcp_would_get() {
        // Three times the bytes between losses do not make up for twice the round trip, so the largest is the best.
        assert_near(gain(Law::Olia, path(10.0, 0.2, 3e5), &[path(20.0, 0.1, 1e5)]), 0.004, 1e-9);
    }

    #[test]
    fn olia_remembers_the_longer_of_two_runs_without_loss() {
        let mut olia = Coupled::new(Law::Olia, PACKET);
        let mut deliver_and_lose = |now, packets| {
            olia.on_ack(&acked(now, 0.1, packets), &[]);
            let before = olia.own(&Rtt::new(0.1)).between_losses;
            olia.on_loss(&lost(now, 0.1), &[]);
            before
        };
        assert_eq!(
            [deliver_and_lose(1.0, 50.0), deliver_and_lose(2.0, 5.0), deliver_and_lose(3.0, 7.0)],
            [5e4, 5e4, 7e3]
        );
    }

    #[test]
    fn balia_is_quicker_both_ways_on_the_slower_path() {
        let (slow, fast) = (path(10.0, 0.1, 0.0), path(20.0, 0.05, 0.0));
        // alpha = 4: 100 / (0.1 * 500^2) * 2.5 * 1.6.
        assert_near(gain(Law::Balia, slow, &[fast]), 0.016, 1e-9);
        assert_near(gain(Law::Balia, fast, &[slow]), 0.032, 1e-9);
        assert_near(after_loss(Law::Balia, slow, &[fast]), 2.5, 1e-9);
        assert_near(after_loss(Law::Balia, slow, &[path(12.0, 0.1, 0.0)]), 4.0, 1e-9);
        assert_near(after_loss(Law::Balia, fast, &[slow]), 10.0, 1e-9);
    }

    #[test]
    fn olia_and_balia_leave_one_packet_on_a_congested_path() {
        let (tiny, other) = (path(2.0, 0.1, 0.0), path(50.0, 0.1, 0.0));
        assert_eq!(LAWS.map(|law| after_loss(law, tiny, &[other])), [2.0, 1.0, 1.0]);
        assert_eq!(LAWS.map(|law| after_loss(law, tiny, &[])), [2.0; 3]);
    }
}
