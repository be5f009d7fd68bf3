//! Filling and sealing one packet.

use super::Session;
use super::selection::Snapshot;
use crate::flow::{Body, Space};
use crate::keyring::TAG;
use crate::link::{Carried, FrameCopy, Notice, SentPacket};
use crate::schedule::{LinkSet, LinkView, Pick};
use crate::wire::{Control, Frame, Header, SHORT_HEADER, Writer};
use crate::{FlowKind, LinkId, Time};

/// Control frames take any link that arrives within this many seconds of the best.
const NEAR_BEST: f64 = 0.003;
/// Seconds for which datagrams are marked for reordering after their flow last changed links.
const SPREAD_SECONDS: f64 = 0.25;
/// Seconds after which a copy is not worth sending.
const STALE_COPY: f64 = 10.0;
const REPORT_SECONDS: f64 = 1.0;
/// Room kept beside an acknowledgement for a challenge or its response, and a ping.
const UPKEEP_ROOM: usize = 11;
/// Room that a copy leaves on a thrifty link, where missing a packet for an acknowledgement's sake costs seconds.
const ACK_ROOM: usize = 20;
/// Less room than this is not worth another frame.
const LEAST_FRAME: usize = 16;

pub(super) enum Load {
    /// Only what the link itself owes.
    Upkeep,
    Data(LinkView),
    MtuProbe(usize),
    Padding,
}

struct Draft<'a> {
    writer: Writer<'a>,
    record: SentPacket,
    asks: bool,
}

impl Session {
    /// Returns the packet's length, or `None` if there is nothing to put in it.
    pub(super) fn build_packet(
        &mut self,
        id: LinkId,
        load: &Load,
        copies_first: bool,
        space: &mut [u8],
    ) -> Option<usize> {
        let (now, at) = (self.now, usize::from(id.0));
        let first_pick = match load {
            Load::Data(view) => {
                let pick = self.pick(view);
                let notices = self.notices.has_urgent() && self.takes_notices(view);
                if pick.is_none() && !notices && self.links[at].copies.front().is_none() {
                    return None;
                }
                pick
            }
            _ => None,
        };
        let link = &self.links[at];
        let long = link.next_number - link.sent.acked_end >= 1 << 22;
        let header = Header { link: id, index: 0, number: link.next_number, long };
        let probe = !matches!(load, Load::MtuProbe(_)) && self.probe_due(link).is_some_and(|due| due <= now);
        let payload = space.get_mut(header.len()..)?;
        let room = payload.len().checked_sub(TAG)?;
        let mut draft = Draft { writer: Writer::new(&mut payload[..room]), record: SentPacket::default(), asks: false };

        match load {
            // A probe is expected to vanish, so it takes nothing with it.
            Load::MtuProbe(_) => draft.record.mtu_probe = true,
            _ => self.write_upkeep(id, probe, &mut draft),
        }
        match load {
            Load::Data(view) => self.write_data(view, first_pick, copies_first, &mut draft),
            Load::Upkeep if probe => {
                Frame::write_ping(&mut draft.writer);
                let padded = self.links[at].probe_size().saturating_sub(header.len() + TAG).min(room);
                Frame::pad(&mut draft.writer, padded);
                draft.asks = true;
            }
            Load::Upkeep => {}
            Load::MtuProbe(_) | Load::Padding => {
                Frame::pad(&mut draft.writer, room);
                draft.asks = true;
            }
        }

        let Draft { writer, record, asks } = draft;
        let len = (writer.len() > 0).then_some(header.len() + writer.len() + TAG)?;
        self.keyring.seal(header, &mut space[..len]);
        self.links[at].on_sent(now, len, asks.then_some(record), &mut self.fates);
        Some(len)
    }

    fn write_upkeep(&mut self, id: LinkId, probe: bool, draft: &mut Draft) {
        let now = self.now;
        let link = self.slot(id);
        link.received.write_ack(now, &mut draft.writer, UPKEEP_ROOM);
        if let Some(token) = link.response.take() {
            // The hub may have no allowance left to ask again, so it is this end that notices a loss.
            draft.asks |= Control::Response(token).write(&mut draft.writer);
        }
        if let Some(token) = link.address.challenge().filter(|_| draft.writer.room() >= UPKEEP_ROOM) {
            Control::Challenge(token).write(&mut draft.writer);
        }
        if probe && !link.introduced {
            self.write_notice(Notice::Link(id, 0), draft);
        }
        let link = self.slot(id);
        if now.seconds_since(link.report_sent.at) > REPORT_SECONDS && !link.settings.thrifty && draft.writer.room() > 64
        {
            let report = link.report(now);
            if report.full || (report.capacity, false) != (link.report_sent.capacity, link.report_sent.full) {
                Control::Report { capacity: report.capacity, full: report.full }.write(&mut draft.writer);
            }
            link.report_sent = report;
        }
    }

    /// Returns false if it does not fit.
    fn write_notice(&mut self, notice: Notice, draft: &mut Draft) -> bool {
        let Some((control, notice)) = self.frame_for(notice) else { return true };
        let fits = control.write(&mut draft.writer);
        if fits {
            draft.record.carried.push(Carried::Notice(notice));
            draft.asks = true;
        }
        fits
    }

    pub(super) fn takes_notices(&self, link: &LinkView) -> bool {
        self.selection.allowed(None).contains(link.id)
            && self.selection.best().is_some_and(|best| link.arrival <= best.arrival + NEAR_BEST.max(best.packet_time))
    }

