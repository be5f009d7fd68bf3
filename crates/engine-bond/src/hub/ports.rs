//! One router's sockets on the hub other than connections: UDP ports, ping sockets and forwarded ports.
//!
//! A UDP port is shared by all flows of one inside address and port, and takes datagrams only from where those
//! flows lead: endpoint-independent mapping with address and port-dependent filtering, in RFC 4787's words.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};

use bond::address::Address;
use bond::{Event, FlowId, Policy, ResetCode, Session};
use model::Protocol;
use proxy::{outbound, socket};
use slab::Slab;

use super::peer::Context;
use crate::reactor::{BATCH, Key, Owner, Ready};
use crate::refusal;
use crate::usage::{Facts, Usage};

/// For bursts from a fast server while the hub is busy. It is a limit, and takes no memory until it is used.
const UDP_BUFFERS: usize = 512 << 10;

pub struct Ports {
    owner: Owner,
    ports: Slab<Port>,
    by_association: HashMap<u32, usize>,
    /// The flows that keep forwarded ports open.
    by_request: HashMap<FlowId, usize>,
    flows: HashMap<FlowId, Flow>,
}

struct Port {
    kind: Kind,
    /// The flows for each remote address.
    flows: HashMap<SocketAddr, Vec<FlowId>>,
}

enum Kind {
    Udp { socket: UdpSocket, association: u32 },
    Ping(UdpSocket),
    ForwardedUdp { socket: UdpSocket, port: u16 },
    ForwardedTcp { listener: TcpListener, port: u16 },
}

struct Flow {
    slot: usize,
    remote: SocketAddr,
    /// For a caller, the hub's address that it called.
    local: Option<IpAddr>,
    usage: Usage,
}

impl Ports {
    pub fn new(owner: Owner) -> Self {
        Self {
            owner,
            ports: Slab::new(),
            by_association: HashMap::new(),
            by_request: HashMap::new(),
            flows: HashMap::new(),
        }
    }

    pub fn sockets(&self) -> usize {
        self.ports.len()
    }

    pub fn flows(&self) -> usize {
        self.flows.len()
    }

    fn add_port(&mut self, context: &mut Context<'_>, kind: Kind) -> io::Result<usize> {
        let key = Key::Port(self.owner, self.ports.vacant_key());
        match &kind {
            Kind::ForwardedTcp { listener, .. } => context.reactor.watch(listener, key)?,
            Kind::Udp { socket, .. } | Kind::Ping(socket) | Kind::ForwardedUdp { socket, .. } => {
                socket::enlarge_buffers(socket, UDP_BUFFERS);
                context.reactor.watch(socket, key)?;
            }
        }
        Ok(self.ports.insert(Port { kind, flows: HashMap::new() }))
    }

    pub fn add_udp(
        &mut self,
        context: &mut Context<'_>,
        id: FlowId,
        association: u32,
        to: SocketAddr,
    ) -> io::Result<()> {
        let slot = match self.by_association.get(&association) {
            Some(&slot) => slot,
            None => self.add_port(context, Kind::Udp { socket: outbound::udp_socket()?, association })?,
        };
        self.by_association.insert(association, slot);
        self.add_flow(context, id, slot, Protocol::Udp, to);
        Ok(())
    }

    pub fn add_ping(
        &mut self,
        context: &mut Context<'_>,
        id: FlowId,
        socket: UdpSocket,
        to: SocketAddr,
    ) -> io::Result<()> {
        let slot = self.add_port(context, Kind::Ping(socket))?;
        self.add_flow(context, id, slot, Protocol::Icmp, to);
        Ok(())
    }

    fn add_flow(&mut self, context: &mut Context<'_>, id: FlowId, slot: usize, protocol: Protocol, remote: SocketAddr) {
        let usage = Usage::new(context.reactor.now, Facts::new(protocol, None, remote.into()));
        self.ports[slot].flows.entry(remote).or_default().push(id);
        self.flows.insert(id, Flow { slot, remote, local: None, usage });
        self.send(context, id);
    }

