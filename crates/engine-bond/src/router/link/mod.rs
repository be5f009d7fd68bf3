//! One link of the router: where it leads, which of its two carriers counts, and what state it is in.

mod tcp;
mod udp;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bond::{Carrier, LinkId, LinkState, LinkStats, SessionStats, Time, TooManyLinks, UpDown};
use model::CarrierChoice;
use model::engine::{LinkSnapshot, Notice, WanLink};
use proxy::socket;
use socket2::{Socket, Type};

use self::tcp::{FIRST_TCP_RETRY, Tcp};
use super::fallback::{CRAWL, Direction, Fallback, is_silent};
use crate::carrier::UdpCarrier;
use crate::reactor::Reactor;

/// How long a silent link keeps its port. A new one gets past a modem or a carrier whose NAT entry has gone bad.
const PORT_LIFE: Duration = Duration::from_secs(6);
const PORT_LIFE_THRIFTY: Duration = Duration::from_secs(120);
/// TCP's header with timestamps and the length prefix, less UDP's header.
const TCP_EXTRA: u8 = 32 + 2 - 8;

pub struct Link {
    slot: usize,
    settings: WanLink,
    hub_addresses: Vec<SocketAddr>,
    /// How many times the link has moved on to the next of the hub's addresses.
    attempt: usize,
    /// A link that is to use TCP alone has one too, which is not enabled.
    udp_id: LinkId,
    udp: Option<UdpCarrier>,
    udp_opened: Time,
    tcp: Option<Tcp>,
    tcp_retry_at: Time,
    tcp_retry_after: Duration,
    fallback: Fallback,
    wire: WireBytes,
    /// The counts that the fallback was last shown, and when.
    observed: (WireBytes, Time),
    announced: Option<(LinkState, Carrier)>,
    error: Option<io::Error>,
}

#[derive(Clone, Copy, Default)]
struct WireBytes {
    udp: UpDown<u64>,
    tcp: UpDown<u64>,
}

impl Link {
    pub fn new(
        reactor: &mut Reactor,
        bond: &mut bond::Router,
        slot: usize,
        settings: WanLink,
        hub_addresses: &[SocketAddr],
    ) -> Result<Self, TooManyLinks> {
        let now = reactor.now;
        let hub_addresses = settings.hub_addresses(hub_addresses);
        let mut link = Self {
            slot,
            udp_id: bond.add_link(now, for_carrier(&settings, Carrier::Udp, hub_addresses.first().copied()))?,
            settings,
            hub_addresses,
            attempt: 0,
            udp: None,
            udp_opened: now,
            tcp: None,
            tcp_retry_at: now,
            tcp_retry_after: FIRST_TCP_RETRY,
            fallback: Fallback::new(now),
            wire: Default::default(),
            observed: (Default::default(), now),
            announced: None,
            error: None,
        };
        link.open_udp(reactor);
        link.steer_tcp(reactor, bond);
        Ok(link)
    }

    pub fn name(&self) -> &str {
        &self.settings.bond.name
    }

    pub fn carries(&self, id: LinkId) -> bool {
        id == self.udp_id || self.tcp.as_ref().is_some_and(|tcp| tcp.id == Some(id))
    }

    pub fn wire_bytes(&self) -> UpDown<u64> {
        let WireBytes { udp, tcp } = self.wire;
        UpDown { up: udp.up + tcp.up, down: udp.down + tcp.down }
    }

    pub fn update(&mut self, reactor: &mut Reactor, bond: &mut bond::Router, settings: WanLink, hub: &[SocketAddr]) {
        let hub_addresses = settings.hub_addresses(hub);
        if settings == self.settings && hub_addresses == self.hub_addresses {
            return;
        }
        let binding = |link: &WanLink| (link.device.clone(), link.generation, link.mark, link.carrier);
        let kept = hub_addresses.iter().position(|&address| Some(address) == self.remote());
        let moved = kept.is_none() || binding(&settings) != binding(&self.settings);
        (self.settings, self.hub_addresses, self.attempt) = (settings, hub_addresses, kept.unwrap_or(0));
        if moved {
            self.close_tcp(reactor, bond);
            (self.tcp_retry_at, self.tcp_retry_after) = (reactor.now, FIRST_TCP_RETRY);
            self.open_udp(reactor);
        }
        self.update_bond(reactor.now, bond);
        self.steer_tcp(reactor, bond);
    }

