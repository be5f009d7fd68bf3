//! Paces the datagrams that have waited for a repair. All at once they would overflow their reader's socket, and the
//! burst of answers would overflow the sender's queues in turn.

use crate::Time;

/// The most bytes let go at once: about an eighth of what a socket holds by default on Linux.
const BURST: f64 = 16_384.0;
/// They catch up at this share of the flow's rate, and at least at this many bytes a second.
const CATCH_UP: f64 = 0.3;
const LEAST_RATE: f64 = 1e6;
/// The flow's rate is measured over this many seconds, and falls to no less than this share from one to the next.
const PERIOD: f64 = 0.1;
const DECAY: f64 = 0.8;

/// Datagrams go a little faster than they are arriving, or than they have lately arrived, whichever is more. So those
/// that come in order never wait.
#[derive(Default)]
pub(super) struct Release {
    /// Bytes let go beyond each of those two paces, and when that was worked out.
    ahead: [f64; 2],
    at: Time,
    rate: f64,
    period: (Time, f64),
}

impl Release {
    fn paces(&self) -> [f64; 2] {
        let catch_up = (CATCH_UP * self.rate).max(LEAST_RATE);
        [catch_up, catch_up + self.rate]
    }

    fn advance(&mut self, now: Time) {
        let (elapsed, paces) = (now.seconds_since(std::mem::replace(&mut self.at, now)), self.paces());
        self.ahead = [0, 1].map(|pace| (self.ahead[pace] - paces[pace] * elapsed).max(0.0));
    }

    pub fn on_arrival(&mut self, now: Time, len: usize) {
        self.advance(now);
        self.ahead[0] = (self.ahead[0] - len as f64).max(0.0);
        self.period.1 += len as f64;
        let elapsed = now.seconds_since(self.period.0);
        if elapsed >= PERIOD {
            (self.rate, self.period) = ((self.period.1 / elapsed).max(DECAY * self.rate), (now, 0.0));
        }
    }

    /// Whether a datagram may go now, in which case it is counted.
    pub fn admits(&mut self, now: Time, len: usize) -> bool {
        self.advance(now);
        let admits = self.ahead.iter().any(|&ahead| ahead < BURST);
        if admits {
            self.ahead = self.ahead.map(|ahead| ahead.min(BURST) + len as f64);
        }
        admits
    }

    /// When half a burst may go, if nothing arrives.
    pub fn reopens_at(&self) -> Time {
        self.at.plus_seconds((self.ahead[1] - BURST / 2.0) / self.paces()[1])
    }
}
