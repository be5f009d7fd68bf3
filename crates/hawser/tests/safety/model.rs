//! The rules as the manual states them, with no firewall and no data path: what should become of a packet.

use std::net::IpAddr;

use ipnet::IpNet;

pub const LINKS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    Owner,
    Guest,
    Router,
    /// The first link's.
    Modem,
    Origin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub from: Host,
    pub to: Host,
    pub ipv6: bool,
    pub protocol: Protocol,
    pub port: u16,
    pub dscp: u8,
}

/// An empty list is no condition.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    pub protocols: Vec<Protocol>,
    pub ports: Vec<u16>,
    pub sources: Vec<IpNet>,
    pub destinations: Vec<IpNet>,
    pub interfaces: Vec<&'static str>,
    pub dscp: Vec<u8>,
}

#[derive(Clone, Debug)]
pub enum Setting {
    Block(bool),
    Links(Vec<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hub {
    Answers,
    SilentSoDirect,
    SilentSoBlocked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkState {
    Working,
    TurnedOff,
    Down,
}

#[derive(Clone, Debug)]
pub struct Router {
    pub rules: Vec<(Conditions, Setting)>,
    pub bypasses: Vec<(Conditions, Option<usize>)>,
    pub guests_are_isolated: bool,
    pub hub: Hub,
    pub links: [LinkState; LINKS],
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Refused,
    /// Delivered without the bond and without the internet.
    Nearby,
    /// Through the hub, on these links only.
    Bonded(Vec<usize>),
    /// By one of these links, in the clear.
    Unbonded(Vec<usize>),
}

impl Host {
    pub fn address(self, ipv6: bool) -> IpAddr {
        let addresses = match self {
            Self::Owner => ["192.168.50.2", "fd00:50::2"],
            Self::Guest => ["192.168.51.2", "fd00:51::2"],
            Self::Router => ["192.168.51.1", "fd00:51::1"],
            Self::Modem => ["192.168.100.1", "fd00:100::1"],
            Self::Origin => ["203.0.113.2", "2001:db8:c::2"],
        };
        addresses[usize::from(ipv6)].parse().unwrap()
    }

    fn lan_interface(self) -> Option<&'static str> {
        match self {
            Self::Owner => Some("lan0"),
            Self::Guest => Some("guest0"),
            _ => None,
        }
    }
}

impl Conditions {
    fn hold_for(&self, packet: &Packet) -> bool {
        fn any<T>(list: &[T], holds: impl Fn(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(holds)
        }
        let is_from_lan = packet.from.lan_interface().is_some();
        any(&self.protocols, |protocol| *protocol == packet.protocol)
            && any(&self.ports, |port| *port == packet.port && packet.protocol != Protocol::Icmp)
            && any(&self.sources, |subnet| is_from_lan && subnet.contains(&packet.from.address(packet.ipv6)))
            && any(&self.destinations, |subnet| subnet.contains(&packet.to.address(packet.ipv6)))
            && any(&self.interfaces, |name| Some(*name) == packet.from.lan_interface())
            && any(&self.dscp, |dscp| *dscp == packet.dscp)
    }
}

impl Router {
    pub fn fate(&self, packet: &Packet) -> Fate {
        if packet.from == Host::Guest && self.guests_are_isolated && packet.to != Host::Origin {
            return Fate::Refused;
        }
        let is_to_lan = packet.to.lan_interface().is_some();
        if packet.to == Host::Router || (packet.from == Host::Router && is_to_lan) {
            return Fate::Nearby;
        }
        let settings = || self.rules.iter().filter(|(conditions, _)| conditions.hold_for(packet)).map(|rule| &rule.1);
        let block =
            settings().find_map(|setting| if let Setting::Block(block) = setting { Some(*block) } else { None });
        if block == Some(true) {
            return Fate::Refused;
        }
        if is_to_lan {
            return Fate::Nearby;
        }
        let allowed =
            settings().find_map(|setting| if let Setting::Links(links) = setting { Some(links) } else { None });
        let allowed = (0..LINKS).filter(|link| allowed.is_none_or(|allowed| allowed.contains(link)));
        let working: Vec<_> = allowed.clone().filter(|link| self.links[*link] == LinkState::Working).collect();
        let unbonded = |links: Vec<usize>| if links.is_empty() { Fate::Refused } else { Fate::Unbonded(links) };
        match (self.bypasses.iter().find(|(conditions, _)| conditions.hold_for(packet)), self.hub) {
            (Some((_, Some(named))), _) => {
                unbonded(allowed.filter(|link| link == named && self.links[*link] != LinkState::Down).collect())
            }
            _ if packet.to == Host::Modem => Fate::Nearby,
            (Some(_), _) | (None, Hub::SilentSoDirect) => unbonded(working),
            (None, Hub::SilentSoBlocked) => Fate::Refused,
            (None, Hub::Answers) => Fate::Bonded(working),
        }
    }
}
