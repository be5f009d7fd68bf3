//! What became of one flow.

use std::ops::Range;
use std::time::Duration;

use bond::ResetCode;

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub started: Duration,
    /// When both directions of a stream had ended, as the router saw it.
    pub finished: Option<Duration>,
    pub reset: Option<ResetCode>,
    /// Verified bytes so far at each arrival, in the flow's main direction.
    pub progress: Vec<(Duration, u64)>,
    /// Messages sent, for chats and datagram flows.
    pub sent: u64,
    /// Each message as it arrived: its number, and the time since it was sent.
    pub messages: Vec<(u64, Duration)>,
    /// How often an elastic sender has reduced its window.
    pub slowdowns: u64,
}

impl Record {
    pub fn bytes(&self) -> u64 {
        self.progress.last().map_or(0, |&(_, bytes)| bytes)
    }

    pub fn bytes_by(&self, time: Duration) -> u64 {
        self.progress[..self.progress.partition_point(|&(at, _)| at <= time)].last().map_or(0, |&(_, bytes)| bytes)
    }

    /// Bits a second.
    pub fn goodput(&self, span: Range<Duration>) -> f64 {
        (self.bytes_by(span.end) - self.bytes_by(span.start)) as f64 * 8.0 / (span.end - span.start).as_secs_f64()
    }

    /// The longest part of `span` in which nothing arrived.
    pub fn longest_stall(&self, span: Range<Duration>) -> Duration {
        let arrivals = self.progress.iter().map(|&(at, _)| at).filter(|at| span.contains(at));
        let (longest, last) =
            arrivals.fold((Duration::ZERO, span.start), |(longest, last), at| (longest.max(at - last), at));
        longest.max(span.end - last)
    }

    pub fn is_over(&self) -> bool {
        self.finished.is_some() || self.reset.is_some()
    }

    pub fn took(&self) -> Option<Duration> {
        Some(self.finished? - self.started)
    }

    /// The delay that a share `quantile` of the messages stayed within.
    pub fn delay(&self, quantile: f64) -> Duration {
        Record::quantile(self.messages.iter().map(|&(_, delay)| delay), quantile)
    }

    /// [`Duration::MAX`] if there are no samples.
    pub fn quantile(samples: impl IntoIterator<Item = Duration>, quantile: f64) -> Duration {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort();
        let at = ((samples.len() as f64 * quantile) as usize).min(samples.len().saturating_sub(1));
        samples.get(at).copied().unwrap_or(Duration::MAX)
    }

    pub(crate) fn advance(&mut self, now: Duration, bytes: u64) {
        let total = self.bytes() + bytes;
        self.progress.pop_if(|&mut (at, _)| at == now);
        self.progress.push((now, total));
    }
}
