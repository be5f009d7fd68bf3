//! The state of a subflow while its packets are being read.

use std::net::SocketAddr;

use super::handshake::Progress;
use super::segment::Segment;
use super::sender::Sender;
use super::{Side, Sides};

pub struct LiveSubflow {
    /// Counts subflows through the whole capture.
    pub id: usize,
    pub addresses: Sides<SocketAddr>,
    pub opener: Side,
    pub handshake: Progress,
    pub senders: Sides<Sender>,
    pub finished: Sides<bool>,
}

impl LiveSubflow {
    pub fn new(id: usize, addresses: Sides<SocketAddr>, opener: Side) -> Self {
        Self {
            id,
            addresses,
            opener,
            handshake: Progress::default(),
            senders: Sides::default(),
            finished: Sides::default(),
        }
    }

    pub fn side_of(&self, segment: &Segment) -> Side {
        if segment.source == self.addresses.origin { Side::Origin } else { Side::Remote }
    }

    /// Whether a segment between the same ports belongs to a new TCP connection.
    pub fn is_replaced_by(&self, segment: &Segment) -> bool {
        if !segment.syn {
            return false;
        }
        let established = self.handshake.is_established();
        match self.senders[self.side_of(segment)].first_sequence {
            Some(first) if first != segment.sequence => segment.opens() || established || !self.handshake.began(),
            Some(_) => segment.opens() && established && self.is_closed(),
            None => segment.opens() && self.is_closed(),
        }
    }

    pub fn swap_sides(&mut self) {
        self.addresses.swap();
        self.senders.swap();
        self.finished.swap();
        self.opener = self.opener.other();
    }

    pub fn is_closed(&self) -> bool {
        self.finished.origin && self.finished.remote
    }
}
