//! One router's UDP and ping sockets on a hub.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};

use bond::{FlowId, ResetCode};
use model::{Time, TrafficClass};
use policy::nat::{Mappings, Purpose};
use policy::usage::Usage;
use proxy::outbound;
use proxy::socket::{self, Envelope};

use crate::reactor::{Key, Owner, Reactor};
use crate::refusal::code_if_unreachable;

/// For bursts from a fast server while the hub is busy. It is a limit, and takes no memory until it is used.
const BUFFERS: usize = 512 << 10;
/// ICMP errors taken from one socket at one event.
const MAX_REFUSALS: usize = 256;

pub struct Ports {
    owner: Owner,
    pub mappings: Mappings<UdpSocket>,
}

/// Something for the router.
pub struct Reply<'a> {
    pub flow: FlowId,
    pub remote: SocketAddr,
    /// Or why `remote` is out of reach.
    pub payload: Result<&'a [u8], ResetCode>,
    pub class: TrafficClass,
}

impl Ports {
    pub fn new(owner: Owner) -> Self {
        Self { owner, mappings: Mappings::default() }
    }

    /// Adds a flow to `remote`, which the guard has passed, and opens its socket if it is the first for `purpose`.
    pub fn add_flow(
        &mut self,
        reactor: &mut Reactor,
        id: FlowId,
        device: u16,
        purpose: Purpose,
        remote: SocketAddr,
    ) -> io::Result<()> {
        let slot = self.open(reactor, purpose, || match purpose {
            Purpose::Ping(_) => outbound::ping_socket(remote.ip()),
            _ => outbound::udp_socket(),
        })?;
        self.mappings.shares.insert(slot, device);
        self.mappings.add_flow(reactor.now, id, slot, remote, None);
        Ok(())
    }

    /// Opens a port to any caller, and returns its slot.
    pub fn forward(&mut self, reactor: &mut Reactor, port: u16) -> io::Result<usize> {
        let socket = socket::bind_udp_service((Ipv6Addr::UNSPECIFIED, port).into())?;
        self.open(reactor, Purpose::Forwarded(port), || Ok(socket))
    }

    fn open(
        &mut self,
        reactor: &mut Reactor,
        purpose: Purpose,
        bind: impl FnOnce() -> io::Result<UdpSocket>,
    ) -> io::Result<usize> {
        self.mappings.map(purpose, |slot| {
            let socket = bind()?;
            socket::enlarge_buffers(&socket, BUFFERS);
            socket::report_classes(&socket);
            reactor.watch(&socket, Key::Port(self.owner, slot)).map(|()| socket)
        })
    }

    /// Sends one of the router's datagrams.
    pub fn send(&mut self, now: Time, id: FlowId, payload: &[u8], class: TrafficClass) -> io::Result<()> {
        let (contact, purpose, socket) = self.mappings.contact(id).ok_or(io::ErrorKind::NotFound)?;
        let send = || match purpose {
            Purpose::Ping(_) => outbound::send_ping(socket, contact.remote.is_ipv6(), payload),
            _ => socket::send_from(
                socket,
                payload,
                &Envelope { remote: contact.remote, local: contact.local, class },
                None,
            ),
        };
        // A first failure may only be the report of an ICMP error about an earlier datagram.
        send().or_else(|_| send())?;
        contact.usage.received += payload.len() as u64;
        contact.used = now;
        let slot = contact.slot;
        self.mappings.handle_datagram(now, slot, false);
        Ok(())
    }

    /// The ICMP errors that wait at a socket which has reported a failure.
    pub fn refusals(&self, slot: usize) -> impl Iterator<Item = Reply<'static>> {
        let queued = std::iter::from_fn(move || outbound::take_refusal(self.mappings.get(slot)?.1));
        queued.take(MAX_REFUSALS).filter_map(move |refusal| {
            let (remote, code) = (refusal.destination, code_if_unreachable(&refusal.error)?);
            Some(Reply {
                flow: self.mappings.flow_from(slot, remote)?,
                remote,
                payload: Err(code),
                class: TrafficClass::default(),
            })
        })
    }

    /// Reads once for [`Key::Port`]. `None` is a datagram that belongs to no flow, and is counted as dropped. For a new
    /// caller at a forwarded port, `open` may open one; it is given the port and the caller.
    pub fn receive<'a>(
        &mut self,
        reactor: &mut Reactor,
        slot: usize,
        buffer: &'a mut [u8],
        open: impl FnOnce(u16, SocketAddr) -> Option<FlowId>,
    ) -> io::Result<Option<Reply<'a>>> {
        let (purpose, socket) = self.mappings.get(slot).ok_or(io::ErrorKind::WouldBlock)?;
        let (flow, payload, class) = match purpose {
            Purpose::Udp(_) => {
                let (length, Envelope { remote, class, .. }) = socket::receive_at(socket, buffer)?;
                (self.mappings.flow_from(slot, remote), Ok(&buffer[..length]), class)
            }
            Purpose::Ping(_) => {
                let payload = match socket.recv(buffer) {
                    Ok(length) => Ok(buffer.get(outbound::PING_HEADER..length).unwrap_or_default()),
                    Err(error) => Err(code_if_unreachable(&error).ok_or(error)?),
                };
                (self.mappings.flows_of(slot).next(), payload, TrafficClass::default())
            }
            Purpose::Forwarded(port) => {
                let (length, Envelope { remote: caller, local, class }) = socket::receive_at(socket, buffer)?;
                let flow = self.mappings.flow_from(slot, caller).or_else(|| {
                    let id = open(port, caller)?;
                    reactor.journal.counters.flows_opened += 1;
                    self.mappings.add_flow(reactor.now, id, slot, caller, local);
                    Some(id)
                });
                (flow, Ok(&buffer[..length]), class)
            }
        };
        let Some((flow, contact)) = flow.and_then(|id| Some((id, self.mappings.contacts.get_mut(&id)?))) else {
            reactor.journal.counters.datagrams_dropped += 1;
            return Ok(None);
        };
        contact.usage.sent += payload.map_or(0, <[u8]>::len) as u64;
        contact.used = reactor.now;
        let remote = contact.remote;
        self.mappings.handle_datagram(reactor.now, slot, payload.is_ok());
        Ok(Some(Reply { flow, remote, payload, class }))
    }

    pub fn usages(&mut self) -> impl Iterator<Item = &mut Usage> {
        self.mappings.contacts.values_mut().map(|contact| &mut contact.usage)
    }
}
