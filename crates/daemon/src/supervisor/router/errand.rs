//! Work that is repeated on a thread of its own, so that the supervisor never waits on a network.

use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, Instant};

use super::Event;
use crate::supervisor;

/// However long the silence, a link with an idle budget is tried on one errand in this many.
const RAREST_SPENDING: u32 = 64;

#[derive(Default)]
pub(super) struct Errand {
    running: bool,
    /// When it last ended, and how often it has run, since it was last forgotten.
    ended: Option<Instant>,
    pub runs: u32,
}

impl Errand {
    pub fn is_due(&self, every: Duration) -> bool {
        !self.running && self.ended.is_none_or(|ended| ended.elapsed() >= every)
    }

    /// Whoever handles the event that `work` returns must call [`Self::end`].
    pub fn start(&mut self, events: &Sender<supervisor::Event>, work: impl FnOnce() -> Event + Send + 'static) {
        let events = events.clone();
        let run = move || drop(events.send(supervisor::Event::Router(work())));
        self.running = thread::Builder::new().name("errand".into()).spawn(run).is_ok();
        self.runs = self.runs.saturating_add(1);
    }

    pub fn end(&mut self) {
        (self.running, self.ended) = (false, Some(Instant::now()));
    }

    pub fn forget(&mut self) {
        (self.ended, self.runs) = (None, 0);
    }
}

/// Whether an errand that has run `runs` times in vain may spend from idle budgets. It may ever more rarely.
pub(super) fn spends_budgets(runs: u32) -> bool {
    if runs < RAREST_SPENDING { runs.is_power_of_two() } else { runs.is_multiple_of(RAREST_SPENDING) }
}
