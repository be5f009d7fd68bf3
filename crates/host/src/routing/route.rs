use std::net::IpAddr;
use std::{fmt, io};

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType, RouteVia,
};

use super::{Family, Owner};
use crate::netlink::{CREATE, Netlink, REPLACE, emit};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub kind: Kind,
    /// An interface index.
    pub device: Option<u32>,
    pub gateway: Option<IpAddr>,
    /// The address that sockets without one send from.
    pub source: Option<IpAddr>,
    pub metric: u32,
    /// Replaces the device's.
    pub mtu: Option<u32>,
    pub protocol: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unicast,
    Local,
    /// Ends the lookup in this table, and goes on with the next rule.
    Throw,
    Unreachable,
    /// Drops without a word, so that senders try again.
    Blackhole,
}

const KINDS: [(Kind, RouteType); 5] = [
    (Kind::Unicast, RouteType::Unicast),
    (Kind::Local, RouteType::Local),
    (Kind::Throw, RouteType::Throw),
    (Kind::Unreachable, RouteType::Unreachable),
    (Kind::Blackhole, RouteType::BlackHole),
];

impl Route {
    pub const MAIN: u32 = libc::RT_TABLE_MAIN as u32;
    /// The kernel lowers a greater MTU to this.
    pub(crate) const MAX_MTU: u32 = 65520;

    pub fn new(table: u32, kind: Kind, destination: IpNet) -> Self {
        // IPv6 rewrites a metric of zero, and the route would then never look installed.
        Self { table, destination, kind, device: None, gateway: None, source: None, metric: 1, mtu: None, protocol: 0 }
    }

    pub fn through(table: u32, destination: IpNet, device: u32) -> Self {
        Self { device: Some(device), ..Self::new(table, Kind::Unicast, destination) }
    }

