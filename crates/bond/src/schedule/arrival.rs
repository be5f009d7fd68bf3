//! The default placement: data takes a link only if the other links could not have delivered it sooner.

use rustc_hash::FxHashMap;

use super::fair::{Offer, Placement};
use super::{LinkSet, LinkView, Pick, SessionView};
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

/// The link that a bulk datagram flow keeps to.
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
fn head_start(offer: &Offer) -> f64 {
    let lead = |other: &LinkView| match offer.link.arrival - other.arrival {
        // A link that is still speeding up doubles every round trip, so there is no telling what it will have done.
        lead if !other.measured && lead > (2.0 * other.rtt).max(0.05) => f64::INFINITY,
        lead => other.rate * lead.max(0.0),
    };
    offer.allowed().map(lead).sum()
}

/// Whether a datagram flow's own link, though suspect, would still beat `link` if it answered now. A false alarm must
/// not send datagrams the long way, where their sender would take them for lost.
fn worth_waiting(Offer { session, flow, link, .. }: &Offer) -> bool {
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

    fn hedge(&self, offer @ Offer { session, flow, link, .. }: &Offer) -> LinkSet {
        let worth_it =
            self.hedges && !link.steady && flow.fresh + flow.lost <= HEDGED_BYTES && session.profile().hedges;
        let second = offer.allowed().filter(|other| other.id != link.id).take(usize::from(worth_it));
        second.filter(|second| second.arrival < link.arrival + HEDGE_WITHIN).map(|second| second.id).collect()
    }

    fn suits_sparse_datagrams(&mut self, offer @ Offer { session, flow, link, .. }: &Offer) -> bool {
        let Some(best) = offer.allowed().next() else { return false };
        if let Some(home) = self.homes.get(&flow.id) {
            // An application slows down on a distant link, and then looks sparse. If some of its datagrams took a near
            // link, it would count those that they overtook as lost, and never speed up again.
            let distant = offer.allowed().find(|own| own.id == home.link && !similar(own, best));
            if session.now().seconds_since(home.bulk_at) > HOME_SECONDS {
                self.homes.remove(&flow.id);
            } else if let Some(distant) = distant {
                return distant.id == link.id;
            }
        }
        let kept = offer.allowed().find(|last| Some(last.id) == flow.last_link);
        let kept = kept.filter(|last| last.arrival <= best.arrival + STICKINESS.max(1.2 * best.packet_time));
        kept.unwrap_or(best).id == link.id
    }

    fn suits_bulk_datagrams(&mut self, offer @ Offer { session, flow, link, .. }: &Offer) -> bool {
        let now = session.now();
        let find = |id: Option<LinkId>| offer.allowed().find(|link| Some(link.id) == id);
        let known = self.homes.get(&flow.id).map(|home| home.link);
        let Some(mut here) = find(known).or(find(flow.last_link)).or(offer.allowed().next()) else {
            return false;
        };
        let home = self.homes.entry(flow.id).or_insert(Home { link: here.id, backlogged_since: None, bulk_at: now });
        home.bulk_at = now;

        let waiting = flow.fresh as f64;
        let spills = waiting > here.rate * SPILL_AFTER + here.mtu as f64;
        home.backlogged_since = home.backlogged_since.or(Some(now)).filter(|_| spills);
        if home.backlogged_since.is_some_and(|since| now.seconds_since(since) > BACKLOGGED_SECONDS) {
            let group = |centre: &LinkView| -> f64 {
                offer.allowed().filter(|link| link.measured && similar(link, centre)).map(|link| link.rate).sum()
            };
            let fastest = offer.allowed().filter(|link| link.measured).max_by(|a, b| group(a).total_cmp(&group(b)));
            if let Some(better) = fastest.filter(|better| here.measured && group(better) > WORTH_MOVING * group(here)) {
                (here, home.backlogged_since) = (better, None);
            }
            self.to_measure = (offer.allowed().filter(|link| !similar(link, here)).map(|link| link.id).collect(), now);
        }
        // Among links of similar delay it keeps to the fastest, so that the least spills onto others.
        let larger = |other: &&LinkView| other.measured && similar(other, here) && other.rate > 2.0 * here.rate;
        here = offer.allowed().find(larger).filter(|_| spills).unwrap_or(here);
        home.link = here.id;
        link.id == here.id || spills && similar(link, here) && link.arrival < here.arrival + SIMILAR
    }
}

impl Placement for Arrival {
    fn place(&mut self, offer: &Offer) -> Option<Pick> {
        let &Offer { session, flow, sparse, share, .. } = offer;
        let (mut resend, ordered) = (false, session.profile().orders_datagrams);
        let suits = match flow.kind {
            FlowKind::Datagram if ordered && worth_waiting(offer) => false,
            FlowKind::Datagram if sparse => self.suits_sparse_datagrams(offer),
            FlowKind::Datagram => !ordered || self.suits_bulk_datagrams(offer),
            FlowKind::Stream => {
                let head_start = head_start(offer);
                let backlog = (flow.fresh + flow.lost) as f64;
                let backlog = if sparse { backlog.min(SPARSE_BACKLOG) } else { backlog };
                resend = flow.lost as f64 > head_start * share;
                resend || flow.fresh > 0 && backlog > head_start * share
            }
        };
        let copies = if suits && sparse { self.hedge(offer) } else { LinkSet::default() };
        suits.then_some(Pick { resend, copies, ..offer.accept() })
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
    use super::super::FlowView;
    use super::super::fixture::*;
    use super::*;

    #[test]
    fn a_datagram_flow_that_slows_down_keeps_its_distant_link_for_a_while() {
        let (near, far) = (link(0, 10, 0.002), link(1, 1000, 0.4));
        let datagrams = FlowView { kind: FlowKind::Datagram, last_link: Some(far.id), ..flow(1, 1) };
        let (mut session, mut arrival) = (Fixture::new(&[near, far], &[]), Arrival::new(Mode::Balanced));
        let mut takers = |seconds, sparse| {
            session.now = Time::ZERO.plus_seconds(seconds);
            [near, far].map(|link| arrival.place(&Offer { sparse, ..session.offer(&link, &datagrams) }).is_some())
        };
        assert_eq!(takers(0.0, false), [false, true]);
        assert_eq!(takers(9.0, true), [false, true]);
        assert_eq!(takers(11.0, true), [true, false]);
    }
}
