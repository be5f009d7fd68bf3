//! The hub's ordinary sockets. None needs a privilege; ask the destination guard before using one.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use crate::socket;

/// What to tell an operator when [`ping_socket`] is denied.
pub const PING_REMEDY: &str = "run: sysctl -w net.ipv4.ping_group_range='0 2147483647'";
/// Type, code, checksum and identifier: the part of an echo message that a ping socket fills in or checks.
pub const PING_HEADER: usize = 6;

/// Starts to connect; the stream becomes writable when that has succeeded or failed.
pub fn connect(to: SocketAddr) -> io::Result<TcpStream> {
    let stream = socket::new(to, Type::STREAM)?;
    socket::tune_for_relay(&stream)?;
    socket::start_connect(&stream, to)?;
    Ok(stream.into())
}

/// A socket on a fresh port for both families, whose ICMP errors are kept for [`take_refusal`].
pub fn udp_socket() -> io::Result<UdpSocket> {
    let socket = socket::bind_udp((Ipv6Addr::UNSPECIFIED, 0).into())?;
    // One of the two fails on a host without IPv6; without either, refusals merely go unreported.
    let _ = setsockopt(&socket, sockopt::Ipv4RecvErr, &true);
    let _ = setsockopt(&socket, sockopt::Ipv6RecvErr, &true);
    Ok(socket)
}

/// How many ports the system hands out to sockets such as [`udp_socket`]'s.
pub fn ephemeral_ports() -> Option<usize> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().map(|end| end.parse::<usize>().ok());
    let (first, last) = (ends.next()??, ends.next()??);
    (last + 1).checked_sub(first)
}

/// An ICMP error that came back for a datagram.
#[derive(Debug)]
pub struct Refusal {
    /// Where the datagram was going.
    pub destination: SocketAddr,
    pub error: io::Error,
}

/// The next ICMP error queued on a [`udp_socket`].
pub fn take_refusal(socket: &impl AsFd) -> Option<Refusal> {
    let mut control = socket::Control::new();
    let mut nothing = [IoSliceMut::new(&mut [])];
    let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
    let message =
        recvmsg::<SockaddrStorage>(socket.as_fd().as_raw_fd(), &mut nothing, Some(&mut control.0), flags).ok()?;
    let errno = message.cmsgs().ok()?.find_map(|item| match item {
        ControlMessageOwned::Ipv4RecvErr(error, _) | ControlMessageOwned::Ipv6RecvErr(error, _) => Some(error.ee_errno),
        _ => None,
    })?;
    let destination = socket::canonical(socket::from_storage(&message.address?)?);
    Some(Refusal { destination, error: io::Error::from_raw_os_error(errno as i32) })
}

/// An unprivileged ICMP socket connected to `to`. What it receives is echo replies, after [`PING_HEADER`] bytes.
pub fn ping_socket(to: IpAddr) -> io::Result<UdpSocket> {
    let socket = unconnected_ping_socket(to.is_ipv6())?;
    socket.connect(&SocketAddr::new(to, 0).into())?;
    Ok(socket.into())
}

fn unconnected_ping_socket(ipv6: bool) -> io::Result<Socket> {
    let (domain, protocol) = if ipv6 { (Domain::IPV6, Protocol::ICMPV6) } else { (Domain::IPV4, Protocol::ICMPV4) };
    Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol))
}

/// Sends an echo request; `body` is its sequence number and data.
pub fn send_ping(socket: &impl AsFd, ipv6: bool, body: &[u8]) -> io::Result<()> {
    let mut message = Vec::with_capacity(PING_HEADER + body.len());
    message.extend([if ipv6 { 128 } else { 8 }, 0, 0, 0, 0, 0]);
    message.extend(body);
    SockRef::from(socket).send(&message).map(drop)
}

pub fn ping_is_denied() -> bool {
    unconnected_ping_socket(false).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Whether this host has a route to the IPv6 internet, and an address to use it from. Sends nothing.
pub fn has_ipv6() -> bool {
    let anywhere = SocketAddr::from((Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0xffff, 0, 0, 0, 1), 9));
    let source = || {
        let socket = socket::new(anywhere, Type::DGRAM).ok()?;
        socket.connect(&anywhere.into()).ok()?;
        socket.local_addr().ok()?.as_socket_ipv6()
    };
    source().is_some_and(|source| !source.ip().is_unicast_link_local() && !source.ip().is_loopback())
}

/// This host's own addresses, which the destination guard keeps routers from.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| interface.address);
    Ok(addresses.filter_map(|address| socket::from_storage(&address)).map(|address| address.ip()).collect())
}
