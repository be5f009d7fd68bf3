//! The driver's calls on flows.

use std::io::IoSlice;

use super::Session;
use super::flows::Repairs;
use crate::flow::{Body, Confirmation, Flow, Handle, Interest};
use crate::link::Notice;
use crate::settings::Role;
use crate::{
    DatagramCounters, FlowId, FlowKind, FlowStats, MAX_ADDRESS, OpenError, Opening, Peek, Policy, ResetCode, Time,
    TrafficClass, UpDown,
};

impl Session {
    /// Data may be written at once. If the session is full, a flow of the device that has most may be reset for it.
    pub fn open(&mut self, now: Time, opening: Opening) -> Result<FlowId, OpenError> {
        self.cx.now = now;
        if opening.address.len() > MAX_ADDRESS {
            return Err(OpenError::AddressTooLong);
        }
        if !self.flows.admit_own(&mut self.cx, opening.policy.device, opening.kind) {
            return Err(OpenError::TooManyFlows(self.cx.limits.flows));
        }
        let cautious = self.cx.selection.profile.unconfirmed_bytes.is_some() && opening.kind == FlowKind::Stream;
        Ok(self.flows.open(&mut self.cx, Flow::opened(opening, cautious)))
    }

    /// Keeps a flow that serves the whole site from ever giving way to another.
    pub fn pin(&mut self, flow: FlowId) {
        self.flows.shares.remove(flow);
    }

    /// How many flows have been reset because the session was full.
    pub fn displaced_flows(&self) -> u64 {
        self.flows.displaced
    }

    /// How many of the open flows this end began.
    pub fn flows_opened_here(&self) -> usize {
        self.flows.own
    }

    /// Those of the two ends, whichever are lower.
    pub fn limits(&self) -> crate::Limits {
        self.cx.limits
    }

    /// A flow's [`Policy::device`].
    pub fn device(&self, flow: FlowId) -> u16 {
        self.flows.table.get(&flow).map_or(0, |flow| flow.policy.device)
    }

    /// The memory that a stream's buffers take at this end.
    pub fn footprint(&self, flow: FlowId) -> u64 {
        match self.flows.table.get(&flow).map(|flow| &flow.body) {
            Some(Body::Stream(send, receive)) => send.footprint() + receive.footprint(),
            _ => 0,
        }
    }

    /// Says that the far connection of a flow that the peer opened stands. It costs nothing unless the peer asked.
    pub fn confirm(&mut self, flow: FlowId) {
        if !self.cx.is_own(flow)
            && self.flows.edit(&mut self.cx, flow, |flow, _| std::mem::take(&mut flow.confirmation))
                == Some(Confirmation::Owed)
        {
            self.cx.notices.push(Notice::Confirm(flow));
        }
    }

    /// On a router: changes how a flow is treated, at both ends.
    pub fn set_policy(&mut self, flow: FlowId, policy: Policy) {
        if self.flows.table.get(&flow).is_some_and(|flow| flow.policy != policy) {
            self.flows.reschedule(&mut self.cx, flow, |flow| {
                (flow.policy, flow.policy_version) = (policy, flow.policy_version + 1)
            });
            self.cx.notices.push(Notice::Policy(flow));
        }
    }

    /// Ends a flow of either kind. What was written to a stream is still delivered before the peer sees the reset.
    pub fn reset(&mut self, id: FlowId, code: ResetCode) {
        if let Some(Some(after)) = self.flows.edit(&mut self.cx, id, |flow, _| flow.release()) {
            self.cx.notices.push(Notice::Reset { flow: id, code, after });
        }
    }

    /// Like [`Session::reset`], but frees at once all that the flow holds, at both ends.
    pub fn abort(&mut self, id: FlowId, code: ResetCode) {
        if self.flows.edit(&mut self.cx, id, |flow, _| flow.release()).is_some() {
            self.flows.abort(&mut self.cx, id, code);
        }
    }

    /// Stops the peer's side of a stream at once, while more may still be written. [`Session::reset`] must follow.
    pub fn begin_reset(&mut self, id: FlowId, code: ResetCode) {
        if self.flows.edit(&mut self.cx, id, |flow, _| flow.begin_reset()) == Some(true) {
            // The lowest `after` counts, so the reset that follows will say where the stream ends.
            self.cx.notices.push(Notice::Reset { flow: id, code, after: u64::MAX });
        }
    }

    /// Whether the peer has reset a stream, which then has no room ever again, though it may have more to read.
    pub fn is_reset_by_peer(&self, id: FlowId) -> bool {
        self.flows.table.get(&id).is_some_and(|flow| flow.reset.is_some())
    }

    /// How much a stream takes now; after 0, [`crate::Event::Writable`] follows. Keep it filled: its backlog tells the
    /// scheduler whether slow links are worth using.
    pub fn room(&mut self, id: FlowId) -> usize {
        let Some(flow) = self.flows.table.get_mut(&id) else { return 0 };
        let (room, out_of_memory) = self.flows.memory.room(&self.cx, flow, &self.flows.queue);
        if room == 0 {
            flow.writer.wait();
        }
        if out_of_memory {
            self.flows.on_held_back(&mut self.cx, id);
        }
        room
    }

