//! A session: the flows and links between one router and its hub. It outlives links, addresses, keys and outages.

mod api;
mod flows;
#[cfg(test)]
mod fuzz;
mod initiation;
mod links;
mod notices;
mod packet;
mod receive;
mod selection;
mod transmit;

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::{FxHashMapSeed, FxSeededState};

use self::notices::Notices;
use self::selection::Selection;
use crate::flow::{Body, Flow, Pool, Usage};
use crate::keyring::{Keyring, Keys};
use crate::link::{Fate, Link, Notice};
use crate::ranges::RangeSet;
use crate::schedule::{self, Scheduler};
use crate::settings::Role;
use crate::{DropCounters, Entropy, Event, FlowId, Limits, LinkId, Options, ResetCode, SessionStats, Time};

/// A session counts as having traffic for this many seconds after the last.
const TRAFFIC_LINGERS: f64 = 2.0;

/// Seeded, since the peer chooses half of the keys.
type FlowTable = FxHashMapSeed<FlowId, Box<Flow>>;

pub struct Session {
    role: Role,
    /// The last time that the driver gave.
    now: Time,
    entropy: Entropy,
    options: Options,
    options_version: u64,
    /// A hub refuses other options until then.
    options_settle: Time,
    limits: Limits,
    keyring: Keyring,
    handshakes: u64,
    /// By [`LinkId`].
    links: Vec<Link>,
    selection: Selection,
    scheduler: Box<dyn Scheduler>,
    flows: FlowTable,
    opened: u64,
    /// The peer's flows that have been heard of, so that a late frame does not revive one.
    peer_flows: RangeSet,
    flow_timers: BTreeSet<(Time, FlowId)>,
    /// Flows with something to send: all, and those kept to labelled links.
    waiting: usize,
    waiting_labelled: usize,
    usage: Usage,
    pool: Pool,
    notices: Notices,
    fates: Vec<Fate>,
    events: VecDeque<Event>,
    deadline: Option<Time>,
    last_traffic: Option<Time>,
    last_heard: Time,
    /// When the clock of the current total outage started.
    outage_since: Option<Time>,
    memory_limited: Option<Time>,
    dropped_datagrams: u64,
}

impl Session {
    pub(crate) fn new(now: Time, role: Role, options: Options, limits: Limits, seed: u64, entropy: Entropy) -> Session {
        Session {
            role,
            now,
            flows: FlowTable::with_hasher(FxSeededState::with_seed(seed as usize)),
            entropy,
            options,
            options_version: u64::from(role == Role::Router),
            options_settle: now,
            limits,
            keyring: Keyring::default(),
            handshakes: 0,
            links: Vec::new(),
            selection: Selection::default(),
            scheduler: schedule::scheduler(&options),
            opened: 0,
            peer_flows: RangeSet::default(),
            flow_timers: BTreeSet::new(),
            waiting: 0,
            waiting_labelled: 0,
            usage: Usage::default(),
            pool: Pool::default(),
            notices: Notices::default(),
            fates: Vec::new(),
            events: VecDeque::new(),
            deadline: None,
            last_traffic: None,
            last_heard: now,
            outage_since: Some(now),
            memory_limited: None,
            dropped_datagrams: 0,
        }
    }

    /// Starts a new session. A router keeps its links, and the flows opened before its first handshake.
    pub(crate) fn begin(&mut self, now: Time, limits: Limits, features: u32) {
        (self.now, self.limits, self.selection.began) = (now, limits, now);
        if self.handshakes > 0 {
            self.lose_all_flows();
            (self.notices, self.keyring, self.peer_flows) = Default::default();
            self.links = self.links.iter().map(|link| link.restarted(&self.options)).collect();
            self.share_records();
        }
        match self.role {
            Role::Router => self.notices.push(Notice::Options),
            Role::Hub => {
                self.links.clear();
                self.options_version = 0;
            }
        }
        self.selection.refresh(now, &mut self.links, &self.options, &self.limits);
        self.events.push_back(Event::Established { features });
    }

