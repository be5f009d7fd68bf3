//! Takes pings from the TUN into the bond, and turns away the IP protocols that no flow can carry.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bond::Session;
use proxy::Protocol;
use proxy::packet::{Packet, Reader, Unreachable};
use proxy::tun::Tun;

use super::datagrams::Via;
use super::flows::Flows;
use crate::engine::reactor::{Key, Reactor};
use crate::engine::usage::Facts;

pub fn set_device(reactor: &mut Reactor, tun: &mut Tun, device: Option<Arc<OwnedFd>>) {
    if let Some(old) = std::mem::replace(&mut tun.device, device) {
        reactor.unwatch(&old);
    }
    if let Some(Err(error)) = tun.device.as_ref().map(|device| reactor.watch(device, Key::Tun)) {
        tracing::warn!("pings will not be carried: cannot watch the TUN device: {error}");
    }
}

pub fn receive(reactor: &mut Reactor, session: &mut Session, flows: &mut Flows, reader: &mut Reader) {
    reactor.drain(Key::Tun, |reactor, buffer| {
        let length = flows.datagrams.tun.read(buffer)?;
        match reader.read(&buffer[..length]) {
            Packet::Ping(ping) => {
                let (inside, outside) =
                    (SocketAddr::new(ping.source, ping.identifier), SocketAddr::new(ping.destination, 0));
                let facts = Facts { dscp: Some(ping.dscp), ..Facts::new(Protocol::Icmp, Some(inside), outside.into()) };
                flows.send(reactor, session, facts, Via::Tun, ping.body);
            }
            Packet::Unsupported => {
                flows.datagrams.tun.refuse(&buffer[..length], Unreachable::Protocol);
            }
            Packet::Ignored => {}
        }
        Ok(())
    });
}
