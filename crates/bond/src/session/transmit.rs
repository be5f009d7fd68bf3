//! Deciding which link sends next, and when to look again.

use super::Session;
use super::packet::Load;
use super::selection::Snapshot;
use crate::link::{Carried, Link};
use crate::schedule::LinkView;
use crate::{LinkId, LinkState, Tier, Time, Transmit};
use model::time::earliest;

/// Data in flight is repeated on an idle link only if that gains at least this many seconds.
const RESCUE_GAIN: f64 = 0.02;

impl Session {
    /// On a hub. `buffer` holds at least [`crate::MAX_PACKET`] bytes; 65,000 lets bursts use segmentation offload fully.
    pub fn poll_transmit(&mut self, now: Time, buffer: &mut [u8]) -> Option<Transmit> {
        self.now = now;
        self.notices.wake(now);
        self.selection.refresh(now, &mut self.links, &self.options, &self.limits);
        let transmit =
            if self.keyring.can_seal() { self.send_data(buffer).or_else(|| self.send_upkeep(buffer)) } else { None };
        self.apply_fates();
        if transmit.is_none() {
            self.deadline = self.next_deadline();
        }
        transmit
    }

    pub(super) fn probe_due(&self, link: &Link) -> Option<Time> {
        let needed =
            if link.standby { self.waiting_labelled > 0 && link.settings.labels != 0 } else { self.has_traffic() };
        link.probe_due(self.now, needed)
    }

    fn send_data(&mut self, buffer: &mut [u8]) -> Option<Transmit> {
        let now = self.now;
        for at in 0..self.selection.views.len() {
            let view = self.selection.views[at];
            let link = &self.links[usize::from(view.id.0)];
            let transmit = if link.settings.thrifty && link.response.is_some() {
                // The hub sends nothing until it has the response, which a full packet would delay by seconds.
                self.burst(view.id, Load::Upkeep, 1, buffer)
            } else if link.state() == LinkState::Suspect {
                self.send_loaded_probe(&view, buffer)
            } else if !view.open {
                if self.waiting > 0 && !link.standby {
                    self.slot(view.id).mark_full(now);
                }
                None
            } else if let Some(size) = link.wanted_mtu_probe(now, self.has_traffic()) {
                self.burst(view.id, Load::MtuProbe(size), 1, buffer)
            } else {
                self.send_burst(&view, buffer)
            };
            if transmit.is_some() {
                return transmit;
            }
        }
        // Only now is a link known to be short of data: until here it may have been waiting for another's turn.
        for view in self.selection.views.iter().filter(|view| view.open) {
            let link = &mut self.links[usize::from(view.id.0)];
            if link.state() != LinkState::Suspect {
                link.mark_idle();
            }
        }
        None
    }

    /// With no better link left, a probe carries the oldest data, which saves a round trip after a lost tail.
    fn send_loaded_probe(&mut self, view: &LinkView, buffer: &mut [u8]) -> Option<Transmit> {
        let link = &self.links[usize::from(view.id.0)];
        // A full probe would vanish too if it is size that the link has stopped carrying.
        if self.probe_due(link).is_none_or(|due| due > self.now) || link.probes() > 0 {
            return None;
        }
        let transmit = self.burst(view.id, Load::Data(LinkView { open: true, ..*view }), 1, buffer)?;
        self.slot(view.id).request_probe();
        Some(transmit)
    }

    fn send_burst(&mut self, view: &LinkView, buffer: &mut [u8]) -> Option<Transmit> {
        let (id, packets) = (view.id, self.links[usize::from(view.id.0)].burst(self.now));
        let mut transmit = self.burst(id, Load::Data(*view), packets, buffer);
        if transmit.is_none() && self.rescue(view, packets) {
            transmit = self.burst(id, Load::Data(*view), packets, buffer);
        }
        if transmit.is_none() && self.wants_padding(view) {
            transmit = self.burst(id, Load::Padding, packets, buffer);
        }
        transmit
    }

