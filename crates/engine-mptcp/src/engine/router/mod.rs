//! The router's end: takes what `host` intercepts into the tunnels.

mod datagrams;
mod direct;
mod link;
mod links;
mod selection;
mod streams;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use host::{Context, TPROXY_PORT, mark};
use mio::{Interest, Token};
use model::engine::{LinkSnapshot, Notice, RouterSettings, SessionSnapshot, Snapshot};
use model::status::{Code, Counters, Warning};
use proxy::packet::{self, Packet, Unreachable};
use proxy::transparent;
use proxy::transparent::Listeners;

use self::datagrams::{Datagrams, Inside};
use self::links::Links;
use self::streams::Streams;
use super::installation::{End, Installation};
use super::relay::Leg;
use super::wire::Message;
use super::{LinkSettings, MAX_LINKS, Reactor, Role, RouterSetup, Source, batch, keep_busiest};
use crate::Result;
use crate::endpoints::AUDIT_INTERVAL;

/// How long a problem stays in the report after it was last seen.
const PROBLEM_LIFE: Duration = Duration::from_secs(60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// How long after a datagram the links are still watched closely.
const BUSY_SPELL: Duration = Duration::from_secs(5);
/// Time for the tunnels to send the resets of a router that is stopping.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(50);

pub(super) struct Router {
    reactor: Reactor,
    listeners: Vec<Listeners>,
    streams: Streams,
    datagrams: Datagrams,
    links: Links,
    most_flows: usize,
    counters: Counters,
    buffer: Vec<u8>,
    packets: packet::Reader,
    reachable: bool,
    hub_life: Option<u64>,
    hub_has_ipv6: Option<bool>,
    /// Why the links' routes or endpoints could not be installed.
    failure: Option<String>,
    limited: Option<Instant>,
    sent_datagram: Option<Instant>,
    swept: Instant,
    audited: Instant,
}

impl Router {
    pub fn new(reactor: Reactor, setup: RouterSetup) -> Result<Self> {
        let installation = Installation::begin(&setup.state_dir, End::Router)?;
        let _ = proxy::socket::raise_descriptor_limit();
        let listen = || {
            let listeners = transparent::listen(TPROXY_PORT, mark::DIRECT)?;
            for (number, Listeners { tcp, udp }) in listeners.iter().enumerate() {
                reactor.watch(tcp, Source::Listener(number).into(), Interest::READABLE)?;
                reactor.watch(udp, Source::Datagrams(number).into(), Interest::READABLE)?;
            }
            Ok(listeners)
        };
        let listeners = listen().cannot(format!("listen on port {TPROXY_PORT} for intercepted traffic"))?;
        Ok(Self {
            reactor,
            listeners,
            streams: Streams::new(setup.direct),
            datagrams: Datagrams::new(setup.most_flows),
            links: Links::new(installation, setup.key, setup.direct),
            most_flows: setup.most_flows,
            counters: Counters::default(),
            buffer: vec![0; proxy::MAX_DATAGRAM],
            packets: packet::Reader::default(),
            reachable: false,
            hub_life: None,
            hub_has_ipv6: None,
            failure: None,
            limited: None,
            sent_datagram: None,
            swept: Instant::now(),
            audited: Instant::now(),
        })
    }

    fn accept(&mut self, number: usize) -> io::Result<()> {
        let (client, source) = self.listeners[number].tcp.accept()?;
        let seen = transparent::describe(&client, source)?;
        // A program that calls the port itself names no destination.
        if seen.destination.ip().is_loopback() {
            drop(Leg::new(client));
        } else if self.streams.len() >= self.most_flows {
            drop(Leg::new(client));
            self.refuse_by_limit();
        } else {
            self.counters.flows_opened += 1;
            self.streams.open(&self.reactor, &self.links, client, seen)?;
        }
        Ok(())
    }

    fn refuse_by_limit(&mut self) {
        self.counters.flows_refused_by_limit += 1;
        self.limited = Some(Instant::now());
    }

    fn send_datagram<'a>(&mut self, inside: Inside, message: impl FnOnce(u32) -> Message<'a>) {
        let before = self.datagrams.len();
        let Some(flow) = self.datagrams.number(inside) else { return self.refuse_by_limit() };
        self.counters.flows_opened += (self.datagrams.len() - before) as u64;
        self.counters.datagrams_dropped += u64::from(!self.links.send(&message(flow)));
        self.sent_datagram = Some(Instant::now());
    }

    fn take_udp(&mut self, number: usize, buffer: &mut [u8]) -> io::Result<()> {
        let (length, seen) = transparent::receive(&self.listeners[number].udp, buffer)?;
        if !seen.destination.ip().is_loopback() {
            let (remote, payload) = (seen.destination, &buffer[..length]);
            self.send_datagram(Inside::Udp(seen.source), |flow| Message::Udp { flow, remote, payload });
        }
        Ok(())
    }

    fn take_packet(&mut self, reader: &mut packet::Reader, buffer: &mut [u8]) -> io::Result<()> {
        let length = self.datagrams.tun.read(buffer)?;
        match reader.read(&buffer[..length]) {
            Packet::Ping(ping) => {
                let inside =
                    Inside::Ping { source: ping.source, identifier: ping.identifier, destination: ping.destination };
                self.send_datagram(inside, |flow| Message::Ping { flow, remote: ping.destination, body: ping.body });
            }
            Packet::Unsupported => {
                self.datagrams.tun.refuse(&buffer[..length], Unreachable::Protocol);
            }
            Packet::Ignored => {}
        }
        Ok(())
    }

    fn take_message(&mut self, slot: usize, buffer: &mut [u8]) -> io::Result<()> {
        let length = self.links.all[slot].channel.as_ref().ok_or(io::ErrorKind::WouldBlock)?.recv(buffer)?;
        match Message::decode(&buffer[..length]) {
            Some(Message::Answer { stamp, life, has_ipv6 }) => {
                if self.hub_life.replace(life).is_some_and(|known| known != life) {
                    self.streams.forget_hub();
                    (self.reactor.notify)(Notice::HubRestarted);
                }
                if self.hub_has_ipv6.replace(has_ipv6) != Some(has_ipv6) {
                    (self.reactor.notify)(Notice::HubHasIpv6(has_ipv6));
                }
                self.links.note_answer(slot, stamp);
                self.judge(Instant::now());
            }
            Some(message) => self.counters.datagrams_dropped += u64::from(!self.datagrams.deliver(&message)),
            None => self.counters.packets_malformed += 1,
        }
        Ok(())
    }

    fn judge(&mut self, now: Instant) {
        if self.links.judge(&self.reactor, now) {
            let _ = self.install();
        }
        let reachable = (0..self.links.all.len()).any(|slot| self.links.serves(slot));
        if std::mem::replace(&mut self.reachable, reachable) != reachable {
            (self.reactor.notify)(Notice::HubReachable(reachable));
        }
    }

    /// A failure is also kept for the report, and tried again at each sweep.
    fn install(&mut self) -> Result<()> {
        let outcome = self.links.install(&self.reactor);
        self.failure = outcome.as_ref().err().map(ToString::to_string);
        outcome
    }

    fn problems(&self) -> Vec<Warning> {
        let lately =
            |at: Option<Instant>, text: &str| at.filter(|at| at.elapsed() < PROBLEM_LIFE).map(|_| text.to_owned());
        let left_out = (!self.links.left_out.is_empty()).then(|| self.links.left_out.join(", "));
        let fell_back = "a connection to the hub fell back to plain TCP";
        let single_path = "a connection stayed on one link though others work";
        let problems = [
            (Code::MptcpFallback, lately(self.streams.fell_back, fell_back)),
            (Code::MptcpSinglePath, lately(self.streams.single_path, single_path)),
            (
                Code::RouterLimit,
                lately(self.limited, "new flows were refused, since `flows` under [limits] was reached"),
            ),
            (
                Code::TooManyLinks,
                left_out.map(|names| format!("the mptcp engine uses {MAX_LINKS} links, and leaves out {names}")),
            ),
            (Code::NotApplied, self.failure.clone()),
        ];
        problems.into_iter().filter_map(|(code, message)| Some(code.says(message?))).collect()
    }
}

