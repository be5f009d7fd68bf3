//! Links joining and leaving a session, and the news of their states.

use smallvec::SmallVec;

use super::Session;
use crate::congestion::Sibling;
use crate::link::{Link, Notice};
use crate::wire::LinkUpdate;
use crate::{Event, LinkId, LinkSettings, LinkState, MAX_LINKS, Time, TooManyLinks};

impl Session {
    pub(crate) fn has_link(&self, link: LinkId) -> bool {
        self.links.get(usize::from(link.0)).is_some_and(|link| link.present)
    }

    /// Grows the table to hold `link`, which is below [`MAX_LINKS`].
    pub(super) fn slot(&mut self, link: LinkId) -> &mut Link {
        while self.links.len() <= usize::from(link.0) {
            self.links.push(Link::vacant(LinkId(self.links.len() as u8), self.role, &self.options));
        }
        &mut self.links[usize::from(link.0)]
    }

    pub(crate) fn add_link(&mut self, now: Time, settings: LinkSettings) -> Result<LinkId, TooManyLinks> {
        let link = (0..MAX_LINKS as u8).map(LinkId).find(|&link| !self.has_link(link)).ok_or(TooManyLinks)?;
        let version = self.slot(link).version + 1;
        self.now = now;
        self.apply_link(LinkUpdate { link, version, born: version, settings: Some(settings) });
        Ok(link)
    }

    pub(crate) fn change_link(&mut self, now: Time, link: LinkId, settings: Option<LinkSettings>) {
        self.now = now;
        if self.has_link(link) && self.slot(link).update().settings != settings {
            let old = self.slot(link).update();
            self.notices.push(Notice::Link(link, old.version + 1));
            self.apply_link(LinkUpdate { version: old.version + 1, settings, ..old });
        }
    }

    pub(super) fn apply_link(&mut self, update: LinkUpdate) {
        let at = usize::from(self.slot(update.link).id.0);
        self.links[at].apply(update, &self.options, &mut self.fates);
        self.share_records();
        self.selection.refresh(self.now, &mut self.links, &self.options, &self.limits);
        self.apply_fates();
        self.announce_link_states();
    }

    /// The links have one bound between them on their records of sent packets.
    pub(super) fn share_records(&mut self) {
        let slots = self.links.len();
        self.links.iter_mut().for_each(|link| link.sent.sharers = slots);
    }

    /// For a link carried over TCP: its socket is full, or has room again.
    pub fn set_blocked(&mut self, link: LinkId, blocked: bool) {
        if let Some(link) = self.links.get_mut(usize::from(link.0)) {
            link.blocked = blocked;
        }
    }

    /// A hub has begun to send the link's packets elsewhere.
    pub(super) fn on_moved(&mut self, link: LinkId) {
        let link = self.slot(link);
        // The driver's word on a full socket was about the old one.
        link.blocked = false;
        link.request_probe();
    }

    pub(super) fn siblings(&self, of: LinkId) -> SmallVec<[Sibling; 8]> {
        let others = self.links.iter().filter(|link| link.id != of && link.is_healthy() && !link.standby);
        others.filter_map(|link| link.controller.sibling(&link.rtt)).collect()
    }

    pub(super) fn announce_link_states(&mut self) {
        let (mut reachable, mut changed, mut fast_link_returned) = (false, false, false);
        for link in &mut self.links {
            reachable |= link.is_alive();
            let state = link.reported_state();
            if std::mem::replace(&mut link.announced, state) != state {
                self.events.push_back(Event::Link { link: link.id, state });
                changed = true;
                fast_link_returned |= state == LinkState::Healthy && !link.settings.thrifty;
            }
        }
        if fast_link_returned {
            self.overtake(|link| link.settings.thrifty);
        }
        if changed && self.links.iter().any(Link::is_healthy) {
            self.overtake(Link::is_late);
        }
        if reachable != self.outage_since.is_none() {
            self.outage_since = (!reachable).then_some(self.now);
            self.events.push_back(Event::Reachable(reachable));
            if !reachable && self.selection.thrifty {
                self.report_reading();
            }
        }
    }

    /// A link's delay has begun to grow, and may go on growing, so a link that is sooner repeats what it holds.
    pub(super) fn on_lagging(&mut self, id: LinkId) {
        let lagging = &self.links[usize::from(id.0)];
        let (arrival, others) =
            (lagging.rtt.min() / 2.0 + lagging.added_delay(), self.selection.allowed(None).without(id));
        let sooner = self.selection.views.iter().any(|view| others.contains(view.id) && view.arrival < arrival / 2.0);
        if sooner && self.scheduler.rescues() {
            self.overtake(|link| link.id == id);
        }
    }

    /// Queues again what the `slow` links hold, which would otherwise keep its flows waiting for seconds.
    fn overtake(&mut self, slow: impl Fn(&Link) -> bool) {
        for link in self.links.iter_mut().filter(|link| slow(link)) {
            link.sent.unsettled().for_each(|packet| packet.requeue(&mut self.fates));
        }
        self.apply_fates();
    }
}
