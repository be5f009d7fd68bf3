//! The hub's side: packets from many routers go to their sessions, whose flows leave by ordinary sockets.

mod carriers;
mod lookups;
mod peer;
mod ports;

use std::collections::HashMap;
use std::time::Duration;

use bond::address::{Address, FEATURE_IPV6};
use bond::{HubConfig, Path, Received, RouterId, Time};
use model::engine::{HubSettings, HubSetup, Snapshot};
use model::status::Code;
use proxy::resolve::Resolver;
use proxy::{Guard, outbound};

use super::Error;
use super::carrier::{BURST, BURSTS_A_TURN, Inbox};
use super::reactor::{Key, Owner, Reactor, Ready, Role};
use carriers::Carriers;
use lookups::Ticket;
use peer::Peer;

/// How often the hub looks whether it has IPv6, and may send pings.
const SURVEY: Duration = Duration::from_secs(30);
/// Descriptors kept from the routers' flows, so that links and the control socket can always be opened.
const RESERVED_DESCRIPTORS: u64 = 512;
/// Batches read from one socket in a turn, however many routers there are.
const MOST_BATCHES: usize = 256;

pub struct Hub {
    sessions: Sessions,
    carriers: Carriers,
    inbox: Inbox,
    burst: Box<[u8]>,
    descriptors: u64,
    features: u32,
}

/// The routers, and the protocol's state for them.
struct Sessions {
    bond: bond::Hub,
    /// By [`RouterId`].
    peers: Vec<Option<Peer>>,
    /// Those that may have something to transmit, or a new deadline.
    touched: Vec<Owner>,
    outside: Outside,
}

/// What all routers share for reaching the internet.
struct Outside {
    guard: Guard,
    speedtest: Option<std::net::SocketAddr>,
    resolver: Resolver<Ticket>,
    /// Numbers lookups, so that a late answer cannot reach a later flow or another router.
    lookups_started: u64,
    /// For each router.
    socket_limit: usize,
    flow_limit: usize,
}

impl Hub {
    pub fn new(reactor: &mut Reactor, setup: HubSetup) -> Result<Self, Error> {
        let descriptors = proxy::socket::raise_descriptor_limit()?;
        let (limits, fast_aes) = (bond::Limits::default(), super::has_fast_aes());
        let config = HubConfig { key: setup.key, limits, fast_aes, features: 0, seed: rand::random() };
        let waker = reactor.waker.clone();
        let resolver = Resolver::new(move || drop(waker.wake()));
        let outside = Outside {
            guard: Guard::default(),
            speedtest: None,
            resolver,
            lookups_started: 0,
            socket_limit: 0,
            flow_limit: 0,
        };
        let sessions = Sessions { bond: bond::Hub::new(config), peers: Vec::new(), touched: Vec::new(), outside };
        let carriers = Carriers::new(reactor, &[setup.listen])?;
        let mut hub =
            Self { sessions, carriers, inbox: Inbox::new(), burst: vec![0; BURST].into(), descriptors, features: 0 };
        hub.survey(reactor);
        Ok(hub)
    }

    fn survey(&mut self, reactor: &mut Reactor) {
        if outbound::ping_is_denied() {
            let remedy = outbound::PING_REMEDY;
            reactor
                .journal
                .raise(Code::PingDenied, format!("this user may not open ping sockets, so pings fail; {remedy}"));
        } else {
            reactor.journal.clear(Code::PingDenied);
        }
        let features = if outbound::has_ipv6() { FEATURE_IPV6 } else { 0 };
        if std::mem::replace(&mut self.features, features) != features {
            self.sessions.bond.set_features(features);
            self.sessions.with_each(reactor, |peer, context| peer.announce(context, &Address::Features(features)));
        }
        reactor.wake_around(Key::Upkeep, reactor.now + SURVEY);
    }

