//! The state of a connection while its packets are being read.

mod report;

use std::ops::Range;

use super::key::Key;
use super::mapping::{Payload, Placement};
use super::options::{Capable, Join, Options};
use super::ranges::length;
use super::sample::{DataKind, Mark, Sample};
use super::segment::Segment;
use super::stream::Stream;
use super::subflow::LiveSubflow;
use super::{Event, Fallback, Side, Sides, Signal, SubflowKind};
use crate::Time;
use crate::time::Span;

/// Later events are only counted.
const MAX_EVENTS: usize = 4096;

#[derive(Default)]
pub struct LiveConnection {
    pub subflows: Vec<LiveSubflow>,
    pub tokens: Sides<Option<u32>>,
    /// The number of the latest packet, to tell which connections are idle.
    pub last_active: u64,
    keys: Sides<Option<Key>>,
    version: Option<u8>,
    checksums: bool,
    /// The cause, and the end that showed it.
    fallback: Option<(Fallback, Side)>,
    streams: Sides<Stream>,
    dss_seen: bool,
    events: Vec<Event>,
    events_omitted: u64,
}

impl LiveConnection {
    pub fn push(&mut self, subflow: LiveSubflow) -> usize {
        // Most connections have one or two, and a subflow is large.
        self.subflows.reserve_exact(1 + self.subflows.len() / 4);
        self.subflows.push(subflow);
        self.subflows.len() - 1
    }

    pub fn is_closed(&self) -> bool {
        self.subflows.iter().all(|subflow| subflow.is_closed() || subflow.handshake.outcome().failure().is_some())
    }

    /// Whether nothing yet says which connection these subflows are part of.
    pub fn is_unidentified(&self) -> bool {
        !self.dss_seen && !self.start_captured()
    }

    fn start_captured(&self) -> bool {
        self.subflows.first().is_some_and(|first| first.handshake.kind == SubflowKind::MpCapable)
    }

    /// The chance that options from another connection would fit what `sender` sends here as well as these do.
    pub fn coincidence(&self, options: &Options, sender: Side) -> f64 {
        let sent = options.mapping.and_then(|mapping| self.streams[sender].coincidence(mapping.data_sequence));
        let acknowledged = options.data_ack.and_then(|number| self.streams[sender.other()].coincidence(number));
        sent.unwrap_or(1.0) * acknowledged.unwrap_or(1.0)
    }

    /// Takes over the subflows of an unidentified connection. `swap` says that its origin is this one's remote.
    pub fn absorb(&mut self, other: Self, swap: bool) {
        let turn = |side: Side| if swap { side.other() } else { side };
        for side in Side::BOTH {
            self.tokens[turn(side)] = self.tokens[turn(side)].or(other.tokens[side]);
        }
        self.events_omitted += other.events_omitted;
        for event in other.events {
            self.record(Event { subflow: event.subflow + self.subflows.len(), sender: turn(event.sender), ..event });
        }
        for mut subflow in other.subflows {
            if swap {
                subflow.swap_sides();
            }
            self.push(subflow);
        }
    }

