//! The hub's end: one WireGuard interface for every link of every router, and ordinary sockets beyond it.

mod datagrams;
mod session;
mod streams;
mod tunnel;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use host::Context;
use mio::{Interest, Token};
use model::PublicKey;
use model::engine::{HubSettings, LinkSnapshot, Notice, RouterGrant, SessionSnapshot, Snapshot};
use model::status::{Code, Counters};
use proxy::{Guard, outbound};
use slab::Slab;

use self::datagrams::Datagrams;
use self::session::Session;
use self::streams::Stream;
use self::tunnel::Tunnel;
use super::identity::{HUB_ADDRESS, HUB_SERVICE, RouterId, TUNNEL_ADDRESSES};
use super::installation::{End, Installation};
use super::relay::{self, CHUNK, Leg, Progress};
use super::wire::{Message, flow_life};
use super::{HubSetup, MAX_LINKS, Reactor, Role, Source, batch, keep_busiest};
use crate::Result;
use crate::endpoints::AUDIT_INTERVAL;
use crate::wireguard::{Config, Filter};

/// How often the tunnel's peers are looked over. With the kernel's WireGuard, that runs a program.
const PEER_SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Hub {
    reactor: Reactor,
    listener: TcpListener,
    streams: Slab<Stream>,
    datagrams: Datagrams,
    sessions: HashMap<RouterId, Session>,
    gate: Gate,
    tunnel: Tunnel,
    setup: HubSetup,
    most_flows: usize,
    has_ipv6: bool,
    buffer: Vec<u8>,
    outgoing: Vec<u8>,
    swept: Instant,
    peers_swept: Instant,
    /// Why the last sweep could not put things right.
    failure: Option<String>,
}

/// The destination guard, and the counters that it adds to.
#[derive(Default)]
struct Gate {
    guard: Guard,
    counters: Counters,
}

impl Gate {
    fn permits(&mut self, destination: IpAddr) -> bool {
        // Whatever the config allows, the tunnels' own addresses would lead to other routers.
        let permitted = !TUNNEL_ADDRESSES.contains(&destination) && self.guard.permits(destination);
        self.counters.flows_refused_by_guard += u64::from(!permitted);
        permitted
    }
}

fn listen(reactor: &Reactor) -> io::Result<TcpListener> {
    let listener = relay::mptcp_socket(HUB_SERVICE)?;
    listener.set_reuse_address(true)?;
    listener.bind(&HUB_SERVICE.into())?;
    listener.listen(4096)?;
    reactor.watch(&listener, Source::Listener(0).into(), Interest::READABLE)?;
    Ok(listener.into())
}

/// The router and the slot that a packet came from, which WireGuard has vouched for.
fn sender(address: SocketAddr) -> Option<(RouterId, usize)> {
    let IpAddr::V6(ip) = address.ip() else { return None };
    Some(RouterId::split(ip)).filter(|(_, slot)| *slot < MAX_LINKS)
}

impl Hub {
    pub fn new(reactor: Reactor, setup: HubSetup) -> Result<Self> {
        let mut tunnel = Tunnel::new(Installation::begin(&setup.state_dir, End::Hub)?);
        tunnel.install(&reactor)?;
        let listener = listen(&reactor).cannot(format!("listen on {HUB_SERVICE}, inside the tunnels"))?;
        let _ = proxy::socket::raise_descriptor_limit();
        Ok(Self {
            reactor,
            listener,
            streams: Slab::new(),
            datagrams: Datagrams::default(),
            sessions: HashMap::new(),
            gate: Gate::default(),
            tunnel,
            setup,
            most_flows: 0,
            has_ipv6: outbound::has_ipv6(),
            buffer: vec![0; CHUNK],
            outgoing: Vec::new(),
            swept: Instant::now(),
            peers_swept: Instant::now(),
            failure: None,
        })
    }

    /// Counts a new flow against its router's limit, if there is room.
    fn admit(&mut self, router: RouterId) -> bool {
        let Some(session) = self.sessions.get_mut(&router) else { return false };
        let has_room = session.flows < self.most_flows;
        session.flows += usize::from(has_room);
        let counters = &mut self.gate.counters;
        *(if has_room { &mut counters.flows_opened } else { &mut counters.flows_refused_by_limit }) += 1;
        has_room
    }

    fn release(sessions: &mut HashMap<RouterId, Session>, router: RouterId) {
        if let Some(session) = sessions.get_mut(&router) {
            session.flows = session.flows.saturating_sub(1);
        }
    }

    /// Ends the flows that a router has forgotten. What they brought is still delivered.
    fn abandon_flows(&mut self, router: RouterId) {
        self.streams.retain(|_, stream| stream.router != router || stream.abandon());
        self.datagrams.retain(|flow| flow.router != router);
        if let Some(session) = self.sessions.get_mut(&router) {
            session.flows = self.streams.iter().filter(|(_, stream)| stream.router == router).count();
        }
    }

