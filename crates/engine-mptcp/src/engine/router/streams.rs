//! The router's TCP connections, each carried by an MPTCP connection of its own.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use model::engine::FlowSnapshot;
use proxy::transparent::Intercepted;
use slab::Slab;

use super::direct::{Destinations, Path};
use super::links::Links;
use crate::engine::identity::HUB_SERVICE;
use crate::engine::relay::{self, CHUNK, Leg, Peer, Progress, Relay};
use crate::engine::wire::{CONNECTED_BY_MPTCP, Opening};
use crate::engine::{Reactor, Source};
use crate::kernel::extra_subflows;

/// How long a new connection waits for a link that works.
const OPENING_PATIENCE: Duration = Duration::from_secs(120);
/// An attempt gets this long, and three round trips more, before the next link is tried.
const ATTEMPT_GRACE: Duration = Duration::from_millis(300);
/// A connection's subflows are counted when they have had this long, and six of the longest round trip, to join.
const JOIN_GRACE: Duration = Duration::from_secs(3);

struct Stream {
    seen: Intercepted,
    path: Path,
    /// When it was accepted, and then when it was established.
    since: Instant,
    state: State,
}

enum State {
    Opening { client: Leg, attempt: Option<(Leg, Instant)>, attempts: usize },
    Open { relay: Box<Relay>, inspected: bool },
}

pub(super) struct Streams {
    table: Slab<Stream>,
    destinations: Destinations,
    scratch: Vec<u8>,
    /// When a connection last fell back to TCP, and when one was last found without its other subflows.
    pub fell_back: Option<Instant>,
    pub single_path: Option<Instant>,
}

