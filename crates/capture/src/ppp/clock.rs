//! How the clocks at the two ends of a link differ.

use std::collections::BTreeMap;

use super::pairing::Pairing;
use crate::Time;
use crate::summary::quantile;

/// The clocks are compared afresh this often, to follow drift.
const WINDOW_SECONDS: i64 = 600;
/// A window whose quickest round trip is this much slower than the best had a queue throughout, and is not used.
const QUEUE_SECONDS: f64 = 0.25;

/// The second clock's offset at one or more times on that clock, in order.
pub struct Clock(Vec<(Time, f64)>);

impl Clock {
    pub fn fixed(offset: f64) -> Self {
        Self(vec![(Time::default(), offset)])
    }

    /// Assumes, as NTP does, that the quickest frames took equally long each way.
    pub fn estimate(forward: &Pairing<'_>, backward: &Pairing<'_>) -> Option<Self> {
        let quickest = |lags: &mut dyn Iterator<Item = (Time, f64)>| {
            let mut windows: BTreeMap<i64, (Time, f64)> = BTreeMap::new();
            for (time, lag) in lags {
                let best = windows.entry(time.whole_seconds() / WINDOW_SECONDS).or_insert((time, lag));
                if lag < best.1 {
                    *best = (time, lag);
                }
            }
            windows
        };
        let out = quickest(&mut forward.delivered().map(|(sent, arrival)| (arrival, arrival.since(sent))));
        let back = quickest(&mut backward.delivered().map(|(sent, arrival)| (sent, arrival.since(sent))));
        let mut windows: Vec<_> =
            out.iter().filter_map(|(window, &(time, lag))| Some((time, lag, back.get(window)?.1))).collect();
        if windows.is_empty() {
            let least = |windows: &BTreeMap<i64, (Time, f64)>| quantile(windows.values().map(|best| best.1), 0.0);
            windows.push((Time::default(), least(&out)?, least(&back)?));
        }
        // A clock that steps makes one window's round trip too short, even negative, so take a quartile.
        let usual = quantile(windows.iter().map(|(_, out, back)| out + back), 0.25)?;
        windows.retain(|(_, out, back)| (out + back - usual).abs() <= QUEUE_SECONDS);
        Some(Self(windows.into_iter().map(|(time, out, back)| (time, (out - back) / 2.0)).collect()))
    }

    pub fn first_offset(&self) -> f64 {
        self.0[0].1
    }

    pub fn drift(&self) -> f64 {
        self.0[self.0.len() - 1].1 - self.first_offset()
    }

    pub fn correct(&self, time: Time) -> Time {
        let after = self.0.partition_point(|&(at, _)| at <= time);
        let ((from, earlier), (to, later)) = (self.0[after.saturating_sub(1)], self.0[after.min(self.0.len() - 1)]);
        let progress = if to > from { time.since(from) / to.since(from) } else { 0.0 };
        time.plus(-(earlier + (later - earlier) * progress))
    }
}
