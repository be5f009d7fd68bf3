//! The default placement: data takes a link only if the other links could not have delivered it sooner.

use rustc_hash::FxHashMap;

use super::fair::Placement;
use super::{FlowView, LinkSet, LinkView, Pick, SessionView, allowed};
use crate::{FlowId, FlowKind, LinkId, Mode, Time};

/// A sparse stream is placed as if this were all it had, so that its first bytes never take a slow link.
const SPARSE_BACKLOG: f64 = 32_768.0;
/// A message up to this size is sent on a second link too while the best one is unsteady, if the second is no more
/// than this many seconds behind.
const HEDGED_BYTES: u64 = 300;
const HEDGE_WITHIN: f64 = 0.1;
/// A sparse datagram flow keeps its link, and so its order, until another is better by this many seconds.
const STICKINESS: f64 = 0.015;
/// Links whose delays differ by less than this can share a datagram flow; the receiver hides the difference.
const SIMILAR: f64 = 0.025;
/// A datagram flow spills from its link once this many seconds of it wait.
const SPILL_AFTER: f64 = 0.01;
/// A datagram flow that is backlogged for this long moves to links with this many times the rate.
const BACKLOGGED_SECONDS: f64 = 0.2;
const WORTH_MOVING: f64 = 1.3;
/// A datagram flow keeps a distant home for this many seconds after it was last bulk.
const HOME_SECONDS: f64 = 10.0;

/// Where a bulk datagram flow lives.
struct Home {
    link: LinkId,
    backlogged_since: Option<Time>,
    bulk_at: Time,
}

pub(super) struct Arrival {
    hedges: bool,
    homes: FxHashMap<FlowId, Home>,
    /// The links that a backlogged datagram flow might move to if their rates were known, and when it last was backlogged.
    to_measure: (LinkSet, Time),
}

/// What the other links could deliver before a packet on `link` arrived.
fn head_start(session: &dyn SessionView, flow: &FlowView, link: &LinkView) -> f64 {
    let lead = |other: &LinkView| match link.arrival - other.arrival {
        // A link that is still speeding up doubles every round trip, so there is no telling what it will have done.
        lead if !other.measured && lead > (2.0 * other.rtt).max(0.05) => f64::INFINITY,
        lead => other.rate * lead.max(0.0),
    };
    allowed(session, flow).map(lead).sum()
}

/// Whether a datagram flow's own link, though suspect, would still beat `link` if it answered now. A false alarm must
/// not send datagrams the long way, where their sender would take them for lost.
fn worth_waiting(session: &dyn SessionView, flow: &FlowView, link: &LinkView) -> bool {
    let own = session.links().iter().find(|own| Some(own.id) == flow.last_link);
    own.is_some_and(|own| own.suspect && own.id != link.id && own.arrival < link.arrival) && !flow.policy.replicate
}

fn similar(a: &LinkView, b: &LinkView) -> bool {
    (a.delay - b.delay).abs() <= SIMILAR
}

impl Arrival {
    pub fn new(mode: Mode) -> Arrival {
        Arrival { hedges: mode == Mode::Balanced, homes: FxHashMap::default(), to_measure: Default::default() }
    }

    fn hedge(&self, session: &dyn SessionView, flow: &FlowView, link: &LinkView) -> LinkSet {
        let worth_it = self.hedges && !link.steady && flow.fresh + flow.lost <= HEDGED_BYTES && !session.thrifty();
        let second = allowed(session, flow).find(|other| other.id != link.id);
        second
            .filter(|second| worth_it && second.arrival < link.arrival + HEDGE_WITHIN)
            .map(|second| second.id)
            .into_iter()
            .collect()
    }

    fn suits_sparse_datagrams(&mut self, session: &dyn SessionView, flow: &FlowView, link: &LinkView) -> bool {
        let Some(best) = allowed(session, flow).next() else { return false };
        if let Some(home) = self.homes.get(&flow.id) {
            // A sender slows down when its round trip grows. Were it then sent the short way at times, it would take
            // what it had overtaken for lost, and never speed up again.
            let distant = allowed(session, flow).find(|own| own.id == home.link && !similar(own, best));
            if session.now().seconds_since(home.bulk_at) > HOME_SECONDS {
                self.homes.remove(&flow.id);
            } else if let Some(distant) = distant {
                return distant.id == link.id;
            }
        }
        let kept = allowed(session, flow).find(|last| Some(last.id) == flow.last_link);
        let kept = kept.filter(|last| last.arrival <= best.arrival + STICKINESS.max(1.2 * best.packet_time));
        kept.unwrap_or(best).id == link.id
    }

