//! How far a subflow's handshake got.

use super::options::Join;
use super::segment::Segment;
use super::{Fallback, Handshake, SubflowKind};
use crate::Time;
use crate::time::Span;

#[derive(Default)]
pub struct Progress {
    pub kind: SubflowKind,
    pub backup: bool,
    syn: Option<Time>,
    /// The first and last, if it was repeated.
    syn_ack: Option<Span>,
    ack: Option<Time>,
    /// The answering end has sent something after its SYN-ACK, so it accepted the subflow.
    confirmed: bool,
    failure: Option<Handshake>,
}

impl Progress {
    /// Returns the cause if this segment turns the connection into plain TCP.
    pub fn observe(&mut self, segment: &Segment, from_opener: bool) -> Option<Fallback> {
        let options = &segment.options;
        if self.kind == SubflowKind::Unknown && options.capable.is_some() {
            self.kind = SubflowKind::MpCapable;
        } else if self.kind == SubflowKind::Unknown && options.join.is_some() {
            self.kind = SubflowKind::MpJoin;
        }
        if let Some(Join::Syn { backup, .. } | Join::SynAck { backup }) = options.join {
            self.backup |= backup;
        }
        if segment.rst {
            // An opener that resets after its ACK is closing a subflow that it had.
            if self.began() && !self.confirmed && !(from_opener && self.ack.is_some()) {
                self.failure.get_or_insert(Handshake::Reset);
            }
        } else if segment.syn {
            return self.observe_syn(segment);
        } else if !from_opener {
            self.confirmed |= self.began();
        } else if self.syn_ack.is_some() || options.capable.is_some() || options.join.is_some() {
            self.ack.get_or_insert(segment.time);
        }
        None
    }

    fn observe_syn(&mut self, segment: &Segment) -> Option<Fallback> {
        let plain = segment.options.is_plain();
        if segment.opens() {
            if self.syn_ack.is_none() {
                self.syn = Some(segment.time);
            }
            return (plain && self.kind == SubflowKind::MpCapable).then_some(Fallback::SynRepeatedWithout);
        }
        if self.ack.is_none() {
            Span::extend(&mut self.syn_ack, segment.time);
            // This also clears an earlier reset, which must have been for an older connection on the same ports.
            self.failure = (plain && self.kind == SubflowKind::MpJoin).then_some(Handshake::OptionMissing);
        }
        (plain && self.kind == SubflowKind::MpCapable).then_some(Fallback::AnsweredWithout)
    }

    pub fn began(&self) -> bool {
        self.syn.is_some() || self.syn_ack.is_some() || self.ack.is_some()
    }

    pub fn is_established(&self) -> bool {
        self.ack.is_some() || self.confirmed
    }

    pub fn outcome(&self) -> Handshake {
        match self.failure {
            Some(failure) => failure,
            None if self.is_established() => Handshake::Complete,
            None if self.syn_ack.is_some() => Handshake::Unfinished,
            None if self.syn.is_some() => Handshake::Unanswered,
            None => Handshake::NotCaptured,
        }
    }

    /// The time from the capture to one end and back.
    pub fn half_round_trip(&self, to_opener: bool) -> Option<f64> {
        let syn_ack = self.syn_ack?;
        let seconds = if to_opener { self.ack?.since(syn_ack.last) } else { syn_ack.first.since(self.syn?) };
        (seconds >= 0.0).then_some(seconds)
    }

    pub fn seconds(&self) -> Option<f64> {
        Some(self.half_round_trip(true)? + self.half_round_trip(false)?)
    }
}
