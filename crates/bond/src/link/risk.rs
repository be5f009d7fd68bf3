//! How likely a link is to lose or delay what it is given, and when: the grounds for spending on redundancy.

use std::collections::VecDeque;

use crate::Time;
use crate::schedule::Odds;

/// Packets count less with age, by this time constant in seconds, and as if this many sound ones had come first.
const MEMORY: f64 = 20.0;
const PRIOR_PACKETS: f64 = 100.0;
/// This many of the latest silences are searched for a rhythm.
const SILENCES: usize = 8;
/// Seconds by which a recurring silence may seem to stray. A call shows its start only to the nearest packet.
const STRAY: f64 = 0.05;
/// The periods that are looked for, in seconds. Starlink's is believed at first sight, others when seen twice.
const PERIODS: std::ops::Range<f64> = 2.0..60.0;
const STARLINK_PERIOD: f64 = 15.0;
/// A rhythm is forgotten when this many periods pass without it.
const MISSED_PERIODS: f64 = 3.0;

#[derive(Clone, Copy)]
struct Rhythm {
    last: Time,
    period: f64,
}

#[derive(Default)]
pub(super) struct Risk {
    counted_at: Time,
    packets: f64,
    troubled: f64,
    lost: f64,
    runs: f64,
    /// When the first unanswered packet of each silence was sent.
    silences: VecDeque<Time>,
    rhythm: Option<Rhythm>,
}

impl Risk {
    /// Of these `packets`, some were `troubled`. A run of `lost` ones is among those.
    pub fn count(&mut self, now: Time, packets: u32, troubled: u32, lost: u32) {
        let kept = (1.0 - now.seconds_since(std::mem::replace(&mut self.counted_at, now)) / MEMORY).max(0.0);
        self.packets = self.packets * kept + f64::from(packets);
        self.troubled = self.troubled * kept + f64::from(troubled);
        self.lost = self.lost * kept + f64::from(lost);
        self.runs = self.runs * kept + f64::from(lost > 0);
    }

    pub fn on_silence(&mut self, began: Time) {
        let alike = |a: f64, b: f64| (a - b).abs() <= STRAY;
        let period = match self.rhythm(began) {
            Some(Rhythm { last, period }) => {
                let (since, laps) = (began.seconds_since(last), (began.seconds_since(last) / period).round());
                // Each sighting corrects the period a little, so that an error in it does not add up.
                (laps > 0.0 && alike(since, laps * period)).then(|| period + (since / laps - period) / 4.0)
            }
            None => self.silences.iter().rev().find_map(|&before| {
                let period = began.seconds_since(before);
                let repeated = self.silences.iter().any(|&first| alike(before.seconds_since(first), period));
                (PERIODS.contains(&period) && repeated || alike(period, STARLINK_PERIOD)).then_some(period)
            }),
        };
        self.rhythm = period.map(|period| Rhythm { last: began, period }).or(self.rhythm);
        if self.silences.len() == SILENCES {
            self.silences.pop_front();
        }
        self.silences.push_back(began);
    }

    fn rhythm(&self, now: Time) -> Option<Rhythm> {
        self.rhythm.filter(|rhythm| now.seconds_since(rhythm.last) < MISSED_PERIODS * rhythm.period + STRAY)
    }

    /// `noticed_after` is how long the link takes to notice a silence by itself.
    pub fn odds(&self, now: Time, noticed_after: f64) -> Odds {
        let silence_due = self.rhythm(now).is_some_and(|Rhythm { last, period }| {
            let since = now.seconds_since(last) + STRAY;
            since > period && since % period < 2.0 * STRAY + noticed_after
        });
        let packets = self.packets + PRIOR_PACKETS;
        let run = if self.runs > 0.0 { self.lost / self.runs } else { 1.0 };
        Odds { trouble: self.troubled / packets, loss: self.lost / packets, run, silence_due }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expects_silence(silences: &[f64], at: f64) -> bool {
        let mut risk = Risk::default();
        silences.iter().for_each(|&began| risk.on_silence(Time::ZERO.plus_seconds(began)));
        risk.odds(Time::ZERO.plus_seconds(at), 0.07).silence_due
    }

    #[test]
    fn a_handover_is_expected_after_two_and_any_other_rhythm_after_three() {
        let handovers = [7.0, 11.3, 22.02];
        assert_eq!(
            [36.9, 37.0, 37.1, 37.3, 52.05].map(|at| expects_silence(&handovers, at)),
            [false, true, true, false, true]
        );
        assert!(!expects_silence(&[1.0, 5.3], 9.6));
        assert!(expects_silence(&[1.0, 5.3, 6.1, 9.6], 13.9));
    }

    #[test]
    fn a_rhythm_that_stops_is_forgotten() {
        assert!(expects_silence(&[1.0, 5.0, 9.0], 17.0));
        assert!(!expects_silence(&[1.0, 5.0, 9.0], 25.0));
    }
}
