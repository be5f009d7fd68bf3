//! Opening data packets and acting on their frames.

use smallvec::SmallVec;

use super::{Role, Session};
use crate::flow::{Body, FLOW_FLOOR, Outbox, SPARE_MESSAGE, SendHalf};
use crate::link::Report;
use crate::wire::{Control, DatagramHead, Frame, Header, Reader, StreamHead};
use crate::{Dropped, Event, FlowId, FlowKind, LinkId, MAX_PACKET, Opening, Path, ResetCode, Time};

/// New options may reschedule every flow, so a hub takes them at most once in this many seconds.
const OPTIONS_SECONDS: f64 = 0.25;

impl Session {
    /// `path` is where a hub received it.
    pub(crate) fn handle_data(
        &mut self,
        now: Time,
        header: Header,
        path: Option<Path>,
        packet: &mut [u8],
    ) -> Result<(), Dropped> {
        let (id, len) = (header.link, packet.len());
        if len > MAX_PACKET {
            return Err(Dropped::Malformed);
        }
        let known = self.links.get(usize::from(id.0));
        let header = Header { number: header.number_near(self.expected_number(id)), ..header };
        let keys = self.keyring.find(header.index).ok_or(Dropped::Unauthenticated)?;
        if known.is_some_and(|link| link.received.is_replay(header.number)) {
            return Err(Dropped::Replayed);
        }
        let mut reader = Reader(keys.open(&header, packet)?);

        // All is parsed and checked before anything is changed.
        let mut frames = SmallVec::<[Frame; 4]>::new();
        while !reader.is_empty() {
            frames.push(Frame::read(&mut reader)?);
        }
        let sent = known.map_or(0, |link| link.next_number);
        let acks = frames.iter().filter_map(|frame| if let Frame::Ack(ack) = frame { Some(ack) } else { None });
        // Each acknowledgement may walk all that is in flight, so a packet has only one.
        if acks.enumerate().any(|(before, ack)| before > 0 || ack.ranges[0].end > sent)
            || known.is_none() && self.role == Role::Router
        {
            return Err(Dropped::Malformed);
        }

        (self.now, self.last_heard) = (now, now);
        self.slot(id);
        let link = &mut self.links[usize::from(id.0)];
        let newest = header.number >= link.received.expected();
        let moved = newest && path != link.address.path;
        if let Some(path) = path {
            if moved {
                let patience = (3.0 * link.probe_timeout()).max(1.0);
                link.address.move_to(path, self.entropy.bytes(), now.plus_seconds(patience));
            }
            link.address.on_packet(path, len);
        }
        let (mut asks, mut hurry, mut outcome) = (false, false, Ok(()));
        for frame in frames {
            asks |= !matches!(frame, Frame::Ack(_) | Frame::Control(Control::Report { .. }));
            hurry |= matches!(frame, Frame::Ping | Frame::Control(Control::Challenge(_)));
            outcome = outcome.and(self.handle_frame(id, frame));
        }
        if moved {
            self.on_moved(id);
        }
        let link = self.slot(id);
        link.count_received(len);
        link.on_heard(now);
        if outcome.is_ok() {
            let mut policy = link.ack_policy();
            policy.delay = link.ack_delay(link.wire_size(len));
            policy.packets = if hurry { 1 } else { policy.packets };
            link.received.add(now, header.number, asks.then_some(policy));
        }
        if link.announced != link.reported_state() {
            self.announce_link_states();
        }
        outcome
    }

    /// After an error the packet is not acknowledged, and so comes again; every frame can be repeated safely.
    fn handle_frame(&mut self, link: LinkId, frame: Frame) -> Result<(), Dropped> {
        match frame {
            Frame::Ping | Frame::Ignored => {}
            Frame::Ack(ack) => {
                let siblings = self.siblings(link);
                let acked = &mut self.links[usize::from(link.0)];
                let was_prompt = acked.added_delay() == 0.0;
                acked.on_ack(self.now, &ack, &siblings, &mut self.fates);
                if was_prompt && acked.added_delay() > 0.0 {
                    self.on_lagging(link);
                }
                self.apply_fates();
            }
            Frame::Control(control @ (Control::Challenge(_) | Control::Response(_))) => {
                self.handle_control(link, control)?
            }
            _ if self.notices.is_full(&self.limits) => return Err(Dropped::Overloaded),
            Frame::Control(control) => self.handle_control(link, control)?,
            Frame::Stream(head, data) => self.handle_stream(&head, data)?,
            Frame::Datagram(head, data) => self.handle_datagram(&head, data),
        }
        Ok(())
    }

