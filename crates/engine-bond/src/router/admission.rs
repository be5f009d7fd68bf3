//! Puts a router's flows to [`policy::admission`], with what only the system knows, and counts the outcomes.

use std::borrow::Cow;

use bond::address::Address;
use bond::{FlowId, OpenError, Policy, ResetCode, Session};
use policy::admission::Refusal;
use policy::rules::{Facts, Rules};
use relay::Reactor;

use super::lans::Lans;

#[derive(Default)]
pub struct Admission {
    inner: policy::admission::Admission,
    /// Present while some rule names a LAN interface.
    lans: Option<Lans>,
}

impl Admission {
    /// Call it at each change of settings, since interfaces may have changed too. Returns whether the rules have.
    pub fn set_rules(&mut self, rules: Rules) -> bool {
        self.lans = rules.match_interfaces().then(|| self.lans.take().unwrap_or_default());
        self.lans.iter_mut().for_each(Lans::forget);
        std::mem::replace(&mut self.inner.rules, rules) != self.inner.rules
    }

    fn with_interface<'a>(&mut self, facts: &'a Facts) -> Cow<'a, Facts> {
        match (&mut self.lans, facts.interface, facts.inside) {
            (Some(lans), None, Some(device)) => {
                Cow::Owned(Facts { interface: lans.interface_of(device), ..facts.clone() })
            }
            _ => Cow::Borrowed(facts),
        }
    }

    /// `None` if a rule blocks the flow.
    pub fn policy(&mut self, facts: &Facts) -> Option<Policy> {
        let facts = self.with_interface(facts);
        self.inner.policy(&facts)
    }

    pub fn open(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        facts: &Facts,
        address: &Address,
        confirm: bool,
    ) -> Result<FlowId, ResetCode> {
        let facts = self.with_interface(facts);
        let opened = self.inner.open(reactor.now, session, &facts, address, confirm);
        match opened {
            Ok(_) => reactor.journal.counters.flows_opened += 1,
            Err(Refusal::Blocked) => reactor.journal.counters.flows_blocked_by_rule += 1,
            Err(Refusal::Session(OpenError::TooManyFlows(limit))) => {
                reactor.journal.note_flow_limit(reactor.now, limit as usize);
            }
            Err(_) => {}
        }
        opened.map_err(Refusal::code)
    }
}
