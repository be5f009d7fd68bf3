//! One router, as the hub sees it: what it may do, and the sockets that serve its flows.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bond::address::{self, Address};
use bond::{Carrier, Event, FlowId, LinkState, LinkStats, Policy, ResetCode, Session, Time};
use model::engine::{LinkSnapshot, Notice, RouterGrant, SessionSnapshot};
use model::status::Code;
use model::{Destination, Protocol};
use proxy::outbound;

use super::Outside;
use super::lookups::{Lookups, Ticket};
use super::ports::Ports;
use crate::reactor::{BATCH, Key, Owner, Reactor, Ready};
use crate::streams::{self, Start, Streams};
use crate::totals::Totals;
use crate::usage::{self, Facts};
use crate::{refusal, report};

const LOAD_NOTICE: Duration = Duration::from_secs(1);
/// Turns between two such notices. An idle or a thrifty link stays far below it, and so pays for none.
const HEAVY_USE: u32 = 20;

/// What serving a router takes, besides its [`Peer`].
pub struct Context<'a> {
    pub reactor: &'a mut Reactor,
    pub session: &'a mut Session,
    pub outside: &'a mut Outside,
}

pub struct Peer {
    owner: Owner,
    pub grant: RouterGrant,
    /// Whether it is on the hub's list of sessions to flush.
    pub is_touched: bool,
    connected: bool,
    turns: u32,
    next_load_notice: Time,
    pub totals: Totals,
    pub streams: Streams,
    ports: Ports,
    lookups: Lookups,
}

impl Peer {
    pub fn new(owner: Owner, grant: RouterGrant, totals: Totals) -> Self {
        let (streams, ports, lookups) = (Streams::new(owner), Ports::new(owner), Lookups::new(owner));
        Self {
            owner,
            grant,
            is_touched: false,
            connected: false,
            turns: 0,
            next_load_notice: Time::ZERO,
            totals,
            streams,
            ports,
            lookups,
        }
    }

    /// Returns whether there were any.
    pub fn serve_events(&mut self, context: &mut Context<'_>) -> bool {
        let mut any = false;
        while let Some(event) = context.session.poll_event() {
            any = true;
            match event {
                Event::Established { .. } => self.totals.restart_links(),
                Event::Reachable(connected) => self.set_connected(context.reactor, connected),
                Event::Opened { flow, opening } => {
                    let opened = Address::of(&opening).ok_or(refusal::UNSUPPORTED);
                    let opened = opened.and_then(|address| self.open(context, flow, address));
                    self.settle(context, flow, opened);
                }
                _ if self.streams.handle_event(context.reactor, &event) || self.ports.handle_event(context, &event) => {
                }
                Event::Reset { flow, .. } => drop(self.lookups.cancel(|waiting| waiting == flow)),
                _ => {}
            }
        }
        any
    }

    fn set_connected(&mut self, reactor: &Reactor, connected: bool) {
        if std::mem::replace(&mut self.connected, connected) != connected {
            reactor.journal.tell(Notice::Router { name: self.grant.name.clone(), connected });
        }
    }

    fn open(&mut self, context: &mut Context<'_>, flow: FlowId, address: Address) -> Result<(), ResetCode> {
        context.reactor.journal.counters.flows_opened += 1;
        match (&address, address.destination()) {
            (_, Some(&Destination::Address(to))) => self.connect(context, flow, &address, vec![to]),
            (Address::Tcp(_) | Address::Resolve(_), Some(Destination::Name(name, _)))
                if **name == *model::engine::SPEEDTEST_HOST =>
            {
                if let Address::Resolve(_) = address {
                    // It has no address that a rule could mean.
                    return Err(refusal::UNSUPPORTED);
                }
                let server = Vec::from_iter(context.outside.speedtest);
                self.connect_permitted(context, flow, &address, server)
            }
            (_, Some(Destination::Name(..))) => {
                let added = self.lookups.add(flow, address);
                self.start_lookups(context);
                added.then_some(()).ok_or(refusal::HUB_LIMIT)
            }
            (&Address::Ping(ip), _) => self.connect(context, flow, &address, vec![SocketAddr::new(ip, 0)]),
            (&Address::Listen { protocol, port }, _) if self.is_granted(port) => {
                self.check_socket_limit(context)?;
                self.ports.listen(context, flow, protocol, port)
            }
            (Address::Listen { .. }, _) => Err(refusal::NOT_ALLOWED),
            _ => Err(refusal::UNSUPPORTED),
        }
    }