impl Role for Router {
    type Settings = RouterSettings;

    fn apply(&mut self, settings: RouterSettings) -> Result<()> {
        let current = self.datagrams.tun.device.as_ref();
        if let Some(tun) = settings.tun.filter(|tun| current.is_none_or(|current| !Arc::ptr_eq(current, tun))) {
            self.reactor.watch(&tun, Source::Tun.into(), Interest::READABLE).cannot("watch the TUN device")?;
            self.datagrams.tun.device = Some(tun);
        }
        if Some(settings.hub.key.0) != self.links.hub {
            self.streams.forget_hub();
            (self.hub_life, self.hub_has_ipv6) = (None, None);
        }
        let links = settings.links.iter().map(|link| LinkSettings::new(link, &settings.hub.addresses));
        self.links.set(settings.hub.key.0, links.collect());
        self.judge(Instant::now());
        self.install()
    }

    fn ready(&mut self, token: Token) -> bool {
        let (mut buffer, mut packets) = (std::mem::take(&mut self.buffer), std::mem::take(&mut self.packets));
        let more = match token.into() {
            Source::Stream(key) => self.streams.ready(key),
            Source::Listener(number) => batch(|| self.accept(number)),
            Source::Datagrams(number) => batch(|| self.take_udp(number, &mut buffer)),
            Source::Channel(slot) => batch(|| self.take_message(slot, &mut buffer)),
            Source::Tun => batch(|| self.take_packet(&mut packets, &mut buffer)),
        };
        (self.buffer, self.packets) = (buffer, packets);
        more
    }