    /// Every router may send in a turn, so each earns the turn a batch of reading. With less, a busy hub would leave
    /// acknowledgements unread, take their packets for lost, and bury itself in sending them again.
    fn receive_udp(&mut self, reactor: &mut Reactor, index: usize) {
        for _ in 0..self.sessions.peers.len().clamp(1, MOST_BATCHES) {
            let has_more = self.inbox.fill(self.carriers.udp(index));
            self.receive_batch(reactor, index);
            if !has_more {
                return;
            }
        }
        reactor.defer(Key::Link(index));
    }

    fn receive_batch(&mut self, reactor: &mut Reactor, index: usize) {
        let now = reactor.tick();
        // Nothing can be sent to port 0, and trying makes the socket give up its offload.
        for message in self.inbox.messages().filter(|message| message.from.port() != 0) {
            let path = Path { remote: message.from, local: message.to, socket: index as u64 };
            for packet in message.packets {
                if let Some(Received::Reply(length)) = self.sessions.receive(reactor, now, path, packet) {
                    self.carriers.send(reactor, path, &packet[..length], length);
                }
            }
        }
    }

    /// Serves one session's deadline, and sends a turn's worth of its packets.
    fn transmit(&mut self, reactor: &mut Reactor, owner: Owner) {
        let Some((peer, mut context)) = self.sessions.get(reactor, owner) else { return };
        peer.is_touched = false;
        let now = context.reactor.tick();
        if context.session.poll_timeout().is_some_and(|deadline| deadline <= now) {
            context.session.handle_timeout(now);
        }
        peer.serve_events(&mut context);
        peer.announce_load(&mut context);
        let mut has_more = true;
        for _ in 0..BURSTS_A_TURN {
            let Some(transmit) = context.session.poll_transmit(context.reactor.tick(), &mut self.burst) else {
                has_more = false;
                break;
            };
            let Some(path) = transmit.path else { continue };
            self.carriers.send(context.reactor, path, &self.burst[..transmit.len], transmit.segment);
            if self.carriers.holds_back(path, transmit.link) {
                context.session.set_blocked(transmit.link, true);
            }
        }
        peer.totals.read_if_due(now, context.session, &mut context.reactor.journal);
        if peer.serve_events(&mut context) || has_more {
            reactor.defer(Key::Session(owner));
        } else if let Some(deadline) = context.session.poll_timeout() {
            reactor.wake_at(Key::Session(owner), deadline);
        }
    }
}

