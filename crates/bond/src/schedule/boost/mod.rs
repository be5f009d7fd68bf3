//! BOOST's hybrid scheduler (section IV-C of its paper): each flow keeps to one link, the flow that has sent least
//! goes first, and room that is left over goes to any flow that can use it.

mod assign;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use self::assign::Assignment;
use self::slots::{Claim, Plan};
use super::{FlowView, LinkSet, LinkView, Pick, Scheduler, SessionView};
use crate::{FlowId, LinkId, Time};

/// Seconds between two balancings (the paper's gamma), and without data before a flow loses its link.
const BALANCE_EVERY: f64 = 0.1;
const IDLE_AFTER: f64 = 1.0;

struct Active {
    assignment: Assignment,
    replicated: bool,
    /// `None` while it has data.
    idle_since: Option<Time>,
}

#[derive(Default)]
pub(super) struct Boost {
    /// Bytes sent, for every open flow that has sent any.
    sent: BTreeMap<FlowId, u64>,
    active: BTreeMap<FlowId, Active>,
    /// `None` when a new flow, or a change of links, calls for balancing at once.
    balanced_at: Option<Time>,
    /// Links are paced, so a plan takes a while to carry out. It is made afresh when a link finds no slot in it.
    plan: Plan,
    picked_for: Option<LinkId>,
}

impl Boost {
    fn replan(&mut self, session: &dyn SessionView) {
        let now = session.now();
        let mut claims = Vec::new();
        for (&id, active) in self.active.iter_mut().filter(|(_, active)| active.idle_since.is_none()) {
            let Some(flow) = session.flow(id) else { continue };
            if std::mem::replace(&mut active.assignment.allowed, flow.allowed) != flow.allowed {
                self.balanced_at = None;
            }
            let sent = self.sent.get(&id).copied().unwrap_or(0);
            claims.push(Claim { flow, unplaced: flow.fresh + flow.lost, assigned: None, sent });
        }
        if self.balance_due(now) {
            self.active.retain(|_, flow| flow.idle_since.is_none_or(|since| now.seconds_since(since) <= IDLE_AFTER));
            let single = self.active.values_mut().filter(|flow| !flow.replicated);
            assign::balance(session.links(), single.map(|flow| &mut flow.assignment));
            self.balanced_at = Some(now);
        }
        for claim in &mut claims {
            claim.assigned = self.active.get(&claim.flow.id).and_then(|flow| flow.assignment.link);
        }
        self.plan = Plan::new(session.links(), claims);
    }

    fn balance_due(&self, now: Time) -> bool {
        self.balanced_at.is_none_or(|at| now.seconds_since(at) >= BALANCE_EVERY)
    }

    /// `None` also if the plan has been overtaken by events.
    fn planned(&self, session: &dyn SessionView, link: LinkId) -> Option<Pick> {
        let (id, sooner) = self.plan.next(link)?;
        let flow = session.flow(id).filter(|flow| flow.allowed.contains(link))?;
        // Lost data heads the flow's queue. Every link carries a replicated flow, so there the order is the queue's.
        let sooner = if flow.policy.replicate { 0 } else { sooner };
        let (resend, skip) = (flow.lost > sooner || flow.fresh == 0, sooner.saturating_sub(flow.lost));
        // BOOST hands datagrams on as they come, which is what `sparse` asks for.
        Some(Pick { flow: id, resend, skip, sparse: true, copies: LinkSet::default() })
    }
}

impl Scheduler for Boost {
    fn on_ready(&mut self, _: &dyn SessionView, flow: &FlowView) {
        let active = self.active.entry(flow.id).or_insert_with(|| {
            self.balanced_at = None;
            Active { assignment: Assignment::default(), replicated: false, idle_since: None }
        });
        (active.replicated, active.idle_since) = (flow.policy.replicate, None);
        self.plan = Plan::default();
    }

    fn pick(&mut self, session: &dyn SessionView, link: &LinkView) -> Option<Pick> {
        self.picked_for = Some(link.id);
        self.planned(session, link.id).filter(|_| !self.balance_due(session.now())).or_else(|| {
            self.replan(session);
            self.planned(session, link.id)
        })
    }

    fn on_sent(&mut self, session: &dyn SessionView, flow: FlowId, bytes: usize, drained: bool) {
        if let Some(link) = self.picked_for.filter(|_| bytes > 0) {
            self.plan.use_slot(link);
            *self.sent.entry(flow).or_default() += bytes as u64;
        }
        if let Some(active) = self.active.get_mut(&flow).filter(|_| drained) {
            active.idle_since = Some(session.now());
        }
    }

    fn forget(&mut self, flow: FlowId) {
        self.sent.remove(&flow);
        self.active.remove(&flow);
    }
}