    pub fn add(&mut self, index: usize, segment: &Segment, observe: &mut dyn FnMut(Sample)) {
        let side = self.subflows[index].side_of(segment);
        self.follow_handshake(index, side, segment);
        self.follow_signals(index, side, segment);
        let payload = self.subflows[index].senders[side].send(segment);
        if segment.rst {
            return;
        }
        let mut observe = |time, sender, mark| observe(Sample { time, subflow: index, sender, mark });
        if let Some(position) = self.follow_mapping(index, side, segment) {
            observe(segment.time, side, Mark::DataFin(position));
        }
        let mut observe_data = |time, mark| observe(time, side, mark);
        if segment.options.mapping.is_some() || segment.options.capable.is_some() {
            while let Some((held, pieces)) = self.subflows[index].senders[side].mappings.release() {
                self.place(index, side, &held, pieces, segment.time, &mut observe_data);
            }
        }
        if let Some(payload) = payload {
            let sender = &mut self.subflows[index].senders[side];
            if let Some(bytes) = sender.in_flight() {
                observe_data(segment.time, Mark::InFlight(bytes));
            }
            // Plain TCP, and data on a SYN, follow the subflow's own sequence.
            let start = payload.position + sender.mappings.shift;
            let unmapped = (self.fallback.is_some() || segment.syn).then(|| start..start + i64::from(payload.length));
            match sender.mappings.locate(&payload).or(unmapped.map(|range| vec![range])) {
                Some(pieces) => self.place(index, side, &payload, pieces, segment.time, &mut observe_data),
                None => sender.mappings.hold(payload),
            }
        }
        self.follow_acknowledgement(index, side.other(), segment, &mut |mark| {
            observe(segment.time, side.other(), mark)
        });
    }

    fn follow_handshake(&mut self, index: usize, side: Side, segment: &Segment) {
        let (options, subflow) = (&segment.options, &mut self.subflows[index]);
        if segment.syn && !subflow.handshake.began() {
            subflow.opener = if segment.opens() { side } else { side.other() };
            subflow.finished = Sides::default();
        }
        let mut fallback = subflow.handshake.observe(segment, side == subflow.opener);
        subflow.finished[side] |= segment.fin || segment.rst;
        subflow.finished[side.other()] |= segment.rst;

        let sender = &mut subflow.senders[side];
        if options.has_dss() {
            (sender.sent_dss, self.dss_seen) = (true, true);
            // A DSS option shows that this end did not fall back, although its first segments had no options.
            self.fallback.take_if(|&mut shown| shown == (Fallback::OptionsStopped, side));
        }
        if options.mapping.is_some_and(|mapping| mapping.length == 0) {
            fallback = Some(Fallback::InfiniteMapping);
        } else if subflow.handshake.kind == SubflowKind::MpCapable && options.is_plain() {
            let silent = !sender.sent_dss && !segment.syn && !segment.rst;
            fallback = fallback.or(silent.then_some(Fallback::OptionsStopped));
        }
        if !segment.syn && options.capable.is_some() {
            sender.mappings.set_initial_sequence(segment.sequence.wrapping_sub(1));
        }
        if self.subflows.len() == 1 || fallback == Some(Fallback::InfiniteMapping) {
            self.fallback = self.fallback.or(fallback.map(|cause| (cause, side)));
        }
        if let Some(capable) = options.capable {
            self.learn_keys(capable, side);
        }
    }

    fn learn_keys(&mut self, capable: Capable, sender: Side) {
        // The answer to a SYN may lower the version.
        let version = self.version.map_or(capable.version, |offered| offered.min(capable.version));
        let changed = self.version.replace(version) != Some(version);
        self.checksums |= capable.checksums;
        for (side, value) in [(sender, capable.sender_key), (sender.other(), capable.receiver_key)] {
            let known = self.keys[side].map(|key| key.value);
            if let Some(value) = value.or(known).filter(|&value| changed || known != Some(value)) {
                let key = Key::derive(value, version);
                (self.keys[side], self.tokens[side]) = (Some(key), Some(key.token));
                self.streams[side].set_initial_sequence(key.initial_sequence);
            }
        }
    }

    fn follow_signals(&mut self, index: usize, side: Side, segment: &Segment) {
        let event = |signal| Event { time: segment.time, subflow: index, sender: side, signal };
        if let Some(Join::Syn { address_id, backup, .. }) = segment.options.join {
            let repeated =
                self.events.iter().rev().any(|e| e.subflow == index && matches!(e.signal, Signal::Join { .. }));
            if !repeated {
                self.record(event(Signal::Join { address_id, backup }));
            }
        }
        for signal in &segment.options.signals {
            let subflow = &mut self.subflows[index];
            match signal {
                Signal::FastClose {} => Span::extend(&mut subflow.senders[side].traffic.fast_close_times, segment.time),
                Signal::Priority { backup } => subflow.handshake.backup = *backup,
                _ => {}
            }
            self.record(event(signal.clone()));
        }
    }

