//! Where `arrival` puts datagrams. Each link takes the one that it will deliver just as the sooner links have delivered
//! those before it, so they arrive nearly in order, and a flow that one link can carry uses no other.

use super::fair::Offer;
use super::{LinkSet, LinkView, Pick};
use crate::LinkId;
use crate::Time;
use crate::deadline::Terms;

/// A paced flow keeps its link, and so its order, until another is better by this many seconds.
const STICKINESS: f64 = 0.015;
/// With this many seconds to spare, a datagram is not resent until it is known to be lost.
const LEISURE: f64 = 0.3;
/// A paced flow is copied to a second link while its own loses or delays more than this share of its packets, unless
/// a resend would have this many seconds to spare for a radio's slots and the rest of a burst.
const TROUBLED: f64 = 0.02;
const RESEND_MARGIN: f64 = 0.07;
/// A resend, which holds up an ordered flow, is copied if its link loses more than this share.
const LOSSY: f64 = 0.005;
/// Links of an elastic flow that are still finding their rates take turns if their delays differ by less than this
/// share. Otherwise the second would start to speed up only when the first was full.
const STARTING_TOGETHER: f64 = 0.2;
/// A flow is cramped while its queue would take this many seconds to drain. Far links are measured then, and for this
/// many seconds after.
const CRAMPED: f64 = 0.03;
const MEASURE_FOR: f64 = 1.0;

#[derive(Default)]
pub(super) struct Datagrams {
    /// Links that a flow might add if their rates were known, and when it last wanted more.
    to_measure: (LinkSet, Time),
}

/// Whether a flow's own link, though suspect, would still beat `link` if it answered now. A false alarm must not send
/// datagrams the long way.
fn worth_waiting(Offer { session, flow, link, .. }: &Offer) -> bool {
    let own = session.links().iter().find(|own| Some(own.id) == flow.last_link);
    own.is_some_and(|own| own.suspect && own.id != link.id && own.arrival < link.arrival) && !flow.policy.replicate
}

/// The link that gets a copy of what `offer` is about to send, if the risk is worth that.
fn insure(offer @ Offer { link, flow, .. }: &Offer, terms: &Terms, resend: bool) -> Option<LinkId> {
    let second = offer.allowed().find(|other| other.id != link.id && other.delay <= terms.farthest)?;
    let risky = if terms.elastic {
        resend && link.odds.loss > LOSSY
    } else {
        let spare = terms.deadline - link.patience - second.rtt / 2.0;
        let unrepairable = link.odds.trouble > TROUBLED && spare < RESEND_MARGIN && !link.needs_coding(terms);
        // Copies must not take the room that the flow itself needs.
        let has_room = (flow.fresh as f64) < CRAMPED * link.rate.min(second.rate);
        !resend && has_room && (unrepairable || link.odds.silence_due && spare < LEISURE)
    };
    (risky && terms.speculates && second.free && second.profile.hedges && link.profile.hedges).then_some(second.id)
}

impl Datagrams {
    pub fn place(&mut self, offer: &Offer, terms: &Terms) -> Option<Pick> {
        let &Offer { session, flow, link, sparse, share } = offer;
        let ordered = session.profile().orders_datagrams;
        if !ordered && !sparse {
            return Some(Pick { resend: flow.lost > 0, ..offer.accept() });
        }
        let within = || offer.allowed().filter(|link| link.delay <= terms.farthest);
        if flow.fresh as f64
            > CRAMPED * share * within().filter(|link| link.measured).map(|link| link.rate).sum::<f64>()
            && within().any(|link| link.measured)
        {
            let beyond = offer.allowed().filter(|link| link.delay > terms.farthest && terms.extended && !terms.ruled);
            self.to_measure = (beyond.map(|link| link.id).collect(), session.now());
        }
        if link.delay > terms.farthest || ordered && worth_waiting(offer) {
            return None;
        }

        let stickiness = STICKINESS.max(1.2 * within().next()?.packet_time);
        let sticks = |link: &LinkView| !terms.elastic && flow.lost == 0 && Some(link.id) == flow.last_link;
        let arrival = |link: &LinkView| match terms.elastic && !link.measured {
            true => link.arrival + STARTING_TOGETHER * link.delay * link.in_flight as f64 / link.window.max(1) as f64,
            false => link.arrival - if sticks(link) { stickiness } else { 0.0 },
        };
        let lead = |other: &LinkView| other.rate * (arrival(link) - arrival(other)).max(0.0);
        let head_start = (within().map(lead).sum::<f64>() * share).ceil() as u64;
        if flow.fresh + flow.lost <= head_start || !ordered && head_start > 0 {
            return None;
        }
        let hurried = if terms.elastic { sparse } else { terms.deadline - terms.farthest < LEISURE };
        let (resend, skip) = (flow.lost > head_start, head_start.saturating_sub(flow.lost));
        let copies: LinkSet = insure(offer, terms, resend).into_iter().collect();
        Some(Pick { flow: flow.id, resend, skip, sparse: hurried && copies.is_empty() || !ordered, copies })
    }

    pub fn wants_measured(&self, now: Time, link: &LinkView) -> bool {
        let (links, at) = self.to_measure;
        !link.measured && links.contains(link.id) && now.seconds_since(at) < MEASURE_FOR
    }
}
