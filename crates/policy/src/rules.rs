//! Turns what is known of a flow into its policy.

use std::net::{IpAddr, SocketAddr};

use bond::{Policy, Priority};
use ipnet::IpNet;
use model::engine::Rule;
use model::{Destination, Protocol};
use wildmatch::WildMatch;

/// DNS, and DNS over TLS and QUIC. Everything else waits for these, so by default they wait for nothing.
const DNS_PORTS: [u16; 2] = [53, 853];

/// What is known of a flow, for rules to match.
#[derive(Clone, Debug)]
pub struct Facts {
    pub protocol: Protocol,
    /// The end on the LAN, whichever end called. A hub does not know it.
    pub inside: Option<SocketAddr>,
    pub outside: Destination,
    /// The addresses of `outside`, if that is a name and the hub was asked.
    pub resolved: Vec<IpAddr>,
    /// The port that was called, which for a forward is the one on the LAN.
    pub port: Option<u16>,
    pub interface: Option<u32>,
    pub dscp: Option<u8>,
}

impl Facts {
    pub fn new(protocol: Protocol, inside: Option<SocketAddr>, outside: Destination) -> Self {
        let port = (protocol != Protocol::Icmp).then(|| outside.port());
        Self { protocol, inside, outside, resolved: Vec::new(), port, interface: None, dscp: None }
    }
}

/// Each list of links that rules name takes one bit of a link's 64 labels.
#[derive(Debug, PartialEq, Eq)]
pub struct TooManyLinkSets;

#[derive(Default, PartialEq)]
pub struct Rules {
    rules: Vec<Rule>,
    /// The different lists of links that rules name. A list's place here is its label.
    link_sets: Vec<Vec<String>>,
}

impl Rules {
    pub fn new(rules: Vec<Rule>) -> Result<Self, TooManyLinkSets> {
        let mut link_sets = Vec::new();
        for set in rules.iter().filter_map(|rule| rule.links.as_ref()) {
            if !link_sets.contains(set) {
                link_sets.push(set.clone());
            }
        }
        if link_sets.len() > u64::BITS as usize {
            return Err(TooManyLinkSets);
        }
        Ok(Self { rules, link_sets })
    }

    /// Whether a flow's LAN interface can matter, so that it is worth looking up.
    pub fn match_interfaces(&self) -> bool {
        self.rules.iter().any(|rule| !rule.interfaces.is_empty())
    }

    /// Whether a name's addresses must be known before a flow to it opens.
    pub fn match_destinations(&self) -> bool {
        self.rules.iter().any(|rule| !rule.destinations.is_empty())
    }

    /// One bit for each list that names a link, by its own name or by its device's.
    pub fn labels(&self, name: &str, device: Option<&str>) -> u64 {
        let names = |glob: &String| device.into_iter().chain([name]).any(|name| WildMatch::new(glob).matches(name));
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
            deadline: matching().find_map(|rule| rule.deadline),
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
        let policy = Policy { priority: Priority::High, replicate: true, links: Some(1), ..Policy::default() };
        assert_eq!(rules.policy(&udp_to(2)), Some(policy));
        assert_eq!(rules.policy(&udp_to(3)), None);
    }
}
