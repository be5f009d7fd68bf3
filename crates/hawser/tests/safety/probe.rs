//! Sends one packet of the model through a real network, and finds out from which address it arrives.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use testkit::{Conversation, Namespace, ask};

use crate::model::{Packet, Protocol};

/// What a TCP probe echoes: enough to stand out from the links' own chatter.
pub const LOAD: usize = 100_000;

pub fn seen_as(from: &Namespace, to: &Namespace, packet: &Packet, patience: Duration) -> io::Result<IpAddr> {
    let address = SocketAddr::new(packet.to.address(packet.ipv6), packet.port);
    let domain = Domain::for_address(address);
    let icmp = if packet.ipv6 { socket2::Protocol::ICMPV6 } else { socket2::Protocol::ICMPV4 };
    let (kind, protocol) = match packet.protocol {
        Protocol::Tcp => (Type::STREAM, None),
        Protocol::Udp => (Type::DGRAM, None),
        Protocol::Icmp => (Type::DGRAM, Some(icmp)),
    };
    let mut socket = from.run(|| Socket::new(domain, kind, protocol))??;
    let class = u32::from(packet.dscp) << 2;
    if packet.ipv6 { socket.set_tclass_v6(class) } else { socket.set_tos_v4(class) }?;
    socket.set_read_timeout(Some(patience))?;
    socket.connect_timeout(&address.into(), patience)?;
    match packet.protocol {
        Protocol::Tcp => {
            socket.peek(&mut [std::mem::MaybeUninit::uninit()])?;
            let conversation = Conversation::greeted(socket.into())?;
            conversation.echo(LOAD).map(|()| conversation.seen_as.ip())
        }
        Protocol::Udp => ask(&socket.into()),
        Protocol::Icmp => {
            let watcher = UdpSocket::from(to.run(|| Socket::new(domain, Type::RAW, Some(icmp)))??);
            let (request, text) = (if packet.ipv6 { 128 } else { 8 }, b"who am I?");
            socket.send(&[&[request, 0, 0, 0, 0, 0, 0, 1][..], text].concat())?;
            let _reply = socket.read(&mut [0; 64])?;
            watcher.set_read_timeout(Some(patience))?;
            loop {
                let mut seen = [0; 1500];
                let (length, source) = watcher.recv_from(&mut seen)?;
                if seen[..length].ends_with(text) {
                    return Ok(source.ip());
                }
            }
        }
    }
}
