//! How long idle flows last.

use std::time::Duration;

/// As RFC 4787 recommends.
pub(super) const IDLE: Duration = Duration::from_secs(300);
/// For DNS and ping, which leave many flows behind and never return to them.
pub(super) const IDLE_BRIEF: Duration = Duration::from_secs(30);

/// How long an idle flow lasts where no message ends one, so that each end expires its own. A table that is over three
/// quarters full keeps them briefly, since most are DNS queries that were answered long ago.
pub fn idle_limit(open: usize, most: usize) -> Duration {
    if open > most / 4 * 3 { IDLE_BRIEF } else { IDLE }
}
