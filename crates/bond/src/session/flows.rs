//! The table of flows. Every change to a flow goes through [`Session::edit`], which keeps the rest in step.

use super::Session;
use super::selection::Snapshot;
use crate::flow::{Body, FLOW_FLOOR, Flow, KEPT, Pool, SendHalf};
use crate::link::Notice;
use crate::schedule::SessionView;
use crate::{Event, FlowId, FlowKind, ResetCode, Time};

/// Seconds that a reader has to take the last datagrams of a flow that the peer has reset. A stream's has no limit.
const LINGER: f64 = 5.0;
/// Unsent data that keeps the links fed between two visits of the driver: seconds of the bond, within these bytes.
const FEED_SECONDS: f64 = 0.004;
const FEED_BYTES: (f64, f64) = (65_536.0, 524_288.0);
const MIN_WINDOW: f64 = 262_144.0;
/// A datagram is dropped after waiting this many seconds and a round trip, or this long with no link at all.
const DATAGRAM_WAIT: f64 = 0.06;
const DATAGRAM_WAIT_UNLINKED: f64 = 3.0;

impl Session {
    /// In order, so that runs from one seed are alike.
    pub(super) fn flow_ids(&self) -> Vec<FlowId> {
        let mut ids: Vec<_> = self.flows.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    pub(super) fn add_flow(&mut self, id: FlowId, flow: Flow) {
        // An outage that no flow has sat through does not count against this one.
        if self.flows.is_empty() {
            self.outage_since = self.outage_since.and(Some(self.now));
        }
        self.flows.insert(id, Box::new(flow));
    }

    pub(super) fn edit<R>(&mut self, id: FlowId, change: impl FnOnce(&mut Flow, &mut Pool) -> R) -> Option<R> {
        let result = self.edit_quietly(id, change)?;
        self.settle(id);
        Some(result)
    }

    /// The caller settles the flow afterwards.
    pub(super) fn edit_quietly<R>(&mut self, id: FlowId, change: impl FnOnce(&mut Flow, &mut Pool) -> R) -> Option<R> {
        let flow = self.flows.get_mut(&id)?;
        self.usage -= flow.usage();
        let result = change(flow, &mut self.pool);
        self.usage += flow.usage();
        Some(result)
    }

    pub(super) fn edit_sending(&mut self, id: FlowId, change: impl FnOnce(&mut SendHalf, &mut Pool)) {
        self.edit(id, |flow, pool| {
            if let (Body::Stream(send, _), None) = (&mut flow.body, flow.reset) {
                change(send, pool);
            }
        });
    }

    /// Acts on whatever a change to the flow has brought about.
    pub(super) fn settle(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get(&id) else { return };
        let all_read = match (&flow.body, flow.reset) {
            (_, None) => false,
            (Body::Stream(_, receive), Some((_, after))) => receive.consumed >= after,
            (Body::Datagram(_, inbox), Some(_)) => !inbox.is_readable() || !flow.announced,
        };
        if let Some((code, _)) = flow.reset.filter(|_| all_read || flow.abandoned) {
            return self.remove(id, Some(code));
        }
        if flow.is_spent() {
            return self.remove(id, None);
        }
        let timer = match &flow.body {
            Body::Datagram(..) if flow.reset.is_some() => flow.timer.or(Some(self.now.plus_seconds(LINGER))),
            Body::Datagram(_, inbox) => inbox.deadline(),
            Body::Stream(..) => None,
        };
        let writable =
            flow.wants_writable && (self.room_of(flow).0 > 0 || flow.reset.is_some() && !flow.writer_told_of_reset);
        let (waits, queued) = (flow.backlog() != (0, 0), flow.queued);

        let Some(flow) = self.flows.get_mut(&id) else { return };
        if flow.wants_readable && flow.announced && !flow.abandoned && flow.is_readable() {
            flow.wants_readable = false;
            self.events.push_back(Event::Readable(id));
        }
        if writable {
            (flow.wants_writable, flow.writer_told_of_reset) = (false, flow.reset.is_some());
            self.events.push_back(Event::Writable(id));
        }
        if timer != flow.timer {
            let old = std::mem::replace(&mut flow.timer, timer);
            self.move_timer(id, old, timer);
        }
        if waits && !queued {
            self.mark_queued(id, true);
            let snapshot = Snapshot { now: self.now, selection: &self.selection, flows: &self.flows };
            snapshot.flow(id).inspect(|view| self.scheduler.on_ready(&snapshot, view));
        } else if queued && !waits {
            self.tell_sent(id, 0);
        }
    }

    fn move_timer(&mut self, id: FlowId, old: Option<Time>, new: Option<Time>) {
        if let Some(old) = old {
            self.flow_timers.remove(&(old, id));
        }
        self.flow_timers.extend(new.map(|due| (due, id)));
    }

    fn mark_queued(&mut self, id: FlowId, queued: bool) {
        let Some(flow) = self.flows.get_mut(&id).filter(|flow| flow.queued != queued) else { return };
        flow.queued = queued;
        let step = if queued { 1 } else { -1 };
        self.waiting = self.waiting.saturating_add_signed(step);
        if flow.policy.links.is_some() {
            self.waiting_labelled = self.waiting_labelled.saturating_add_signed(step);
        }
    }

    pub(super) fn tell_sent(&mut self, id: FlowId, bytes: usize) {
        let drained = self.flows.get(&id).is_none_or(|flow| flow.backlog() == (0, 0));
        let snapshot = Snapshot { now: self.now, selection: &self.selection, flows: &self.flows };
        self.scheduler.on_sent(&snapshot, id, bytes, drained);
        if drained {
            self.mark_queued(id, false);
        }
    }

    /// For a change to how a flow is scheduled.
    pub(super) fn reschedule(&mut self, id: FlowId, change: impl FnOnce(&mut Flow)) {
        self.scheduler.forget(id);
        self.mark_queued(id, false);
        self.edit(id, |flow, _| change(flow));
    }

    /// `reset` is told to the driver, if it knows the flow.
    fn remove(&mut self, id: FlowId, reset: Option<ResetCode>) {
        self.scheduler.forget(id);
        self.mark_queued(id, false);
        let Some(flow) = self.flows.remove(&id) else { return };
        self.usage -= flow.usage();
        self.move_timer(id, flow.timer, None);
        if let (true, None, Body::Stream(_, receive)) =
            (flow.report_queued, reset.filter(|_| flow.abandoned), &flow.body)
        {
            // The queued report would otherwise go out with the offset that it was made at.
            self.notices.push(Notice::Consumed(id, receive.consumed));
        }
        if let Some(code) = reset.filter(|_| flow.announced && !flow.is_let_go()) {
            if let Body::Stream(_, receive) = &flow.body
                && code == ResetCode::SESSION_LOST
                && receive.in_order() > receive.consumed
            {
                self.events.push_back(Event::Unread { flow: id, bytes: receive.unread() });
            }
            self.events.push_back(Event::Reset { flow: id, code });
        }
    }

    /// Ends a flow at both ends at once, with whatever it holds.
    pub(super) fn kill(&mut self, flow: FlowId, code: ResetCode) {
        self.remove(flow, Some(code));
        self.notices.push(Notice::Reset { flow, code, after: 0 });
    }

    pub(super) fn is_own(&self, id: FlowId) -> bool {
        id.0 % 2 == self.role as u64
    }

    /// Notes that the peer has used `id`, and says whether that is news.
    pub(super) fn note_peer_flow(&mut self, id: FlowId) -> bool {
        let number = id.0 / 2;
        if self.is_own(id) || self.peer_flows.contains(number) {
            return false;
        }
        self.peer_flows.insert(number..number + 1);
        self.peer_flows.fill_gaps_beyond(self.limits.flows as usize + 64);
        true
    }

    /// Makes sure that a flow that a frame names exists, unless it is over or cannot be. Any frame may come first.
    pub(super) fn admit(&mut self, id: FlowId, kind: FlowKind) -> bool {
        match self.flows.get(&id).map(|flow| flow.kind()) {
            Some(known) if known == kind => return true,
            Some(_) => self.kill(id, ResetCode::VIOLATION),
            None if !self.note_peer_flow(id) => {}
            None if self.flows.len() >= self.limits.flows as usize => self.kill(id, ResetCode::TOO_MANY_FLOWS),
            None => {
                self.add_flow(id, Flow::new(kind));
                return true;
            }
        }
        false
    }

    pub(super) fn on_flow_timer(&mut self, id: FlowId) {
        let now = self.now;
        match self.flows.get(&id).and_then(|flow| flow.reset) {
            Some((code, _)) => self.kill(id, code),
            None => {
                self.edit(id, |flow, _| {
                    if let Body::Datagram(_, inbox) = &mut flow.body {
                        inbox.release_due(now);
                    }
                });
            }
        }
    }

    /// How much a stream may take now, and whether the memory budget is what limits it.
    pub(super) fn room_of(&self, flow: &Flow) -> (usize, bool) {
        let (Body::Stream(send, _), None, false) = (&flow.body, flow.reset, flow.is_let_go()) else {
            return (0, false);
        };
        let sharers = self.waiting.max(1) as f64;
        let feed =
            ((self.selection.rate * FEED_SECONDS).clamp(FEED_BYTES.0, FEED_BYTES.1) / sharers).max(FLOW_FLOOR as f64);
        let ahead = feed + 1.25 * self.selection.head_start / sharers;
        let unsent_room = (ahead as u64).saturating_sub(send.fresh());

        // A stream may hold twice what is free, so some is always left for the next one.
        let held = send.outstanding().saturating_sub(FLOW_FLOOR);
        let free = self.limits.memory.saturating_sub(self.usage.sending);
        let budget = FLOW_FLOOR + (free + held) / 3 * 2;
        let window = (self.selection.window.max(MIN_WINDOW) + ahead) as u64;
        let credit = window.min(budget).saturating_sub(send.outstanding());
        if send.finished || (unsent_room as f64) < feed / 2.0 {
            (0, false)
        } else if credit < FLOW_FLOOR / 4 {
            (0, budget < window)
        } else {
            (unsent_room.min(credit) as usize, credit < unsent_room && budget < window)
        }
    }

    /// What the datagram queues of one direction may hold, in all.
    pub(super) fn datagram_budget(&self) -> u64 {
        (self.limits.memory / 4).max(1 << 18)
    }

    /// Drops a flow's oldest datagrams while they are too many or too old.
    pub(super) fn trim_outbox(&mut self, id: FlowId) {
        let Some(flow) = self.flows.get(&id) else { return };
        let link = self.selection.views.iter().find(|view| Some(view.id) == flow.last_link).or(self.selection.best());
        let patience = link.map_or(DATAGRAM_WAIT_UNLINKED, |link| {
            DATAGRAM_WAIT + 2.0 * link.delay + if link.measured { 0.0 } else { 0.5 }
        });
        let (stale, thrifty) = (self.now.minus_seconds(patience), self.selection.thrifty);
        let free = self.datagram_budget().saturating_sub(self.usage.outboxes - flow.usage().outboxes);
        let dropped = self.edit_quietly(id, |flow, pool| {
            let Body::Datagram(outbox, _) = &mut flow.body else { return 0 };
            let before = outbox.len();
            while (outbox.held > free / 2
                || outbox.len() > KEPT && (thrifty || outbox.oldest().is_some_and(|at| at < stale)))
                && outbox.drop_oldest(pool)
            {}
            before - outbox.len()
        });
        self.dropped_datagrams += dropped.unwrap_or(0) as u64;
    }
}
