//! One direction of one subflow, as plain TCP sees it.

use std::collections::VecDeque;
use std::ops::Range;

use super::Traffic;
use super::mapping::{Mappings, Payload};
use super::ranges::{Ranges, unwrap};
use super::round_trip::RoundTrip;
use super::segment::Segment;
use crate::Time;
use crate::time::Span;

/// Later segments are not timed until some of these are acknowledged.
const MAX_UNACKNOWLEDGED: usize = 65_536;
/// A gap filled sooner than this was not filled by a retransmission, unless timestamps say so.
const REORDERING_SECONDS: f64 = 0.003;

struct Unacknowledged {
    end: i64,
    time: Time,
    data: Range<i64>,
}

#[derive(Default)]
pub struct Sender {
    pub traffic: Traffic,
    pub mappings: Mappings,
    pub round_trip: RoundTrip,
    pub window_scale: Option<u8>,
    pub sent_dss: bool,
    pub max_in_flight: u64,
    pub reinjected_elsewhere: u64,
    /// The sequence number at position 0.
    pub first_sequence: Option<u32>,
    highest: i64,
    highest_timestamp: Option<u32>,
    acknowledged: Option<i64>,
    seen: Ranges,
    latest_gap: Time,
    unacknowledged: VecDeque<Unacknowledged>,
    /// Acknowledgements up to here may answer either copy of something (Karn's rule).
    ambiguous_until: i64,
}

impl Sender {
    pub fn send(&mut self, segment: &Segment) -> Option<Payload> {
        let traffic = &mut self.traffic;
        traffic.packets += 1;
        traffic.frame_bytes += u64::from(segment.frame_bytes);
        traffic.payload_bytes += u64::from(segment.payload_bytes);
        Span::extend(&mut traffic.packet_times, segment.time);
        if segment.fin || segment.rst {
            Span::extend(&mut traffic.fin_or_rst_times, segment.time);
        }
        if segment.rst {
            return None;
        }
        self.round_trip.sender_sent(segment);
        let position = unwrap(segment.sequence, *self.first_sequence.get_or_insert(segment.sequence), self.highest);
        if segment.syn {
            self.window_scale = segment.options.window_scale;
            self.mappings.set_initial_sequence(segment.sequence);
            self.advance(position..position + 1, segment);
        }
        (segment.payload_bytes > 0).then(|| self.send_payload(segment, position + i64::from(segment.syn)))
    }

    fn send_payload(&mut self, segment: &Segment, position: i64) -> Payload {
        let length = u64::from(segment.payload_bytes);
        let range = position..position + i64::from(segment.payload_bytes);
        let new_bytes = self.seen.insert(range.clone());
        let fills_gap = new_bytes == length && position < self.highest;
        let reordered = fills_gap && self.was_sent_in_order(segment);
        let retransmitted = new_bytes < length || fills_gap && !reordered;
        self.advance(range, segment);

        let traffic = &mut self.traffic;
        traffic.data_packets += 1;
        traffic.unique_bytes += new_bytes;
        traffic.unmapped_bytes += length;
        traffic.reordered_packets += u64::from(reordered);
        if retransmitted {
            traffic.retransmitted_packets += 1;
            traffic.retransmitted_bytes += if fills_gap { length } else { length - new_bytes };
        }
        Span::extend(&mut traffic.data_times, segment.time);
        let sequence = segment.sequence.wrapping_add(segment.syn.into());
        Payload { time: segment.time, sequence, position, length: segment.payload_bytes, new_bytes, retransmitted }
    }

    /// Whether a segment that fills a gap was overtaken, rather than lost before the capture and sent again.
    fn was_sent_in_order(&self, segment: &Segment) -> bool {
        let stamps = segment.options.timestamps.zip(self.highest_timestamp);
        match stamps.map_or(0, |(own, highest)| own.value.wrapping_sub(highest) as i32) {
            0 => segment.time.since(self.latest_gap) < REORDERING_SECONDS,
            age => age < 0,
        }
    }

    fn advance(&mut self, range: Range<i64>, segment: &Segment) {
        if range.start < self.highest {
            self.ambiguous_until = self.highest.max(range.end);
        } else {
            if range.start > self.highest {
                self.latest_gap = segment.time;
            }
            // In a capture of one direction nothing would ever leave the queue.
            let answered = self.acknowledged.is_some() || self.unacknowledged.len() < 16;
            if answered && self.unacknowledged.len() < MAX_UNACKNOWLEDGED {
                self.unacknowledged.push_back(Unacknowledged { end: range.end, time: segment.time, data: 0..0 });
            }
        }
        if range.end > self.highest {
            self.highest = range.end;
            self.highest_timestamp = segment.options.timestamps.map(|timestamps| timestamps.value);
        }
        self.max_in_flight = self.max_in_flight.max(self.in_flight().unwrap_or(0));
    }

    /// Records which of the connection's data the payload holds, for when it is acknowledged.
    pub fn placed(&mut self, payload: &Payload, data: Range<i64>) {
        let end = payload.position + i64::from(payload.length);
        self.traffic.unmapped_bytes -= u64::from(payload.length);
        self.mappings.shift = data.end - end;
        if let Ok(index) = self.unacknowledged.binary_search_by_key(&end, |sent| sent.end) {
            self.unacknowledged[index].data = data;
        }
    }

    /// Takes a segment from the other end, and tells `arrived` of the connection's data that it vouches for.
    /// Returns the position acknowledged.
    pub fn acknowledge(&mut self, segment: &Segment, mut arrived: impl FnMut(Range<i64>)) -> Option<i64> {
        self.round_trip.receiver_sent(segment);
        let first = self.first_sequence?;
        let position = unwrap(segment.ack?, first, self.highest);
        self.acknowledged = self.acknowledged.max(Some(position));
        let mut newest = None;
        while let Some(sent) = self.unacknowledged.pop_front_if(|sent| sent.end <= position) {
            newest = (sent.end > self.ambiguous_until).then_some(sent.time);
            arrived(sent.data);
        }
        if let Some(time) = newest {
            self.round_trip.acknowledged(segment.time.since(time));
        }
        if let Some(edge) = segment.options.selective_ack.map(|edge| unwrap(edge, first, self.highest))
            && let Ok(index) = self.unacknowledged.binary_search_by_key(&edge, |sent| sent.end)
        {
            arrived(self.unacknowledged[index].data.clone());
        }
        Some(position.min(self.highest))
    }

    pub fn in_flight(&self) -> Option<u64> {
        self.acknowledged.map(|acknowledged| (self.highest - acknowledged).max(0) as u64)
    }
}
