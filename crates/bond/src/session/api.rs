//! The driver's calls on flows.

use std::io::IoSlice;

use super::Session;
use crate::flow::{Body, Flow, ReceiveHalf};
use crate::link::Notice;
use crate::{
    FlowId, FlowKind, FlowStats, LinkCounters, LinkId, MAX_ADDRESS, MAX_DATAGRAM, OpenError, Opening, Peek, Policy,
    ResetCode, Time,
};

/// On thrifty links, a first message longer than this waits for the far connection, which may be refused.
const UNCONFIRMED_BYTES: u64 = 160;

impl Session {
    /// Data may be written at once.
    pub fn open(&mut self, now: Time, opening: Opening) -> Result<FlowId, OpenError> {
        self.now = now;
        if opening.address.len() > MAX_ADDRESS {
            return Err(OpenError::AddressTooLong);
        }
        if self.flows.len() >= self.limits.flows as usize || self.notices.is_full(&self.limits) {
            return Err(OpenError::TooManyFlows(self.limits.flows));
        }
        let id = FlowId(2 * self.opened + self.role as u64);
        self.opened += 1;
        let confirm = opening.confirm || self.selection.thrifty && opening.kind == FlowKind::Stream;
        let flow = Flow {
            policy: opening.policy,
            announced: true,
            unconfirmed: confirm,
            tells_confirmation: opening.confirm,
            ..Flow::new(opening.kind)
        };
        self.add_flow(id, Flow { opening: Some(Opening { confirm, ..opening }), ..flow });
        self.notices.push(Notice::Open(id));
        Ok(id)
    }

    /// Says that the far connection of a flow that the peer opened stands. It costs nothing unless the peer asked.
    pub fn confirm(&mut self, flow: FlowId) {
        if !self.is_own(flow) && self.edit(flow, |flow, _| std::mem::take(&mut flow.unconfirmed)) == Some(true) {
            self.notices.push(Notice::Confirm(flow));
        }
    }

    /// On a router: changes how a flow is treated, at both ends.
    pub fn set_policy(&mut self, flow: FlowId, policy: Policy) {
        if self.flows.get(&flow).is_some_and(|flow| flow.policy != policy) {
            self.reschedule(flow, |flow| (flow.policy, flow.policy_version) = (policy, flow.policy_version + 1));
            self.notices.push(Notice::Policy(flow));
        }
    }

    /// Ends a flow of either kind. What was written to a stream is still delivered before the peer sees the reset.
    pub fn reset(&mut self, id: FlowId, code: ResetCode) {
        let after = self.edit(id, |flow, _| {
            if flow.is_let_go() {
                return None;
            }
            (flow.abandoned, flow.writes_on) = (true, false);
            let Body::Stream(send, receive) = &mut flow.body else { return Some(0) };
            *receive = ReceiveHalf::default();
            Some(send.written)
        });
        if let Some(Some(after)) = after {
            self.notices.push(Notice::Reset { flow: id, code, after });
        }
    }

    /// Stops the peer's side of a stream at once, while more may still be written. [`Session::reset`] must follow.
    pub fn begin_reset(&mut self, id: FlowId, code: ResetCode) {
        let begun = self.edit(id, |flow, _| {
            let (Body::Stream(_, receive), false) = (&mut flow.body, flow.abandoned) else { return false };
            *receive = ReceiveHalf::default();
            (flow.abandoned, flow.writes_on) = (true, true);
            true
        });
        if begun == Some(true) {
            // The lowest `after` counts, so the reset that follows will say where the stream ends.
            self.notices.push(Notice::Reset { flow: id, code, after: u64::MAX });
        }
    }

    /// Whether the peer has reset a stream, which then has no room ever again, though it may have more to read.
    pub fn is_reset_by_peer(&self, id: FlowId) -> bool {
        self.flows.get(&id).is_some_and(|flow| flow.reset.is_some())
    }

    /// How much a stream takes now; after 0, [`crate::Event::Writable`] follows. Keep it filled: its backlog tells the
    /// scheduler whether slow links are worth using.
    pub fn room(&mut self, id: FlowId) -> usize {
        let Some((room, out_of_memory)) = self.flows.get(&id).map(|flow| self.room_of(flow)) else { return 0 };
        if out_of_memory {
            self.memory_limited = Some(self.now);
        }
        if room == 0 {
            self.flows.entry(id).and_modify(|flow| flow.wants_writable = true);
        }
        room
    }

