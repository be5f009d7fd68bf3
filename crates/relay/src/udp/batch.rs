//! Joins a flow's datagrams of one length into one send, by segmentation offload. HTTP/3 downloads gain most.

use std::net::{SocketAddr, UdpSocket};

use model::TrafficClass;
use proxy::socket::{self, Envelope};

/// The most that the kernel cuts one send into.
const MAX_SEGMENTS: usize = 64;
/// What fits in one UDP send, with room for its headers.
const MAX_BYTES: usize = 65_000;

/// Datagrams that wait to go to one address, back to back.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    segment: usize,
    count: usize,
    class: TrafficClass,
}

impl Batch {
    /// Adds a datagram, after sending those that it cannot join. Returns how many could not be sent.
    pub fn push(&mut self, socket: &UdpSocket, to: SocketAddr, datagram: &[u8], class: TrafficClass) -> u64 {
        let has_room = self.count < MAX_SEGMENTS && self.bytes.len() + datagram.len() <= MAX_BYTES;
        let joins = has_room && (datagram.len(), class) == (self.segment, self.class) && !datagram.is_empty();
        let failed = if joins { 0 } else { self.send(socket, to) };
        self.bytes.extend(datagram);
        (self.segment, self.count, self.class) = (datagram.len(), self.count + 1, class);
        failed
    }

    /// Returns how many could not be sent.
    pub fn send(&mut self, socket: &UdpSocket, to: SocketAddr) -> u64 {
        let envelope = Envelope { remote: to, local: None, class: self.class };
        let joined = || socket::send_from(socket, &self.bytes, &envelope, Some(self.segment as u16));
        // The kernel refuses to cut datagrams that need fragments, and so may a device.
        let singly = if self.count > 1 && joined().is_ok() { 0 } else { self.count };
        let datagrams = (0..singly).map(|index| &self.bytes[index * self.segment..][..self.segment]);
        let failed = datagrams.filter(|datagram| socket::send_from(socket, datagram, &envelope, None).is_err()).count();
        self.bytes.clear();
        self.count = 0;
        failed as u64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn datagrams_keep_their_bounds_and_order() {
        let [sender, receiver] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        receiver.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let (to, mut batch) = (receiver.local_addr().unwrap(), Batch::default());
        let lengths = [0, 0, 1200, 1200, 1200, 7, 1200].into_iter().chain([10; 70]);
        let datagrams: Vec<_> = lengths.enumerate().map(|(index, length)| vec![index as u8; length]).collect();
        let failed: u64 =
            datagrams.iter().map(|datagram| batch.push(&sender, to, datagram, TrafficClass::default())).sum();
        assert_eq!(failed + batch.send(&sender, to), 0);
        let mut buffer = [0; 5000];
        for datagram in datagrams {
            let length = receiver.recv(&mut buffer).unwrap();
            assert_eq!(buffer[..length], datagram);
        }
    }
}
