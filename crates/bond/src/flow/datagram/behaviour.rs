//! Tells an elastic flow, whose rate grows until something pushes back, from a paced one, whose rate is its own.
//!
//! An elastic sender fills its packets and needs answers. It takes disorder for loss, and would never speed up if it
//! were mistaken for paced, whereas a paced flow loses little by being kept in order. So doubt means elastic.

use crate::Time;

/// Traffic is counted over the last one to two periods of this many seconds.
const PERIOD: f64 = 1.0;
/// A datagram of this many bytes counts as full: QUIC's are at least 1,200. One alone may be a long DNS answer.
const FULL_BYTES: usize = 1000;
const LEAST_FULL: u64 = 2;
/// No congestion controller makes do with fewer answers than one for this many datagrams.
const ANSWERED: u64 = 64;
/// With an answer for this many, the answers are what clocks the sender, however steady its rate.
const CLOCKED: u64 = 12;
/// A rate of this share of the links' may be steady only because they allow no more.
const FILLING: f64 = 0.5;
/// A flow is a conversation, and not a transfer, if each direction carries at least this share of the other.
const CONVERSATION: f64 = 0.5;
/// A flow that has filled the links stays elastic for this many seconds, which covers its regrowth after a signal.
const PUSH_SECONDS: f64 = 10.0;
/// A rate is the flow's own once it has stayed within this share of itself for this many periods. Each time that
/// proves wrong, twice as many are needed, up to this many doublings.
const STEADY_WITHIN: f64 = 0.2;
const STEADY_PERIODS: u32 = 8;
const MOST_RELAPSES: u32 = 6;

#[derive(Clone, Copy, Default)]
struct Counts {
    bytes: u64,
    full: u64,
    answers: u64,
    answer_bytes: u64,
}

#[derive(Default)]
pub(super) struct Behaviour {
    pub elastic: bool,
    period_began: Time,
    current: Counts,
    previous: Counts,
    pushed_at: Option<Time>,
    /// The bytes of a period, and for how many periods since they have been about that.
    steady: (f64, u32),
    relapses: u32,
}

impl Behaviour {
    pub fn on_answer(&mut self, now: Time, len: usize) {
        self.roll(now);
        self.current.answers += 1;
        self.current.answer_bytes += len as u64;
    }

    /// The flow's queue has been standing.
    pub fn on_push(&mut self, now: Time) {
        self.pushed_at = Some(now);
    }

    /// `capacity` is that of the flow's links, in bytes a second.
    pub fn on_offered(&mut self, now: Time, len: usize, capacity: f64) {
        self.roll(now);
        self.current.bytes += len as u64;
        self.current.full += u64::from(len >= FULL_BYTES);
        let recent = |count: fn(&Counts) -> u64| count(&self.current) + count(&self.previous);
        let (full, answers) = (recent(|counts| counts.full), recent(|counts| counts.answers));
        let pushes = self.pushed_at.is_some_and(|at| now.seconds_since(at) < PUSH_SECONDS);
        let (out, back) = (recent(|counts| counts.bytes), recent(|counts| counts.answer_bytes));
        let transfer = (out.min(back) as f64) < CONVERSATION * out.max(back) as f64;
        let surges = self.current.bytes as f64 > (1.0 + STEADY_WITHIN) * self.steady.0;
        let fills = self.steady.0 > FILLING * capacity * PERIOD;
        let own_rate = self.has_been_steady() && !surges && !fills && answers * CLOCKED < full;
        self.elastic = full >= LEAST_FULL && answers * ANSWERED >= full && (pushes || transfer && !own_rate);
    }

    fn has_been_steady(&self) -> bool {
        self.steady.1 >= STEADY_PERIODS << self.relapses
    }

    fn roll(&mut self, now: Time) {
        let elapsed = now.seconds_since(self.period_began);
        if elapsed < PERIOD {
            return;
        }
        let ended = std::mem::take(&mut self.current);
        let bytes = ended.bytes as f64 * PERIOD / elapsed;
        if (bytes - self.steady.0).abs() <= STEADY_WITHIN * self.steady.0 {
            self.steady.1 = self.steady.1.saturating_add(1);
        } else {
            self.relapses = (self.relapses + u32::from(self.has_been_steady())).min(MOST_RELAPSES);
            self.steady = (bytes, 0);
        }
        (self.period_began, self.previous) = (now, if elapsed < 2.0 * PERIOD { ended } else { Counts::default() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Flow(Behaviour, Time);

    impl Flow {
        /// Sends `rate` datagrams of `len` bytes a second, with an answer of `answer.1` bytes to every `answer.0`.
        fn is_elastic_after(&mut self, seconds: u32, rate: u32, len: usize, answer: (u32, usize)) -> bool {
            for count in 1..=seconds * rate {
                self.1 = self.1.plus_seconds(1.0 / f64::from(rate));
                self.0.on_offered(self.1, len, 10e6);
                if count % answer.0 == 0 {
                    self.0.on_answer(self.1, answer.1);
                }
            }
            self.0.elastic
        }
    }

    #[test]
    fn voice_calls_and_unanswered_streams_are_paced() {
        assert!(!Flow::default().is_elastic_after(1, 50, 172, (1, 172)));
        assert!(!Flow::default().is_elastic_after(1, 200, 1200, (1, 1100)));
        assert!(!Flow::default().is_elastic_after(1, 5000, 1200, (u32::MAX, 0)));
    }

    #[test]
    fn a_tunnel_is_elastic_while_it_carries_a_download() {
        let mut tunnel = Flow::default();
        assert!(!tunnel.is_elastic_after(5, 20, 150, (1, 150)));
        assert!(tunnel.is_elastic_after(1, 10, 1450, (2, 100)));
        assert!(tunnel.is_elastic_after(30, 1000, 1450, (2, 100)));
        assert!(!tunnel.is_elastic_after(3, 20, 150, (1, 150)));
    }

    #[test]
    fn an_upload_is_elastic_beside_a_larger_download_in_the_same_tunnel() {
        assert!(Flow::default().is_elastic_after(2, 100, 1450, (1, 10 * 1450)));
    }

    #[test]
    fn a_stream_with_feedback_is_paced_once_its_rate_has_proved_its_own() {
        let mut stream = Flow::default();
        assert!(stream.is_elastic_after(5, 400, 1200, (20, 80)));
        assert!(!stream.is_elastic_after(6, 400, 1200, (20, 80)));
        assert!(stream.is_elastic_after(12, 250, 1200, (20, 80)), "it slowed down, so it is doubted for longer");
        assert!(!stream.is_elastic_after(8, 250, 1200, (20, 80)));
    }

    #[test]
    fn a_download_that_is_steady_because_the_links_are_full_stays_elastic() {
        assert!(Flow::default().is_elastic_after(20, 6000, 1450, (30, 100)));
    }

    #[test]
    fn a_conversation_that_fills_the_links_is_elastic() {
        let mut both_ways = Flow::default();
        both_ways.0.on_push(Time::ZERO);
        assert!(both_ways.is_elastic_after(9, 1000, 1450, (1, 1450)));
        assert!(!both_ways.is_elastic_after(2, 1000, 1450, (1, 1450)));
    }
}