    fn suits_bulk_datagrams(&mut self, session: &dyn SessionView, flow: &FlowView, link: &LinkView) -> bool {
        let now = session.now();
        let find = |id: Option<LinkId>| allowed(session, flow).find(|link| Some(link.id) == id);
        let known = self.homes.get(&flow.id).map(|home| home.link);
        let Some(mut here) = find(known).or(find(flow.last_link)).or(allowed(session, flow).next()) else {
            return false;
        };
        let home = self.homes.entry(flow.id).or_insert(Home { link: here.id, backlogged_since: None, bulk_at: now });
        home.bulk_at = now;

        let waiting = flow.fresh as f64;
        let spills = waiting > here.rate * SPILL_AFTER + here.mtu as f64;
        home.backlogged_since = home.backlogged_since.or(Some(now)).filter(|_| spills);
        if home.backlogged_since.is_some_and(|since| now.seconds_since(since) > BACKLOGGED_SECONDS) {
            let group = |centre: &LinkView| -> f64 {
                allowed(session, flow).filter(|link| link.measured && similar(link, centre)).map(|link| link.rate).sum()
            };
            let fastest =
                allowed(session, flow).filter(|link| link.measured).max_by(|a, b| group(a).total_cmp(&group(b)));
            if let Some(better) = fastest.filter(|better| here.measured && group(better) > WORTH_MOVING * group(here)) {
                (here, home.backlogged_since) = (better, None);
            }
            self.to_measure =
                (allowed(session, flow).filter(|link| !similar(link, here)).map(|link| link.id).collect(), now);
        }
        // Within its group it lives on the largest link, and so spills least.
        let larger = |other: &&LinkView| other.measured && similar(other, here) && other.rate > 2.0 * here.rate;
        here = allowed(session, flow).find(larger).filter(|_| spills).unwrap_or(here);
        home.link = here.id;
        link.id == here.id || spills && similar(link, here) && link.arrival < here.arrival + SIMILAR
    }
}

impl Placement for Arrival {
    fn place(
        &mut self,
        session: &dyn SessionView,
        flow: &FlowView,
        sparse: bool,
        share: f64,
        link: &LinkView,
    ) -> Option<Pick> {
        let mut resend = false;
        let suits = match flow.kind {
            FlowKind::Datagram if !session.thrifty() && worth_waiting(session, flow, link) => false,
            FlowKind::Datagram if sparse => self.suits_sparse_datagrams(session, flow, link),
            // One slow link is never enough, and their delays vary too much to keep order anyway.
            FlowKind::Datagram if session.thrifty() => true,
            FlowKind::Datagram => self.suits_bulk_datagrams(session, flow, link),
            FlowKind::Stream => {
                let head_start = head_start(session, flow, link);
                let backlog = (flow.fresh + flow.lost) as f64;
                let backlog = if sparse { backlog.min(SPARSE_BACKLOG) } else { backlog };
                resend = flow.lost as f64 > head_start * share;
                resend || flow.fresh > 0 && backlog > head_start * share
            }
        };
        let copies = if suits && sparse { self.hedge(session, flow, link) } else { LinkSet::default() };
        suits.then_some(Pick { flow: flow.id, resend, skip: 0, sparse, copies })
    }

    fn forget(&mut self, flow: FlowId) {
        self.homes.remove(&flow);
    }

    fn wants_measured(&self, session: &dyn SessionView, link: &LinkView) -> bool {
        let (links, at) = self.to_measure;
        !link.measured && links.contains(link.id) && session.now().seconds_since(at) < 1.0
    }

    fn rescues(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture::*;
    use super::*;

    #[test]
    fn a_datagram_flow_that_slows_down_keeps_its_distant_link_for_a_while() {
        let (near, far) = (link(0, 10, 0.002), link(1, 1000, 0.4));
        let datagrams = FlowView { kind: FlowKind::Datagram, last_link: Some(far.id), ..flow(1, 1) };
        let (mut session, mut arrival) = (Fixture::new(&[near, far], &[]), Arrival::new(Mode::Balanced));
        let mut takers = |seconds, sparse| {
            session.now = Time::ZERO.plus_seconds(seconds);
            [near, far].map(|link| arrival.place(&session, &datagrams, sparse, 1.0, &link).is_some())
        };
        assert_eq!(takers(0.0, false), [false, true]);
        assert_eq!(takers(9.0, true), [false, true]);
        assert_eq!(takers(11.0, true), [true, false]);
    }
}
