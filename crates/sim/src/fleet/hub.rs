//! A hub with its guard, its routers' shares and their NAT mappings.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use bond::address::Address;
use bond::{Event, FlowId, HubConfig, Opening, Path, Received, ResetCode, RouterId, refusal};
use model::{Carrier, Destination, Limits, PublicKey, SecretKey, Time};
use policy::admission::RouterShare;
use policy::guard::Guard;
use policy::nat::{Mappings, Purpose};

use super::uplink::{Socket, Uplink};
use crate::Direction::{Down, Up};

pub struct Hub {
    pub address: SocketAddr,
    pub key: SecretKey,
    /// Every destination to which it has sent a datagram.
    pub reached: BTreeSet<SocketAddr>,
    /// For each router, with each mapping's outside port.
    pub mappings: Vec<Mappings<u16>>,
    routers: Vec<PublicKey>,
    share: RouterShare,
    guard: Guard,
    /// `None` while it is stopped.
    running: Option<(bond::Hub, Vec<RouterId>)>,
    last_port: u16,
}

impl Hub {
    /// A hub that is stopped.
    pub fn new(address: SocketAddr, key: SecretKey, routers: Vec<PublicKey>, share: RouterShare) -> Self {
        let mut guard = Guard::default();
        guard.handle_own_addresses(Time::ZERO, vec![address.ip()]);
        let (reached, mappings, running, last_port) = Default::default();
        Self { address, key, reached, mappings, routers, share, guard, running, last_port }
    }

    pub fn start(&mut self, seed: [u8; 32]) {
        let config = HubConfig { key: self.key.clone(), limits: Limits::default(), fast_aes: true, features: 0, seed };
        let mut hub = bond::Hub::with_entropy(config, crate::entropy(seed));
        let ids = self.routers.iter().map(|&key| hub.add_router(key)).collect();
        self.mappings = self.routers.iter().map(|_| Mappings::default()).collect();
        self.running = Some((hub, ids));
    }

    pub fn stop(&mut self) {
        (self.running, self.mappings) = (None, Vec::new());
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn serve(&mut self, now: Time, router: usize, uplinks: &mut [Uplink], buffer: &mut [u8]) {
        let Some((mut hub, ids)) = self.running.take() else { return };
        for (number, uplink) in uplinks.iter_mut().enumerate() {
            while let Some((socket, mut packet)) = uplink.receive(now, Up, |socket| socket.hub == self.address) {
                let remote = (Ipv4Addr::new(198, 18, router as u8, number as u8), socket.port).into();
                let path = Path { remote, local: None, socket: (number as u64) << 1 | socket.carrier as u64 };
                if let Ok(Received::Reply(length)) = hub.handle_packet(now, path, &mut packet) {
                    uplink.send(now, Down, socket, &packet[..length], length);
                }
            }
        }
        if let Some(session) = hub.session(ids[router]) {
            session.handle_timeout(now);
            while let Some(event) = session.poll_event() {
                let flow = match event {
                    Event::Opened { flow, opening } => {
                        self.open(now, router, flow, &opening).unwrap_or_else(|code| session.reset(flow, code));
                        flow
                    }
                    Event::Readable(flow) => flow,
                    Event::Reset { flow, .. } => {
                        self.mappings[router].remove_flow(flow);
                        continue;
                    }
                    _ => continue,
                };
                while let Some((contact, _, port)) = self.mappings[router].contact(flow)
                    && let Some(length) = session.receive_datagram(flow, buffer)
                {
                    self.reached.insert(contact.remote);
                    let (slot, remote, echo) =
                        (contact.slot, contact.remote, [&port.to_be_bytes(), &buffer[..length]].concat());
                    let answered = self.mappings[router].flow_from(slot, remote).expect("an answer passes the filter");
                    session.send_datagram(now, answered, &echo);
                }
            }
            while let Some(transmit) = session.poll_transmit(now, buffer) {
                let path = transmit.path.expect("a hub's packets have paths");
                let socket = Socket {
                    carrier: Carrier::from_code(path.socket & 1),
                    port: path.remote.port(),
                    hub: self.address,
                };
                uplinks[path.socket as usize >> 1].send(now, Down, socket, &buffer[..transmit.len], transmit.segment);
            }
        }
        self.running = Some((hub, ids));
    }

    fn open(&mut self, now: Time, router: usize, flow: FlowId, opening: &Opening) -> Result<(), ResetCode> {
        let Some(Address::Udp { to: Destination::Address(to), association }) = Address::of(opening) else {
            return Err(refusal::UNSUPPORTED);
        };
        if !self.guard.permits(to.ip()) {
            return Err(refusal::NOT_ALLOWED);
        }
        let (mappings, ports) = (&mut self.mappings[router], &mut self.last_port);
        let in_use = mappings.ports();
        let slot = mappings.map(Purpose::Udp(association), |_| {
            *ports = ports.wrapping_add(1);
            self.share.admit(in_use).map(|()| *ports)
        })?;
        mappings.add_flow(now, flow, slot, to, None);
        Ok(())
    }
}