    fn tick(&mut self, now: Instant) {
        self.judge(now);
        self.links.probe(now, self.streams.len() > 0 || self.sent_datagram.is_some_and(|at| now - at < BUSY_SPELL));
        self.streams.tick(&self.reactor, &self.links, now);
        if now - self.audited >= AUDIT_INTERVAL {
            self.audited = now;
            if let Err(error) = self.links.set_path_manager() {
                self.failure = Some(error.to_string());
            }
        }
        if now - self.swept >= SWEEP_INTERVAL {
            self.swept = now;
            // No new event comes for callers that waited while descriptors ran out.
            for number in 0..self.listeners.len() {
                batch(|| self.accept(number));
            }
            self.datagrams.expire(now);
            if self.failure.is_some() {
                let _ = self.install();
            }
        }
    }

    fn repair(&mut self, firewall_changed: bool) -> Result<()> {
        let guarded = self.links.restore_firewall(firewall_changed);
        self.install().and(guarded)
    }

    fn report(&mut self, busiest: usize) -> Snapshot {
        let mut session =
            SessionSnapshot { open_flows: self.streams.len() + self.datagrams.len(), ..SessionSnapshot::default() };
        session.links = self.links.reports();
        session.reachable = session.links.iter().any(LinkSnapshot::answers);
        self.counters.datagrams_dropped += self.links.all.iter_mut().map(link::Link::take_failed_sends).sum::<u64>();
        if busiest > 0 {
            session.flows = self.streams.reports();
            keep_busiest(&mut session.flows, busiest);
        }
        Snapshot { sessions: vec![session], counters: self.counters, problems: self.problems(), ..Snapshot::default() }
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        if self.streams.len() > 0 {
            self.streams.clear();
            std::thread::sleep(SHUTDOWN_GRACE);
        }
    }
}
