//! Decides whether a flow from the LAN may open, and with which policy.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use bond::address::Address;
use bond::{FlowId, OpenError, Policy, ResetCode, Session};
use model::status::Code;

use super::lans::Lans;
use super::rules::Rules;
use crate::reactor::Reactor;
use crate::refusal;
use crate::usage::Facts;

/// Numbering starts afresh beyond this many addresses. At worst, two devices then share one fair share for a while.
const MAX_DEVICES: usize = 4096;

#[derive(Default)]
pub struct Admission {
    pub rules: Rules,
    /// Present while some rule names a LAN interface.
    lans: Option<Lans>,
    devices: HashMap<IpAddr, u16>,
}

impl Admission {
    /// Call it at each change of settings, since interfaces may have changed too.
    pub fn look_up_lans(&mut self, needed: bool) {
        self.lans = needed.then(|| self.lans.take().unwrap_or_default());
        self.lans.iter_mut().for_each(Lans::forget);
    }

    /// `None` if a rule blocks the flow.
    pub fn policy(&mut self, facts: &Facts) -> Option<Policy> {
        let mut facts = Cow::Borrowed(facts);
        if let (Some(lans), None, Some(device)) = (&mut self.lans, facts.interface, facts.inside) {
            facts.to_mut().interface = lans.interface_of(device);
        }
        // The hub may use any of a name's addresses, and tries the first one first. A name's owner can change them,
        // so they never lift a block.
        let mut policy = self.rules.policy(&facts)?;
        for &ip in facts.resolved.iter().rev() {
            let outside = SocketAddr::new(ip, facts.outside.port()).into();
            policy = self.rules.policy(&Facts { outside, ..Facts::clone(&facts) })?;
        }
        Some(Policy { device: facts.inside.map_or(0, |inside| self.device(inside.ip())), ..policy })
    }

    pub fn open(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        facts: &Facts,
        address: &Address,
        confirm: bool,
    ) -> Result<FlowId, ResetCode> {
        let Some(policy) = self.policy(facts) else {
            reactor.journal.counters.flows_blocked_by_rule += 1;
            return Err(refusal::BLOCKED);
        };
        match session.open(reactor.now, address.opening(policy, confirm)) {
            Ok(flow) => {
                reactor.journal.counters.flows_opened += 1;
                Ok(flow)
            }
            Err(OpenError::TooManyFlows(limit)) => {
                reactor.journal.counters.flows_refused_by_limit += 1;
                reactor.journal.note(reactor.now, Code::RouterLimit, || {
                    format!(
                        "new connections are refused, because the limit of {limit} flows is reached; look for a device \
                         that opens too many, or raise `flows` under [limits] on both the router and the hub"
                    )
                });
                Err(ResetCode::TOO_MANY_FLOWS)
            }
            Err(OpenError::AddressTooLong) => Err(refusal::UNSUPPORTED),
        }
    }

    fn device(&mut self, address: IpAddr) -> u16 {
        if self.devices.len() >= MAX_DEVICES && !self.devices.contains_key(&address) {
            self.devices.clear();
        }
        let next = self.devices.len() as u16;
        *self.devices.entry(address).or_insert(next)
    }
}