impl Sessions {
    fn get<'a>(&'a mut self, reactor: &'a mut Reactor, owner: Owner) -> Option<(&'a mut Peer, peer::Context<'a>)> {
        let peer = self.peers.get_mut(owner as usize)?.as_mut()?;
        let session = self.bond.session(RouterId(owner))?;
        Some((peer, peer::Context { reactor, session, outside: &mut self.outside }))
    }

    /// Does something to a router that has a session, and sees to what follows from it.
    fn with(&mut self, reactor: &mut Reactor, owner: Owner, work: impl FnOnce(&mut Peer, &mut peer::Context<'_>)) {
        let Some((peer, mut context)) = self.get(reactor, owner) else { return };
        work(peer, &mut context);
        peer.serve_events(&mut context);
        if !std::mem::replace(&mut peer.is_touched, true) {
            self.touched.push(owner);
        }
    }

    fn with_each(&mut self, reactor: &mut Reactor, mut work: impl FnMut(&mut Peer, &mut peer::Context<'_>)) {
        for owner in 0..self.peers.len() {
            self.with(reactor, owner as Owner, &mut work);
        }
    }

    /// `None` if the packet was dropped, which the protocol counts.
    fn receive(&mut self, reactor: &mut Reactor, now: Time, path: Path, packet: &mut [u8]) -> Option<Received> {
        let received = self.bond.handle_packet(now, path, packet).ok()?;
        if let Received::Session(RouterId(owner)) = received {
            self.with(reactor, owner, |_, _| {});
        }
        Some(received)
    }
}

impl Role for Hub {
    type Settings = HubSettings;

    fn apply(&mut self, reactor: &mut Reactor, settings: HubSettings) -> Result<(), Error> {
        // No router may take all the descriptors while there are others.
        let available = self.descriptors.saturating_sub(RESERVED_DESCRIPTORS).max(self.descriptors / 2);
        let share = if settings.routers.len() > 1 { available / 2 } else { available };
        let outside = &mut self.sessions.outside;
        outside.flow_limit = settings.limits.flows as usize;
        outside.socket_limit = share.min(settings.limits.flows.into()) as usize;
        outside.guard = Guard::new(settings.allow, settings.deny);
        outside.speedtest = settings.speedtest;
        self.sessions.bond.set_limits(settings.limits);

        let mut grants: HashMap<_, _> = settings.routers.into_iter().map(|grant| (grant.key, grant)).collect();
        // A router that is given a new key keeps its name, and so its totals.
        let mut totals = HashMap::new();
        for owner in 0..self.sessions.peers.len() as Owner {
            let Some(peer) = &mut self.sessions.peers[owner as usize] else { continue };
            if let Some(grant) = grants.remove(&peer.grant.key) {
                peer.grant = grant;
                self.sessions.with(reactor, owner, Peer::withdraw_ungranted_ports);
                continue;
            }
            // A revoked router is told that its flows are gone, so that its clients do not hang.
            self.sessions.with(reactor, owner, Peer::disconnect);
            self.transmit(reactor, owner);
            self.sessions.with(reactor, owner, |peer, context| {
                peer.totals.read(context.session, &mut context.reactor.journal);
                peer.totals.restart();
            });
            totals.extend(self.sessions.peers[owner as usize].take().map(|peer| (peer.grant.name, peer.totals)));
            self.sessions.bond.remove_router(RouterId(owner));
            self.carriers.close_all_of(owner);
        }
        for grant in grants.into_values() {
            let RouterId(owner) = self.sessions.bond.add_router(grant.key);
            let peers = &mut self.sessions.peers;
            peers.resize_with(peers.len().max(owner as usize + 1), || None);
            let totals = totals.remove(&grant.name).unwrap_or_default();
            peers[owner as usize] = Some(Peer::new(owner, grant, totals));
        }
        Ok(())
    }

    fn handle(&mut self, reactor: &mut Reactor, key: Key, ready: Ready) {
        let sessions = &mut self.sessions;
        match key {
            Key::Link(index) => self.receive_udp(reactor, index),
            Key::CarrierListener(index) => self.carriers.accept(reactor, index),
            Key::Carrier(slot) | Key::Stranger(slot) => self.carriers.serve(reactor, sessions, slot),
            Key::Session(owner) => sessions.with(reactor, owner, |_, _| {}),
            Key::Stream(owner, slot) => sessions.with(reactor, owner, |peer, context| {
                peer.streams.handle(context.reactor, context.session, slot, ready);
            }),
            Key::Port(owner, slot) => {
                sessions.with(reactor, owner, |peer, context| peer.serve_port(context, slot, ready))
            }
            Key::Woken => {
                while let Some((ticket, addresses)) = sessions.outside.resolver.next_answer() {
                    sessions.with(reactor, ticket.owner, |peer, context| peer.resolved(context, ticket, addresses));
                }
            }
            Key::Upkeep => self.survey(reactor),
            _ => {}
        }
    }

    fn flush(&mut self, reactor: &mut Reactor) {
        for index in 0..self.sessions.touched.len() {
            self.transmit(reactor, self.sessions.touched[index]);
        }
        self.sessions.touched.clear();
    }

    fn snapshot(&mut self, reactor: &mut Reactor, busiest: usize) -> Snapshot {
        let owners = 0..self.sessions.peers.len() as Owner;
        let describe =
            |owner| self.sessions.get(reactor, owner).map(|(peer, mut context)| peer.snapshot(&mut context, busiest));
        let sessions = owners.filter_map(describe).collect();
        let counters = crate::report::with_drops(reactor.journal.counters, self.sessions.bond.dropped());
        Snapshot { sessions, counters, ..Snapshot::default() }
    }

    fn reset_flows(&mut self, reactor: &mut Reactor) {
        self.sessions.with_each(reactor, Peer::disconnect);
    }
}
