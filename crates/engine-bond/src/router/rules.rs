//! Turns what is known of a flow into its policy.

use std::net::IpAddr;

use bond::{Policy, Priority};
use ipnet::IpNet;
use model::engine::{Rule, WanLink};

use crate::Error;
use crate::usage::Facts;

/// DNS, and DNS over TLS and QUIC. Everything else waits for these, so by default they wait for nothing.
const DNS_PORTS: [u16; 2] = [53, 853];

#[derive(Default, PartialEq)]
pub struct Rules {
    rules: Vec<Rule>,
    /// The different lists of links that rules name. A list's place here is its label.
    link_sets: Vec<Vec<String>>,
}

impl Rules {
    pub fn new(rules: Vec<Rule>) -> Result<Self, Error> {
        let mut link_sets = Vec::new();
        for set in rules.iter().filter_map(|rule| rule.links.as_ref()) {
            if !link_sets.contains(set) {
                link_sets.push(set.clone());
            }
        }
        if link_sets.len() > u64::BITS as usize {
            return Err(Error::TooManyLinkSets);
        }
        Ok(Self { rules, link_sets })
    }

    /// One bit for each list that names this link.
    pub fn labels(&self, link: &WanLink) -> u64 {
        let names =
            |glob: &String| link.device.iter().chain([&link.bond.name]).any(|name| host::glob_matches(glob, name));
        self.link_sets.iter().enumerate().filter(|(_, set)| set.iter().any(names)).map(|(label, _)| 1 << label).sum()
    }

    /// `None` if the flow is blocked. The device is left for the caller to number.
    pub fn policy(&self, facts: &Facts) -> Option<Policy> {
        let matching = || self.rules.iter().filter(|rule| matches(rule, facts));
        if matching().find_map(|rule| rule.block) == Some(true) {
            return None;
        }
        let is_dns = facts.port.is_some_and(|port| DNS_PORTS.contains(&port));
        let usual = if is_dns { Priority::High } else { Priority::Normal };
        let links = matching().find_map(|rule| rule.links.as_ref());
        Some(Policy {
            priority: matching().find_map(|rule| rule.priority).unwrap_or(usual),
            replicate: matching().find_map(|rule| rule.replicate).unwrap_or(false),
            links: self.link_sets.iter().position(|set| Some(set) == links).map(|label| label as u8),
            device: 0,
        })
    }
}

fn matches(rule: &Rule, facts: &Facts) -> bool {
    /// A condition on something unknown, such as the address behind a name, is not met.
    fn meets<C, V: Copy>(conditions: &[C], value: Option<V>, test: impl Fn(&C, V) -> bool) -> bool {
        conditions.is_empty() || value.is_some_and(|value| conditions.iter().any(|condition| test(condition, value)))
    }
    let holds = |net: &IpNet, ip: IpAddr| net.contains(&ip);
    meets(&rule.protocols, Some(facts.protocol), |wanted, protocol| *wanted == protocol)
        && meets(&rule.ports, facts.port, |range, port| range.contains(&port))
        && meets(&rule.sources, facts.inside.map(|inside| inside.ip()), holds)
        && meets(&rule.destinations, facts.outside.ip(), holds)
        && meets(&rule.interfaces, facts.interface, |wanted, interface| *wanted == interface)
        && meets(&rule.dscp, facts.dscp, |wanted, dscp| *wanted == dscp)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use model::{Destination, Protocol};

    use super::*;

    fn udp_to(port: u16) -> Facts {
        let outside = SocketAddr::from(([203, 0, 113, 2], port)).into();
        Facts {
            interface: Some(3),
            dscp: Some(46),
            ..Facts::new(Protocol::Udp, "192.168.1.5:4000".parse().ok(), outside)
        }
    }

    fn rules(rules: &[Rule]) -> Rules {
        Rules::new(rules.to_vec()).unwrap()
    }

    #[test]
    fn dns_is_urgent_unless_a_rule_says_otherwise() {
        assert_eq!(rules(&[]).policy(&udp_to(53)).unwrap().priority, Priority::High);
        assert_eq!(rules(&[]).policy(&udp_to(54)), Some(Policy::default()));
        let low = Rule { priority: Some(Priority::Low), ..Rule::default() };
        assert_eq!(rules(&[low]).policy(&udp_to(53)).unwrap().priority, Priority::Low);
    }

    #[test]
    fn every_condition_must_be_met() {
        let rules = rules(&[Rule {
            protocols: vec![Protocol::Udp],
            ports: vec![1..=1, 5060..=5070],
            sources: vec!["192.168.1.0/24".parse().unwrap()],
            destinations: vec!["203.0.113.0/24".parse().unwrap()],
            interfaces: vec![3],
            dscp: vec![46],
            block: Some(true),
            ..Rule::default()
        }]);
        let call = udp_to(5070);
        assert_eq!(rules.policy(&call), None);
        for other in [
            udp_to(5071),
            Facts { protocol: Protocol::Tcp, ..call.clone() },
            Facts { inside: "192.168.2.5:4000".parse().ok(), ..call.clone() },
            Facts { outside: Destination::Name("example.org".into(), 5070), ..call.clone() },
            Facts { interface: None, ..call.clone() },
            Facts { dscp: Some(0), ..call.clone() },
        ] {
            assert!(rules.policy(&other).is_some(), "{other:?}");
        }
    }

    #[test]
    fn the_first_rule_with_a_setting_decides_it() {
        let rules = rules(&[
            Rule { ports: vec![1..=1], links: Some(vec!["sat".into()]), ..Rule::default() },
            Rule { ports: vec![2..=2], block: Some(false), priority: Some(Priority::High), ..Rule::default() },
            Rule { priority: Some(Priority::Low), replicate: Some(true), block: Some(true), ..Rule::default() },
            Rule { links: Some(vec!["lte*".into()]), ..Rule::default() },
        ]);
        let policy = Policy { priority: Priority::High, replicate: true, links: Some(1), device: 0 };
        assert_eq!(rules.policy(&udp_to(2)), Some(policy));
        assert_eq!(rules.policy(&udp_to(3)), None);
    }
}
