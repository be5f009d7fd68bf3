//! This host's MPTCP connections and their subflows, from the kernel's socket diagnostics.

use std::io;
use std::net::{IpAddr, SocketAddr};

use host::Context;
use host::netlink::{Attributes, Netlink, Payload};
use host::path_manager::{Limits, PathManager};
use host::snapshot::Snapshot;
use serde::Serialize;

use crate::{Result, kernel};

// From linux/inet_diag.h, linux/tcp.h and linux/mptcp.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_LENGTH: usize = 56;
const REPLY_HEADER: usize = 72;
const REQUEST_PROTOCOL: u16 = 3;
const INFO: u16 = 2;
const ULP_INFO: u16 = 19;
const ULP_MPTCP: u16 = 3;
const SUBFLOW_TOKEN: u16 = 2;
const SUBFLOW_FLAGS: u16 = 8;
const BACKUP_AT_EITHER_END: u32 = 0b11_0000;
const FALLBACK: u32 = 1;
/// Established, and the states in which one direction has closed.
const OPEN_STATES: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8;

#[derive(Debug, Serialize)]
pub struct Status {
    pub version: u32,
    pub limits: Limits,
    pub endpoints: Vec<EndpointStatus>,
    pub connections: Vec<Connection>,
    pub fallbacks: Fallbacks,
}

#[derive(Debug, Serialize)]
pub struct EndpointStatus {
    pub address: IpAddr,
    pub interface: Option<String>,
    pub flags: Vec<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct Connection {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// It asked for MPTCP, and is plain TCP on one link.
    pub fell_back: bool,
    pub subflows: Vec<Subflow>,
}

#[derive(Debug, Serialize)]
pub struct Subflow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub interface: Option<String>,
    pub backup: bool,
    pub rtt_ms: f64,
    /// Those that the peer has acknowledged.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// Connections that fell back since the boot. Those that a server accepted as plain TCP appear only here.
#[derive(Debug, Serialize)]
pub struct Fallbacks {
    pub opened: u64,
    pub accepted: u64,
}

/// Needs `CAP_NET_ADMIN`, without which the kernel does not say which connection a subflow belongs to.
pub fn read() -> Result<Status> {
    kernel::check_enabled()?;
    host::check_privilege()?;
    let snapshot = Snapshot::take(&mut Netlink::open_route()?)?;
    let owner = |address: IpAddr| {
        let mut interfaces = snapshot.interfaces.iter();
        interfaces
            .find(|interface| interface.addresses.iter().any(|has| has.local == address))
            .map(|found| found.name.clone())
    };
    let mut manager = PathManager::open()?;
    let endpoints = manager.endpoints()?.into_iter().map(|endpoint| EndpointStatus {
        address: endpoint.address,
        interface: owner(endpoint.address),
        flags: endpoint.flag_names(),
    });

    let sockets = |protocol| dump(protocol).cannot("list the sockets (try `modprobe mptcp_diag`)");
    let mut subflows: Vec<_> = sockets(libc::IPPROTO_TCP)?.iter().filter_map(|reply| subflow(reply)).collect();
    subflows.iter_mut().for_each(|(_, subflow)| subflow.interface = owner(subflow.local.ip()));
    subflows.sort_by_key(|(_, subflow)| (subflow.local, subflow.remote));
    let mut connections = Vec::new();
    for (token, mut connection) in sockets(libc::IPPROTO_MPTCP)?.iter().filter_map(|reply| connection(reply)) {
        connection.subflows.extend(subflows.extract_if(.., |(of, _)| *of == token).map(|(_, subflow)| subflow));
        connections.push(connection);
    }
    connections.sort_by_key(|connection| (connection.remote, connection.local));

    let fallbacks = Fallbacks {
        opened: kernel::counter("MPCapableFallbackSYNACK") + kernel::counter("MPCapableSYNTXDrop"),
        accepted: kernel::counter("MPCapableFallbackACK"),
    };
    Ok(Status { version: 1, limits: manager.limits()?, endpoints: endpoints.collect(), connections, fallbacks })
}

/// Whether an open MPTCP connection began at this address of the host.
pub(crate) fn any_began_at(address: IpAddr) -> io::Result<bool> {
    Ok(dump(libc::IPPROTO_MPTCP)?.iter().filter_map(|reply| addresses(reply)).any(|(local, _)| local.ip() == address))
}

fn dump(protocol: libc::c_int) -> io::Result<Vec<Vec<u8>>> {
    let mut netlink = Netlink::open(libc::NETLINK_SOCK_DIAG)?;
    let mut replies = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let mut header = [[family as u8, 0, 1 << (INFO - 1), 0], OPEN_STATES.to_ne_bytes()].concat();
        header.resize(REQUEST_LENGTH, 0);
        let request = Payload(header).with(REQUEST_PROTOCOL, protocol.to_ne_bytes());
        replies.extend(netlink.dump(SOCK_DIAG_BY_FAMILY, &request.0)?);
    }
    Ok(replies)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The local and the remote address in an `inet_diag_msg`.
fn addresses(reply: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let is_v4 = i32::from(*reply.first()?) == libc::AF_INET;
    let address = |ip_at, port_at| {
        let ip: IpAddr = if is_v4 { field::<4>(reply, ip_at)?.into() } else { field::<16>(reply, ip_at)?.into() };
        Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(field(reply, port_at)?)))
    };
    Some((address(8, 4)?, address(24, 6)?))
}

fn connection(reply: &[u8]) -> Option<(u32, Connection)> {
    let (local, remote) = addresses(reply)?;
    let info = Attributes::after(REPLY_HEADER, reply).bytes(INFO)?;
    let (flags, token) = (u32::from_ne_bytes(field(info, 8)?), u32::from_ne_bytes(field(info, 12)?));
    Some((token, Connection { local, remote, fell_back: flags & FALLBACK != 0, subflows: Vec::new() }))
}

fn subflow(reply: &[u8]) -> Option<(u32, Subflow)> {
    let (local, remote) = addresses(reply)?;
    let attributes = Attributes::after(REPLY_HEADER, reply);
    let (mptcp, tcp) = (attributes.nested(ULP_INFO).nested(ULP_MPTCP), attributes.bytes(INFO)?);
    let subflow = Subflow {
        local,
        remote,
        interface: None,
        backup: mptcp.u32(SUBFLOW_FLAGS)? & BACKUP_AT_EITHER_END != 0,
        rtt_ms: f64::from(u32::from_ne_bytes(field(tcp, 68)?)) / 1e3,
        sent_bytes: u64::from_ne_bytes(field(tcp, 120)?),
        received_bytes: u64::from_ne_bytes(field(tcp, 128)?),
    };
    Some((mptcp.u32(SUBFLOW_TOKEN)?, subflow))
}