    fn count_transfers(&mut self, now: Instant) {
        let transfers = self.tunnel.interface.take_transfers();
        self.gate.counters.datagrams_dropped += transfers.values().map(|transfer| transfer.failed_sends).sum::<u64>();
        self.sessions.values_mut().for_each(|session| session.count(now, &transfers));
    }

    fn audit(&mut self, now: Instant) -> Result<()> {
        if now - self.peers_swept >= PEER_SWEEP_INTERVAL {
            self.peers_swept = now;
            self.count_transfers(now);
            let silent = self.sessions.values_mut().flat_map(|session| session.take_silent_peers(now)).collect();
            self.tunnel.interface.forget(&silent)?;
        }
        self.tunnel.installation.set_limits()
    }

    fn accept(&mut self) -> io::Result<()> {
        let (stream, address) = self.listener.accept()?;
        let inner = Leg::new(stream);
        let Some((router, _)) = sender(address) else { return Ok(()) };
        inner.stream.set_nonblocking(true)?;
        self.reactor.watch_stream(&inner.stream, Source::Stream(self.streams.vacant_key()).into())?;
        if self.admit(router) {
            self.streams.insert(Stream::new(router, inner));
        }
        Ok(())
    }

    fn advance(&mut self, key: usize, scratch: &mut [u8]) -> bool {
        let Some(stream) = self.streams.get_mut(key) else { return false };
        let progress = stream.advance(&self.reactor, &mut self.gate, key, scratch);
        if matches!(progress, Ok(Progress::Closed) | Err(_)) {
            Self::release(&mut self.sessions, self.streams.remove(key).router);
        }
        matches!(progress, Ok(Progress::Unfinished))
    }

    fn send(&mut self, message: &Message, to: Option<SocketAddr>) {
        message.encode(&mut self.outgoing);
        let sent =
            to.is_some_and(|to| self.tunnel.channel().and_then(|channel| channel.send_to(&self.outgoing, to)).is_ok());
        self.gate.counters.datagrams_dropped += u64::from(!sent);
    }

    fn take_message(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let (length, from) = self.tunnel.channel()?.recv_from(buffer)?;
        let Some((router, slot)) = sender(from) else { return Ok(()) };
        let Some(session) = self.sessions.get_mut(&router) else { return Ok(()) };
        match Message::decode(&buffer[..length]) {
            Some(Message::Probe(probe)) => {
                let (restarted, life) = (session.note_probe(slot, from, &probe), session.life);
                if restarted {
                    self.abandon_flows(router);
                }
                self.send(&Message::Answer { stamp: probe.stamp, life, has_ipv6: self.has_ipv6 }, Some(from));
            }
            Some(message @ Message::Udp { flow, remote, .. }) => self.forward(router, from, &message, flow, remote),
            Some(message @ Message::Ping { flow, remote, .. }) => {
                self.forward(router, from, &message, flow, (remote, 0).into())
            }
            _ => self.gate.counters.packets_malformed += 1,
        }
        Ok(())
    }

    fn forward(&mut self, router: RouterId, from: SocketAddr, message: &Message, flow: u32, remote: SocketAddr) {
        let known = self.datagrams.find(router, flow);
        if !self.gate.permits(remote.ip()) || (known.is_none() && !self.admit(router)) {
            return self.send(&Message::Refused { flow, remote }, Some(from));
        }
        let key = known.or_else(|| {
            let pinged = matches!(message, Message::Ping { .. }).then_some(remote.ip());
            let opened = self.datagrams.open(&self.reactor, router, flow, pinged);
            opened.inspect_err(|_| Self::release(&mut self.sessions, router)).ok()
        });
        let sent = key.is_some_and(|key| self.datagrams.flows[key].send(message).is_ok());
        self.gate.counters.datagrams_dropped += u64::from(!sent);
    }

    fn take_reply(&mut self, key: usize, buffer: &mut [u8]) -> io::Result<()> {
        let flow = self.datagrams.flows.get_mut(key).ok_or(io::ErrorKind::WouldBlock)?;
        let Some(message) = flow.receive(buffer)? else { return Ok(()) };
        flow.used = Instant::now();
        let to = self.sessions.get_mut(&flow.router).and_then(Session::next_channel);
        self.send(&message, to);
        Ok(())
    }
}

impl Role for Hub {
    type Settings = HubSettings;

