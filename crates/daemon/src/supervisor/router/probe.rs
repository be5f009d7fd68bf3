//! Short questions to the network over one link, outside the bond and off the main thread.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;
use std::{io, thread};

use host::LinkRouting;
use policy::site::Link;
use socket2::{Domain, Protocol, Socket, Type};

/// Blocking calls that leave by one link alone.
pub(super) trait Probe {
    fn udp(&self, to: SocketAddr) -> io::Result<UdpSocket>;
    fn tcp(&self, to: SocketAddr) -> io::Result<Socket>;
    /// Whether any ICMP comes back from an address that is pinged.
    fn ping(&self, to: IpAddr) -> io::Result<bool>;
}

fn socket(link: &Link, to: SocketAddr, kind: Type, protocol: Option<Protocol>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind, protocol)?;
    link.device.as_ref().map_or(Ok(()), |device| device.bind(&socket))?;
    Ok(socket)
}

impl Probe for Link {
    fn udp(&self, to: SocketAddr) -> io::Result<UdpSocket> {
        let socket = socket(self, to, Type::DGRAM, None)?;
        socket.connect(&to.into())?;
        Ok(socket.into())
    }

    fn tcp(&self, to: SocketAddr) -> io::Result<Socket> {
        let socket = socket(self, to, Type::STREAM, None)?;
        socket.connect_timeout(&to.into(), self.probe_timeout()).map(|()| socket)
    }

    fn ping(&self, to: IpAddr) -> io::Result<bool> {
        // Echo requests with nothing in them. The kernel fills in the checksum for IPv6 only.
        let (protocol, request) = match to {
            IpAddr::V4(_) => (Protocol::ICMPV4, [8, 0, 0xf7, 0xff, 0, 0, 0, 0]),
            IpAddr::V6(_) => (Protocol::ICMPV6, [128, 0, 0, 0, 0, 0, 0, 0]),
        };
        let to = SocketAddr::new(to, 0);
        let socket = socket(self, to, Type::from(libc::SOCK_RAW), Some(protocol))?;
        socket.connect(&to.into())?;
        socket.send(&request)?;
        Ok(proxy::socket::receive_by(&socket.into(), &mut [0; 128], Instant::now() + self.probe_timeout())?.is_some())
    }
}

/// Runs `probe` for every item at once, and yields the results as they come. The caller need not wait for them all.
pub(super) fn race<Item: Send + 'static, Outcome: Send + 'static>(
    items: impl IntoIterator<Item = Item>,
    probe: impl Fn(Item) -> Outcome + Clone + Send + 'static,
) -> Receiver<Outcome> {
    let (sender, outcomes) = mpsc::channel();
    for item in items {
        let (sender, probe) = (sender.clone(), probe.clone());
        // Without a thread there is no result, as if the link had not answered.
        let _ = thread::Builder::new().name("probe".into()).spawn(move || drop(sender.send(probe(item))));
    }
    outcomes
}
