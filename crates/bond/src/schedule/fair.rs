//! The order of flows: by class, then devices in turn, then each device's flows in turn.
//!
//! A flow is *sparse* while it has sent little since it was last idle. Its count leaks away only while it has nothing
//! to send, so an old chat connection is as good as new, and a download never looks sparse.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{FlowView, LinkSet, LinkView, Pick, Scheduler, SessionView};
use crate::{FlowId, FlowKind, Mode, Priority, Time};

/// A class that waits is owed this share of what the classes above it send.
const GUARANTEE: f64 = 1.0 / 8.0;
/// A sparse flow may send this many seconds of the bond's rate at once, within these bytes.
const SPARSE_SECONDS: f64 = 0.25;
const SPARSE_BYTES: (f64, f64) = (600.0, 131_072.0);
/// The share of the bond's rate that one flow can keep up and stay sparse. A device may have four times both.
const SPARSE_SHARE: f64 = 1.0 / 16.0;
const DEVICE_FLOWS: f64 = 4.0;
/// A paced flow's bytes count for this much, so that a call stays ahead of bulk up to a quarter of the bond.
/// They count in full against its device, which many such flows would otherwise keep ahead of all the others.
const PACED_WEIGHT: f64 = 0.25;
/// A flow that has sent less than this is sparse until its device has sent twice its allowance, which only a
/// flood of such flows brings about.
const TINY: f64 = 256.0;
/// A device with more bulk flows than this waiting, while others wait too, earns its allowance only from its own share
/// of the bond. Otherwise many small flows would take the allowance on top of that share.
const FLOOD: usize = 64;
/// Devices beyond this many share turns.
const DEVICES: u16 = 1024;
/// How far a link looks for a flow that it suits.
const LANES_SEARCHED: usize = 32;
const FLOWS_SEARCHED: usize = 8;

/// A link that is free to send, offered to a flow whose turn it is.
pub(super) struct Offer<'a> {
    pub session: &'a dyn SessionView,
    pub link: &'a LinkView,
    pub flow: &'a FlowView,
    pub sparse: bool,
    /// The part of the bond that the flow can expect.
    pub share: f64,
}

impl Offer<'_> {
    /// The links that the flow may use, soonest arrival first.
    pub fn allowed(&self) -> impl Iterator<Item = &LinkView> {
        self.session.links().iter().filter(|link| self.flow.allowed.contains(link.id))
    }

    /// The flow's next frame, lost data first, with no copies.
    pub fn accept(&self) -> Pick {
        Pick { flow: self.flow.id, resend: true, skip: 0, sparse: self.sparse, copies: LinkSet::default() }
    }
}

/// Decides whether a link suits a flow.
pub(super) trait Placement: Send {
    fn place(&mut self, offer: &Offer) -> Option<Pick>;

    /// A frame of the last placement was written.
    fn on_sent(&mut self, _bytes: usize) {}

    fn wants_measured(&self, _session: &dyn SessionView, _link: &LinkView) -> bool {
        false
    }

    fn rescues(&self) -> bool {
        false
    }
}

const HIGH: usize = 0;
const SPARSE: usize = 1;
const BULK: usize = 2;
const LOW: usize = 3;

/// Who takes turns within a class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Owner {
    Device(u16),
    /// These two are for a profile that does not share by device.
    Stream(FlowId),
    #[default]
    Datagrams,
}

/// The flows of one owner that may use the same links.
struct Lane {
    key: (Owner, Option<u8>),
    flows: VecDeque<FlowId>,
    turn_used: f64,
}

#[derive(Default)]
struct Class {
    lanes: VecDeque<Lane>,
    flows: usize,
    owed: f64,
}

/// Bytes sent, leaking away.
#[derive(Clone, Copy, Default)]
struct Bucket {
    level: f64,
    at: Time,
}

impl Bucket {
    fn leak(&mut self, now: Time, rate: f64) {
        *self = Bucket { level: (self.level - rate * now.seconds_since(self.at)).max(0.0), at: now };
    }
}

#[derive(Default)]
struct Entry {
    bucket: Bucket,
    key: (Owner, Option<u8>),
    /// Its class, while it is queued.
    class: Option<usize>,
    paced: bool,
    turn_used: f64,
}

pub(super) struct Fair<P> {
    placement: P,
    replicates_sparse: bool,
    classes: [Class; 4],
    entries: FxHashMap<FlowId, Entry>,
    /// What each device, or all datagrams together, have sent as sparse.
    devices: FxHashMap<Owner, Bucket>,
}

