//! Connections whose flow is over, kept until their peers have what was written to them.

use std::collections::HashMap;

use bond::{FlowId, Time};
use proxy::farewell::Verdict;
use socket2::SockRef;

use super::{Key, Phase, Reactor, Relay, Streams};

/// How many are kept. They count against no limit on flows, and each holds a socket with its send queue.
const MAX_PARTING: usize = 4096;

impl Streams {
    /// Closes a connection when it has delivered all; by a reset, unless the socket has been told otherwise.
    pub(super) fn part(&mut self, reactor: &mut Reactor, slot: usize) {
        let relay = &mut self.relays[slot];
        self.by_flow.remove(&relay.flow);
        let never_opened = matches!(std::mem::replace(&mut relay.phase, Phase::Parting), Phase::Connecting(_));
        if never_opened || relay.has_parted(reactor, Key::Stream(self.owner, slot)) {
            self.relays.remove(slot);
            return;
        }
        // It now counts as writable only when nothing is left unsent, which is just before it can be closed.
        let _ = SockRef::from(&relay.socket).set_tcp_notsent_lowat(1);
        let _ = reactor.watch_stream(&relay.socket, Key::Stream(self.owner, slot));
        if self.relays.len() - self.by_flow.len() > MAX_PARTING {
            self.drop_one_of_the_biggest_holder();
        }
    }

    /// Keeps what a lost session had received for `flow`. Only one session's worth is held, so that of an earlier
    /// loss gives way.
    pub(super) fn rescue(&mut self, now: Time, flow: FlowId, bytes: &[u8]) {
        if self.rescued_at.replace(now) != Some(now) {
            self.relays.retain(|_, relay| !matches!(relay.phase, Phase::Parting) || relay.answer.is_empty());
        }
        let relay = self.by_flow.get(&flow).map(|&slot| &mut self.relays[slot]);
        if let Some(relay) = relay.filter(|relay| matches!(relay.phase, Phase::Open)) {
            relay.take_answer(bytes);
        }
    }

    fn drop_one_of_the_biggest_holder(&mut self) {
        let mut held = HashMap::new();
        for (slot, relay) in self.relays.iter().filter(|(_, relay)| matches!(relay.phase, Phase::Parting)) {
            held.entry(relay.usage.facts.inside.map(|device| device.ip())).or_insert((0, slot)).0 += 1;
        }
        if let Some((_, slot)) = held.into_values().max() {
            self.relays.remove(slot);
        }
    }
}

impl Relay {
    /// Returns whether the socket may be closed now. If not, `key` will be handled again.
    pub(super) fn has_parted(&mut self, reactor: &mut Reactor, key: Key) -> bool {
        let flushed = self.flush_answer();
        self.broken
            || match self.attend(reactor, key) {
                Verdict::Delivered => flushed,
                Verdict::Wait(_) => false,
                Verdict::Hopeless => true,
            }
    }

    /// For a connection whose input has nowhere to go.
    pub(super) fn attend(&mut self, reactor: &mut Reactor, key: Key) -> Verdict {
        let now = reactor.now;
        let verdict = self.farewell.attend(&self.socket, self.usage.received, now.since_origin(), &mut reactor.scratch);
        if let Verdict::Wait(time) = verdict {
            reactor.wake_at(key, now + time);
        }
        verdict
    }
}
