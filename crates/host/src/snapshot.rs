//! The interfaces, addresses and routes that the kernel has at one moment.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkMessage};

use crate::netlink::{Attributes, Netlink, emit};
use crate::routing::Route;
use crate::{Context, Result};

const LINK_HEADER: usize = size_of::<libc::ifinfomsg>();
/// The prefix length of fc00::/7. No private range is wider.
const WIDEST_PRIVATE_RANGE: u8 = 7;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub interfaces: Vec<Interface>,
    /// The routes of every table, lowest metric first. One with several next hops appears once for each.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    /// Administratively up.
    pub enabled: bool,
    pub carrier: bool,
    pub loopback: bool,
    /// Whether everything sent goes to one peer, as with PPP and raw-IP modems, so that no gateway is needed.
    pub point_to_point: bool,
    /// The index of the bridge or the like whose port it is.
    pub master: Option<u32>,
    pub ethernet_address: Option<[u8; 6]>,
    /// Whether it has an address that expires, as those from DHCP and router advertisements do.
    pub leased: bool,
    /// Those that can be sent from, the most durable first.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub local: IpAddr,
    /// The neighbours: a subnet, or a point-to-point peer.
    pub subnet: IpNet,
}

impl Snapshot {
    pub fn take(netlink: &mut Netlink) -> Result<Self> {
        let interfaces = read_interfaces(netlink).cannot("list the network interfaces")?;
        let mut routes = Route::dump(netlink).cannot("list the routes")?;
        routes.sort_by_key(|route| route.metric);
        Ok(Self { interfaces, routes })
    }

    pub fn named(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == name)
    }

    /// The routes out of an interface that Hawser did not install.
    pub fn routes_of(&self, interface: &Interface) -> impl Iterator<Item = &Route> {
        let device = Some(interface.index);
        self.routes.iter().filter(move |route| route.device == device && route.is_foreign_unicast())
    }

    /// A DHCP server may also give the default route as two halves of the internet.
    pub fn has_default_route(&self, interface: &Interface) -> bool {
        let is_pushed_half =
            |route: &Route| route.destination.prefix_len() == 1 && (interface.leased || route.is_pushed());
        self.routes_of(interface)
            .any(|route| route.table == Route::MAIN && (route.is_default() || is_pushed_half(route)))
    }

    /// Whether an interface looks joined to someone else's network, which then chooses its routes. Not every DHCP
    /// client labels its work, so a route to a wide part of the internet counts too, unless it leads into a tunnel.
    pub(crate) fn faces_outward(&self, interface: &Interface) -> bool {
        let is_wide =
            |route: &Route| route.table == Route::MAIN && route.destination.prefix_len() < WIDEST_PRIVATE_RANGE;
        interface.leased
            || self.has_default_route(interface)
            || self.routes_of(interface).any(|route| route.is_pushed() || (is_wide(route) && !interface.point_to_point))
    }

    /// All but loopback and Hawser's own.
    pub fn foreign_interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.interfaces.iter().filter(|interface| !interface.loopback && !is_ours(&interface.name))
    }

    /// What is reached other than by the interfaces with these indices: LANs, containers, VPNs.
    pub fn inner_subnets(&self, links: &[u32]) -> Vec<IpNet> {
        let inner = self.foreign_interfaces().filter(|interface| !links.contains(&interface.index));
        distinct(inner.flat_map(|interface| self.routes_of(interface)).map(|route| route.destination))
    }

    /// Whether the main table could name another interface as the way to this one's neighbours.
    pub fn shares_a_subnet(&self, index: u32) -> bool {
        let subnets = |same: bool| {
            let interfaces = self.foreign_interfaces().filter(move |interface| (interface.index == index) == same);
            interfaces.flat_map(|interface| &interface.addresses).map(|address| address.subnet)
        };
        subnets(true).any(|ours| subnets(false).any(|theirs| ours.contains(&theirs) || theirs.contains(&ours)))
    }
}

/// Sorted, with no repeats and no default route.
fn distinct(subnets: impl Iterator<Item = IpNet>) -> Vec<IpNet> {
    let link_local = |subnet: &IpNet| matches!(subnet, IpNet::V6(net) if net.addr().is_unicast_link_local());
    let mut subnets: Vec<IpNet> = subnets.filter(|subnet| subnet.prefix_len() > 0 && !link_local(subnet)).collect();
    subnets.sort();
    subnets.dedup();
    subnets
}

fn read_interfaces(netlink: &mut Netlink) -> io::Result<Vec<Interface>> {
    let links = netlink.dump(libc::RTM_GETLINK, &emit(&LinkMessage::default()))?;
    let mut interfaces: Vec<Interface> = links.iter().filter_map(|payload| parse_interface(payload)).collect();
    interfaces.sort_by_key(|interface| interface.index);

    let payloads = netlink.dump(libc::RTM_GETADDR, &emit(&AddressMessage::default()))?;
    let mut messages: Vec<_> = payloads.iter().filter_map(|payload| AddressMessage::parse(payload).ok()).collect();
    // For IPv6, `Secondary` means a privacy address, which is replaced daily.
    let passing = AddressHeaderFlags::Deprecated | AddressHeaderFlags::Secondary;
    messages.sort_by_key(|message| (message.header.flags & passing).bits());
    for message in messages {
        if let Some(interface) = interfaces.iter_mut().find(|interface| interface.index == message.header.index) {
            let address = parse_address(&message);
            interface.leased |= address.is_some() && !message.header.flags.contains(AddressHeaderFlags::Permanent);
            interface.addresses.extend(address);
        }
    }
    Ok(interfaces)
}

fn parse_interface(payload: &[u8]) -> Option<Interface> {
    let header = LinkHeader::parse(payload).ok()?;
    let attributes = Attributes::after(LINK_HEADER, payload);
    Some(Interface {
        // A name with a quote in it cannot be written in a firewall rule.
        name: attributes.text(libc::IFLA_IFNAME).filter(|name| !name.contains('"'))?.to_owned(),
        index: header.index,
        mtu: attributes.u32(libc::IFLA_MTU)?,
        enabled: header.flags.contains(LinkFlags::Up),
        carrier: header.flags.contains(LinkFlags::LowerUp),
        loopback: header.flags.contains(LinkFlags::Loopback),
        point_to_point: header.flags.intersects(LinkFlags::Pointopoint | LinkFlags::Noarp),
        master: attributes.u32(libc::IFLA_MASTER),
        ethernet_address: attributes.array(libc::IFLA_ADDRESS),
        leased: false,
        addresses: Vec::new(),
    })
}

fn parse_address(message: &AddressMessage) -> Option<Address> {
    let header = &message.header;
    let unready = header.flags.intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed);
    if unready || !matches!(header.scope, AddressScope::Universe | AddressScope::Site) {
        return None;
    }
    let (mut local, mut peer) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(address) => local = Some(*address),
            AddressAttribute::Address(address) => peer = Some(*address),
            _ => {}
        }
    }
    Some(Address { local: local.or(peer)?, subnet: IpNet::new(peer.or(local)?, header.prefix_len).ok()?.trunc() })
}

/// Every interface that Hawser makes is named so, and is never taken for a link.
pub(crate) fn is_ours(name: &str) -> bool {
    name.starts_with("hawser")
}