    /// Copies as much as there is [`Session::room`] for.
    pub fn write(&mut self, now: Time, id: FlowId, data: &[u8]) -> usize {
        // Room fades with time, and the driver may have read as much as it was told a moment ago.
        let taken = self.room(id).min(data.len());
        self.cx.now = now;
        let unconfirmed_bytes = self.cx.selection.profile.unconfirmed_bytes;
        self.flows.edit(&mut self.cx, id, |flow, pool| {
            if taken < data.len() {
                flow.writer.wait();
            }
            if let (Body::Stream(send, _), 1..) = (&mut flow.body, taken) {
                send.write(pool, &data[..taken]);
                send.intake.written_at = now;
                if unconfirmed_bytes.is_some_and(|most| send.sent() == 0 && send.written > most) {
                    flow.confirmation.set_blocking(true);
                }
            }
        });
        taken
    }

    /// Half-closes a stream. It frees itself once [`Session::peek`] has also returned [`Peek::Finished`].
    pub fn finish(&mut self, flow: FlowId) {
        if self.flows.table.get(&flow).is_some_and(|flow| flow.handle == Handle::Held) {
            self.flows.edit_sending(&mut self.cx, flow, |send, _| send.finished = true);
        }
    }

    /// Points `slices` at a stream's next bytes, at most 16 kB each, without consuming them.
    pub fn peek<'a>(&'a mut self, id: FlowId, slices: &mut [IoSlice<'a>]) -> Peek {
        let nothing = self.flows.edit(&mut self.cx, id, |flow, _| match &flow.body {
            Body::Stream(_, receive) if receive.is_finished() => {
                flow.reader = Interest::Ended;
                Some(Peek::Finished)
            }
            Body::Stream(_, receive) if receive.is_readable() => None,
            _ => {
                flow.reader.wait();
                Some(Peek::Blocked)
            }
        });
        match (nothing, self.flows.table.get(&id).map(|flow| &flow.body)) {
            (Some(Some(answer)), _) => answer,
            (_, Some(Body::Stream(_, receive))) => Peek::Data(receive.peek(slices)),
            _ => Peek::Blocked,
        }
    }

    pub fn consume(&mut self, id: FlowId, bytes: usize) {
        let Some(flow) = self.flows.table.get_mut(&id) else { return };
        let report = self.flows.memory.track(flow, |flow, pool| {
            let Body::Stream(_, receive) = &mut flow.body else { return None };
            (receive.consume(pool, bytes) && !std::mem::replace(&mut flow.report_queued, true))
                .then_some(receive.consumed)
        });
        if let Some(offset) = report {
            // The report waits a little for a packet that is going anyway.
            let patience =
                self.cx.selection.best().map_or(0.0, |best| (best.delay / 2.0).min(0.02).max(best.packet_time));
            self.cx.notices.push_lazily(Notice::Consumed(id, offset), self.cx.now.plus_seconds(patience.max(0.001)));
        }
        self.flows.settle(&mut self.cx, id);
    }

    /// Never blocks: a queue that is full or stale drops its oldest. Longer than [`crate::MAX_DATAGRAM`] is dropped too.
    pub fn send_datagram(&mut self, now: Time, id: FlowId, data: &[u8]) {
        self.send_classed_datagram(now, id, data, TrafficClass::default());
    }

    /// As [`Session::send_datagram`]. `class` reaches a peer that knows of classes, perhaps marked for congestion.
    pub fn send_classed_datagram(&mut self, now: Time, id: FlowId, data: &[u8], class: TrafficClass) {
        self.cx.now = now;
        self.flows.send_datagram(&mut self.cx, id, data, class);
    }

    /// A buffer shorter than [`crate::MAX_DATAGRAM`] may cut a datagram short.
    pub fn receive_datagram(&mut self, id: FlowId, buffer: &mut [u8]) -> Option<usize> {
        self.receive_classed_datagram(id, buffer).map(|(len, _)| len)
    }

    pub fn receive_classed_datagram(&mut self, id: FlowId, buffer: &mut [u8]) -> Option<(usize, TrafficClass)> {
        self.flows.edit(&mut self.cx, id, |flow, pool| {
            let Body::Datagram(_, inbox) = &mut flow.body else { return None };
            let len = inbox.pop(pool, buffer);
            if len.is_none() {
                flow.reader.wait();
            }
            len
        })?
    }

    /// [`crate::SessionStats::dropped_datagrams`], without a walk of every flow.
    pub fn dropped_datagrams(&self) -> u64 {
        self.flows.memory.dropped_datagrams
    }

    /// [`crate::SessionStats::datagrams`], likewise.
    pub fn datagram_counters(&self) -> UpDown<DatagramCounters> {
        let Repairs { own, peer, .. } = self.flows.repairs;
        if self.cx.role == Role::Router { UpDown { up: own, down: peer } } else { UpDown { up: peer, down: own } }
    }

    pub fn flow_stats(&self) -> impl Iterator<Item = FlowStats> + '_ {
        self.flows.table.iter().filter(|(_, flow)| flow.is_held()).map(|(&id, flow)| {
            let (sent_bytes, received_bytes) = match &flow.body {
                Body::Stream(send, receive) => (send.sent(), receive.consumed),
                Body::Datagram(outbox, inbox) => (outbox.sent, inbox.received),
            };
            FlowStats { id, kind: flow.kind(), policy: flow.policy, sent_bytes, received_bytes }
        })
    }
}
