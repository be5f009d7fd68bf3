//! A router and a hub on one clean link, for tests that pick, drop and forge single packets.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::time::Duration;

use bond::{
    Dropped, Event, FlowId, FlowKind, Hub, HubConfig, Limits, LinkId, LinkSettings, Opening, Options, Path, Peek,
    Policy, Received, Router, RouterConfig, RouterId, SecretKey, Session, SessionStats, Time,
};
use hawser_sim::Direction::{self, Down, Up};
use hawser_sim::link_sets::{ms, secs};

fn new_router(config: RouterConfig) -> Router {
    let entropy = hawser_sim::entropy(config.seed);
    Router::with_entropy(Time::ZERO, config, entropy)
}

pub const HUB_KEY: SecretKey = SecretKey([1; 32]);
pub const ROUTER_KEY: SecretKey = SecretKey([2; 32]);
pub const LINK: LinkId = LinkId(0);
pub const ONE_WAY: Duration = Duration::from_millis(10);

pub fn path(host: u8, port: u16) -> Path {
    Path { remote: SocketAddr::from(([198, 18, 0, host], port)), local: None, socket: 0 }
}

pub fn at(since_origin: Duration) -> Time {
    Time::from_origin(since_origin)
}

/// It knows [`ROUTER_KEY`], as router 0.
pub fn new_hub(limits: Limits, seed: u8) -> Hub {
    let mut hub = Hub::with_entropy(
        HubConfig { key: HUB_KEY, limits, fast_aes: true, features: 5, seed: [seed; 32] },
        hawser_sim::entropy([!seed; 32]),
    );
    hub.add_router(ROUTER_KEY.public());
    hub
}

pub fn router_config(seed: u8) -> RouterConfig {
    RouterConfig {
        key: ROUTER_KEY,
        hub: HUB_KEY.public(),
        gate: HUB_KEY.gate(),
        options: Options::default(),
        limits: Limits::default(),
        fast_aes: true,
        seed: [seed; 32],
    }
}

/// The hub's direct reply to a handshake packet.
pub fn reply(hub: &mut Hub, now: Duration, from: Path, packet: &[u8]) -> Result<Vec<u8>, Dropped> {
    let mut packet = packet.to_vec();
    match hub.handle_packet(at(now), from, &mut packet)? {
        Received::Reply(len) => Ok(packet[..len].to_vec()),
        Received::Session(_) => panic!("a handshake packet reached a session"),
    }
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub at: Duration,
    pub direction: Direction,
    /// The router's address: the source of a packet that goes up, and the destination of one that comes down.
    pub path: Path,
    pub bytes: Vec<u8>,
}

impl Sent {
    pub fn is_data(&self) -> bool {
        self.bytes[0] & 0x80 != 0
    }

    pub fn is_initiation(&self) -> bool {
        self.bytes[0] == 1
    }
}

pub struct Pair {
    pub now: Duration,
    pub router: Router,
    pub hub: Hub,
    /// Where the router is. The hub's packets to any other place vanish.
    pub path: Path,
    /// Every packet sent, lost or not.
    pub log: Vec<Sent>,
    /// By the direction in which their end sends.
    pub events: [Vec<Event>; 2],
    /// When the router's clock read zero.
    booted: Duration,
    lose: Box<dyn FnMut(&Sent) -> bool>,
    under_way: VecDeque<Sent>,
    buffer: Vec<u8>,
}

impl Pair {
    /// Nothing has been sent yet.
    pub fn new(config: RouterConfig, link: LinkSettings) -> Pair {
        let mut router = new_router(config);
        router.add_link(Time::ZERO, link).unwrap();
        Pair {
            now: Duration::ZERO,
            router,
            hub: new_hub(Limits::default(), 0),
            path: path(1, 1),
            log: Vec::new(),
            events: Default::default(),
            booted: Duration::ZERO,
            lose: Box::new(|_| false),
            under_way: VecDeque::new(),
            buffer: vec![0; 65_000],
        }
    }

    pub fn plain() -> Pair {
        Pair::new(router_config(9), LinkSettings::new("wan"))
    }

    pub fn connected(mut self) -> Pair {
        self.run_for(secs(3));
        assert!(self.stats(Up).reachable && self.stats(Down).reachable);
        self
    }

    /// From now on the link drops the packets that `lose` picks.
    pub fn lose(&mut self, lose: impl FnMut(&Sent) -> bool + 'static) {
        self.lose = Box::new(lose);
    }

    /// The new router's clock starts at zero again.
    pub fn reboot_router(&mut self, seed: u8) {
        (self.router, self.booted) = (new_router(router_config(seed)), self.now);
        self.router.add_link(Time::ZERO, LinkSettings::new("wan")).unwrap();
        self.events[Up as usize].clear();
    }

    /// The clock of the end that sends in `direction`.
    pub fn time(&self, direction: Direction) -> Time {
        at(if direction == Up { self.now - self.booted } else { self.now })
    }

    pub fn session(&mut self, direction: Direction) -> &mut Session {
        match direction {
            Up => self.router.session(),
            Down => self.hub.session(RouterId(0)).expect("the hub has no session"),
        }
    }