    pub(crate) fn install(&mut self, now: Time, keys: Keys) {
        self.keyring.install(now, keys);
        self.handshakes += 1;
        self.last_heard = now;
    }

    pub(crate) fn holds_keys(&self, index: u32) -> bool {
        self.keyring.holds(index)
    }

    pub(crate) fn expected_number(&self, link: LinkId) -> u64 {
        self.links.get(usize::from(link.0)).map_or(0, |link| link.received.expected())
    }

    pub(crate) fn announce(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub(crate) fn set_options(&mut self, now: Time, options: Options) {
        self.now = now;
        if options != self.options {
            self.options_version += 1;
            self.notices.push(Notice::Options);
            self.adopt_options(options);
        }
    }

    fn adopt_options(&mut self, options: Options) {
        let old = std::mem::replace(&mut self.options, options);
        if (old.congestion, old.mode) != (options.congestion, options.mode) {
            self.links.iter_mut().for_each(|link| link.replace_controller(&options));
        }
        if (old.scheduler, old.mode) != (options.scheduler, options.mode) {
            self.scheduler = schedule::scheduler(&options);
            self.flow_ids().into_iter().for_each(|flow| self.reschedule(flow, |_| {}));
        }
    }

    fn has_traffic(&self) -> bool {
        // In an outage, the resets of flows that are gone can wait for whatever next needs a link.
        self.waiting > 0
            || self.notices.has_urgent() && (self.outage_since.is_none() || !self.flows.is_empty())
            || self.last_traffic.is_some_and(|at| self.now.seconds_since(at) < TRAFFIC_LINGERS)
    }

    fn outage_ends(&self) -> Option<Time> {
        self.outage_since.filter(|_| !self.flows.is_empty()).map(|since| since + self.options.outage)
    }

    fn lose_all_flows(&mut self) {
        for flow in self.flow_ids() {
            self.kill(flow, ResetCode::SESSION_LOST);
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// On a hub. Valid once [`Session::poll_transmit`] has returned `None`.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.deadline
    }

    /// On a hub.
    pub fn handle_timeout(&mut self, now: Time) {
        self.now = now;
        for at in 0..self.links.len() {
            if self.links[at].address.handle_timeout(now) {
                self.on_moved(self.links[at].id);
            }
            if self.links[at].recovery_due().is_some_and(|due| due <= now) {
                let id = self.links[at].id;
                let (alone, siblings) = (self.selection.allowed(None).without(id).is_empty(), self.siblings(id));
                self.links[at].handle_timeout(now, alone, &siblings, &mut self.fates);
            }
        }
        self.apply_fates();
        while let Some(&(_, flow)) = self.flow_timers.first().filter(|(due, _)| *due <= now) {
            self.flow_timers.pop_first();
            self.on_flow_timer(flow);
        }
        if self.outage_ends().is_some_and(|due| due <= now) {
            self.lose_all_flows();
        }
        if !self.has_traffic() {
            self.pool = Pool::default();
        }
        self.keyring.forget_replaced(now);
        self.announce_link_states();
    }

    /// On a hub. Walks every flow.
    pub fn stats(&self, now: Time) -> SessionStats {
        let (mut send_buffered, mut receive_buffered, mut out_of_order) = (self.usage.outboxes, self.usage.inboxes, 0);
        for flow in self.flows.values() {
            if let Body::Stream(send, receive) = &flow.body {
                send_buffered += send.buffered();
                receive_buffered += receive.span();
                out_of_order += receive.out_of_order();
            }
        }
        SessionStats {
            reachable: self.outage_since.is_none(),
            cipher: self.keyring.cipher_name(),
            options: self.options,
            handshakes: self.handshakes,
            links: self.links.iter().filter(|link| link.present).map(|link| link.stats(now)).collect(),
            flows: self.flows.len(),
            send_buffered,
            receive_buffered,
            out_of_order,
            memory_limited: self.memory_limited.is_some_and(|at| now.seconds_since(at) < TRAFFIC_LINGERS),
            dropped_datagrams: self.dropped_datagrams,
            dropped: DropCounters::default(),
        }
    }
}
