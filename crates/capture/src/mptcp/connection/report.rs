//! Summing a connection up, once its last packet has been read.

use std::net::SocketAddr;

use super::LiveConnection;
use crate::Time;
use crate::mptcp::{Connection, Direction, Outline, Side, Sides, Subflow, SubflowDirection, Traffic};
use crate::time::Span;

impl LiveConnection {
    /// The connection's number is left at 0, as it is known only at the end of the capture.
    pub fn report(mut self) -> Connection {
        let totals = Sides::from_fn(|side| {
            self.subflows.iter().fold(Traffic::default(), |sum, subflow| sum.plus(&subflow.senders[side].traffic))
        });
        let goodput = |side: Side, traffic: &Traffic| {
            let data = totals[side].data_times?;
            let seconds = data.last.max(self.streams[side].latest_delivery.unwrap_or_default()).since(data.first);
            (seconds > 0.0).then(|| traffic.unique_bytes as f64 * 8.0 / seconds)
        };
        let subflows = self.subflows.iter().enumerate().map(|(number, subflow)| Subflow {
            outline: outline(number, subflow.addresses, Sides::from_fn(|side| &subflow.senders[side].traffic)),
            kind: subflow.handshake.kind,
            handshake: subflow.handshake.outcome(),
            handshake_seconds: subflow.handshake.seconds(),
            backup: subflow.handshake.backup,
            sent_by: Sides::from_fn(|side| {
                let (sender, all_bytes) = (&subflow.senders[side], totals[side].payload_bytes);
                SubflowDirection {
                    traffic: sender.traffic.clone(),
                    share: (all_bytes > 0).then(|| sender.traffic.payload_bytes as f64 / all_bytes as f64),
                    goodput_bits_per_second: goodput(side, &sender.traffic),
                    round_trip: sender.round_trip.summary(subflow.handshake.half_round_trip(side == subflow.opener)),
                    reinjected_elsewhere_bytes: sender.reinjected_elsewhere,
                    waiting_seconds: self.streams[side].waiting().for_subflow(number),
                    max_in_flight_bytes: sender.max_in_flight,
                }
            }),
        });
        self.events.sort_by_key(|event| event.time);
        Connection {
            outline: outline(0, self.subflows[0].addresses, Sides::from_fn(|side| &totals[side])),
            version: self.version,
            start_captured: self.start_captured(),
            fallback: self.fallback.map(|(cause, _)| cause),
            checksums: self.checksums,
            dss_seen: self.dss_seen,
            keys: Sides::from_fn(|side| self.keys[side].map(|key| key.value)),
            tokens: self.tokens,
            sent_by: Sides::from_fn(|side| {
                let stream = &self.streams[side];
                let (initial_sequence, final_sequence) = stream.sequence_numbers().unzip();
                Direction {
                    traffic: totals[side].clone(),
                    initial_sequence,
                    final_sequence,
                    goodput_bits_per_second: goodput(side, &totals[side]),
                    waiting_seconds: stream.waiting().total(),
                    longest_wait_seconds: stream.waiting().longest,
                }
            }),
            subflows: subflows.collect(),
            events: self.events,
            events_omitted: self.events_omitted,
        }
    }
}

fn outline(number: usize, addresses: Sides<SocketAddr>, traffic: Sides<&Traffic>) -> Outline {
    let both = traffic.origin.clone().plus(traffic.remote);
    let times = both.packet_times.unwrap_or(Span::at(Time::default()));
    Outline {
        number,
        origin: addresses.origin,
        remote: addresses.remote,
        first_time: times.first,
        last_time: times.last,
        duration_seconds: times.seconds(),
        packets: both.packets,
        frame_bytes: both.frame_bytes,
        payload_bytes: both.payload_bytes,
    }
}
