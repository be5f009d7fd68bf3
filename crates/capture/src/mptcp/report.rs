//! What the analysis says of a connection. Field names are those of the JSON.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize, Serializer};

use super::{Side, Sides, Signal};
use crate::time::Span;
use crate::{Summary, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    pub outline: Outline,
    pub version: Option<u8>,
    pub start_captured: bool,
    pub fallback: Option<Fallback>,
    pub checksums: bool,
    pub dss_seen: bool,
    pub keys: Sides<Option<u64>>,
    pub tokens: Sides<Option<u32>>,
    pub sent_by: Sides<Direction>,
    pub subflows: Vec<Subflow>,
    pub events: Vec<Event>,
    pub events_omitted: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subflow {
    pub outline: Outline,
    pub kind: SubflowKind,
    pub handshake: Handshake,
    /// From the SYN to the ACK that completes the handshake: a whole round trip wherever the capture was made.
    pub handshake_seconds: Option<f64>,
    pub backup: bool,
    pub sent_by: Sides<SubflowDirection>,
}

/// What connections and subflows have in common. A connection's addresses are those of its first subflow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub number: usize,
    pub origin: SocketAddr,
    pub remote: SocketAddr,
    pub first_time: Time,
    pub last_time: Time,
    pub duration_seconds: f64,
    pub packets: u64,
    pub frame_bytes: u64,
    pub payload_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum SubflowKind {
    #[strum(to_string = "MP_CAPABLE")]
    MpCapable,
    #[strum(to_string = "MP_JOIN")]
    MpJoin,
    #[default]
    #[strum(to_string = "unknown")]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handshake {
    Complete,
    NotCaptured,
    Unanswered,
    Unfinished,
    Reset,
    /// A join was answered as plain TCP.
    OptionMissing,
}

impl Handshake {
    pub fn failure(self) -> Option<&'static str> {
        match self {
            Self::Complete | Self::NotCaptured => None,
            Self::Unanswered => Some("its SYN was never answered"),
            Self::Unfinished => Some("its SYN-ACK was never acknowledged"),
            Self::Reset => Some("it was reset during the handshake"),
            Self::OptionMissing => Some("its SYN-ACK had no MP_JOIN"),
        }
    }
}

/// Why a connection became plain TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Fallback {
    #[strum(to_string = "the SYN was repeated without MP_CAPABLE")]
    SynRepeatedWithout,
    #[strum(to_string = "the SYN-ACK had no MP_CAPABLE")]
    AnsweredWithout,
    #[strum(to_string = "MPTCP options stopped after the SYN-ACK")]
    OptionsStopped,
    #[strum(to_string = "an infinite mapping was sent")]
    InfiniteMapping,
}

/// What one end sent, on one subflow or on all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub packets: u64,
    pub data_packets: u64,
    pub frame_bytes: u64,
    /// Repeats included.
    pub payload_bytes: u64,
    /// Each byte of the connection's data once, credited to the subflow on which it was first seen.
    pub unique_bytes: u64,
    /// Payload for which no mapping was captured.
    pub unmapped_bytes: u64,
    pub retransmitted_packets: u64,
    pub retransmitted_bytes: u64,
    pub reordered_packets: u64,
    pub reinjected_packets: u64,
    pub reinjected_bytes: u64,
    pub packet_times: Option<Span>,
    pub data_times: Option<Span>,
    pub data_fin_times: Option<Span>,
    pub fast_close_times: Option<Span>,
    pub fin_or_rst_times: Option<Span>,
}

impl Traffic {
    pub(crate) fn plus(self, other: &Self) -> Self {
        let union = |a: Option<Span>, b: Option<Span>| a.into_iter().chain(b).reduce(Span::union);
        Self {
            packets: self.packets + other.packets,
            data_packets: self.data_packets + other.data_packets,
            frame_bytes: self.frame_bytes + other.frame_bytes,
            payload_bytes: self.payload_bytes + other.payload_bytes,
            unique_bytes: self.unique_bytes + other.unique_bytes,
            unmapped_bytes: self.unmapped_bytes + other.unmapped_bytes,
            retransmitted_packets: self.retransmitted_packets + other.retransmitted_packets,
            retransmitted_bytes: self.retransmitted_bytes + other.retransmitted_bytes,
            reordered_packets: self.reordered_packets + other.reordered_packets,
            reinjected_packets: self.reinjected_packets + other.reinjected_packets,
            reinjected_bytes: self.reinjected_bytes + other.reinjected_bytes,
            packet_times: union(self.packet_times, other.packet_times),
            data_times: union(self.data_times, other.data_times),
            data_fin_times: union(self.data_fin_times, other.data_fin_times),
            fast_close_times: union(self.fast_close_times, other.fast_close_times),
            fin_or_rst_times: union(self.fin_or_rst_times, other.fin_or_rst_times),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Direction {
    pub traffic: Traffic,
    #[serde(serialize_with = "string_in_json")]
    pub initial_sequence: Option<u64>,
    /// One past the last byte or DATA_FIN.
    #[serde(serialize_with = "string_in_json")]
    pub final_sequence: Option<u64>,
    pub goodput_bits_per_second: Option<f64>,
    /// How long the receiver held data that it could not deliver, for want of earlier data.
    pub waiting_seconds: f64,
    pub longest_wait_seconds: f64,
}

/// Most readers of JSON would round a 64-bit number.
fn string_in_json<S: Serializer>(number: &Option<u64>, out: S) -> Result<S::Ok, S::Error> {
    if out.is_human_readable() { number.map(|number| number.to_string()).serialize(out) } else { number.serialize(out) }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubflowDirection {
    pub traffic: Traffic,
    /// Of the payload bytes that this end sent on all subflows.
    pub share: Option<f64>,
    /// Over the whole connection's transfer, so that the subflows add up to it.
    pub goodput_bits_per_second: Option<f64>,
    pub round_trip: Option<Summary>,
    /// Seen here first, and later on another subflow.
    pub reinjected_elsewhere_bytes: u64,
    /// The part of the connection's waiting that was for this subflow's data.
    pub waiting_seconds: f64,
    pub max_in_flight_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Time,
    pub subflow: usize,
    pub sender: Side,
    pub signal: Signal,
}

impl Connection {
    /// What a reader should know before trusting the figures.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.start_captured {
            notes.push("start not captured".to_owned());
        }
        notes.extend(self.fallback.map(|cause| format!("fell back to TCP: {cause}")));
        for subflow in &self.subflows {
            notes.extend(subflow.handshake.failure().map(|cause| match subflow.kind {
                SubflowKind::MpJoin => format!("join failed on subflow {}: {cause}", subflow.outline.number),
                _ => format!("never established: {cause}"),
            }));
        }
        notes
    }

    pub fn failed_joins(&self) -> usize {
        let failed = |subflow: &&Subflow| subflow.kind == SubflowKind::MpJoin && subflow.handshake.failure().is_some();
        self.subflows.iter().filter(failed).count()
    }
}
