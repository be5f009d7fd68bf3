//! UDP and ping on the router: one flow for each pair of ends, which lasts until it has been idle for a while.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bond::address::Address;
use bond::{Event, FlowId, ResetCode, Session, Time};
use model::{Destination, Protocol};
use proxy::tun::Tun;
use proxy::{packet, socks, transparent};
use rustc_hash::FxHashMap;
use slab::Slab;
use socket2::SockRef;

use super::admission::Admission;
use super::associations::Associations;
use super::run::Run;
use crate::reactor::{Key, Reactor};
use crate::refusal;
use crate::usage::{Facts, Usage};

/// As RFC 4787 recommends for a NAT.
const IDLE: Duration = Duration::from_secs(300);
/// For DNS and ping, which leave many flows behind and never return to them.
const IDLE_BRIEF: Duration = Duration::from_secs(30);
/// After a refusal the router itself refuses for this long, so that a persistent sender costs the links nothing.
const REFUSAL_LIFE: Duration = Duration::from_secs(5);
const MAX_REFUSALS: usize = 1024;

/// How a datagram reached the router.
#[derive(Clone, Copy)]
pub enum Via<'a> {
    Interception,
    Tun,
    Socks(&'a Rc<UdpSocket>),
}

/// How datagrams from the hub reach the LAN.
enum Way {
    /// A socket bound to the far address, shared by all flows to it.
    Socket(Rc<UdpSocket>),
    /// Packets built here, for when a program on the router holds the far end's port.
    Packets,
    Ping {
        last_sequence: u16,
    },
    Socks {
        relay: Weak<UdpSocket>,
        header: Vec<u8>,
    },
    /// A socket connected to the target of a forward.
    Forward(UdpSocket),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Pair {
    protocol: Protocol,
    inside: SocketAddr,
    outside: Destination,
    /// Tells the associations of SOCKS clients from each other and from interception.
    relay: usize,
}

impl Pair {
    fn of(facts: &Facts, via: Via<'_>) -> Option<Self> {
        let relay = if let Via::Socks(relay) = via { Rc::as_ptr(relay).addr() } else { 0 };
        Some(Self { protocol: facts.protocol, inside: facts.inside?, outside: facts.outside.clone(), relay })
    }
}

struct Flow {
    /// Or why the hub refused it.
    id: Result<FlowId, ResetCode>,
    pair: Pair,
    way: Way,
    usage: Usage,
    expires: Time,
}

pub struct Datagrams {
    pub tun: Tun,
    mark: Option<u32>,
    flows: Slab<Flow>,
    by_pair: HashMap<Pair, usize>,
    by_id: FxHashMap<FlowId, usize>,
    reply_sockets: HashMap<SocketAddr, Rc<UdpSocket>>,
    associations: Associations,
    run: Run,
}

impl Datagrams {
    pub fn new(mark: Option<u32>) -> Self {
        Self {
            tun: Tun::default(),
            mark,
            flows: Slab::new(),
            by_pair: HashMap::new(),
            by_id: FxHashMap::default(),
            reply_sockets: HashMap::new(),
            associations: Associations::default(),
            run: Run::default(),
        }
    }

    /// Whether a datagram would join a flow that is open.
    pub fn has_flow(&self, facts: &Facts, via: Via<'_>) -> bool {
        Pair::of(facts, via).is_some_and(|pair| self.by_pair.contains_key(&pair))
    }

    pub fn send(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        admission: &mut Admission,
        facts: Facts,
        via: Via<'_>,
        payload: &[u8],
    ) {
        let Some(pair) = Pair::of(&facts, via) else { return };
        let sequence = payload.first_chunk().map_or(0, |&bytes| u16::from_be_bytes(bytes));
        let slot = match self.by_pair.get(&pair) {
            Some(&slot) => Ok(slot),
            None => self.open(reactor, session, admission, &pair, facts, via),
        };
        match slot.and_then(|slot| self.flows[slot].id.map(|id| (slot, id))) {
            Ok((slot, id)) => {
                let flow = &mut self.flows[slot];
                if let Way::Ping { last_sequence } = &mut flow.way {
                    *last_sequence = sequence;
                }
                flow.carry(reactor.now, session, id, payload);
            }
            Err(code) => {
                reactor.journal.counters.datagrams_dropped += 1;
                report(&mut self.tun, &pair, sequence, code);
            }
        }
    }