    fn update_bond(&self, now: Time, bond: &mut bond::Router) {
        bond.update_link(now, self.udp_id, for_carrier(&self.settings, Carrier::Udp, self.remote()));
        if let Some(id) = self.tcp.as_ref().and_then(|tcp| tcp.id) {
            bond.update_link(now, id, for_carrier(&self.settings, Carrier::Tcp, self.remote()));
        }
    }

    pub fn close(mut self, reactor: &mut Reactor, bond: &mut bond::Router) {
        if let Some(id) = self.tcp.take().and_then(|tcp| tcp.id) {
            bond.remove_link(reactor.now, id);
        }
        bond.remove_link(reactor.now, self.udp_id);
    }

    fn remote(&self) -> Option<SocketAddr> {
        self.hub_addresses.get(self.attempt.checked_rem(self.hub_addresses.len())?).copied()
    }

    /// A socket that can leave by this link alone.
    fn socket(&self, kind: Type) -> io::Result<(Socket, SocketAddr)> {
        let no_route = || io::Error::other("the link has no address in the same family as the hub's");
        let remote = self.remote().ok_or_else(no_route)?;
        let socket = socket::new(remote, kind)?;
        if let Some(device) = &self.settings.device {
            socket.bind_device(Some(device.as_bytes()))?;
        }
        if let Some(mark) = self.settings.mark {
            socket.set_mark(mark)?;
        }
        socket.bind(&SocketAddr::new(socket::unspecified_like(remote.ip()), 0).into())?;
        Ok((socket, remote))
    }

    pub fn send(&mut self, reactor: &mut Reactor, bond: &mut bond::Router, id: LinkId, packets: &[u8], segment: usize) {
        let Some(remote) = self.remote() else { return };
        let wire = |carrier| {
            (packets.len() + packets.len().div_ceil(segment.max(1)) * usize::from(overhead(carrier, Some(remote))))
                as u64
        };
        if id == self.udp_id {
            if self.send_udp(reactor.now, remote, packets, segment) {
                self.wire.udp.up += wire(Carrier::Udp);
            }
        } else if self.tcp.is_some() {
            self.wire.tcp.up += wire(Carrier::Tcp);
            self.send_tcp(reactor, bond, id, packets, segment);
        }
    }

    fn may_fall_back(&self) -> bool {
        let link = &self.settings.bond;
        self.settings.carrier == CarrierChoice::Auto && !link.thrifty && link.idle_budget != Some(0)
    }

    pub fn state_changed(&mut self, reactor: &mut Reactor, id: LinkId, state: LinkState) {
        if id == self.udp_id {
            if is_silent(state) && !self.fallback.udp_is_silent() {
                self.udp_opened = reactor.now;
            }
            self.fallback.set_udp_state(reactor.now, state);
        } else if let Some(tcp) = &mut self.tcp {
            tcp.state = state;
            if state == LinkState::Healthy {
                (self.tcp_retry_after, self.error) = (FIRST_TCP_RETRY, None);
            }
        }
        self.announce(reactor);
    }

    /// The carrier that counts as the link's, with its place in the session and its state.
    fn in_use(&self) -> (Carrier, LinkId, LinkState) {
        let tcp_only = self.settings.carrier == CarrierChoice::Tcp && self.settings.bond.enabled;
        match self.tcp.as_ref().and_then(|tcp| Some((tcp.id?, tcp.state))) {
            Some((id, state)) if tcp_only || (self.fallback.relies_on_tcp() && !is_silent(state)) => {
                (Carrier::Tcp, id, state)
            }
            None if tcp_only => {
                (Carrier::Tcp, self.udp_id, if self.error.is_some() { LinkState::Failed } else { LinkState::Joining })
            }
            _ => (Carrier::Udp, self.udp_id, self.fallback.udp_state()),
        }
    }

    fn announce(&mut self, reactor: &Reactor) {
        let (carrier, _, state) = self.in_use();
        if self.announced.replace((state, carrier)) != Some((state, carrier)) {
            reactor.journal.tell(Notice::Link { name: self.name().into(), state, carrier });
        }
    }