    /// Every flow to the outside passes here, with the addresses that will really be used.
    fn connect(
        &mut self,
        context: &mut Context<'_>,
        flow: FlowId,
        address: &Address,
        mut candidates: Vec<SocketAddr>,
    ) -> Result<(), ResetCode> {
        candidates.retain(|to| context.outside.guard.permits(to.ip()));
        self.connect_permitted(context, flow, address, candidates)
    }

    fn connect_permitted(
        &mut self,
        context: &mut Context<'_>,
        flow: FlowId,
        address: &Address,
        mut candidates: Vec<SocketAddr>,
    ) -> Result<(), ResetCode> {
        let &first = candidates.first().ok_or(refusal::NOT_ALLOWED)?;
        if let Address::Resolve(_) = address {
            context.session.write(context.reactor.now, flow, &address::answer(&candidates));
            context.session.reset(flow, ResetCode::RESET);
            return Ok(());
        }
        self.check_socket_limit(context)?;
        let connected = match *address {
            Address::Udp { association, .. } => self.ports.add_udp(context, flow, association, first),
            Address::Ping(_) => match outbound::ping_socket(first.ip()) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(refusal::PING_DENIED),
                socket => socket.and_then(|socket| self.ports.add_ping(context, flow, socket, first)),
            },
            _ => {
                candidates.reverse();
                streams::connect_to_any(&mut candidates).map(|socket| {
                    let facts = Facts::new(Protocol::Tcp, None, address.destination().cloned().unwrap_or(first.into()));
                    self.streams.add(
                        context.reactor,
                        context.session,
                        flow,
                        socket,
                        Start::Connecting(candidates),
                        facts,
                    );
                })
            }
        };
        connected.map_err(|error| {
            context.reactor.journal.note_socket_error(context.reactor.now, &error);
            refusal::code_for(&error)
        })
    }

    fn check_socket_limit(&self, context: &Context<'_>) -> Result<(), ResetCode> {
        let has_room = self.streams.len() + self.ports.sockets() < context.outside.socket_limit;
        has_room.then_some(()).ok_or(refusal::HUB_LIMIT)
    }

    /// Tells the router, and the operator, of a flow that could not be opened.
    fn settle(&self, context: &mut Context<'_>, flow: FlowId, opened: Result<(), ResetCode>) {
        let Err(code) = opened else { return };
        context.session.reset(flow, code);
        let journal = &mut context.reactor.journal;
        if code == refusal::NOT_ALLOWED {
            journal.counters.flows_refused_by_guard += 1;
        } else if code == refusal::HUB_LIMIT {
            journal.counters.flows_refused_by_limit += 1;
            journal.note(context.reactor.now, Code::HubLimit, || {
                format!(
                    "router {} is refused new flows: it may have {} sockets, and a thousand names waiting to be \
                     resolved; raise `flows` under [limits], or the limit on open files",
                    self.grant.name, context.outside.socket_limit
                )
            });
        }
    }

    fn start_lookups(&mut self, context: &mut Context<'_>) {
        for flow in self.lookups.start(context.outside) {
            self.settle(context, flow, Err(refusal::HUB_LIMIT));
        }
    }

    pub fn resolved(&mut self, context: &mut Context<'_>, ticket: Ticket, addresses: Vec<SocketAddr>) {
        if let Some((flow, address)) = self.lookups.finish(ticket) {
            let opened = if addresses.is_empty() {
                Err(refusal::NO_SUCH_NAME)
            } else {
                self.connect(context, flow, &address, addresses)
            };
            self.settle(context, flow, opened);
        }
        self.start_lookups(context);
    }

    pub fn serve_port(&mut self, context: &mut Context<'_>, slot: usize, ready: Ready) {
        // Callers from the internet get at most half of what the router may have, so that its LAN keeps the rest.
        let in_use = self.streams.len() + self.ports.flows();
        let limit = context.outside.socket_limit.min(context.outside.flow_limit) / 2;
        let room = if self.connected { limit.saturating_sub(in_use) } else { 0 };
        let Some((listener, port)) = self.ports.tcp_listener(slot) else {
            return self.ports.receive(context, slot, ready, room);
        };
        let key = Key::Port(self.owner, slot);
        for taken in 0..BATCH {
            let Some((socket, caller)) = context.reactor.accept(listener, key) else { return };
            let opening = Address::Call { protocol: Protocol::Tcp, port, caller }.opening(Policy::default(), false);
            if let Some(Ok(flow)) = (taken < room).then(|| context.session.open(context.reactor.now, opening)) {
                context.reactor.journal.counters.flows_opened += 1;
                let facts = Facts::new(Protocol::Tcp, None, caller.into());
                self.streams.add(context.reactor, context.session, flow, socket, Start::Open, facts);
            } else {
                context.reactor.journal.counters.flows_refused_by_limit += u64::from(self.connected);
                proxy::socket::reset_on_close(&socket, true);
            }
        }
        context.reactor.defer(key);
    }

    fn is_granted(&self, port: u16) -> bool {
        port != 0 && self.grant.ports.iter().any(|range| range.contains(&port))
    }

    pub fn withdraw_ungranted_ports(&mut self, context: &mut Context<'_>) {
        for (slot, port) in self.ports.forwarded() {
            if !self.is_granted(port) {
                self.ports.close(context.session, slot, refusal::NOT_ALLOWED);
            }
        }
    }

    /// The router resets this flow once it has read the news.
    pub fn announce(&self, context: &mut Context<'_>, news: &Address) {
        let _ = context.session.open(context.reactor.now, news.opening(Policy::default(), false));
    }

    /// Called at each turn that serves this router. It tells a router in heavy use when the hub is what limits it.
    pub fn announce_load(&mut self, context: &mut Context<'_>) {
        self.turns += 1;
        if context.reactor.now >= self.next_load_notice {
            if std::mem::take(&mut self.turns) >= HEAVY_USE && context.reactor.is_saturated() {
                self.announce(context, &Address::Busy);
            }
            self.next_load_notice = context.reactor.now + LOAD_NOTICE;
        }
    }

    /// Resets every flow, at both ends.
    pub fn disconnect(&mut self, context: &mut Context<'_>) {
        self.streams.retain(context.session, |_, _, _| false);
        self.ports.close_all(context.session);
        for flow in self.lookups.cancel(|_| true) {
            context.session.reset(flow, ResetCode::RESET);
        }
        self.set_connected(context.reactor, false);
    }

    pub fn snapshot(&mut self, context: &mut Context<'_>, busiest: usize) -> SessionSnapshot {
        let now = context.reactor.now;
        let stats = context.session.stats(now);
        let (flows, devices) = usage::busiest(now, busiest, self.streams.usages().chain(self.ports.usages()));
        self.totals.read(context.session, &mut context.reactor.journal);
        let links = merge_carriers(&stats.links, &self.totals);
        SessionSnapshot { name: self.grant.name.clone(), links, flows, devices, ..report::session(&stats) }
    }
}

/// One entry for each name. A router keeps a TCP carrier only while it needs one, so one that works is the one in use.
fn merge_carriers(carriers: &[LinkStats], totals: &Totals) -> Vec<LinkSnapshot> {
    let rank = |link: &LinkStats| {
        let works = matches!(link.state, LinkState::Healthy | LinkState::Suspect | LinkState::Lossy);
        (works, link.state != LinkState::Off, works == (link.settings.carrier == Carrier::Tcp))
    };
    let mut in_use: Vec<&LinkStats> = Vec::new();
    for carrier in carriers {
        match in_use.iter_mut().find(|link| link.settings.name == carrier.settings.name) {
            Some(link) if rank(carrier) > rank(link) => *link = carrier,
            Some(_) => {}
            None => in_use.push(carrier),
        }
    }
    let describe = |link: &LinkStats| {
        let (remote, total) = (link.path.map(|path| model::canonical(path.remote)), totals.of(&link.settings.name));
        LinkSnapshot {
            remote,
            wire_sent: total.sent,
            wire_received: total.received,
            ..report::link(link, total.resent)
        }
    };
    in_use.into_iter().map(describe).collect()
}
