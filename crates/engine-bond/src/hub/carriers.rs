//! The hub's sockets that face the routers: UDP, and TCP on the same port.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use bond::{LinkId, Path, Received, RouterId, Time};
use proxy::socket;
use relay::{Key, Owner, Reactor};
use slab::Slab;

use super::sessions::Sessions;
use crate::carrier::{TcpCarrier, UdpCarrier};
use crate::error::Error;

/// Connections that have shown no authentic packet. A new one displaces the oldest.
const MAX_STRANGERS: usize = 256;
const STRANGER_LIFE: Duration = Duration::from_secs(15);
/// What a stranger may send in all: many handshakes' worth.
const STRANGER_BYTES: usize = 64 << 10;
/// A [`Path::socket`] below this is the UDP socket. Above, it is a connection's serial number and slot.
const FIRST_CONNECTION: u64 = 1 << 24;

pub struct Carriers {
    pub udp: UdpCarrier,
    listener: TcpListener,
    connections: Slab<Connection>,
    /// Slots, oldest first.
    strangers: VecDeque<usize>,
    accepted: u64,
}

struct Connection {
    carrier: TcpCarrier,
    path: Path,
    trust: Trust,
    /// The link that has been told to wait for this socket.
    blocked: Option<LinkId>,
    failed: bool,
}

enum Trust {
    Stranger { until: Time, bytes_left: usize },
    Router(Owner),
}

impl Carriers {
    pub fn new(reactor: &mut Reactor, address: SocketAddr) -> Result<Self, Error> {
        let udp = socket::bind_udp(address).and_then(UdpCarrier::new).map_err(Error::listen("UDP links", address))?;
        let listener = socket::listen_tcp(address).map_err(Error::listen("TCP links", address))?;
        reactor.watch(&udp, Key::Link(0))?;
        reactor.watch(&listener, Key::CarrierListener)?;
        Ok(Self { udp, listener, connections: Slab::new(), strangers: VecDeque::new(), accepted: 0 })
    }

    fn connection(&mut self, path: Path) -> Option<(usize, &mut Connection)> {
        let slot = (path.socket % FIRST_CONNECTION) as usize;
        Some((slot, self.connections.get_mut(slot).filter(|connection| connection.path.socket == path.socket)?))
    }

    /// Sends from the address at which the hub was reached. To the protocol, a failure is a loss.
    pub fn send(&mut self, reactor: &mut Reactor, path: Path, packets: &[u8], segment: usize) {
        if path.socket < FIRST_CONNECTION {
            let _ = self.udp.send(reactor.now, packets, segment, path.local, path.remote);
        } else if let Some((slot, connection)) = self.connection(path)
            && connection.carrier.send(packets, segment).is_err()
        {
            connection.failed = true;
            reactor.defer(Key::Carrier(slot));
        }
    }

    /// Whether `path` is a connection that is full. If so, `link` is unblocked when it has room again.
    pub fn holds_back(&mut self, path: Path, link: LinkId) -> bool {
        let full = self.connection(path).filter(|(_, connection)| connection.carrier.is_blocked());
        full.map(|(_, connection)| connection.blocked = Some(link)).is_some()
    }

    pub fn accept(&mut self, reactor: &mut Reactor) {
        for (socket, remote) in reactor.accept(&self.listener, Key::CarrierListener) {
            if self.strangers.len() >= MAX_STRANGERS {
                self.close(self.strangers[0]);
            }
            let slot = self.connections.vacant_key();
            let local = socket.local_addr().ok().map(|local| local.ip());
            let Ok(carrier) = reactor.watch_stream(&socket, Key::Stranger(slot)).and_then(|()| TcpCarrier::new(socket))
            else {
                continue;
            };
            self.accepted += 1;
            let path = Path { remote, local, socket: self.accepted * FIRST_CONNECTION + slot as u64 };
            let trust = Trust::Stranger { until: reactor.now + STRANGER_LIFE, bytes_left: STRANGER_BYTES };
            self.connections.insert(Connection { carrier, path, trust, blocked: None, failed: false });
            self.strangers.push_back(slot);
        }
    }

    pub fn serve(&mut self, reactor: &mut Reactor, sessions: &mut Sessions, slot: usize) {
        let Some(connection) = self.connections.get_mut(slot) else { return };
        let was_stranger = matches!(connection.trust, Trust::Stranger { .. });
        let outcome = connection.serve(reactor, sessions, slot);
        if let Trust::Router(owner) = connection.trust {
            if let Some(link) = connection.blocked.take_if(|_| outcome.is_err() || !connection.carrier.is_blocked()) {
                sessions.with(reactor, owner, |_, context| context.session.set_blocked(link, false));
            }
            if was_stranger {
                self.strangers.retain(|&stranger| stranger != slot);
                self.limit_connections_of(owner);
            }
        }
        if outcome.is_err() {
            self.close(slot);
        }
    }

    /// A router has no use for more connections than links; its oldest goes.
    fn limit_connections_of(&mut self, owner: Owner) {
        let its_own = || self.connections.iter().filter(|(_, connection)| connection.belongs_to(owner));
        if its_own().count() > bond::MAX_LINKS
            && let Some((oldest, _)) = its_own().min_by_key(|(_, connection)| connection.path.socket)
        {
            self.close(oldest);
        }
    }

    pub fn close_all_of(&mut self, owner: Owner) {
        self.connections.retain(|_, connection| !connection.belongs_to(owner));
    }

    fn close(&mut self, slot: usize) {
        self.connections.try_remove(slot);
        self.strangers.retain(|&stranger| stranger != slot);
    }
}

impl Connection {
    fn belongs_to(&self, router: Owner) -> bool {
        matches!(self.trust, Trust::Router(owner) if owner == router)
    }

    /// Reads once. An error ends the connection.
    fn serve(&mut self, reactor: &mut Reactor, sessions: &mut Sessions, slot: usize) -> io::Result<()> {
        let now = reactor.tick();
        match self.trust {
            _ if self.failed => return Err(io::ErrorKind::BrokenPipe.into()),
            Trust::Stranger { until, .. } if now >= until => return Err(io::ErrorKind::TimedOut.into()),
            Trust::Stranger { until, .. } => reactor.wake_around(Key::Stranger(slot), until),
            Trust::Router(_) => {}
        }
        self.carrier.flush()?;
        // Not the reactor's scratch buffer, which the flows that these packets open will need.
        let mut buffer = [0; 64 << 10];
        let Some(packets) = self.carrier.receive(&mut buffer)? else { return Ok(()) };
        for packet in packets {
            if let Trust::Stranger { bytes_left, .. } = &mut self.trust {
                // Tiny packets are charged for the work that they cause.
                *bytes_left = bytes_left.checked_sub(packet.len().max(64)).ok_or(io::ErrorKind::InvalidData)?;
            }
            match (sessions.receive(reactor, now, self.path, packet), &self.trust) {
                (Some(Received::Reply(length)), _) => self.carrier.send(&packet[..length], length)?,
                (Some(Received::Session(RouterId(owner))), Trust::Stranger { .. }) => {
                    self.trust = Trust::Router(owner);
                    reactor.watch_stream(&self.carrier, Key::Carrier(slot))?;
                }
                _ => {}
            }
        }
        reactor.defer(match self.trust {
            Trust::Stranger { .. } => Key::Stranger(slot),
            Trust::Router(_) => Key::Carrier(slot),
        });
        Ok(())
    }
}