    fn wants_padding(&self, view: &LinkView) -> bool {
        let settings = &self.links[usize::from(view.id.0)].settings;
        let free =
            settings.tier == Tier::Always && settings.cost == 0 && settings.idle_budget.is_none() && !settings.thrifty;
        free && self
            .scheduler
            .wants_measured(&Snapshot { now: self.now, selection: &self.selection, flows: &self.flows }, view)
    }

    /// Queues again up to `packets` that `idle` would deliver before the slower link that they are on.
    fn rescue(&mut self, idle: &LinkView, packets: usize) -> bool {
        let own = &self.links[usize::from(idle.id.0)];
        if !self.scheduler.rescues() || own.standby || own.settings.thrifty || !own.is_healthy() {
            return false;
        }
        // What `idle` would not take up goes back to the link that it was on, and is rescued again without end.
        let (mut left, takes_notices) = (packets, self.takes_notices(idle));
        for slow in self.selection.views.iter().filter(|slow| slow.arrival > idle.arrival && slow.in_flight > 0) {
            let link = &mut self.links[usize::from(slow.id.0)];
            let way_back = link.rtt.min() / 2.0;
            // Where packets get lost, one that should have arrived may still need a round trip to be missed.
            let doubtful = link.loss() > 0.001 || !slow.measured;
            let lead = slow.delay + slow.queue + if doubtful { way_back - idle.delay } else { 0.0 }
                - idle.arrival
                - RESCUE_GAIN;
            while left > 0
                && lead > 0.0
                && let Some(packet) = link.sent.next_to_rescue(self.now.minus_seconds(lead))
            {
                let may_move = |carried: &Carried| match carried {
                    Carried::Stream(flow, _) => self
                        .flows
                        .get(flow)
                        .is_some_and(|flow| self.selection.allowed(flow.policy.links).contains(idle.id)),
                    Carried::Notice(_) => takes_notices,
                };
                if !packet.requeued
                    && !packet.copied
                    && !packet.carried.is_empty()
                    && packet.carried.iter().all(may_move)
                {
                    packet.requeue(&mut self.fates);
                    left -= 1;
                }
            }
        }
        self.apply_fates();
        left < packets
    }

    /// Acknowledgements and probes, which wait for no pacer.
    fn send_upkeep(&mut self, buffer: &mut [u8]) -> Option<Transmit> {
        let due = self.links.iter().find(|link| self.upkeep_due(link).is_some_and(|due| due <= self.now))?;
        self.burst(due.id, Load::Upkeep, 1, buffer)
    }

    fn upkeep_due(&self, link: &Link) -> Option<Time> {
        earliest(link.received.ack_due, self.probe_due(link)).filter(|_| link.can_send())
    }

    /// Builds up to `packets` of one length, and perhaps a shorter last one.
    fn burst(&mut self, id: LinkId, load: Load, packets: usize, buffer: &mut [u8]) -> Option<Transmit> {
        let link = &self.links[usize::from(id.0)];
        let (path, mtu) = (link.address.path, link.mtu());
        let size = if let Load::MtuProbe(size) = load { size } else { mtu.min(link.address.allowance()) };
        let copies_first = !std::mem::take(&mut self.slot(id).copies.had_turn);
        let segment = self.build_packet(id, &load, copies_first, buffer.get_mut(..size)?)?;
        let mut len = segment;
        while segment > mtu / 2
            && len % segment == 0
            && len / segment < packets
            && let Some(space) = buffer.get_mut(len..len + segment)
            && let Some(next) = self.build_packet(id, &load, copies_first, space)
        {
            len += next;
        }
        Some(Transmit { link: id, path, len, segment })
    }

    fn next_deadline(&self) -> Option<Time> {
        let mut deadline = earliest(self.flow_timers.first().map(|&(due, _)| due), self.outage_ends());
        for link in &self.links {
            deadline = earliest(earliest(deadline, link.recovery_due()), link.address.gives_up);
            if self.keyring.can_seal() {
                let opens = link.opens_at().filter(|&at| at > self.now && link.is_alive());
                deadline = earliest(earliest(deadline, opens), self.upkeep_due(link));
            }
        }
        earliest(deadline, self.notices.due)
    }
}
