//! The router's UDP and ping flows. Whatever comes back is written to the TUN device as a whole IP packet.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use proxy::packet::{self, Unreachable};
use proxy::tun::Tun;

use crate::engine::wire::{Message, flow_life};

/// What the hub keeps one socket for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Inside {
    Udp(SocketAddr),
    Ping { source: IpAddr, identifier: u16, destination: IpAddr },
}

pub(super) struct Datagrams {
    pub tun: Tun,
    numbers: HashMap<Inside, u32>,
    flows: HashMap<u32, (Inside, Instant)>,
    next_number: u32,
    most: usize,
}

impl Datagrams {
    pub fn new(most: usize) -> Self {
        Self { tun: Tun::default(), numbers: HashMap::new(), flows: HashMap::new(), next_number: 0, most }
    }

    pub fn len(&self) -> usize {
        self.flows.len()
    }

    /// The flow's number, or `None` if the table is full.
    pub fn number(&mut self, inside: Inside) -> Option<u32> {
        let number = match self.numbers.get(&inside) {
            Some(number) => *number,
            None if self.flows.len() >= self.most => return None,
            None => {
                while self.flows.contains_key(&self.next_number) {
                    self.next_number = self.next_number.wrapping_add(1);
                }
                self.numbers.insert(inside, self.next_number);
                self.next_number
            }
        };
        self.flows.insert(number, (inside, Instant::now()));
        Some(number)
    }

    pub fn expire(&mut self, now: Instant) {
        let life = flow_life(self.flows.len(), self.most);
        self.flows.retain(|_, (_, used)| now - *used < life);
        self.numbers.retain(|_, number| self.flows.contains_key(number));
    }

    /// Passes on what the hub sent, and returns whether it belonged to a flow.
    pub fn deliver(&mut self, message: &Message) -> bool {
        let (Message::Udp { flow, .. } | Message::Ping { flow, .. } | Message::Refused { flow, .. }) = message else {
            return false;
        };
        let Some((inside, used)) = self.flows.get_mut(flow) else { return false };
        *used = Instant::now();
        match (*message, *inside) {
            (Message::Udp { remote, payload, .. }, Inside::Udp(client)) => {
                self.tun.write(packet::udp(remote, client, payload))
            }
            (Message::Ping { body, .. }, Inside::Ping { source, identifier, destination }) => {
                self.tun.write(packet::echo_reply(destination, source, identifier, body))
            }
            (Message::Refused { remote, .. }, Inside::Udp(client)) => {
                packet::udp(client, remote, &[]).is_some_and(|offender| self.tun.refuse(&offender, Unreachable::Port))
            }
            (Message::Refused { .. }, Inside::Ping { source, identifier, destination }) => {
                let offender = packet::echo_request(source, destination, identifier, 0);
                offender.is_some_and(|offender| self.tun.refuse(&offender, Unreachable::Prohibited))
            }
            _ => false,
        }
    }
}
