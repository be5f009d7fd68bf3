//! Takes pings from the TUN into the bond, and turns away the IP protocols that no flow can carry.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bond::Session;
use model::Protocol;
use proxy::packet::{Packet, Reader, Unreachable};
use proxy::tun::Tun;

use super::datagrams::Via;
use super::flows::Flows;
use crate::reactor::{Key, Reactor};
use crate::usage::Facts;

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

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;
    use std::time::Duration;

    use crate::start_router;
    use model::engine::{Engine, HubTarget, RouterSettings, RouterSetup};

    /// An IPv4 packet of GRE, from 192.168.1.2 to 192.0.2.1.
    const GRE: [u8; 24] = [0x45, 0, 0, 24, 0, 0, 0, 0, 64, 47, 0xf7, 0x0b, 192, 168, 1, 2, 192, 0, 2, 1, 0, 0, 8, 0];

    #[test]
    fn a_new_device_takes_the_place_of_the_old() {
        let key = bond::SecretKey([7; 32]);
        let settings = |tun: Option<UnixDatagram>| RouterSettings {
            hub: HubTarget { key: key.public(), gate: key.gate(), addresses: Vec::new() },
            links: Vec::new(),
            rules: Vec::new(),
            forwards: Vec::new(),
            proxy: None,
            tun: tun.map(|tun| std::sync::Arc::new(tun.into())),
            options: bond::Options::default(),
        };
        let setup = RouterSetup { key: key.clone(), limits: Default::default(), intercept: None, pin_to_core: None };
        let engine = start_router(setup, settings(None), Box::new(drop)).unwrap();
        for _ in 0..2 {
            let (kernel, device) = UnixDatagram::pair().unwrap();
            device.set_nonblocking(true).unwrap();
            kernel.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            kernel.send(&GRE).unwrap();
            engine.apply(settings(Some(device))).unwrap();
            let mut answer = [0; 200];
            let length = kernel.recv(&mut answer).unwrap();
            assert!(answer[..length].ends_with(&GRE), "the ICMP error quotes the packet");
        }
    }
}
