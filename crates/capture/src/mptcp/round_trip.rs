//! The round trip of one direction of a subflow.
//!
//! Timing data against its acknowledgement covers the path from the capture to the receiver and back, which is
//! nothing in a capture made at the receiver. There, the time from an acknowledgement to the data that echoes its
//! TCP timestamp covers the path instead. Both halves are measured; the samples of the longer are reported, each with
//! the least of the shorter added.

use std::collections::VecDeque;

use super::segment::Segment;
use crate::{Summary, Time};

const MAX_AWAITED_ECHOES: usize = 64;
/// Without a handshake to go by, fewer echoes than this may only measure the application's pauses.
const ECHOES_TO_TRUST: u64 = 20;

#[derive(Default)]
pub struct RoundTrip {
    by_ack: Option<Summary>,
    by_echo: Option<Summary>,
    /// The receiver's timestamps, each with the time it first passed.
    awaited: VecDeque<(u32, Time)>,
    latest_timestamp: Option<u32>,
    handshake_awaited: bool,
    handshake_timed: bool,
    latest_send: Option<Time>,
}

impl RoundTrip {
    pub fn acknowledged(&mut self, seconds: f64) {
        if seconds >= 0.0 {
            Summary::add(&mut self.by_ack, seconds);
        }
    }

    pub fn receiver_sent(&mut self, segment: &Segment) {
        let Some(timestamps) = segment.options.timestamps else { return };
        let is_new = self.latest_timestamp.replace(timestamps.value) != Some(timestamps.value);
        if is_new && self.awaited.len() < MAX_AWAITED_ECHOES {
            self.awaited.push_back((timestamps.value, segment.time));
            self.handshake_awaited |= segment.syn;
        }
    }

    pub fn sender_sent(&mut self, segment: &Segment) {
        let Some(timestamps) = segment.options.timestamps.filter(|_| segment.ack.is_some()) else { return };
        let pause = self.latest_send.replace(segment.time).map_or(0.0, |before| segment.time.since(before));
        while let Some((value, time)) =
            self.awaited.pop_front_if(|(value, _)| timestamps.echo.wrapping_sub(*value) as i32 >= 0)
        {
            // A sender that fell idle did not answer at once.
            let prompt =
                segment.payload_bytes > 0 && self.by_echo.is_none_or(|so_far| pause <= 2.0 * so_far.mean_seconds);
            if value == timestamps.echo && time <= segment.time && (prompt || self.handshake_awaited) {
                Summary::add(&mut self.by_echo, segment.time.since(time));
                self.handshake_timed |= std::mem::take(&mut self.handshake_awaited);
            }
        }
    }

    /// `handshake_half` is the time from the capture to the sender and back, as the handshake showed it.
    pub fn summary(&self, handshake_half: Option<f64>) -> Option<Summary> {
        let by_echo = self.by_echo.filter(|echo| self.handshake_timed || echo.samples >= ECHOES_TO_TRUST);
        let least = |summary: Option<Summary>| summary.map(|summary| summary.min_seconds);
        let (longer, shorter) = if least(by_echo) > least(self.by_ack) {
            (by_echo?, least(self.by_ack))
        } else {
            (self.by_ack?, least(by_echo).or(handshake_half))
        };
        Some(longer.delayed(shorter.unwrap_or(0.0)))
    }
}