    fn handle_stream(&mut self, head: &StreamHead, data: &[u8]) -> Result<(), Dropped> {
        self.last_traffic = Some(self.now);
        if !self.admit(head.flow, FlowKind::Stream) {
            return Ok(());
        }
        let (free, own) = (self.limits.memory.saturating_sub(self.usage.receiving), self.is_own(head.flow));
        let outcome = self.edit(head.flow, |flow, pool| {
            let (Body::Stream(_, receive), false) = (&mut flow.body, flow.abandoned) else { return Ok(()) };
            let span = (head.offset + data.len() as u64).saturating_sub(receive.consumed);
            if receive.contradicts(head, data.len()) {
                return Err(Dropped::Malformed);
            }
            if span > receive.span().max(FLOW_FLOOR) + free || !receive.can_track(head.offset) {
                return Err(Dropped::Overloaded);
            }
            receive.insert(pool, head, data);
            flow.awaits_confirmation &= !own;
            Ok(())
        });
        match outcome {
            Some(Err(Dropped::Malformed)) => self.kill(head.flow, ResetCode::VIOLATION),
            Some(Err(refusal)) => return Err(refusal),
            _ => {}
        }
        Ok(())
    }

    fn handle_datagram(&mut self, head: &DatagramHead, data: &[u8]) {
        let now = self.now;
        self.last_traffic = Some(now);
        if !self.admit(head.flow, FlowKind::Datagram) {
            return;
        }
        let (budget, all) = (self.datagram_budget(), self.usage.inboxes);
        let kept = self.edit(head.flow, |flow, pool| {
            let Body::Datagram(_, inbox) = &mut flow.body else { return false };
            // A flow may hold half of what the others leave.
            let most = (budget.saturating_sub(all - inbox.held) / 2).checked_sub(SPARE_MESSAGE as u64);
            let fits = most.is_some_and(|most| inbox.make_room(head, data.len(), most));
            if fits {
                inbox.insert(now, pool, head, data);
            }
            fits
        });
        self.dropped_datagrams += u64::from(kept == Some(false));
    }

    fn handle_control(&mut self, link: LinkId, control: Control) -> Result<(), Dropped> {
        let (now, from_router) = (self.now, self.role == Role::Hub);
        match control {
            Control::Open { flow, opening } => self.handle_open(flow, opening),
            Control::Confirm(id) if self.is_own(id) => {
                let tell = self.edit(id, |flow, _| {
                    flow.awaits_confirmation = false;
                    std::mem::take(&mut flow.unconfirmed) && flow.tells_confirmation && !flow.abandoned
                });
                self.events.extend(tell.filter(|&tell| tell).map(|_| Event::Confirmed(id)));
            }
            Control::Reset { flow, code, after } => self.handle_reset(flow, code, after),
            Control::Consumed { flow, offset } => self.edit_sending(flow, |send, pool| send.on_consumed(pool, offset)),
            Control::Policy { flow, version, policy } if from_router => match self.flows.get(&flow) {
                Some(known) if version > known.policy_version => {
                    self.reschedule(flow, |flow| (flow.policy, flow.policy_version) = (policy, version));
                }
                // It has overtaken the flow's opening.
                None if !self.is_own(flow) && !self.peer_flows.contains(flow.0 / 2) => return Err(Dropped::Overloaded),
                _ => {}
            },
            Control::Link(update) if from_router => self.apply_link(*update),
            Control::Options { version, options } if from_router && version > self.options_version => {
                if options != self.options {
                    if now < self.options_settle {
                        return Err(Dropped::Overloaded);
                    }
                    self.options_settle = now.plus_seconds(OPTIONS_SECONDS);
                }
                self.options_version = version;
                self.adopt_options(options);
            }
            Control::Challenge(token) => self.slot(link).response = Some(token),
            Control::Response(token) => self.slot(link).address.on_response(token),
            Control::Report { capacity, full } => self.slot(link).peer_report = Report { at: now, capacity, full },
            Control::Confirm(_) | Control::Policy { .. } | Control::Link(_) | Control::Options { .. } => {}
        }
        Ok(())
    }

    fn handle_open(&mut self, id: FlowId, opening: Option<Opening>) {
        self.last_traffic = Some(self.now);
        let Some(opening) = opening else {
            if self.note_peer_flow(id) {
                self.kill(id, ResetCode::VIOLATION);
            }
            return;
        };
        if self.admit(id, opening.kind) && self.flows.get(&id).is_some_and(|flow| !flow.announced) {
            let (policy, confirm) = (opening.policy, opening.confirm);
            self.events.push_back(Event::Opened { flow: id, opening });
            self.edit(id, |flow, _| {
                (flow.announced, flow.unconfirmed) = (true, confirm);
                flow.policy = if flow.policy_version == 0 { policy } else { flow.policy };
            });
        }
    }

    fn handle_reset(&mut self, id: FlowId, code: ResetCode, after: u64) {
        if after > 0 {
            self.admit(id, FlowKind::Stream);
        } else {
            self.note_peer_flow(id);
        }
        self.edit(id, |flow, _| {
            // A later, harder reset overrides one that still waits for its data.
            flow.reset = Some((code, flow.reset.map_or(after, |(_, before)| before.min(after))));
            match &mut flow.body {
                Body::Stream(send, _) => *send = SendHalf::default(),
                Body::Datagram(outbox, _) => *outbox = Outbox::default(),
            }
        });
    }
}