fn sparse_limit(session: &dyn SessionView) -> f64 {
    (session.rate() * SPARSE_SECONDS).clamp(SPARSE_BYTES.0, SPARSE_BYTES.1)
}

/// Moves the item at `at` to the back once it has used its turn.
fn take_turn<T>(queue: &mut VecDeque<T>, at: usize, used: f64, turn: f64) {
    if used >= turn {
        let item = queue.remove(at);
        queue.extend(item);
    }
}

/// How much of its present or next turn an item has used.
fn carried_over(used: f64, turn: f64) -> f64 {
    if used < turn { used } else { (used - turn).min(turn) }
}

impl<P: Placement> Fair<P> {
    pub fn new(placement: P, mode: Mode) -> Fair<P> {
        Fair {
            placement,
            replicates_sparse: mode == Mode::Reliable,
            classes: Default::default(),
            entries: FxHashMap::default(),
            devices: FxHashMap::default(),
        }
    }

    fn enqueue(&mut self, flow: FlowId, class: usize) {
        let Some(entry) = self.entries.get_mut(&flow) else { return };
        entry.class = Some(class);
        let class = &mut self.classes[class];
        class.flows += 1;
        match class.lanes.iter_mut().find(|lane| lane.key == entry.key) {
            Some(lane) => lane.flows.push_back(flow),
            None => class.lanes.push_back(Lane { key: entry.key, flows: VecDeque::from([flow]), turn_used: 0.0 }),
        }
    }

    /// The flow's class, its lane there, and its place in the lane.
    fn locate(&self, flow: FlowId) -> Option<(usize, usize, usize)> {
        let entry = self.entries.get(&flow)?;
        let lanes = &self.classes[entry.class?].lanes;
        let lane = lanes.iter().position(|lane| lane.key == entry.key)?;
        Some((entry.class?, lane, lanes[lane].flows.iter().position(|&queued| queued == flow)?))
    }

    fn dequeue(&mut self, flow: FlowId) {
        let Some((class, lane, place)) = self.locate(flow) else { return };
        let class = &mut self.classes[class];
        class.flows -= 1;
        class.lanes[lane].flows.remove(place);
        if class.lanes[lane].flows.is_empty() {
            class.lanes.remove(lane);
        }
        if class.flows == 0 {
            class.owed = 0.0;
        }
        self.entries.entry(flow).and_modify(|entry| entry.class = None);
    }

    /// Counts `bytes` against a flow's owner, and says whether the flow may still be sparse.
    fn stays_sparse(&mut self, session: &dyn SessionView, owner: Owner, level: f64, bytes: f64) -> bool {
        let limit = sparse_limit(session);
        if matches!(owner, Owner::Stream(_)) {
            return level < limit;
        }
        let flows = if owner == Owner::Datagrams { 1.0 } else { DEVICE_FLOWS };
        let bulk = &self.classes[BULK];
        let is_flood = |lane: &Lane| lane.key.0 == owner && lane.flows.len() > FLOOD;
        let floods = owner != Owner::Datagrams && bulk.lanes.len() > 1 && bulk.lanes.iter().any(is_flood);
        let part = if floods { 1.0 / bulk.lanes.len() as f64 } else { flows };
        let device = self.devices.entry(owner).or_default();
        device.leak(session.now(), session.rate() * SPARSE_SHARE * part);
        device.level = (device.level + bytes).min(if owner == Owner::Datagrams { 2.0 } else { 3.0 } * flows * limit);
        let allowances = if level < TINY && owner != Owner::Datagrams { 2.0 } else { 1.0 };
        level < limit && device.level < allowances * flows * limit
    }