    fn open(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        admission: &mut Admission,
        pair: &Pair,
        facts: Facts,
        via: Via<'_>,
    ) -> Result<usize, ResetCode> {
        let address = match (pair.protocol, pair.outside.ip()) {
            (Protocol::Icmp, Some(ip)) => Address::Ping(ip),
            _ => Address::Udp { to: pair.outside.clone(), association: self.associations.number(pair.inside) },
        };
        let id = admission.open(reactor, session, &facts, &address, false)?;
        let way = match via {
            Via::Interception => self.reply_socket(&pair.outside).map_or(Way::Packets, Way::Socket),
            Via::Tun => Way::Ping { last_sequence: 0 },
            Via::Socks(relay) => {
                Way::Socks { relay: Rc::downgrade(relay), header: socks::datagram_header(&pair.outside) }
            }
        };
        if pair.protocol == Protocol::Udp {
            self.associations.join(pair.inside);
        }
        let slot = self.insert(reactor, id, pair.clone(), way, facts);
        self.by_pair.insert(pair.clone(), slot);
        Ok(slot)
    }

    /// Relays between a flow that the hub opened and `socket`, which is connected to the forward's target.
    pub fn add_forward(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        id: FlowId,
        socket: UdpSocket,
        facts: Facts,
    ) -> io::Result<()> {
        let pair =
            Pair { protocol: Protocol::Udp, inside: socket.peer_addr()?, outside: facts.outside.clone(), relay: 0 };
        reactor.watch(&socket, Key::Datagrams(self.flows.vacant_key()))?;
        let slot = self.insert(reactor, id, pair, Way::Forward(socket), facts);
        self.deliver(reactor, session, slot);
        Ok(())
    }

    fn insert(&mut self, reactor: &mut Reactor, id: FlowId, pair: Pair, way: Way, facts: Facts) -> usize {
        let usage = Usage::new(reactor.now, facts);
        // One that is never used again, as after a scan of a forwarded port, goes early.
        let expires = reactor.now + IDLE_BRIEF;
        let slot = self.flows.insert(Flow { id: Ok(id), pair, way, usage, expires });
        self.by_id.insert(id, slot);
        reactor.wake_around(Key::Datagrams(slot), expires);
        slot
    }

    fn reply_socket(&mut self, remote: &Destination) -> Option<Rc<UdpSocket>> {
        let &Destination::Address(remote) = remote else { return None };
        if let Some(socket) = self.reply_sockets.get(&remote) {
            return Some(Rc::clone(socket));
        }
        let socket = Rc::new(transparent::udp_from(remote, self.mark?).ok()?);
        self.reply_sockets.insert(remote, Rc::clone(&socket));
        Some(socket)
    }

    /// Returns whether the event was for one of these flows.
    pub fn handle_event(&mut self, reactor: &mut Reactor, session: &mut Session, event: &Event) -> bool {
        let (Event::Readable(id) | Event::Reset { flow: id, .. }) = event else { return false };
        let Some(&slot) = self.by_id.get(id) else { return false };
        match *event {
            Event::Reset { code, .. } => self.refused(reactor, slot, code),
            _ => self.deliver(reactor, session, slot),
        }
        true
    }

    fn refused(&mut self, reactor: &mut Reactor, slot: usize, code: ResetCode) {
        let has_room = self.flows.len() - self.by_id.len() < MAX_REFUSALS;
        let flow = &mut self.flows[slot];
        flow.report(&mut self.tun, code);
        if refusal::icmp(code).is_none() || !has_room || matches!(flow.way, Way::Forward(_)) {
            return self.remove(slot);
        }
        if let Ok(id) = std::mem::replace(&mut flow.id, Err(code)) {
            self.by_id.remove(&id);
        }
        flow.expires = reactor.now + REFUSAL_LIFE;
        reactor.wake_around(Key::Datagrams(slot), flow.expires);
    }

    fn deliver(&mut self, reactor: &mut Reactor, session: &mut Session, slot: usize) {
        let flow = &mut self.flows[slot];
        let Ok(id) = flow.id else { return };
        while let Some(length) = session.receive_datagram(id, &mut reactor.scratch) {
            match refusal::unescape(&reactor.scratch[..length]) {
                Ok(payload) => {
                    flow.usage.received += payload.len() as u64;
                    reactor.journal.counters.datagrams_dropped += flow.deliver(&self.tun, &mut self.run, payload);
                }
                Err(code) => flow.report(&mut self.tun, code),
            }
        }
        if let Way::Socket(socket) = &flow.way {
            reactor.journal.counters.datagrams_dropped += self.run.send(socket, flow.pair.inside);
        }
        if flow.usage.sent > 0 {
            flow.refresh(reactor.now);
        }
    }

