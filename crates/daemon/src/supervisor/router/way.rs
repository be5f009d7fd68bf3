//! Short errands over one link, outside the bond and off the main thread.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{io, thread};

use model::Profile;
use socket2::{Domain, Protocol, Socket, Type};

use super::links::Link;

/// One link, as an errand needs it.
#[derive(Clone)]
pub(super) struct Way {
    pub link: Link,
    /// Whether a TCP connection to a hub counts as its answer on this link.
    pub trusts_tcp: bool,
}

impl Way {
    /// How long an answer may take.
    pub fn patience(&self) -> Duration {
        Duration::from_secs(if self.link.entry.profile == Profile::Iridium { 20 } else { 2 })
    }

    pub fn reaches(&self, address: IpAddr) -> bool {
        let device = self.link.device.as_ref();
        device.is_none_or(|device| if address.is_ipv4() { device.v4.is_some() } else { device.v6.is_some() })
    }

    pub fn gateways(&self) -> impl Iterator<Item = IpAddr> {
        let attachments = self.link.device.iter().flat_map(|device| [&device.v4, &device.v6]).flatten();
        attachments.filter_map(|attachment| attachment.gateway)
    }

    fn socket(&self, to: SocketAddr, kind: Type, protocol: Option<Protocol>) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(to), kind, protocol)?;
        self.link.device.as_ref().map_or(Ok(()), |device| device.bind(&socket))?;
        Ok(socket)
    }

    pub fn udp(&self, to: SocketAddr) -> io::Result<UdpSocket> {
        let socket = self.socket(to, Type::DGRAM, None)?;
        socket.connect(&to.into())?;
        Ok(socket.into())
    }

    pub fn tcp(&self, to: SocketAddr) -> io::Result<Socket> {
        let socket = self.socket(to, Type::STREAM, None)?;
        socket.connect_timeout(&to.into(), self.patience()).map(|()| socket)
    }

    /// Opens a TCP connection and closes it again.
    pub fn knock(&self, to: SocketAddr) -> io::Result<()> {
        self.tcp(to).map(drop)
    }

    /// Whether any ICMP comes back from an address that is pinged.
    pub fn ping(&self, to: IpAddr) -> io::Result<bool> {
        // Echo requests with nothing in them. The kernel fills in the checksum for IPv6 only.
        let (protocol, request) = match to {
            IpAddr::V4(_) => (Protocol::ICMPV4, [8, 0, 0xf7, 0xff, 0, 0, 0, 0]),
            IpAddr::V6(_) => (Protocol::ICMPV6, [128, 0, 0, 0, 0, 0, 0, 0]),
        };
        let to = SocketAddr::new(to, 0);
        let socket = self.socket(to, Type::from(libc::SOCK_RAW), Some(protocol))?;
        socket.connect(&to.into())?;
        socket.send(&request)?;
        Ok(proxy::socket::receive_by(&socket.into(), &mut [0; 128], Instant::now() + self.patience())?.is_some())
    }
}

/// Whether an address lies beyond a modem and its carrier's own network.
pub(super) fn is_public(address: IpAddr) -> bool {
    let is_local = match address {
        IpAddr::V4(v4) => {
            let is_carriers = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_private() || v4.is_link_local() || v4.is_broadcast() || is_carriers
        }
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_unicast_link_local(),
    };
    !(is_local || address.is_loopback() || address.is_multicast() || address.is_unspecified())
}

/// Runs `errand` for every item at once, and yields the results as they come. The caller need not wait for them all.
pub(super) fn race<Item: Send + 'static, Outcome: Send + 'static>(
    items: impl IntoIterator<Item = Item>,
    errand: impl Fn(Item) -> Outcome + Clone + Send + 'static,
) -> Receiver<Outcome> {
    let (sender, outcomes) = mpsc::channel();
    for item in items {
        let (sender, errand) = (sender.clone(), errand.clone());
        // Without a thread there is no result, as if the link had not answered.
        let _ = thread::Builder::new().name("errand".into()).spawn(move || drop(sender.send(errand(item))));
    }
    outcomes
}