    /// Returns whether it should be called again in a second, even if there is no traffic.
    pub fn upkeep(&mut self, reactor: &mut Reactor, bond: &mut bond::Router, stats: &SessionStats) -> bool {
        let now = reactor.now;
        if let Some(udp) = stats.links.iter().find(|link| link.id == self.udp_id) {
            let directions = self.directions(now, udp);
            self.fallback.observe(now, directions, self.tcp.as_ref().is_some_and(|tcp| !is_silent(tcp.state)));
        }
        let uses_udp = self.settings.carrier != CarrierChoice::Tcp && self.settings.bond.enabled;
        let port_life = if self.settings.bond.thrifty { PORT_LIFE_THRIFTY } else { PORT_LIFE };
        let port_is_stale = self.fallback.udp_is_silent() && now - self.udp_opened >= port_life;
        if uses_udp && (self.udp.is_none() || port_is_stale) {
            self.attempt += 1;
            self.open_udp(reactor);
            self.update_bond(now, bond);
        }
        self.steer_tcp(reactor, bond);
        self.announce(reactor);
        let tcp_is_joining = self.tcp.as_ref().is_some_and(|tcp| is_silent(tcp.state));
        let tcp_is_due =
            self.tcp.is_none() && self.settings.carrier == CarrierChoice::Tcp && self.settings.bond.enabled;
        tcp_is_joining || tcp_is_due || (uses_udp && (self.udp.is_none() || !self.fallback.is_settled()))
    }

    /// Up, then down.
    fn directions(&mut self, now: Time, udp: &LinkStats) -> [Direction; 2] {
        let (before, then) = std::mem::replace(&mut self.observed, (self.wire, now));
        let rate = |now_bytes: u64, bytes: u64| (now_bytes - bytes) as f64 * 8.0 / (now - then).as_secs_f64().max(0.1);
        // A link that the config slows down is not throttled, and a second carrier would double its cap.
        let link = &self.settings.bond;
        let limits = [link.cap.up, link.cap.down, link.known_rate.up, link.known_rate.down];
        let may_try = self.may_fall_back() && limits.iter().flatten().all(|&limit| limit as f64 > 10.0 * CRAWL);
        let lossy = udp.state == LinkState::Lossy;
        [
            Direction {
                udp_is_full: may_try && (udp.full || (lossy && udp.loss > udp.receive_loss)),
                udp_rate: rate(self.wire.udp.up, before.udp.up) * (1.0 - udp.loss),
                tcp_rate: rate(self.wire.tcp.up, before.tcp.up),
            },
            Direction {
                udp_is_full: may_try && (udp.peer_full || (lossy && udp.loss <= udp.receive_loss)),
                udp_rate: rate(self.wire.udp.down, before.udp.down),
                tcp_rate: rate(self.wire.tcp.down, before.tcp.down),
            },
        ]
    }

    /// `earlier` is what links of this name carried before this one.
    pub fn snapshot(&self, session: &SessionStats, earlier: UpDown<u64>, resent: u64) -> Option<LinkSnapshot> {
        let (carrier, id, state) = self.in_use();
        let mut stats = session.links.iter().find(|link| link.id == id)?.clone();
        stats.state = state;
        stats.settings = bond::LinkSettings { carrier, ..self.settings.bond.clone() };
        let wire = self.wire_bytes();
        Some(LinkSnapshot {
            remote: self.tcp.as_ref().filter(|_| carrier == Carrier::Tcp).map_or(self.remote(), |tcp| tcp.remote),
            wire_sent: earlier.up + wire.up,
            wire_received: earlier.down + wire.down,
            error: self.error.as_ref().map(io::Error::to_string),
            ..crate::report::link(&stats, resent)
        })
    }
}

/// Header bytes around each packet.
fn overhead(carrier: Carrier, remote: Option<SocketAddr>) -> u8 {
    let udp = if remote.is_some_and(|remote| remote.is_ipv6()) { 48 } else { 28 };
    if carrier == Carrier::Tcp { udp + TCP_EXTRA } else { udp }
}

fn for_carrier(link: &WanLink, carrier: Carrier, remote: Option<SocketAddr>) -> bond::LinkSettings {
    let overhead = overhead(carrier, remote);
    let ip_packet = link.bond.max_packet.saturating_add(link.bond.overhead.into()).min(link.mtu.unwrap_or(u16::MAX));
    bond::LinkSettings {
        carrier,
        overhead,
        max_packet: ip_packet.saturating_sub(overhead.into()).clamp(bond::MIN_PACKET as u16, bond::MAX_PACKET as u16),
        enabled: link.bond.enabled && (carrier == Carrier::Tcp || link.carrier != CarrierChoice::Tcp),
        ..link.bond.clone()
    }
}
