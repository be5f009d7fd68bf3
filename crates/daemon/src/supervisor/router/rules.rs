//! The config's rules, as the data path and the firewall each need them.

use proxy::Protocol;

use super::Site;
use crate::config::{Bypass, EngineKind, Match, Rule, WithoutHub};
use crate::engine;
use crate::status::State;

impl Site {
    pub(super) fn engine_rule(&self, rule: &Rule) -> engine::Rule {
        let Match { protocols, ports, sources, destinations, interfaces: wanted } = rule.traffic.clone();
        let present = self.interfaces.iter().filter(|(_, name)| wanted.iter().any(|wanted| wanted.matches(name)));
        let mut interfaces: Vec<_> = present.map(|(index, _)| *index).collect();
        // No interface has the index 0, whereas an empty list would match them all.
        if interfaces.is_empty() && !wanted.is_empty() {
            interfaces.push(0);
        }
        engine::Rule {
            protocols,
            ports,
            sources,
            destinations,
            interfaces,
            dscp: rule.dscp.clone(),
            priority: rule.priority,
            replicate: rule.replicate,
            links: rule.links.clone(),
            block: rule.block,
        }
    }

    pub(super) fn host_state(&self) -> host::Desired {
        let config = &self.config;
        let links = super::links::patterns(config);
        if !self.intercepting {
            return host::Desired { links, scope: host::Scope::Watch };
        }
        let mut rules: Vec<_> = config.bypasses.iter().map(|bypass| self.bypass_rule(bypass)).collect();
        // The bond's data path enforces blocks, but does not see what goes out directly.
        if self.state() == State::Direct || config.engine == EngineKind::Mptcp {
            rules.extend(config.rules.iter().filter_map(block_rule));
        }
        let mode = match self.state() {
            State::Direct => host::Mode::Direct { link: self.links.best_for_direct() },
            State::Blocked => host::Mode::Block,
            _ => host::Mode::Bond,
        };
        let intercept = host::Intercept {
            lan: config.lan.iter().map(|interface| interface.0.clone()).collect(),
            mode,
            fail_closed: config.without_hub != WithoutHub::Direct,
            ipv6: self.hubs.ipv6.unwrap_or(false),
            rules,
        };
        host::Desired { links, scope: host::Scope::Intercept(intercept) }
    }

    fn bypass_rule(&self, bypass: &Bypass) -> host::Rule {
        let device = match &bypass.link {
            None => self.links.best_for_direct(),
            // A link that was turned off stays within reach of a rule that names it, for its modem's page.
            Some(word) => {
                let named = self.links.current.iter().filter(|link| link.is_called(word) && link.is_ready());
                named.filter_map(|link| link.device.as_ref()).map(|device| device.name.clone()).next()
            }
        };
        let action = device.map_or(host::Action::Block, |device| host::Action::Bypass { link: Some(device) });
        host::Rule { macs: bypass.macs.iter().map(|mac| mac.0).collect(), ..host_rule(&bypass.traffic, action) }
    }
}

fn block_rule(rule: &Rule) -> Option<host::Rule> {
    let action = if rule.block? { host::Action::Block } else { host::Action::Bond };
    Some(host::Rule { dscp: rule.dscp.clone(), ..host_rule(&rule.traffic, action) })
}

fn host_rule(traffic: &Match, action: host::Action) -> host::Rule {
    let numbers = |protocol: &Protocol| match protocol {
        Protocol::Tcp => &[libc::IPPROTO_TCP][..],
        Protocol::Udp => &[libc::IPPROTO_UDP],
        Protocol::Icmp => &[libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6],
    };
    host::Rule {
        protocols: traffic.protocols.iter().flat_map(numbers).map(|&number| number as u8).collect(),
        sources: traffic.sources.clone(),
        destinations: traffic.destinations.clone(),
        ports: traffic.ports.clone(),
        interfaces: traffic.interfaces.iter().map(|interface| interface.0.clone()).collect(),
        action,
        ..host::Rule::default()
    }
}
