//! One router's flows that wait for a name to be resolved.

use std::collections::{HashMap, VecDeque};

use bond::FlowId;
use bond::address::Address;
use model::Destination;
use proxy::resolve::Resolver;
use relay::Owner;

/// A router's share of the resolver's threads, so that its slow names cannot hold up another's.
const MAX_RUNNING: usize = 8;
const MAX_WAITING: usize = 1024;

#[derive(Clone, Copy)]
pub struct Ticket {
    pub owner: Owner,
    serial: u64,
}

pub struct Lookups {
    owner: Owner,
    /// With `None` for a flow that has since been reset.
    running: HashMap<u64, Option<(FlowId, Address)>>,
    waiting: VecDeque<(FlowId, Address)>,
}

impl Lookups {
    pub fn new(owner: Owner) -> Self {
        Self { owner, running: HashMap::new(), waiting: VecDeque::new() }
    }

    /// Returns false if there is no room. [`Lookups::start`] is due afterwards.
    pub fn add(&mut self, flow: FlowId, address: Address) -> bool {
        let has_room = self.waiting.len() < MAX_WAITING;
        if has_room {
            self.waiting.push_back((flow, address));
        }
        has_room
    }

    /// Starts what may run now, and returns the flows for which the resolver had no room. `started` numbers
    /// the lookups of all routers.
    pub fn start(&mut self, resolver: &mut Resolver<Ticket>, started: &mut u64) -> Vec<FlowId> {
        let mut refused = Vec::new();
        while self.running.len() < MAX_RUNNING
            && let Some((flow, address)) = self.waiting.pop_front()
        {
            *started += 1;
            let ticket = Ticket { owner: self.owner, serial: *started };
            match address.destination() {
                Some(Destination::Name(name, port)) if resolver.ask(ticket, name, *port) => {
                    self.running.insert(ticket.serial, Some((flow, address)));
                }
                _ => refused.push(flow),
            }
        }
        refused
    }

    /// The flow that was waiting for this answer, if it still is.
    pub fn finish(&mut self, ticket: Ticket) -> Option<(FlowId, Address)> {
        self.running.remove(&ticket.serial)?
    }

    /// Forgets, and returns, the flows for which `ended` is true.
    pub fn cancel(&mut self, ended: impl Fn(FlowId) -> bool) -> Vec<FlowId> {
        let running = self.running.values_mut().filter_map(|entry| entry.take_if(|(flow, _)| ended(*flow)));
        let flows = running.map(|(flow, _)| flow).chain(self.waiting.iter().map(|(flow, _)| *flow));
        let cancelled = flows.filter(|&flow| ended(flow)).collect();
        self.waiting.retain(|(flow, _)| !ended(*flow));
        cancelled
    }
}
