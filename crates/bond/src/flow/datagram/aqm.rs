//! When to tell an elastic flow to slow down: CoDel (RFC 8289), scaled to the bond's round trip.
//!
//! It looks at the least wait over an interval, so the bursts that follow a repair or a radio's pause are no signal.

use crate::Time;

/// The wait that may stand, as a share of the round trip and at least this many seconds. CUBIC gives up 30% of its
/// window at a signal and regains most of that quickly, so this keeps the links busy nearly all the time.
const TARGET: (f64, f64) = (0.25, 0.01);
/// How long it must stand, in round trips and at least this many seconds. On a radio the queue is then long enough to
/// ride out most repairs, during which the sender hears nothing and stops.
const INTERVAL: (f64, f64) = (2.0, 0.7);
/// After this many intervals without a signal, signals start slowly again.
const FORGET_AFTER: f64 = 4.0;

#[derive(Default)]
pub(super) struct Aqm {
    above_since: Option<Time>,
    signalled_at: Time,
    signals: u32,
}

impl Aqm {
    pub fn target(round_trip: f64) -> f64 {
        (TARGET.0 * round_trip).max(TARGET.1)
    }

    /// How long the queue has been above its target.
    pub fn standing_for(&self, now: Time) -> f64 {
        self.above_since.map_or(0.0, |since| now.seconds_since(since))
    }

    pub fn observe(&mut self, now: Time, above_target: bool) {
        self.above_since = self.above_since.or(Some(now)).filter(|_| above_target);
    }

    /// The queue has overflowed, which is a signal too.
    pub fn on_overflow(&mut self, now: Time) {
        self.signalled_at = now;
    }

    /// Whether the datagram that leaves now is to carry a signal.
    pub fn signals(&mut self, now: Time, round_trip: f64) -> bool {
        let (interval, since) = ((INTERVAL.0 * round_trip).max(INTERVAL.1), now.seconds_since(self.signalled_at));
        if since > FORGET_AFTER * interval {
            self.signals = 0;
        }
        let due = self.standing_for(now) >= interval && since * f64::from(self.signals.max(1)).sqrt() >= interval;
        if due {
            (self.signalled_at, self.signals) = (now, self.signals.saturating_add(1));
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which it signals, on a path of 50 ms.
    fn signals(above: impl Fn(u32) -> bool) -> Vec<u32> {
        let mut aqm = Aqm::default();
        let signalled = |&ms: &u32| {
            let now = Time::ZERO.plus_seconds(f64::from(ms) * 1.0001e-3);
            aqm.observe(now, above(ms));
            aqm.signals(now, 0.05)
        };
        (0..2500).filter(signalled).collect()
    }

    #[test]
    fn a_queue_that_empties_now_and_then_is_no_signal() {
        assert_eq!(signals(|ms| ms % 600 != 0), [0; 0]);
    }

    #[test]
    fn a_standing_queue_is_signalled_ever_more_often() {
        assert_eq!(signals(|_| true), [700, 1400, 1895, 2300]);
    }
}