    fn record(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(event);
        } else {
            self.events_omitted += 1;
        }
    }

    /// Returns the position of a DATA_FIN.
    fn follow_mapping(&mut self, index: usize, side: Side, segment: &Segment) -> Option<i64> {
        let (sender, stream) = (&mut self.subflows[index].senders[side], &mut self.streams[side]);
        let mut add = |subflow_sequence, length: u16, position| {
            if length > 0 {
                let placement = Placement { subflow_sequence, length: length.into(), position };
                sender.mappings.add(placement, segment.sequence, segment.payload_bytes);
            }
        };
        if let Some(length) = segment.options.capable.and_then(|capable| capable.data_length) {
            add(1, length, 1);
        }
        let mapping = segment.options.mapping.filter(|mapping| mapping.length > 0)?;
        let position = stream.locate(mapping.data_sequence);
        let data_length = mapping.length - u16::from(mapping.data_fin);
        add(mapping.subflow_sequence, data_length, position);
        mapping.data_fin.then(|| {
            Span::extend(&mut sender.traffic.data_fin_times, segment.time);
            stream.note_position(position + i64::from(mapping.length));
            position + i64::from(data_length)
        })
    }

    fn place(
        &mut self,
        index: usize,
        side: Side,
        payload: &Payload,
        pieces: Vec<Range<i64>>,
        now: Time,
        observe: &mut dyn FnMut(Time, Mark),
    ) {
        let stream = &mut self.streams[side];
        self.subflows[index].senders[side].placed(payload, pieces.last().cloned().unwrap_or_default());
        let mut new_to_connection = 0;
        for range in pieces {
            let new_bytes = stream.carry(range.clone(), index, now);
            new_to_connection += new_bytes;
            let kind = if payload.retransmitted {
                DataKind::Retransmitted
            } else if new_bytes < length(&range) {
                for (first, bytes) in stream.first_carriers(&range).filter(|&(first, _)| first != index) {
                    self.subflows[first].senders[side].reinjected_elsewhere += bytes;
                }
                DataKind::Reinjected
            } else {
                DataKind::First
            };
            observe(payload.time, Mark::Data { range, kind, new_bytes });
        }
        let repeated = payload.new_bytes.saturating_sub(new_to_connection);
        let traffic = &mut self.subflows[index].senders[side].traffic;
        traffic.unique_bytes -= repeated;
        // A late retransmission of data that another subflow has meanwhile delivered is not itself a reinjection.
        if repeated > 0 && !payload.retransmitted {
            traffic.reinjected_packets += 1;
            traffic.reinjected_bytes += repeated;
        }
    }

    /// Takes what a segment says about the data that `side` sends.
    fn follow_acknowledgement(&mut self, index: usize, side: Side, segment: &Segment, observe: &mut dyn FnMut(Mark)) {
        let (senders, stream) = (&mut self.subflows[index].senders, &mut self.streams[side]);
        let scale = senders[side].window_scale.and(senders[side.other()].window_scale).filter(|_| !segment.syn);
        observe(Mark::Window(u64::from(segment.window) << scale.unwrap_or(0)));
        let sender = &mut senders[side];
        let acknowledged = sender.acknowledge(segment, |data| stream.arrive(data));
        if let Some(bytes) = sender.in_flight() {
            observe(Mark::InFlight(bytes));
        }
        let implied = acknowledged.filter(|_| self.fallback.is_some()).map(|position| position + sender.mappings.shift);
        if let Some(position) = segment.options.data_ack.map(|number| stream.locate(number)).or(implied) {
            stream.acknowledge(position, segment.time);
            observe(Mark::DataAck(position));
        }
    }
}
