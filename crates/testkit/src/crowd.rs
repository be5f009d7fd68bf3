//! What one device can do to the others, and checks that either engine withstands it.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};

use netns::Namespace;

use crate::{Conversation, ECHO_PORT, HUB_V4, ORIGIN_V4, Site, ask, datagram_socket, wait_for, wait_until};

/// The bytes in the buffers of a namespace's TCP and MPTCP sockets. An MPTCP socket's unsent data is its own, and what
/// it has sent is counted again for its subflows.
pub fn socket_memory(namespace: &Namespace) -> u64 {
    let table = namespace.sh("ss -HtMmn").unwrap();
    let fields = table.split("skmem:(").skip(1).flat_map(|rest| rest.split([',', ')']).take(6));
    fields.filter_map(|field| field.strip_prefix(['r', 'w'])?.parse::<u64>().ok()).sum()
}

impl Site {
    /// A guest opens `count` flows of each kind, more than there is room for. The LAN host keeps its own, and opens more.
    pub fn assert_a_greedy_guest_displaces_nobody(&self, count: usize) {
        let guest = self.add_host("guest0", "192.168.51", "fd00:51", 2);
        let (old, call) = (self.converse(), datagram_socket(&self.lan, ORIGIN_V4).unwrap());
        wait_for("a datagram", || ask(&call));
        wait_for("the guest's way through the hub", || match crate::tcp_seen_as(&guest, ORIGIN_V4) {
            Ok(HUB_V4) => Ok(()),
            other => Err(other),
        });
        let _silent = self.origin.run(|| UdpSocket::bind((ORIGIN_V4, 9))).unwrap().unwrap();
        let scan = |_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).inspect(|it| _ = it.send_to(b"?", (ORIGIN_V4, 9)));
        let _scans = guest.run(|| Vec::from_iter((0..count).map(scan))).unwrap();
        let held = Vec::from_iter((0..count).filter_map(|_| Conversation::open(&guest, (ORIGIN_V4, ECHO_PORT)).ok()));
        assert!(held.last().is_some_and(|last| last.echo(1).is_err()) || held.len() < count, "no limit was reached");

        let new = Vec::from_iter((0..3).map(|_| Conversation::open(&self.lan, (ORIGIN_V4, ECHO_PORT)).unwrap()));
        assert_eq!(crate::udp_seen_as(&self.lan, ORIGIN_V4).unwrap(), HUB_V4);
        assert_eq!(ask(&call).unwrap(), HUB_V4);
        new.iter().chain([&old]).for_each(|conversation| conversation.echo(1000).unwrap());
    }

    /// Uploads to a server that does not read leave at most `most` bytes in the router's sockets, and lose nothing.
    pub fn assert_stalled_uploads_fit(&self, count: usize, most: u64) {
        let listener = self.origin.run(|| TcpListener::bind((ORIGIN_V4, 0))).unwrap().unwrap();
        let connect = |_| {
            let client = self.lan.run(|| TcpStream::connect(listener.local_addr().unwrap())).unwrap().unwrap();
            client.set_nonblocking(true).unwrap();
            (client, listener.accept().unwrap().0, 0)
        };
        let (mut uploads, mut blocked_rounds) = (Vec::from_iter((0..count).map(connect)), 0);
        wait_until("every upload to stall", || {
            blocked_rounds += 1;
            for (client, _, sent) in &mut uploads {
                match client.write(&[7; 1 << 18]) {
                    Ok(bytes) => (*sent, blocked_rounds) = (*sent + bytes, 0),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
                }
            }
            blocked_rounds >= 5
        });
        let held = socket_memory(&self.router);
        assert!((1..most).contains(&held), "the router's sockets hold {held} bytes");
        self.converse().echo(1 << 20).unwrap();
        let (_, server, sent) = uploads.last_mut().unwrap();
        server.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        server.read_exact(&mut vec![0; *sent]).unwrap();
    }
}
