//! When work that waits on the network is due again.

use std::time::Duration;

use model::Time;

/// However long the silence, a link with an idle budget is tried on one run in this many.
const RAREST_SPENDING: u32 = 64;

/// Work that is repeated, one run at a time.
#[derive(Default)]
pub struct Periodic {
    pub running: bool,
    /// When it last ended, and how often it has run, since it was last reset.
    ended: Option<Time>,
    pub runs: u32,
}

impl Periodic {
    pub fn is_due(&self, now: Time, every: Duration) -> bool {
        !self.running && self.ended.is_none_or(|ended| now - ended >= every)
    }

    pub fn start(&mut self) {
        (self.running, self.runs) = (true, self.runs.saturating_add(1));
    }

    pub fn end(&mut self, now: Time) {
        (self.running, self.ended) = (false, Some(now));
    }

    /// Makes it due at once.
    pub fn reset(&mut self) {
        (self.ended, self.runs) = (None, 0);
    }
}

/// Whether work that has run `runs` times in vain may spend from idle budgets. It may do so ever more rarely.
pub fn spends_budgets(runs: u32) -> bool {
    if runs < RAREST_SPENDING { runs.is_power_of_two() } else { runs.is_multiple_of(RAREST_SPENDING) }
}
