//! The schedulers known from Multipath TCP. They choose the link; [`super::fair`] chooses the flow.

use super::fair::{Offer, Placement};
use super::{LinkView, Pick};
use crate::LinkId;

/// A link takes only what the windows of the links with shorter round trips have no room for.
pub(super) struct MinRtt;

impl Placement for MinRtt {
    fn place(&mut self, offer: &Offer) -> Option<Pick> {
        let nearer = offer.allowed().filter(|other| other.rtt < offer.link.rtt);
        let room: u64 = nearer.map(|other| other.free_packets() * other.mtu as u64).sum();
        ((offer.flow.fresh + offer.flow.lost) as f64 > room as f64 * offer.share).then(|| offer.accept())
    }
}

/// The links take a frame each in turn. One that may not send loses its turn.
#[derive(Default)]
pub(super) struct RoundRobin {
    offered: Option<LinkId>,
    last: Option<LinkId>,
}

impl Placement for RoundRobin {
    fn place(&mut self, offer: &Offer) -> Option<Pick> {
        let open = offer.allowed().filter(|other| other.open || other.id == offer.link.id).map(|other| other.id);
        self.offered = open.min_by_key(|&id| (Some(id) <= self.last, id));
        (self.offered == Some(offer.link.id)).then(|| offer.accept())
    }

    fn on_sent(&mut self, bytes: usize) {
        if bytes > 0 {
            self.last = self.offered;
        }
    }
}

/// A link that has caught up takes the next frame, and all the others get a copy.
pub(super) struct Redundant;

impl Placement for Redundant {
    fn place(&mut self, offer: &Offer) -> Option<Pick> {
        // A flow that is kept to slow links would otherwise wait for ever behind other flows' copies.
        let leads = !offer.link.behind || offer.allowed().all(|other| other.behind);
        leads.then(|| Pick { copies: offer.flow.allowed, ..offer.accept() })
    }
}

/// Out-of-order transmission for in-order arrival.
///
/// OTIAS queues each packet on the link where it would arrive first, after `(queued / cwnd + 1/2) * srtt`. A link that
/// is free now thus gets the packet that follows all those which nearer links deliver within half its round trip.
pub(super) struct Otias;

impl Placement for Otias {
    fn place(&mut self, offer: &Offer) -> Option<Pick> {
        let Offer { flow, link, share, .. } = offer;
        let delivers_first = |other: &LinkView| other.cwnd() * ((link.rtt / other.rtt - 1.0) / 2.0).max(0.0);
        let ahead = (offer.allowed().map(delivers_first).sum::<f64>() * share) as u64;
        let (resend, skip) = (flow.lost > ahead, ahead.saturating_sub(flow.lost));
        (flow.fresh + flow.lost > ahead).then(|| Pick { resend, skip, ..offer.accept() })
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture::*;
    use super::super::{FlowView, LinkSet};
    use super::*;

    /// What each link would be given.
    fn offers(placement: &mut impl Placement, links: &[LinkView], flow: FlowView) -> Vec<Option<Pick>> {
        let session = Fixture::new(links, &[]);
        links.iter().map(|link| placement.place(&session.offer(link, &flow)).filter(|_| link.open)).collect()
    }

    fn takers(placement: &mut impl Placement, links: &[LinkView], flow: FlowView) -> Vec<bool> {
        offers(placement, links, flow).iter().map(Option::is_some).collect()
    }

    #[test]
    fn minrtt_spills_only_what_the_nearer_window_cannot_hold() {
        let (near, far) = (link(0, 10, 0.125), link(1, 10, 0.5));
        assert_eq!(takers(&mut MinRtt, &[near, far], flow(1, 10)), [true, false]);
        assert_eq!(takers(&mut MinRtt, &[near, far], flow(1, 11)), [true, true]);
        assert_eq!(takers(&mut MinRtt, &[full(near), far], flow(1, 1)), [false, true]);
        let pacing = LinkView { open: false, ..near };
        assert_eq!(takers(&mut MinRtt, &[pacing, far], flow(1, 1)), [false, false]);
        assert_eq!(takers(&mut MinRtt, &[pacing, far], FlowView { allowed: LinkSet(2), ..flow(1, 1) }), [false, true]);
    }

    #[test]
    fn round_robin_goes_round_and_passes_over_a_full_link() {
        let links = [link(3, 10, 0.1), link(0, 10, 0.2), full(link(1, 10, 0.3)), link(2, 10, 0.4)];
        let (session, mut turns) = (Fixture::new(&links, &[]), RoundRobin::default());
        let order = [(); 5].map(|()| {
            let taker = links.iter().find(|link| link.open && turns.place(&session.offer(link, &flow(1, 9))).is_some());
            turns.on_sent(100);
            taker.unwrap().id.0
        });
        assert_eq!(order, [0, 2, 3, 0, 2]);
    }

    #[test]
    fn redundant_gives_new_data_to_a_link_that_is_behind_only_if_the_flow_has_no_other() {
        let links = [link(0, 10, 0.1), LinkView { behind: true, ..link(1, 10, 0.1) }];
        assert_eq!(takers(&mut Redundant, &links, flow(1, 1)), [true, false]);
        assert!(takers(&mut Redundant, &links, FlowView { allowed: LinkSet(2), ..flow(1, 1) })[1]);
    }

    #[test]
    fn otias_gives_the_far_link_the_packet_that_arrives_in_order() {
        // 0.3125 s is half the far round trip, and (20 / 10 + 1/2) of the near one.
        let links = [full(link(0, 10, 0.125)), link(1, 10, 0.625)];
        let far = |flow| offers(&mut Otias, &links, flow)[1].map(|pick| (pick.resend, pick.skip / MTU));
        assert_eq!(far(flow(1, 20)), None);
        assert_eq!(far(flow(1, 21)), Some((false, 20)));
        assert_eq!(far(FlowView { lost: 5 * MTU, ..flow(1, 21) }), Some((false, 15)));
        assert_eq!(far(FlowView { lost: 21 * MTU, ..flow(1, 0) }), Some((true, 0)));
    }
}
