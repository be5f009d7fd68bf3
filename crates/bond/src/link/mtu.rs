//! The largest packet that a link carries, found by probing (RFC 8899). Sizes are UDP payloads.

use crate::Time;

/// Assumed until a probe says more, and fallen back on when packets of that size vanish too.
const START: usize = 1200;
pub(super) const FLOOR: usize = 500;
const TRIES: u8 = 2;
const PRECISION: usize = 4;
const SEARCH_AGAIN_SECONDS: f64 = 30.0;
/// Rounds in a row in which the largest packets were lost, and none as large arrived.
const STRIKES: u8 = 3;
/// Strikes lapse after this many seconds. Otherwise an old one would hide the loss of somewhat smaller packets for ever.
const STRIKE_SECONDS: f64 = 10.0;

pub(super) struct Mtu {
    pub current: usize,
    limit: usize,
    /// The largest size not yet ruled out.
    ceiling: usize,
    failures: u8,
    probing: bool,
    search_at: Time,
    strikes: u8,
    struck_at: Time,
    /// Since the first strike: the smallest packet counted as lost, and the largest that arrived.
    struck_size: usize,
    passed_size: usize,
}

impl Mtu {
    /// A `trusted` limit is used at once.
    pub fn new(limit: usize, trusted: bool) -> Mtu {
        Mtu {
            current: if trusted { limit } else { limit.min(START) },
            limit,
            ceiling: limit,
            failures: 0,
            probing: false,
            search_at: Time::ZERO,
            strikes: 0,
            struck_at: Time::ZERO,
            struck_size: 0,
            passed_size: 0,
        }
    }

    /// The device's own limit is tried first, since most paths carry it. A binary search follows.
    pub fn wanted_probe(&self, now: Time) -> Option<usize> {
        let size = if self.ceiling == self.limit { self.limit } else { (self.current + self.ceiling).div_ceil(2) };
        (!self.probing && size > self.current && now >= self.search_at).then_some(size)
    }

    pub fn on_probe_sent(&mut self) {
        self.probing = true;
    }

    /// `arrived` is `None` when the whole link was out.
    pub fn on_probe_settled(&mut self, now: Time, size: usize, arrived: Option<bool>) {
        self.probing = false;
        match arrived {
            Some(true) => (self.current, self.failures) = (self.current.max(size.min(self.limit)), 0),
            Some(false) if self.failures + 1 < TRIES => self.failures += 1,
            Some(false) => (self.ceiling, self.failures) = ((size - 1).min(self.limit), 0),
            None => {}
        }
        if self.ceiling < self.current + PRECISION {
            (self.ceiling, self.search_at) = (self.limit, now.plus_seconds(SEARCH_AGAIN_SECONDS));
        }
    }

    pub fn on_acked(&mut self, size: usize) {
        self.passed_size = self.passed_size.max(size);
        if size >= self.struck_size {
            (self.strikes, self.struck_size, self.passed_size) = (0, 0, 0);
        }
    }

    /// Returns true when even packets of the floor's size vanish.
    pub fn on_lost(&mut self, now: Time, sent_at: Time, size: usize) -> bool {
        if now.seconds_since(self.struck_at) > STRIKE_SECONDS {
            (self.strikes, self.struck_size, self.passed_size) = (0, 0, 0);
        }
        let suspicious = (FLOOR / 2).max(self.struck_size * 15 / 16).max(self.passed_size + 1)..=self.current;
        if !suspicious.contains(&size) || sent_at < self.struck_at {
            return false;
        }
        let smallest = if self.strikes == 0 { size } else { self.struck_size.min(size) };
        (self.strikes, self.struck_at, self.struck_size) = (self.strikes + 1, now, smallest);
        if self.strikes < STRIKES {
            return false;
        }
        let black_hole = self.current <= FLOOR;
        *self = Mtu {
            current: self.current.min(FLOOR),
            probing: self.probing,
            struck_at: now,
            ..Mtu::new(self.limit, false)
        };
        black_hole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_loss_of_a_full_packet_does_not_hide_a_black_hole() {
        let (mut mtu, at) = (Mtu::new(1472, false), |seconds| Time::ZERO.plus_seconds(f64::from(seconds)));
        mtu.on_lost(at(1), at(1), START);
        (2..20).for_each(|second| _ = mtu.on_lost(at(second), at(second), 1000));
        assert_eq!(mtu.current, FLOOR);
    }
}