    /// Reads a forward's socket, and ends a flow whose time is up.
    pub fn handle(&mut self, reactor: &mut Reactor, session: &mut Session, slot: usize) {
        let Some(flow) = self.flows.get_mut(slot) else { return };
        if let (Way::Forward(_), Ok(id)) = (&flow.way, flow.id) {
            reactor.drain(Key::Datagrams(slot), |reactor, buffer| {
                let Way::Forward(socket) = &flow.way else { return Ok(()) };
                let length = socket.recv(buffer)?;
                flow.carry(reactor.now, session, id, &buffer[..length]);
                Ok(())
            });
        }
        if reactor.now < flow.expires {
            return reactor.wake_around(Key::Datagrams(slot), flow.expires);
        }
        if let Ok(id) = flow.id {
            session.reset(id, ResetCode::RESET);
        }
        self.remove(slot);
    }

    /// Closes each flow for which `keep` returns false, and forgets all refusals.
    pub fn retain(&mut self, session: &mut Session, mut keep: impl FnMut(&mut Session, FlowId, &Facts) -> bool) {
        for slot in self.flows.iter().map(|(slot, _)| slot).collect::<Vec<_>>() {
            match self.flows[slot].id {
                Ok(id) if keep(session, id, &self.flows[slot].usage.facts) => continue,
                Ok(id) => session.reset(id, ResetCode::RESET),
                Err(_) => {}
            }
            self.remove(slot);
        }
    }

    fn remove(&mut self, slot: usize) {
        let Flow { id, pair, way, .. } = self.flows.remove(slot);
        if let Ok(id) = id {
            self.by_id.remove(&id);
        }
        match (way, &pair.outside) {
            (Way::Forward(_), _) => return,
            (Way::Socket(socket), Destination::Address(remote)) if Rc::strong_count(&socket) == 2 => {
                self.reply_sockets.remove(remote);
            }
            _ => {}
        }
        if pair.protocol == Protocol::Udp {
            self.associations.leave(pair.inside);
        }
        self.by_pair.remove(&pair);
    }

    pub fn usages(&mut self) -> impl Iterator<Item = &mut Usage> {
        self.flows.iter_mut().filter(|(_, flow)| flow.id.is_ok()).map(|(_, flow)| &mut flow.usage)
    }
}

impl Flow {
    fn carry(&mut self, now: Time, session: &mut Session, id: FlowId, payload: &[u8]) {
        session.send_datagram(now, id, payload);
        self.usage.sent += payload.len() as u64;
        self.refresh(now);
    }

    fn refresh(&mut self, now: Time) {
        self.expires = now + if matches!(self.usage.facts.port, None | Some(53)) { IDLE_BRIEF } else { IDLE };
    }

    /// Sends a datagram to the LAN, or leaves it in `run`. Returns how many were dropped.
    fn deliver(&self, tun: &Tun, run: &mut Run, payload: &[u8]) -> u64 {
        let inside = self.pair.inside;
        let sent = match (&self.way, &self.pair.outside) {
            (Way::Socket(socket), _) => return run.push(socket, inside, payload),
            // A first failure may only be the report of an ICMP error about an earlier datagram.
            (Way::Forward(socket), _) => socket.send(payload).or_else(|_| socket.send(payload)).is_ok(),
            (Way::Socks { relay, header }, _) => relay.upgrade().is_some_and(|relay| {
                let parts = [IoSlice::new(header), IoSlice::new(payload)];
                SockRef::from(&*relay).send_to_vectored(&parts, &inside.into()).is_ok()
            }),
            (Way::Packets, Destination::Address(remote)) => tun.write(packet::udp(*remote, inside, payload)),
            (Way::Ping { .. }, Destination::Address(remote)) => {
                tun.write(packet::echo_reply(remote.ip(), inside.ip(), inside.port(), payload))
            }
            (Way::Packets | Way::Ping { .. }, Destination::Name(..)) => false,
        };
        u64::from(!sent)
    }

    fn report(&self, tun: &mut Tun, code: ResetCode) {
        match self.way {
            Way::Ping { last_sequence } => report(tun, &self.pair, last_sequence, code),
            Way::Forward(_) => {}
            _ => report(tun, &self.pair, 0, code),
        }
    }
}

/// Sends the inside end an ICMP error. SOCKS has no such thing.
fn report(tun: &mut Tun, pair: &Pair, sequence: u16, code: ResetCode) {
    let (&Destination::Address(outside), 0, Some(why)) = (&pair.outside, pair.relay, refusal::icmp(code)) else {
        return;
    };
    let offender = match pair.protocol {
        Protocol::Icmp => packet::echo_request(pair.inside.ip(), outside.ip(), pair.inside.port(), sequence),
        _ => packet::udp(pair.inside, outside, &[]),
    };
    tun.refuse(&offender.unwrap_or_default(), why);
}