    fn pick_from(&mut self, session: &dyn SessionView, link: &LinkView, class: usize) -> Option<Pick> {
        let (lanes, limit) = (&self.classes[class].lanes, sparse_limit(session));
        // Lanes that a rule keeps off this link gather at the front while their own are dead, and must not hide the rest.
        let may_use_link = |lane: &&Lane| {
            let first = || lane.flows.front().and_then(|&id| session.flow(id));
            lane.key.1.is_none() || first().is_none_or(|flow| flow.allowed.contains(link.id))
        };
        let searched = lanes.iter().filter(may_use_link).take(LANES_SEARCHED);
        for (lane, &id) in searched.flat_map(|lane| lane.flows.iter().take(FLOWS_SEARCHED).map(move |id| (lane, id))) {
            let share = 1.0 / (lanes.len() * lane.flows.len()) as f64;
            let Some(flow) = session.flow(id).filter(|flow| flow.allowed.contains(link.id)) else { continue };
            let sparse = class == SPARSE
                || class == HIGH && self.entries.get(&id).is_some_and(|entry| entry.bucket.level < limit);
            if let Some(pick) = self.placement.place(&Offer { session, link, flow: &flow, sparse, share }) {
                let duplicated =
                    pick.resend && session.profile().duplicated_bytes.is_some_and(|most| flow.lost <= most);
                let copies = if sparse && (self.replicates_sparse || duplicated) {
                    flow.allowed
                } else if duplicated {
                    let others = session.links().iter().map(|other| other.id).filter(|&id| id != link.id);
                    // Satellite calls tend to drop together, so more copies go out while any is failing.
                    let failing = session.links().iter().any(|other| !flow.allowed.contains(other.id));
                    others.filter(|&id| flow.allowed.contains(id)).take(if failing { 3 } else { 1 }).collect()
                } else {
                    pick.copies
                };
                return Some(Pick { copies, ..pick });
            }
        }
        None
    }
}

impl<P: Placement> Scheduler for Fair<P> {
    fn on_ready(&mut self, session: &dyn SessionView, flow: &FlowView) {
        let owner = match flow.kind {
            _ if session.profile().shares_by_device => Owner::Device(flow.policy.device % DEVICES),
            FlowKind::Stream => Owner::Stream(flow.id),
            FlowKind::Datagram => Owner::Datagrams,
        };
        let key = (owner, flow.policy.links);
        let entry = self.entries.entry(flow.id).or_default();
        entry.key = key;
        entry.paced = session.profile().orders_datagrams && flow.terms.is_some_and(|terms| !terms.elastic);
        entry.bucket.leak(session.now(), session.rate() * SPARSE_SHARE);
        let level = entry.bucket.level;
        let class = match flow.policy.priority {
            Priority::High => HIGH,
            Priority::Low => LOW,
            Priority::Normal if self.stays_sparse(session, owner, level, 0.0) => SPARSE,
            Priority::Normal => BULK,
        };
        self.enqueue(flow.id, class);
    }

    fn pick(&mut self, session: &dyn SessionView, link: &LinkView) -> Option<Pick> {
        let owed = (SPARSE..=LOW).rev().find(|&class| self.classes[class].owed >= link.mtu as f64);
        owed.into_iter()
            .chain((HIGH..=LOW).filter(|&class| Some(class) != owed))
            .find_map(|class| self.pick_from(session, link, class))
    }

    fn on_sent(&mut self, session: &dyn SessionView, flow: FlowId, bytes: usize, drained: bool) {
        let Some((class, lane, place)) = self.locate(flow) else { return };
        let Some(entry) = self.entries.get_mut(&flow) else { return };
        self.placement.on_sent(bytes);
        let bytes = bytes as f64;
        let counted = if entry.paced { PACED_WEIGHT * bytes } else { bytes };
        entry.bucket =
            Bucket { level: (entry.bucket.level + counted).min(2.0 * sparse_limit(session)), at: session.now() };
        let (owner, level) = (entry.key.0, entry.bucket.level);

        // A turn is a millisecond of the bond, so that fast flows are written out in large pieces.
        let turn = (session.rate() * 0.001).clamp(session.profile().least_turn, 65_536.0);
        let Class { lanes, owed, .. } = &mut self.classes[class];
        *owed = (*owed - bytes).max(0.0);
        take_turn(&mut lanes[lane].flows, place, entry.turn_used + bytes, turn);
        entry.turn_used = carried_over(entry.turn_used + bytes, turn);
        let used = lanes[lane].turn_used + bytes;
        lanes[lane].turn_used = carried_over(used, turn);
        take_turn(lanes, lane, used, turn);
        for waiting in self.classes[class + 1..].iter_mut().filter(|class| class.flows > 0) {
            waiting.owed = (waiting.owed + bytes * GUARANTEE).min(2.0 * turn.max(9000.0));
        }

        let demoted = class == SPARSE && !self.stays_sparse(session, owner, level, bytes);
        if drained || demoted {
            self.dequeue(flow);
        }
        if demoted && !drained {
            self.enqueue(flow, BULK);
        }
    }

    fn forget(&mut self, flow: FlowId) {
        self.dequeue(flow);
        self.entries.remove(&flow);
    }

    fn wants_measured(&self, session: &dyn SessionView, link: &LinkView) -> bool {
        self.placement.wants_measured(session, link)
    }

    fn rescues(&self) -> bool {
        self.placement.rescues()
    }
}