impl Streams {
    pub fn new(direct: bool) -> Self {
        Self {
            table: Slab::new(),
            destinations: Destinations::new(direct),
            scratch: vec![0; CHUNK],
            fell_back: None,
            single_path: None,
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Resets the connections that the hub carried, once their clients have what had arrived.
    pub fn forget_hub(&mut self) {
        for (_, stream) in self.table.iter_mut().filter(|(_, stream)| stream.path != Path::Direct) {
            if let State::Open { relay, .. } = &mut stream.state {
                relay.abandon();
            }
        }
    }

    pub fn clear(&mut self) {
        self.table.clear();
    }

    pub fn open(&mut self, reactor: &Reactor, links: &Links, client: TcpStream, seen: Intercepted) -> io::Result<()> {
        let (client, entry) = (Leg::new(client), self.table.vacant_entry());
        client.stream.set_nonblocking(true)?;
        let key = entry.key();
        reactor.watch_stream(&client.stream, Source::Stream(key).into())?;
        let state = State::Opening { client, attempt: None, attempts: 0 };
        let path = self.destinations.path_to(seen.destination);
        entry.insert(Stream { seen, path, since: Instant::now(), state });
        self.attempt(reactor, links, key);
        Ok(())
    }

    /// Abandons any attempt under way and starts one on the next link. If that fails, a later tick tries again.
    fn attempt(&mut self, reactor: &Reactor, links: &Links, key: usize) {
        let Stream { seen, path, state: State::Opening { attempt, attempts, .. }, .. } = &mut self.table[key] else {
            return;
        };
        if *path == Path::Direct && *attempts > 0 {
            self.destinations.learn(seen.destination, false);
            (*path, *attempts) = (Path::Hub, 0);
        }
        let ranked = links.ranked();
        let link = ranked.get(*attempts % ranked.len().max(1)).map(|slot| &links.all[*slot]);
        *attempt = link.and_then(|link| {
            let mut patience = ATTEMPT_GRACE + 3 * link.rtt.unwrap_or_default();
            let connect = |from: Option<SocketAddr>, to| {
                let socket = relay::mptcp_socket(to)?;
                socket.set_mark(host::mark::DIRECT)?;
                match from {
                    Some(from) => socket.bind(&from.into())?,
                    // The main routing table might choose a backup link.
                    None => socket.bind_device(link.settings.device.as_deref().map(str::as_bytes))?,
                }
                proxy::socket::start_connect(&socket, to)?;
                reactor.watch_stream(&socket, Source::Stream(key).into()).map(|()| Leg::new(socket))
            };
            let leg = if *path == Path::Direct {
                // The server may be further off than the hub.
                patience += ATTEMPT_GRACE;
                connect(None, seen.destination)
            } else {
                connect(Some((link.address, 0).into()), HUB_SERVICE)
            };
            *attempts += 1;
            leg.ok().map(|leg| (leg, Instant::now() + patience))
        });
    }

    /// Returns whether there is more to do at once.
    pub fn ready(&mut self, key: usize) -> bool {
        let progress = self.advance(key);
        if matches!(progress, Ok(Progress::Closed) | Err(_)) {
            self.table.try_remove(key);
        }
        matches!(progress, Ok(Progress::Unfinished))
    }

    fn advance(&mut self, key: usize) -> io::Result<Progress> {
        let Some(stream) = self.table.get_mut(key) else { return Ok(Progress::Waiting) };
        if let State::Opening { client, attempt, .. } = &mut stream.state {
            client.check()?;
            let Some((leg, _)) = attempt else { return Ok(Progress::Waiting) };
            match leg.has_connected() {
                Ok(false) => return Ok(Progress::Waiting),
                Ok(true) if extra_subflows(&leg.stream).is_some() => {}
                Ok(true) if stream.path != Path::Direct => {
                    self.fell_back = Some(Instant::now());
                    return Err(io::ErrorKind::Unsupported.into());
                }
                // Nothing has been sent, so the next attempt can start afresh.
                _ => {
                    *attempt = None;
                    return Ok(Progress::Waiting);
                }
            }
            let opened = self.table.remove(key).established();
            // A slab hands out the key that was freed last, so the sockets' token stays true.
            self.table.insert(opened);
        }
        let Stream { seen, path, state: State::Open { relay, .. }, .. } = &mut self.table[key] else {
            return Ok(Progress::Waiting);
        };
        let progress = relay.pump(&mut self.scratch);
        if let Some(answer) = relay.answer.take().filter(|_| *path == Path::HubAsking) {
            self.destinations.learn(seen.destination, answer == CONNECTED_BY_MPTCP);
        }
        Ok(progress)
    }

    pub fn tick(&mut self, reactor: &Reactor, links: &Links, now: Instant) {
        let serving = links.ranked();
        let time_to_join =
            JOIN_GRACE + 6 * serving.iter().filter_map(|slot| links.all[*slot].rtt).max().unwrap_or_default();
        let has_other_links = serving.len() > 1;
        let (mut retries, mut closing) = (Vec::new(), Vec::new());
        self.table.retain(|key, stream| match &mut stream.state {
            State::Opening { attempt, .. } => {
                retries.extend(attempt.as_ref().is_none_or(|(_, deadline)| now >= *deadline).then_some(key));
                now - stream.since < OPENING_PATIENCE
            }
            State::Open { relay, .. } if relay.is_closing() => {
                closing.push(key);
                true
            }
            State::Open { relay, inspected } if !*inspected && now - stream.since >= time_to_join => {
                *inspected = true;
                match (extra_subflows(&relay.multipath.stream), stream.path) {
                    (Some(1..), _) => {}
                    (Some(0), _) if !has_other_links => {}
                    (_, Path::Direct) => {
                        self.destinations.learn(stream.seen.destination, false);
                        self.single_path = Some(now);
                    }
                    (Some(0), _) => self.single_path = Some(now),
                    (None, _) => self.fell_back = Some(now),
                }
                true
            }
            State::Open { .. } => true,
        });
        for key in closing {
            while self.ready(key) {}
        }
        for key in retries {
            if self.table.contains(key) {
                self.attempt(reactor, links, key);
            }
        }
    }

    pub fn reports(&mut self) -> Vec<FlowSnapshot> {
        let reports = self.table.iter_mut().filter_map(|(_, stream)| match &mut stream.state {
            State::Open { relay, .. } => Some(relay.report(Some(stream.seen.source), stream.seen.destination)),
            State::Opening { .. } => None,
        });
        reports.collect()
    }
}

impl Stream {
    fn established(self) -> Self {
        let State::Opening { client, attempt: Some((leg, _)), .. } = self.state else { return self };
        let opening = Opening { destination: self.seen.destination, try_mptcp: self.path == Path::HubAsking };
        let relay =
            Relay::new(client, leg, if self.path == Path::Direct { Peer::Server } else { Peer::Hub(opening.encode()) });
        Self { since: Instant::now(), state: State::Open { relay: relay.into(), inspected: false }, ..self }
    }
}