    /// Listens on `port` for as long as the flow `request` lasts.
    pub fn listen(
        &mut self,
        context: &mut Context<'_>,
        request: FlowId,
        protocol: Protocol,
        port: u16,
    ) -> Result<(), ResetCode> {
        let address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, port));
        let kind = match protocol {
            Protocol::Tcp => socket::listen_tcp(address).map(|listener| Kind::ForwardedTcp { listener, port }),
            _ => socket::bind_udp_service(address).map(|socket| Kind::ForwardedUdp { socket, port }),
        };
        let slot = kind.and_then(|kind| self.add_port(context, kind)).map_err(|_| refusal::PORT_UNAVAILABLE)?;
        self.by_request.insert(request, slot);
        context.session.confirm(request);
        Ok(())
    }

    pub fn tcp_listener(&self, slot: usize) -> Option<(&TcpListener, u16)> {
        let Kind::ForwardedTcp { listener, port } = &self.ports.get(slot)?.kind else { return None };
        Some((listener, *port))
    }

    /// The slot and number of each forwarded port.
    pub fn forwarded(&self) -> Vec<(usize, u16)> {
        let number = |(slot, port): (usize, &Port)| match port.kind {
            Kind::ForwardedTcp { port, .. } | Kind::ForwardedUdp { port, .. } => Some((slot, port)),
            _ => None,
        };
        self.ports.iter().filter_map(number).collect()
    }

    /// Returns whether the event was for one of these flows.
    pub fn handle_event(&mut self, context: &mut Context<'_>, event: &Event) -> bool {
        match *event {
            Event::Readable(id) => self.send(context, id),
            Event::Reset { flow: id, .. } => match self.by_request.remove(&id) {
                Some(slot) => {
                    self.close(context.session, slot, ResetCode::RESET);
                    true
                }
                None => self.remove_flow(context.session, id),
            },
            _ => false,
        }
    }

    /// Sends what the router has sent on a flow. Returns whether the flow is known.
    fn send(&mut self, context: &mut Context<'_>, id: FlowId) -> bool {
        let Some(flow) = self.flows.get_mut(&id) else { return false };
        let reactor = &mut *context.reactor;
        while let Some(length) = context.session.receive_datagram(id, &mut reactor.scratch) {
            let payload = &reactor.scratch[..length];
            let send = || match &self.ports[flow.slot].kind {
                Kind::Udp { socket, .. } => socket.send_to(payload, flow.remote).map(drop),
                Kind::Ping(socket) => outbound::send_ping(socket, flow.remote.is_ipv6(), payload),
                Kind::ForwardedUdp { socket, .. } => socket::send_from(socket, payload, flow.local, flow.remote),
                Kind::ForwardedTcp { .. } => Ok(()),
            };
            // A first failure may only be the report of an ICMP error about an earlier datagram.
            match send().or_else(|_| send()) {
                Ok(()) => flow.usage.received += length as u64,
                Err(error) => {
                    reactor.journal.counters.datagrams_dropped += 1;
                    report(context.session, reactor.now, id, &error);
                }
            }
        }
        true
    }

    /// Reads a datagram socket. A forwarded port may open up to `room` flows for new callers.
    pub fn receive(&mut self, context: &mut Context<'_>, slot: usize, ready: Ready, mut room: usize) {
        let Some(Port { kind, flows: by_remote }) = self.ports.get_mut(slot) else { return };
        let (key, session) = (Key::Port(self.owner, slot), &mut *context.session);
        if let (Kind::Udp { socket, .. }, true) = (&*kind, ready.failed) {
            for refused in std::iter::from_fn(|| outbound::take_refusal(socket)).take(8 * BATCH) {
                if let Some(id) = newest(by_remote, refused.destination) {
                    report(session, context.reactor.now, id, &refused.error);
                }
            }
        }
        context.reactor.drain(key, |reactor, buffer| {
            let (id, payload) = match kind {
                Kind::Udp { socket, .. } => {
                    let (length, from) = socket.recv_from(buffer)?;
                    (newest(by_remote, socket::canonical(from)), &buffer[..length])
                }
                Kind::Ping(socket) => {
                    let id = by_remote.values().flatten().next().copied();
                    let length = socket.recv(buffer).inspect_err(|error| {
                        id.inspect(|&id| report(session, reactor.now, id, error));
                    })?;
                    (id, buffer.get(outbound::PING_HEADER..length).unwrap_or_default())
                }
                Kind::ForwardedUdp { socket, port } => {
                    let (length, caller, local) = socket::receive_at(socket, buffer)?;
                    let call = Address::Call { protocol: Protocol::Udp, port: *port, caller };
                    let id = newest(by_remote, caller).or_else(|| {
                        room = room.checked_sub(1)?;
                        let id = session.open(reactor.now, call.opening(Policy::default(), false)).ok()?;
                        let usage = Usage::new(reactor.now, Facts::new(Protocol::Udp, None, caller.into()));
                        reactor.journal.counters.flows_opened += 1;
                        by_remote.insert(caller, vec![id]);
                        self.flows.insert(id, Flow { slot, remote: caller, local, usage });
                        Some(id)
                    });
                    (id, &buffer[..length])
                }
                Kind::ForwardedTcp { .. } => return Err(io::ErrorKind::WouldBlock.into()),
            };
            match id.and_then(|id| Some((id, self.flows.get_mut(&id)?))) {
                Some((id, flow)) => {
                    flow.usage.sent += payload.len() as u64;
                    session.send_datagram(reactor.now, id, refusal::escape(payload).as_deref().unwrap_or(payload));
                }
                None => reactor.journal.counters.datagrams_dropped += 1,
            }
            Ok(())
        });
    }

    fn remove_flow(&mut self, session: &mut Session, id: FlowId) -> bool {
        let Some(Flow { slot, remote, .. }) = self.flows.remove(&id) else { return false };
        let port = &mut self.ports[slot];
        if let Some(flows) = port.flows.get_mut(&remote) {
            flows.retain(|&other| other != id);
            if flows.is_empty() {
                port.flows.remove(&remote);
            }
        }
        if port.flows.is_empty() && matches!(port.kind, Kind::Udp { .. } | Kind::Ping(_)) {
            self.close(session, slot, ResetCode::RESET);
        }
        true
    }

    /// Closes a socket and resets its flows. For a forwarded port, `code` tells the router why.
    pub fn close(&mut self, session: &mut Session, slot: usize, code: ResetCode) {
        let port = self.ports.remove(slot);
        for id in port.flows.into_values().flatten() {
            self.flows.remove(&id);
            session.reset(id, ResetCode::RESET);
        }
        match port.kind {
            Kind::Udp { association, .. } => drop(self.by_association.remove(&association)),
            Kind::Ping(_) => {}
            Kind::ForwardedTcp { .. } | Kind::ForwardedUdp { .. } => {
                self.by_request.extract_if(|_, &mut held| held == slot).for_each(|(id, _)| session.reset(id, code));
            }
        }
    }

    pub fn close_all(&mut self, session: &mut Session) {
        for slot in self.ports.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.close(session, slot, ResetCode::RESET);
        }
    }

    pub fn usages(&mut self) -> impl Iterator<Item = &mut Usage> {
        self.flows.values_mut().map(|flow| &mut flow.usage)
    }
}

/// A port has several flows to one place when names share an address, or a flow's end has yet to be heard of.
fn newest(by_remote: &HashMap<SocketAddr, Vec<FlowId>>, remote: SocketAddr) -> Option<FlowId> {
    by_remote.get(&remote)?.iter().copied().max()
}

/// Passes on an error that says the destination is out of reach; others, like a full queue, are mere losses.
fn report(session: &mut Session, now: bond::Time, id: FlowId, error: &io::Error) {
    use io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    if matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable) {
        session.send_datagram(now, id, &refusal::error_datagram(refusal::code_for(error)));
    }
}
