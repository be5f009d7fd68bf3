//! When a router wants a handshake, and which of its links carry it.

use super::Session;
use crate::link::Link;
use crate::{LinkId, LinkState, Tier, Time};

/// Seconds between initiations on one link: at first, at most, and on a thrifty link.
const FIRST_RETRY: f64 = 0.5;
const SLOWEST_RETRY: f64 = 2.0;
const THRIFTY_RETRY: f64 = 8.0;
/// Seconds that the preferred links have to complete a handshake before the others are tried too.
const HEAD_START: f64 = 1.5;

impl Session {
    /// Whether `link` has failed with nothing heard on any link since, as happens when the hub restarts.
    fn hub_may_be_gone(&self, link: &Link) -> bool {
        !link.settings.thrifty && link.failed_since().is_some_and(|since| self.last_heard < since)
    }

    pub(crate) fn wants_handshake(&self, now: Time) -> bool {
        self.outage_since.is_some()
            || self.keyring.worn(now, self.options.rekey)
            || self.links.iter().any(|link| self.hub_may_be_gone(link))
    }

    /// The link whose turn to carry an initiation comes first, and when. A handshake has been wanted `since`.
    pub(crate) fn next_initiation(
        &self,
        now: Time,
        since: Time,
        asked: impl Fn(LinkId) -> Option<Time>,
    ) -> Option<(Time, LinkId)> {
        let (outage, worn) = (self.outage_since.is_some(), self.keyring.worn(now, self.options.rekey));
        let candidates = || self.links.iter().filter(|link| link.state() != LinkState::Off && !link.blocked);
        let cheap = |link: &Link| link.settings.tier == Tier::Always && link.settings.idle_budget.is_none();
        let best = self.selection.best();
        let due = |link: &Link| {
            let preferred = match best {
                _ if outage => cheap(link) || !candidates().any(cheap),
                _ if self.hub_may_be_gone(link) => true,
                // Keys that carry only probes are not worth an idle budget.
                _ if link.settings.idle_budget.is_some() && !self.has_traffic() => return None,
                Some(best) if worn && link.is_alive() => best.id == link.id,
                _ => return None,
            };
            let head_start = HEAD_START + best.map_or(0.0, |best| 2.0 * best.rtt);
            let first = since.plus_seconds(if preferred { 0.0 } else { head_start });
            let retry = (now.seconds_since(since) / 4.0).clamp(FIRST_RETRY, SLOWEST_RETRY).max(1.5 * link.rtt.min());
            let retry = if link.settings.thrifty { THRIFTY_RETRY } else { retry };
            if self.has_traffic()
                || link.settings.idle_budget.is_none()
                || self.handshakes == 0 && asked(link.id).is_none()
            {
                return Some(asked(link.id).map_or(first, |at| at.plus_seconds(retry)));
            }
            // A handshake is about three probes' worth of the idle budget.
            Some(asked(link.id).unwrap_or(first).plus_seconds(retry.max(3.0 * link.idle_interval()?)))
        };
        candidates().filter_map(|link| Some((due(link)?, link.id))).min()
    }

    pub(crate) fn count_initiation(&mut self, now: Time, link: LinkId, len: usize) {
        self.slot(link).on_handshake_sent(now, len);
    }

    pub(crate) fn handshake_answered(&mut self, now: Time, link: LinkId, rtt: f64, len: usize) {
        let link = &mut self.links[usize::from(link.0)];
        link.count_received(len);
        link.on_heard(now);
        if link.state() == LinkState::Joining {
            link.rtt.add(now, rtt);
            link.on_answer(now, true, &mut self.fates);
        }
        // The hub takes up the new keys when it sees them used.
        link.request_probe();
        self.now = now;
        self.announce_link_states();
    }
}