    /// Adds to a table's routes so that these subnets follow the main table, as does the reverse-path check of
    /// packets from them.
    pub(crate) fn with_exceptions<'a>(
        mut routes: Vec<Self>,
        subnets: impl IntoIterator<Item = &'a IpNet>,
    ) -> Vec<Self> {
        let Some((table, family)) = routes.first().map(|route| (route.table, route.family())) else { return routes };
        for subnet in subnets.into_iter().filter(|subnet| Family::of(subnet.addr()) == family) {
            if routes.iter().all(|route| route.destination != *subnet) {
                routes.push(Self::new(table, Kind::Throw, *subnet));
            }
        }
        routes
    }

    pub fn family(&self) -> Family {
        Family::of(self.destination.addr())
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }

    /// Whether it came from a DHCP server or a router advertisement, and says so.
    pub(crate) fn is_pushed(&self) -> bool {
        matches!(self.protocol.into(), RouteProtocol::Dhcp | RouteProtocol::Ra)
    }

    pub(crate) fn is_link_local(&self) -> bool {
        match self.destination.addr() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    pub(crate) fn is_foreign_unicast(&self) -> bool {
        self.kind == Kind::Unicast && !Owner::is_hawser(self.protocol)
    }

    /// Whether adding one of the two replaces the other.
    pub(super) fn same_slot(&self, other: &Self) -> bool {
        (self.table, self.destination, self.metric) == (other.table, other.destination, other.metric)
    }

    pub(crate) fn dump(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        let payloads = netlink.dump(libc::RTM_GETROUTE, &emit(&RouteMessage::default()))?;
        let messages = payloads.iter().filter_map(|payload| RouteMessage::parse(payload).ok());
        Ok(messages.filter_map(|message| Self::from_message(&message)).flatten().collect())
    }

    pub(super) fn replace(&self, netlink: &mut Netlink) -> io::Result<()> {
        netlink.change(libc::RTM_NEWROUTE, CREATE | REPLACE, &self.to_message())
    }

    pub(super) fn delete(&self, netlink: &mut Netlink) -> io::Result<()> {
        netlink.change(libc::RTM_DELROUTE, 0, &self.to_message())
    }

    fn from_message(message: &RouteMessage) -> Option<Vec<Self>> {
        let header = &message.header;
        if header.flags.contains(RouteFlags::Cloned) {
            return None;
        }
        let (kind, _) = KINDS.into_iter().find(|(_, wire)| *wire == header.kind)?;
        let everything = Family::from_netlink(header.address_family)?.everything();
        let mut route = Self::new(header.table.into(), kind, everything);
        (route.metric, route.protocol) = (0, header.protocol.into());
        route.gateway = gateway_in(&message.attributes);
        let mut hops = [].as_slice();
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => {
                    route.destination = IpNet::new(ip(address)?, header.destination_prefix_length).ok()?;
                }
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Priority(metric) => route.metric = *metric,
                RouteAttribute::PrefSource(address) => route.source = ip(address),
                // IPv6 reports loopback as the device of routes that have none.
                RouteAttribute::Oif(index) if matches!(kind, Kind::Unicast | Kind::Local) => {
                    route.device = Some(*index)
                }
                RouteAttribute::Metrics(metrics) => {
                    route.mtu = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(*mtu),
                        _ => None,
                    })
                }
                RouteAttribute::MultiPath(list) => hops = list,
                _ => {}
            }
        }
        if hops.is_empty() {
            return Some(vec![route]);
        }
        let each = hops.iter().map(|hop| (Some(hop.interface_index), gateway_in(&hop.attributes)));
        Some(each.map(|(device, gateway)| Self { device, gateway, ..route.clone() }).collect())
    }

    fn to_message(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        let header = &mut message.header;
        header.address_family = self.family().to_netlink();
        header.destination_prefix_length = self.destination.prefix_len();
        header.protocol = self.protocol.into();
        header.kind = KINDS.into_iter().find(|(kind, _)| *kind == self.kind).map_or(RouteType::Unspec, |pair| pair.1);
        header.scope = match (self.kind, self.gateway) {
            (Kind::Local, _) => RouteScope::Host,
            (Kind::Unicast, None) => RouteScope::Link,
            _ => RouteScope::Universe,
        };
        // Otherwise the kernel seeks the gateway in the main table, where another modem may have the same address.
        header.flags.set(RouteFlags::Onlink, self.gateway.is_some());
        let attributes = &mut message.attributes;
        attributes.push(RouteAttribute::Table(self.table));
        attributes.push(RouteAttribute::Priority(self.metric));
        attributes.push(RouteAttribute::Destination(self.destination.addr().into()));
        attributes.extend(self.device.map(RouteAttribute::Oif));
        attributes.extend(self.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])));
        attributes.extend(self.source.map(|source| RouteAttribute::PrefSource(source.into())));
        attributes.extend(self.gateway.map(|gateway| match (self.family(), gateway) {
            (Family::V4, IpAddr::V6(gateway)) => RouteAttribute::Via(RouteVia::Inet6(gateway)),
            _ => RouteAttribute::Gateway(gateway.into()),
        }));
        message
    }

    /// The route as `ip route add` takes it, given its interface's name.
    pub fn in_ip_syntax(&self, device: Option<&str>) -> String {
        let kind = match self.kind {
            Kind::Unicast => "",
            Kind::Local => "local ",
            Kind::Throw => "throw ",
            Kind::Unreachable => "unreachable ",
            Kind::Blackhole => "blackhole ",
        };
        let via = self.gateway.map(|gateway| format!(" via {gateway} onlink")).unwrap_or_default();
        let device = device.map(|name| format!(" dev {name}")).unwrap_or_default();
        let source = self.source.map(|source| format!(" src {source}")).unwrap_or_default();
        format!("{kind}{}{via}{device}{source} metric {} table {}", self.destination, self.metric, self.table)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.in_ip_syntax(self.device.map(|index| format!("#{index}")).as_deref()))
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

fn gateway_in(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}