    /// Copies as much as there is [`Session::room`] for.
    pub fn write(&mut self, now: Time, id: FlowId, data: &[u8]) -> usize {
        self.now = now;
        let taken = self.room(id).min(data.len());
        let cautious = self.selection.thrifty && self.is_own(id);
        self.edit(id, |flow, pool| {
            flow.wants_writable |= taken < data.len();
            if let (Body::Stream(send, _), 1..) = (&mut flow.body, taken) {
                send.write(pool, &data[..taken]);
                flow.awaits_confirmation |=
                    cautious && flow.unconfirmed && send.sent() == 0 && send.written > UNCONFIRMED_BYTES;
            }
        });
        taken
    }

    /// Half-closes a stream. It frees itself once [`Session::peek`] has also returned [`Peek::Finished`].
    pub fn finish(&mut self, flow: FlowId) {
        if self.flows.get(&flow).is_some_and(|flow| !flow.abandoned) {
            self.edit_sending(flow, |send, _| send.finished = true);
        }
    }

    /// Points `slices` at a stream's next bytes, at most 16 kB each, without consuming them.
    pub fn peek<'a>(&'a mut self, id: FlowId, slices: &mut [IoSlice<'a>]) -> Peek {
        let nothing = self.edit(id, |flow, _| match &flow.body {
            Body::Stream(_, receive) if receive.is_finished() => {
                flow.read_to_end = true;
                Some(Peek::Finished)
            }
            Body::Stream(_, receive) if receive.is_readable() => None,
            _ => {
                flow.wants_readable = true;
                Some(Peek::Blocked)
            }
        });
        match (nothing, self.flows.get(&id).map(|flow| &flow.body)) {
            (Some(Some(answer)), _) => answer,
            (_, Some(Body::Stream(_, receive))) => Peek::Data(receive.peek(slices)),
            _ => Peek::Blocked,
        }
    }

    pub fn consume(&mut self, id: FlowId, bytes: usize) {
        let report = self.edit_quietly(id, |flow, pool| {
            let Body::Stream(_, receive) = &mut flow.body else { return None };
            (receive.consume(pool, bytes) && !std::mem::replace(&mut flow.report_queued, true))
                .then_some(receive.consumed)
        });
        if let Some(Some(offset)) = report {
            let patience = self.selection.best().map_or(0.0, |best| (best.delay / 2.0).min(0.02).max(best.packet_time));
            self.notices.push_lazily(Notice::Consumed(id, offset), self.now.plus_seconds(patience.max(0.001)));
        }
        self.settle(id);
    }

    /// Never blocks: a queue that is full or stale drops its oldest. Longer than [`MAX_DATAGRAM`] is dropped too.
    pub fn send_datagram(&mut self, now: Time, id: FlowId, data: &[u8]) {
        self.now = now;
        let queued = self.edit_quietly(id, |flow, pool| match &mut flow.body {
            Body::Datagram(outbox, _) if data.len() <= MAX_DATAGRAM && flow.reset.is_none() => {
                outbox.push(now, pool.message(data));
                true
            }
            _ => false,
        });
        self.dropped_datagrams += u64::from(queued == Some(false));
        self.trim_outbox(id);
        self.settle(id);
    }

    /// A buffer shorter than [`MAX_DATAGRAM`] may cut a datagram short.
    pub fn receive_datagram(&mut self, id: FlowId, buffer: &mut [u8]) -> Option<usize> {
        self.edit(id, |flow, pool| {
            let Body::Datagram(_, inbox) = &mut flow.body else { return None };
            let len = inbox.pop(pool, buffer);
            flow.wants_readable |= len.is_none();
            len
        })?
    }

    /// Each slot's latest link, even if it has left: a number that tells it from the slot's other links, its name
    /// and its counters.
    pub fn link_counters(&self) -> impl Iterator<Item = (LinkId, u64, &str, LinkCounters)> {
        let named = self.links.iter().filter(|link| link.born > 0);
        named.map(|link| (link.id, link.born, link.settings.name.as_str(), link.counters))
    }

    /// [`crate::SessionStats::dropped_datagrams`], without a walk of every flow.
    pub fn dropped_datagrams(&self) -> u64 {
        self.dropped_datagrams
    }

    pub fn flow_stats(&self) -> impl Iterator<Item = FlowStats> + '_ {
        self.flows.iter().filter(|(_, flow)| flow.announced && !flow.abandoned).map(|(&id, flow)| {
            let (sent_bytes, received_bytes) = match &flow.body {
                Body::Stream(send, receive) => (send.sent(), receive.consumed),
                Body::Datagram(outbox, inbox) => (outbox.sent, inbox.received),
            };
            FlowStats { id, kind: flow.kind(), policy: flow.policy, sent_bytes, received_bytes }
        })
    }
}
