//! Round-trip estimates (RFC 9002, section 5), in seconds.

use crate::Time;

/// The least value seen in the last one to two periods.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RecentMin {
    period: f64,
    began: Time,
    current: f64,
    previous: f64,
}

impl RecentMin {
    pub fn new(period: f64) -> RecentMin {
        RecentMin { period, began: Time::ZERO, current: f64::INFINITY, previous: f64::INFINITY }
    }

    pub fn add(&mut self, now: Time, value: f64) {
        if now.seconds_since(self.began) > self.period {
            (self.began, self.previous, self.current) = (now, self.current, value);
        }
        self.current = self.current.min(value);
    }

    pub fn get(&self) -> f64 {
        self.current.min(self.previous)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rtt {
    pub known: bool,
    pub latest: f64,
    pub smoothed: f64,
    pub variation: f64,
    min: RecentMin,
}

impl Rtt {
    pub fn new(guess: f64) -> Rtt {
        Rtt { known: false, latest: guess, smoothed: guess, variation: guess / 4.0, min: RecentMin::new(20.0) }
    }

    pub fn add(&mut self, now: Time, sample: f64) {
        let sample = sample.max(1e-5);
        // After a stall the average is seconds too high and would slow every timer, so it starts afresh.
        if !self.known || self.smoothed > 4.0 * sample.max(self.latest) + 0.5 {
            *self = Rtt { known: true, min: self.min, ..Rtt::new(sample) };
        }
        self.latest = sample;
        self.variation += ((sample - self.smoothed).abs() - self.variation) / 4.0;
        self.smoothed += (sample - self.smoothed) / 8.0;
        self.min.add(now, sample);
    }

    pub fn min(&self) -> f64 {
        self.min.get().min(self.smoothed)
    }

    /// What the next round trip is likely to take.
    pub fn expected(&self) -> f64 {
        self.smoothed.max(self.latest)
    }
}
