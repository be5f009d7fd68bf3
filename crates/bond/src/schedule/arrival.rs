//! The default placement: data takes a link only if the other links could not have delivered it sooner.

use super::datagrams::Datagrams;
use super::fair::{Offer, Placement};
use super::{LinkSet, LinkView, Pick, SessionView};
use crate::Mode;

/// A sparse stream is placed as if this were all it had, so that its first bytes never take a slow link.
const SPARSE_BACKLOG: f64 = 32_768.0;
/// A message up to this size is sent on a second link too while the best one is unsteady, if the second is no more
/// than this many seconds behind.
const HEDGED_BYTES: u64 = 300;
const HEDGE_WITHIN: f64 = 0.1;

pub(super) struct Arrival {
    hedges: bool,
    datagrams: Datagrams,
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

impl Arrival {
    pub fn new(mode: Mode) -> Arrival {
        Arrival { hedges: mode == Mode::Balanced, datagrams: Datagrams::default() }
    }

    fn hedge(&self, offer @ Offer { session, flow, link, .. }: &Offer) -> LinkSet {
        let worth_it =
            self.hedges && !link.steady && flow.fresh + flow.lost <= HEDGED_BYTES && session.profile().hedges;
        let second = offer.allowed().filter(|other| other.id != link.id).take(usize::from(worth_it));
        second.filter(|second| second.arrival < link.arrival + HEDGE_WITHIN).map(|second| second.id).collect()
    }
}

fn place_stream(offer: &Offer) -> Option<Pick> {
    let (flow, head_start) = (offer.flow, head_start(offer) * offer.share);
    let backlog = (flow.fresh + flow.lost) as f64;
    let backlog = if offer.sparse { backlog.min(SPARSE_BACKLOG) } else { backlog };
    let resend = flow.lost as f64 > head_start;
    (resend || flow.fresh > 0 && backlog > head_start).then(|| Pick { resend, ..offer.accept() })
}

impl Placement for Arrival {
    fn place(&mut self, offer: &Offer) -> Option<Pick> {
        let pick = match &offer.flow.terms {
            Some(terms) => self.datagrams.place(offer, terms),
            None => place_stream(offer),
        }?;
        Some(if offer.sparse && pick.copies.is_empty() { Pick { copies: self.hedge(offer), ..pick } } else { pick })
    }

    fn wants_measured(&self, session: &dyn SessionView, link: &LinkView) -> bool {
        self.datagrams.wants_measured(session.now(), link)
    }

    fn rescues(&self) -> bool {
        true
    }
}