    pub fn stats(&mut self, direction: Direction) -> SessionStats {
        let now = self.time(direction);
        if direction == Up { self.router.stats(now) } else { self.session(Down).stats(now) }
    }

    pub fn open(&mut self, direction: Direction, kind: FlowKind) -> FlowId {
        let (now, policy) = (self.time(direction), Policy::default());
        self.session(direction).open(now, Opening { kind, policy, confirm: false, address: vec![7; 7] }).unwrap()
    }

    pub fn write(&mut self, direction: Direction, flow: FlowId, data: &[u8]) {
        let now = self.time(direction);
        assert_eq!(self.session(direction).write(now, flow, data), data.len());
    }

    pub fn read(&mut self, direction: Direction, flow: FlowId) -> Vec<u8> {
        let (session, mut read) = (self.session(direction), Vec::new());
        loop {
            let mut slice = [IoSlice::new(&[])];
            let Peek::Data(_) = session.peek(flow, &mut slice) else { return read };
            read.extend_from_slice(&slice[0]);
            let len = slice[0].len();
            session.consume(flow, len);
        }
    }

    pub fn send_datagram(&mut self, direction: Direction, flow: FlowId, data: &[u8]) {
        let now = self.time(direction);
        self.session(direction).send_datagram(now, flow, data);
    }

    /// Whether a new stream carries a message there and back within `limit`.
    pub fn echoes_within(&mut self, limit: Duration) -> bool {
        let (flow, end) = (self.open(Up, FlowKind::Stream), self.now + limit);
        self.write(Up, flow, b"ahoy");
        while self.now < end {
            self.run_for(ms(5));
            if self.hub.session(RouterId(0)).is_some() && self.read(Down, flow) == b"ahoy" {
                self.write(Down, flow, b"aye");
            }
            if self.read(Up, flow) == b"aye" {
                return true;
            }
        }
        false
    }

    pub fn sent_since(&self, since: Duration) -> impl Iterator<Item = &Sent> {
        self.log.iter().filter(move |sent| sent.at >= since)
    }

    /// Hands a packet to the end that it travels to, at once.
    pub fn deliver(&mut self, mut sent: Sent) -> Result<(), Dropped> {
        if sent.direction == Down {
            return self.router.handle_packet(self.time(Up), LINK, &mut sent.bytes);
        }
        if let Received::Reply(len) = self.hub.handle_packet(at(self.now), sent.path, &mut sent.bytes)? {
            self.send(Down, sent.path, sent.bytes[..len].to_vec());
        }
        Ok(())
    }

    pub fn run_for(&mut self, span: Duration) {
        let (end, mut steps) = (self.now + span, 0);
        loop {
            while let Some(sent) = self.under_way.pop_front_if(|sent| sent.at + ONE_WAY <= self.now) {
                if sent.direction == Up || sent.path == self.path {
                    // Each end counts what it drops.
                    let _ = self.deliver(sent);
                }
            }
            let deadlines =
                [self.drive_router(), self.drive_hub(), self.under_way.front().map(|sent| sent.at + ONE_WAY)];
            let next = deadlines.into_iter().flatten().min().unwrap_or(Duration::MAX).max(self.now);
            steps = if next == self.now { steps + 1 } else { 0 };
            assert!(steps < 100, "time stands still at {:?}", self.now);
            self.now = next.min(end);
            if next > end {
                return;
            }
        }
    }

    fn send(&mut self, direction: Direction, path: Path, bytes: Vec<u8>) {
        let sent = Sent { at: self.now, direction, path, bytes };
        if !(self.lose)(&sent) {
            self.under_way.push_back(sent.clone());
        }
        self.log.push(sent);
    }

    fn send_burst(&mut self, direction: Direction, transmit: bond::Transmit) {
        for start in (0..transmit.len).step_by(transmit.segment) {
            let bytes = self.buffer[start..transmit.len.min(start + transmit.segment)].to_vec();
            self.send(direction, transmit.path.unwrap_or(self.path), bytes);
        }
    }

    fn drive_router(&mut self) -> Option<Duration> {
        let now = self.time(Up);
        if self.router.poll_timeout().is_some_and(|due| due <= now) {
            self.router.handle_timeout(now);
        }
        while let Some(transmit) = self.router.poll_transmit(now, &mut self.buffer) {
            self.send_burst(Up, transmit);
        }
        self.events[Up as usize].extend(std::iter::from_fn(|| self.router.session().poll_event()));
        self.router.poll_timeout().map(|due| due.since_origin() + self.booted)
    }

    fn drive_hub(&mut self) -> Option<Duration> {
        let (now, session) = (at(self.now), self.hub.session(RouterId(0))?);
        if session.poll_timeout().is_some_and(|due| due <= now) {
            session.handle_timeout(now);
        }
        while let Some(transmit) = self.hub.session(RouterId(0))?.poll_transmit(now, &mut self.buffer) {
            self.send_burst(Down, transmit);
        }
        let session = self.hub.session(RouterId(0))?;
        self.events[Down as usize].extend(std::iter::from_fn(|| session.poll_event()));
        session.poll_timeout().map(Time::since_origin)
    }
}
