//! Turns a capture's TCP connections into flows: when each began, and the bursts that its server sent.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use capture::mptcp::{Segment, read_segments};

/// A server that is silent for longer than this has ended a burst.
const PAUSE: f64 = 0.5;

#[derive(Clone, Debug, PartialEq)]
pub struct Flow {
    pub start: Duration,
    /// The pause before each burst, and its bytes.
    pub bursts: Vec<(Duration, u64)>,
}

struct Connection {
    /// Its place among the flows.
    flow: usize,
    /// The client's first sequence number, which tells a repeated SYN from a new connection.
    opened_with: u32,
    /// The server's next new byte, and when it sent the last.
    next: Option<u32>,
    last_data: Option<f64>,
}

#[derive(Default)]
struct Replay {
    first: Option<capture::Time>,
    /// By client and server.
    connections: HashMap<(SocketAddr, SocketAddr), Connection>,
    flows: Vec<Flow>,
}

impl Replay {
    fn add(&mut self, segment: &Segment) {
        let time = segment.time.since(*self.first.get_or_insert(segment.time)).max(0.0);
        let key = (segment.source, segment.destination);
        if segment.opens() && self.connections.get(&key).is_none_or(|known| known.opened_with != segment.sequence) {
            let connection =
                Connection { flow: self.flows.len(), opened_with: segment.sequence, next: None, last_data: None };
            self.connections.insert(key, connection);
            self.flows.push(Flow { start: Duration::from_secs_f64(time), bursts: Vec::new() });
        }
        let Some(connection) = self.connections.get_mut(&(segment.destination, segment.source)) else { return };
        let start = segment.sequence.wrapping_add(segment.syn.into());
        let end = start.wrapping_add(segment.payload_bytes);
        // Counting by sequence number leaves out what was resent, and keeps what the capture missed.
        let new = end.wrapping_sub(*connection.next.get_or_insert(start)) as i32;
        if new <= 0 || segment.payload_bytes == 0 {
            return;
        }
        connection.next = Some(end);
        let pause = connection.last_data.replace(time).map_or(0.0, |last| time - last);
        let bursts = &mut self.flows[connection.flow].bursts;
        match bursts.last_mut() {
            Some(burst) if pause <= PAUSE => burst.1 += new as u64,
            _ => bursts.push((Duration::from_secs_f64(pause), new as u64)),
        }
    }
}

pub fn flows(path: &Path) -> Result<Vec<Flow>> {
    let mut replay = Replay::default();
    if let Some(warning) = read_segments(&capture::Input::new(path), |segment| replay.add(segment))? {
        eprintln!("hawser: warning: {warning}");
    }
    let mut flows = replay.flows;
    flows.retain(|flow| !flow.bursts.is_empty());
    ensure!(!flows.is_empty(), "{} holds no TCP connection with its SYN and data from its server", path.display());
    flows.sort_by_key(|flow| flow.start);
    let first = flows[0].start;
    flows.iter_mut().for_each(|flow| flow.start -= first);
    Ok(flows)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A raw IP packet's record, cut off after its headers, between port 40000 and port 80 of one address.
    fn record(milliseconds: u32, from_server: bool, flags: u8, sequence: u32, payload: u16) -> Vec<u8> {
        let head = [milliseconds / 1000, milliseconds % 1000 * 1000, 40, 40 + u32::from(payload)].map(u32::to_le_bytes);
        let ip = [&[0x45, 0][..], &(40 + payload).to_be_bytes(), &[0, 0, 0, 0, 64, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 1]]
            .concat();
        let ports = if from_server { [80, 40_000] } else { [40_000, 80] }.map(u16::to_be_bytes);
        let rest = [0, 0, 0, 0, 0x50, flags, 0, 0, 0, 0, 0, 0];
        [head.as_flattened(), &ip, ports.as_flattened(), &sequence.to_be_bytes(), &rest].concat()
    }

    #[test]
    fn a_connection_becomes_its_bursts_without_what_was_resent() {
        const SYN: u8 = 0x02;
        const ACK: u8 = 0x10;
        let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 40, 101].map(u32::to_le_bytes).concat();
        let records = [
            header,
            record(1000, false, SYN, 7, 0),
            record(1010, true, SYN | ACK, u32::MAX - 500, 0),
            record(1020, false, ACK, 8, 300),
            record(1030, true, ACK, u32::MAX - 499, 1000),
            record(1040, true, ACK, 500, 1000),
            record(1250, true, ACK, 500, 1000),
            record(3040, true, ACK, 1500, 70),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, records.concat()).unwrap();
        let flows = flows(file.path()).unwrap();
        let bursts = flows[0].bursts.iter().map(|(pause, bytes)| (pause.as_secs_f64().round(), *bytes));
        assert_eq!((flows.len(), Vec::from_iter(bursts)), (1, vec![(0.0, 2000), (2.0, 70)]));
    }
}