    fn pick(&mut self, link: &LinkView) -> Option<Pick> {
        let snapshot = Snapshot { now: self.now, selection: &self.selection, flows: &self.flows };
        (self.waiting > 0).then(|| self.scheduler.pick(&snapshot, link))?
    }

    fn write_data(&mut self, link: &LinkView, mut pick: Option<Pick>, copies_first: bool, draft: &mut Draft) {
        let resends_early = self.links[usize::from(link.id.0)].resends_early() && self.scheduler.rescues();
        while let Some(notice) = self.notices.front()
            && self.takes_notices(link)
            && self.write_notice(notice, draft)
        {
            self.notices.pop();
            draft.record.urgent |= resends_early && matches!(notice, Notice::Open(_) | Notice::Confirm(_));
        }
        if copies_first || pick.is_none() {
            self.write_copies(link.id, draft);
        }
        while let Some(chosen) = pick
            && draft.writer.room() >= LEAST_FRAME
            && self.write_flow(link, &chosen, draft)
        {
            draft.record.urgent |= resends_early && chosen.sparse;
            pick = if draft.writer.room() >= LEAST_FRAME { self.pick(link) } else { None };
            // Filling the packet with bulk would hold a thrifty link's message back by seconds.
            let is_stream = |id| self.flows.get(id).is_some_and(|flow| flow.kind() == FlowKind::Stream);
            if self.selection.thrifty && chosen.sparse && is_stream(&chosen.flow) {
                pick = pick.filter(|next| next.sparse);
            }
        }
    }

    fn write_copies(&mut self, id: LinkId, draft: &mut Draft) {
        let link = &mut self.links[usize::from(id.0)];
        let most = link.mtu() - SHORT_HEADER - TAG;
        while let Some(copy) = link.copies.front() {
            let wanted = match &copy.carried {
                Some(Carried::Stream(flow, range)) => self.flows.get(flow).is_some_and(|flow| match &flow.body {
                    Body::Stream(send, _) => flow.reset.is_none() && !send.is_acked(range),
                    Body::Datagram(..) => false,
                }),
                _ => true,
            };
            if wanted && copy.frame.len() <= most && self.now.seconds_since(copy.made) < STALE_COPY {
                if copy.frame.len() > draft.writer.room() {
                    break;
                }
                draft.writer.bytes(&copy.frame);
                draft.record.carried.extend(copy.carried.clone());
                draft.record.copied = true;
                draft.asks = true;
            }
            link.copies.pop(&mut self.pool);
        }
        link.copies.had_turn |= link.copies.front().is_some();
    }

    /// Writes one frame of the picked flow. Returns false if none fits.
    fn write_flow(&mut self, link: &LinkView, pick: &Pick, draft: &mut Draft) -> bool {
        let (now, id) = (self.now, pick.flow);
        let Some(policy) = self.flows.get(&id).map(|flow| flow.policy) else { return false };
        let wanted = if policy.replicate { LinkSet(u64::MAX) } else { pick.copies };
        let copies = if wanted.is_empty() {
            wanted
        } else {
            LinkSet(wanted.0 & self.selection.copy_targets(&policy).0).without(link.id)
        };
        // A frame that is copied must fit every link that it goes on, wherever it stands in the packet.
        let carriers = self.selection.views.iter().filter(|view| view.id == link.id || copies.contains(view.id));
        let most = carriers.map(|view| view.mtu).min().unwrap_or(link.mtu) - SHORT_HEADER - TAG;
        let most = if self.selection.thrifty && !copies.is_empty() { most - ACK_ROOM } else { most };
        let room = draft.writer.room().min(most);
        let space = Space { room, most, may_end_packet: copies.is_empty() && room == draft.writer.room() };

        let start = draft.writer.len();
        let writer = &mut draft.writer;
        let written = self.edit_quietly(id, |flow, pool| {
            let changed = flow.last_link.is_some_and(|last| last != link.id);
            let spread = changed || flow.changed_link.is_some_and(|at: Time| now.seconds_since(at) < SPREAD_SECONDS);
            let (bytes, carried, again) = match &mut flow.body {
                Body::Stream(send, _) => {
                    let (range, again) = send.emit(pick, writer, room, space.may_end_packet)?;
                    ((range.end - range.start) as usize, Some(Carried::Stream(id, range)), again)
                }
                Body::Datagram(outbox, _) => {
                    (outbox.emit(pool, id, writer, space, spread && !pick.sparse)?.max(1), None, false)
                }
            };
            (flow.last_link, flow.changed_link) = (Some(link.id), if changed { Some(now) } else { flow.changed_link });
            Some((bytes, carried, again))
        });
        let Some(Some((bytes, carried, again))) = written else { return false };

        for view in self.selection.views.iter().filter(|view| copies.contains(view.id)) {
            let copy = FrameCopy {
                frame: self.pool.message(&draft.writer.written()[start..]),
                carried: carried.clone(),
                made: now,
            };
            self.links[usize::from(view.id.0)].copies.push(&mut self.pool, copy, view.rate);
        }
        if again {
            self.slot(link.id).counters.resent_bytes += bytes as u64;
        }
        if carried.is_none() {
            self.trim_outbox(id);
        }
        draft.record.carried.extend(carried);
        draft.asks = true;
        self.last_traffic = Some(now);
        self.tell_sent(id, bytes);
        self.settle(id);
        true
    }
}