    fn apply(&mut self, settings: HubSettings) -> Result<()> {
        let mut wanted = HashMap::new();
        for RouterGrant { name, key: PublicKey(key), .. } in settings.routers {
            let session = self
                .sessions
                .entry(RouterId::of(&key))
                .or_insert_with(|| Session::new(name.clone(), self.setup.key, key));
            session.name = name;
            wanted.insert(RouterId::of(&key), session.peers.clone());
        }
        for revoked in Vec::from_iter(self.sessions.keys().copied().filter(|router| !wanted.contains_key(router))) {
            self.streams.retain(|_, stream| stream.router != revoked);
            self.datagrams.retain(|flow| flow.router != revoked);
            self.sessions.remove(&revoked);
        }
        (self.gate.guard, self.most_flows) =
            (Guard::new(settings.allow, settings.deny), settings.limits.flows as usize);
        let peers = wanted.into_values().flatten().collect();
        self.tunnel.interface.configure(Config {
            private_key: self.setup.key,
            listen: Some(self.setup.listen),
            filter: Some(Filter { address: HUB_ADDRESS, port: Some(HUB_SERVICE.port()) }),
            peers,
            ..Config::default()
        })
    }

    fn ready(&mut self, token: Token) -> bool {
        let mut buffer = std::mem::take(&mut self.buffer);
        let more = match token.into() {
            Source::Stream(key) => self.advance(key, &mut buffer),
            Source::Listener(_) => batch(|| self.accept()),
            Source::Channel(_) => batch(|| self.take_message(&mut buffer)),
            Source::Datagrams(key) => batch(|| self.take_reply(key, &mut buffer)),
            Source::Tun => false,
        };
        self.buffer = buffer;
        more
    }

    fn tick(&mut self, now: Instant) {
        for key in Vec::from_iter(self.streams.iter().filter(|(_, stream)| stream.is_closing()).map(|(key, _)| key)) {
            while self.ready(Source::Stream(key).into()) {}
        }
        if now - self.swept < AUDIT_INTERVAL {
            return;
        }
        self.swept = now;
        self.failure = self.audit(now).err().map(|error| error.to_string());
        // No new event comes for callers that waited while descriptors ran out.
        batch(|| self.accept());
        self.has_ipv6 = outbound::has_ipv6();
        let mut gone = Vec::new();
        for (router, session) in &mut self.sessions {
            let connected = session.is_heard();
            if std::mem::replace(&mut session.connected, connected) != connected {
                (self.reactor.notify)(Notice::Router { name: session.name.clone(), connected });
            }
            gone.extend(session.gives_up().then_some(*router));
        }
        gone.into_iter().for_each(|router| self.abandon_flows(router));

        let mut ended = Vec::new();
        let mut keeps = |router, expired: bool| {
            ended.extend(expired.then_some(router));
            !expired
        };
        self.streams.retain(|_, stream| keeps(stream.router, stream.is_overdue(now)));
        let life = |router| flow_life(self.sessions.get(&router).map_or(0, |session| session.flows), self.most_flows);
        self.datagrams.retain(|flow| keeps(flow.router, now - flow.used >= life(flow.router)));
        ended.into_iter().for_each(|router| Self::release(&mut self.sessions, router));
    }

    fn repair(&mut self, firewall_changed: bool) -> Result<()> {
        let guarded = self.tunnel.installation.restore_firewall(firewall_changed);
        self.tunnel.install(&self.reactor).and(guarded)
    }

    fn report(&mut self, busiest: usize) -> Snapshot {
        self.count_transfers(Instant::now());
        let mut sessions: HashMap<RouterId, SessionSnapshot> = HashMap::new();
        for (router, session) in &self.sessions {
            let links = session.link_reports();
            if !links.is_empty() {
                sessions.insert(
                    *router,
                    SessionSnapshot {
                        name: session.name.clone(),
                        reachable: links.iter().any(LinkSnapshot::answers),
                        links,
                        open_flows: session.flows,
                        ..SessionSnapshot::default()
                    },
                );
            }
        }
        for (_, stream) in self.streams.iter_mut().filter(|_| busiest > 0) {
            if let Some(session) = sessions.get_mut(&stream.router) {
                session.flows.extend(stream.report());
            }
        }
        sessions.values_mut().for_each(|session| keep_busiest(&mut session.flows, busiest));

        let denied = outbound::ping_is_denied()
            .then(|| Code::PingDenied.says(format!("pings cannot be forwarded; {}", outbound::PING_REMEDY)));
        let full = self.sessions.values().filter(|session| session.flows >= self.most_flows);
        let full = full.map(|session| Code::HubLimit.says(format!("{} has all the flows it may", session.name)));
        Snapshot {
            sessions: sessions.into_values().collect(),
            counters: self.gate.counters,
            problems: full.chain(denied).chain(self.failure.clone().map(|why| Code::NotApplied.says(why))).collect(),
            ..Snapshot::default()
        }
    }
}
