//! The hub's outside sockets for UDP and ping: one for each flow that a router has numbered.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Instant;

use mio::Interest;
use proxy::outbound::{self, PING_HEADER};
use slab::Slab;

use crate::engine::identity::RouterId;
use crate::engine::wire::Message;
use crate::engine::{Reactor, Source};

/// A flow takes datagrams from this many of the addresses that it last sent to.
const MOST_CONTACTS: usize = 256;

pub(super) struct Flow {
    pub router: RouterId,
    pub used: Instant,
    number: u32,
    socket: UdpSocket,
    /// Where a ping socket is connected to.
    pinged: Option<IpAddr>,
    /// The latest first.
    contacts: VecDeque<SocketAddr>,
}

#[derive(Default)]
pub(super) struct Datagrams {
    pub flows: Slab<Flow>,
    keys: HashMap<(RouterId, u32), usize>,
}

impl Datagrams {
    pub fn find(&self, router: RouterId, number: u32) -> Option<usize> {
        self.keys.get(&(router, number)).copied()
    }

    pub fn open(
        &mut self,
        reactor: &Reactor,
        router: RouterId,
        number: u32,
        pinged: Option<IpAddr>,
    ) -> io::Result<usize> {
        let socket = pinged.map_or_else(outbound::udp_socket, outbound::ping_socket)?;
        reactor.watch(&socket, Source::Datagrams(self.flows.vacant_key()).into(), Interest::READABLE)?;
        let key =
            self.flows.insert(Flow { router, used: Instant::now(), number, socket, pinged, contacts: VecDeque::new() });
        self.keys.insert((router, number), key);
        Ok(key)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Flow) -> bool) {
        self.flows.retain(|_, flow| keep(flow));
        self.keys.retain(|_, key| self.flows.contains(*key));
    }
}

impl Flow {
    pub fn send(&mut self, message: &Message) -> io::Result<()> {
        self.used = Instant::now();
        match (*message, self.pinged) {
            (Message::Udp { remote, payload, .. }, None) => {
                let known = self.contacts.iter().position(|&contact| contact == remote);
                self.contacts.remove(known.unwrap_or(MOST_CONTACTS - 1));
                self.contacts.push_front(remote);
                // The first try may only collect the error that an earlier datagram caused.
                self.socket.send_to(payload, remote).or_else(|_| self.socket.send_to(payload, remote)).map(drop)
            }
            (Message::Ping { remote, body, .. }, Some(pinged)) if remote == pinged => {
                outbound::send_ping(&self.socket, remote.is_ipv6(), body)
            }
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    /// The next thing to tell the router; `None` for a stranger's datagram.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<Message<'a>>> {
        let flow = self.number;
        match (self.socket.recv_from(buffer), self.pinged) {
            (Ok((length, _)), Some(remote)) => {
                Ok(Some(Message::Ping { flow, remote, body: buffer.get(PING_HEADER..length).unwrap_or_default() }))
            }
            (Ok((length, sender)), None) => {
                let remote = proxy::socket::canonical(sender);
                Ok(self.contacts.contains(&remote).then(|| Message::Udp { flow, remote, payload: &buffer[..length] }))
            }
            (Err(error), _) => match outbound::take_refusal(&self.socket) {
                Some(refusal) if refusal.error.kind() == io::ErrorKind::ConnectionRefused => {
                    Ok(Some(Message::Refused { flow, remote: refusal.destination }))
                }
                Some(other) => Err(other.error),
                None => Err(error),
            },
        }
    }
}
