//! The machine as the router sees it: which interfaces face which way, and which addresses are reached without the bond.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::routing::{Family, Route};
use crate::snapshot::{Interface, Snapshot};
use crate::{Intercept, Link, glob_matches};

/// Addresses that lead nowhere on the internet: RFC 1918's, carriers' shared ones, unique local and link-local.
const PRIVATE: [&str; 7] =
    ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fe80::/10"];
const LINK_LOCAL: [&str; 2] = ["169.254.0.0/16", "fe80::/10"];

/// The most of an uplink's subnet that is reached without the bond, as IPv4 and IPv6 prefix lengths. That covers any
/// modem's page and its neighbours, and keeps a netmask of /8 from claiming a private network behind the hub.
const WIDEST_MODEM_SUBNET: (u8, u8) = (22, 64);

pub(crate) struct Site<'a> {
    pub snapshot: &'a Snapshot,
    pub intercept: &'a Intercept,
    /// Each link with its slot, which fixes its mark and its table.
    pub links: Vec<(usize, &'a Link)>,
    /// The address families that this machine has enabled.
    pub families: &'a [Family],
    /// The links, and every other interface that is or was joined to a network that is not the owner's.
    pub uplinks: &'a BTreeSet<String>,
}

pub(crate) fn private_ranges() -> Vec<IpNet> {
    PRIVATE.iter().filter_map(|range| range.parse().ok()).collect()
}

impl Site<'_> {
    fn interfaces(&self, wanted: impl Fn(&Interface) -> bool) -> Vec<&Interface> {
        self.snapshot.foreign_interfaces().filter(|interface| wanted(interface)).collect()
    }

    /// The interfaces that fit these patterns. A plain name counts before its interface exists, so that the
    /// interface is guarded from its first packet.
    pub fn matching<'a>(&'a self, patterns: &'a [String]) -> Vec<&'a str> {
        let present =
            self.interfaces(|interface| patterns.iter().any(|pattern| glob_matches(pattern, &interface.name)));
        let plain = patterns.iter().filter(|pattern| !pattern.contains(['*', '?', '"']));
        let names: BTreeSet<_> = present.into_iter().map(|interface| &interface.name).chain(plain).collect();
        names.into_iter().map(String::as_str).collect()
    }

    pub fn lan(&self) -> Vec<&str> {
        self.matching(&self.intercept.lan)
    }

    pub fn uplinks(&self) -> Vec<&str> {
        self.uplinks.iter().map(String::as_str).collect()
    }

    fn is_uplink(&self, interface: &Interface) -> bool {
        self.uplinks.contains(&interface.name)
    }

    /// Interfaces that someone's policy rules send everything into, as `wg-quick` does.
    pub fn vpns(&self) -> Vec<&str> {
        let takes_everything = |interface: &Interface| self.snapshot.routes_of(interface).any(Route::is_default);
        let vpns = self.interfaces(|interface| {
            !self.is_uplink(interface) && !self.intercept.is_lan(&interface.name) && takes_everything(interface)
        });
        vpns.into_iter().map(|interface| &*interface.name).collect()
    }

    /// The part of each uplink's subnet that is reached directly, for the modem's own page. Its DHCP server chooses
    /// the netmask and the routes, so only private addresses near the router and its gateway count: with any others
    /// a hostile network could draw traffic out of the bond.
    pub fn modem_subnets(&self) -> Vec<IpNet> {
        let (private, lan) = (private_ranges(), self.lan_subnets());
        let mut subnets = BTreeSet::new();
        for interface in self.interfaces(|interface| self.is_uplink(interface)) {
            let gateways: Vec<_> = self.snapshot.routes_of(interface).filter_map(|route| route.gateway).collect();
            for address in &interface.addresses {
                let peer =
                    (address.subnet.prefix_len() == address.subnet.max_prefix_len()).then(|| address.subnet.addr());
                let centres = gateways.iter().copied().chain([address.local]).chain(peer);
                subnets.extend(centres.filter_map(|centre| neighbourhood(address.subnet, centre)));
            }
        }
        let within = |subnet: &IpNet, ranges: &[IpNet]| ranges.iter().any(|range| range.contains(subnet));
        subnets.into_iter().filter(|subnet| within(subnet, &private) && !within(subnet, &lan)).collect()
    }

    /// What is reached other than by an uplink: LANs, containers and VPNs, and link-local neighbours.
    pub fn inner_subnets(&self) -> Vec<IpNet> {
        let uplinks = self.interfaces(|interface| self.is_uplink(interface));
        let mut subnets = self.snapshot.inner_subnets(&uplinks.iter().map(|uplink| uplink.index).collect::<Vec<_>>());
        subnets.extend(LINK_LOCAL.iter().filter_map(|subnet| subnet.parse::<IpNet>().ok()));
        subnets
    }

    /// The main table's routes out of the LAN interfaces, other than default and link-local ones.
    pub fn lan_routes(&self) -> Vec<&Route> {
        let lan = self.interfaces(|interface| self.intercept.is_lan(&interface.name));
        let routes = lan.into_iter().flat_map(|interface| self.snapshot.routes_of(interface));
        routes.filter(|route| route.table == Route::MAIN && !route.is_default() && !route.is_link_local()).collect()
    }

    /// The subnets that the LAN interfaces are on.
    pub fn lan_subnets(&self) -> Vec<IpNet> {
        self.lan_routes().into_iter().filter(|route| route.gateway.is_none()).map(|route| route.destination).collect()
    }

    /// The LAN's bridges and any others, each with its Ethernet address.
    pub fn bridges(&self) -> Vec<(&str, [u8; 6])> {
        let has_ports =
            |bridge: &Interface| self.snapshot.interfaces.iter().any(|port| port.master == Some(bridge.index));
        let bridges = self.interfaces(has_ports).into_iter();
        bridges.filter_map(|bridge| Some((&*bridge.name, bridge.ethernet_address?))).collect()
    }
}

/// The part of `subnet` around `centre`, if that is one of its addresses.
fn neighbourhood(subnet: IpNet, centre: IpAddr) -> Option<IpNet> {
    let widest = if centre.is_ipv4() { WIDEST_MODEM_SUBNET.0 } else { WIDEST_MODEM_SUBNET.1 };
    let around = IpNet::new(centre, subnet.prefix_len().max(widest)).ok()?;
    subnet.contains(&centre).then(|| around.trunc())
}
