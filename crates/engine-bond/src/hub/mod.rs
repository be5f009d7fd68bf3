//! The hub's side: packets from many routers go to their sessions, whose flows leave by ordinary sockets.

mod carriers;
mod forwards;
mod lookups;
mod peer;
mod sessions;

use std::collections::HashMap;
use std::time::Duration;

use bond::address::{Address, FEATURE_IPV6};
use bond::{HubConfig, Path, Received, RouterId, Time};
use model::engine::{HubSettings, HubSetup, Snapshot};
use policy::admission::{Holdings, RouterShare};
use policy::guard::Guard;
use proxy::outbound;
use proxy::resolve::Resolver;
use relay::{Key, Owner, Reactor, Ready, Role};

use self::carriers::Carriers;
use self::peer::{Outside, Peer};
use self::sessions::Sessions;
use crate::carrier::{BURST, BURSTS_A_TURN, Inbox, has_fast_aes};
use crate::error::Error;

/// How often the hub looks whether it has IPv6, and may send pings.
const SURVEY: Duration = Duration::from_secs(30);
/// Batches read from the UDP socket in a turn, however many routers there are.
const MOST_BATCHES: usize = 256;
/// The least time between two sums of what the routers hold. Fewer sockets open in it than are kept in reserve.
const BALANCE: Duration = Duration::from_millis(2);

pub struct Hub {
    sessions: Sessions,
    carriers: Carriers,
    inbox: Inbox,
    burst: Box<[u8]>,
    descriptors: u64,
    capacity: Holdings,
    next_balance: Time,
    features: u32,
}

impl Hub {
    pub fn new(reactor: &mut Reactor, setup: HubSetup) -> Result<Self, Error> {
        let descriptors = proxy::socket::raise_descriptor_limit()?;
        let (limits, fast_aes) = (bond::Limits::default(), has_fast_aes());
        let config = HubConfig { key: setup.key, limits, fast_aes, features: 0, seed: rand::random() };
        let waker = reactor.waker.clone();
        let resolver = Resolver::new(move || drop(waker.wake()));
        let (guard, share) = Default::default();
        let outside = Outside { guard, share, speedtest: None, resolver, lookups_started: 0 };
        let sessions = Sessions { bond: bond::Hub::new(config), peers: Vec::new(), touched: Vec::new(), outside };
        let carriers = Carriers::new(reactor, setup.listen)?;
        let (inbox, burst, capacity) = (Inbox::new(), vec![0; BURST].into(), relay::hub_capacity(descriptors));
        let mut hub =
            Self { sessions, carriers, inbox, burst, descriptors, capacity, next_balance: Time::ZERO, features: 0 };
        hub.survey(reactor);
        Ok(hub)
    }

    fn survey(&mut self, reactor: &mut Reactor) {
        reactor.journal.check_ping_permission();
        let features = if outbound::has_ipv6() { FEATURE_IPV6 } else { 0 };
        if std::mem::replace(&mut self.features, features) != features {
            self.sessions.bond.set_features(features);
            self.sessions.with_each(reactor, |peer, context| peer.announce(context, &Address::Features(features)));
        }
        reactor.wake_around(Key::Upkeep, reactor.now + SURVEY);
    }

    /// Reads one batch for each router, since a turn may send to each. With less, a busy hub would leave
    /// acknowledgements unread, take their packets for lost, and overload itself by sending them again.
    fn receive_udp(&mut self, reactor: &mut Reactor) {
        for _ in 0..self.sessions.peers.len().clamp(1, MOST_BATCHES) {
            let has_more = self.inbox.fill(&self.carriers.udp);
            self.receive_batch(reactor);
            if !has_more {
                return;
            }
        }
        reactor.defer(Key::Link(0));
    }

    fn receive_batch(&mut self, reactor: &mut Reactor) {
        let now = reactor.tick();
        // Nothing can be sent to port 0, and trying makes the socket give up its offload.
        for message in self.inbox.messages().filter(|message| message.from.port() != 0) {
            let path = Path { remote: message.from, local: message.to, socket: 0 };
            for packet in message.packets {
                if let Some(Received::Reply(length)) = self.sessions.receive(reactor, now, path, packet) {
                    self.carriers.send(reactor, path, &packet[..length], length);
                }
            }
        }
    }

    /// While the routers together hold more of something than the hub has, the one with most gives way.
    fn balance(&mut self, reactor: &mut Reactor) {
        self.next_balance = reactor.now + BALANCE;
        let mut has_freed = true;
        while std::mem::take(&mut has_freed) {
            let peers = self.sessions.peers.iter().zip(0..);
            let held = peers.filter_map(|(peer, owner)| Some((owner, peer.as_ref()?.holdings())));
            let Some((owner, excess)) = self.capacity.excess(held) else { return };
            self.sessions.with(reactor, owner, |peer, context| has_freed = peer.give_way(context, None, excess));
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

impl Role for Hub {
    type Settings = HubSettings;
    type Error = Error;

    fn apply(&mut self, reactor: &mut Reactor, settings: HubSettings) -> Result<(), Error> {
        let outside = &mut self.sessions.outside;
        outside.share = RouterShare::new(settings.limits.flows as usize, self.descriptors, settings.routers.len());
        outside.guard = Guard::new(settings.allow, settings.deny, settings.public);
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
            Key::Link(_) => self.receive_udp(reactor),
            Key::CarrierListener => self.carriers.accept(reactor),
            Key::Carrier(slot) | Key::Stranger(slot) => self.carriers.serve(reactor, sessions, slot),
            Key::Session(owner) => sessions.with(reactor, owner, |_, _| {}),
            Key::Stream(owner, slot) => sessions.with(reactor, owner, |peer, context| {
                peer.streams.handle(context.reactor, context.session, slot, ready);
            }),
            Key::Port(owner, slot) => {
                sessions.with(reactor, owner, |peer, context| peer.serve_port(context, slot, ready))
            }
            Key::ForwardedTcp(owner, port) => sessions.with(reactor, owner, |peer, context| peer.accept(context, port)),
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
        if reactor.now >= self.next_balance {
            self.balance(reactor);
        }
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
        crate::report::count_drops(reactor, self.sessions.bond.dropped());
        Snapshot { sessions, ..Snapshot::default() }
    }

    fn reset_flows(&mut self, reactor: &mut Reactor) {
        self.sessions.with_each(reactor, Peer::disconnect);
    }
}
