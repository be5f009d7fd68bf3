//! How fast a stream's far reader takes its bytes, as the sender sees it.

use crate::Time;

#[derive(Clone, Copy, Default)]
pub(crate) struct Intake {
    /// Bytes read, fading away, as of `at`.
    taken: f64,
    at: Time,
    /// When the stream last had room, and was written to.
    pub written_at: Time,
    /// The first and the last time that the budget held the stream back, in the present spell.
    pub held_back: Option<(Time, Time)>,
}

impl Intake {
    /// About what the reader has taken in the last `span` seconds.
    pub fn recent(&self, now: Time, span: f64) -> f64 {
        self.taken / (1.0 + now.seconds_since(self.at) / span)
    }

    pub fn add(&mut self, now: Time, span: f64, bytes: u64) {
        (self.taken, self.at) = (self.recent(now, span) + bytes as f64, now);
    }
}
