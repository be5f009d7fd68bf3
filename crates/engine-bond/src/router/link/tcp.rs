//! A link's TCP connection, which it has only while it needs one.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bond::{Carrier, LinkId, LinkState, Time};
use model::CarrierChoice;
use proxy::socket;
use socket2::Type;

use super::{Link, for_carrier, is_silent, overhead};
use crate::carrier::TcpCarrier;
use crate::reactor::{Key, Reactor};

/// How long a new TCP connection has to bring an answer from the hub.
const TCP_PATIENCE: Duration = Duration::from_secs(6);
pub(super) const FIRST_TCP_RETRY: Duration = Duration::from_secs(1);
const LAST_TCP_RETRY: Duration = Duration::from_secs(10);
/// Wire bytes of a connection attempt in vain, for keeping within an idle budget.
const TCP_ATTEMPT_COST: u64 = 600;

pub(super) struct Tcp {
    carrier: TcpCarrier,
    /// UDP may move on to another of the hub's addresses while this stays connected.
    pub remote: Option<SocketAddr>,
    /// Once it is connected.
    pub id: Option<LinkId>,
    pub state: LinkState,
    opened: Time,
}

impl Link {
    pub(super) fn send_tcp(
        &mut self,
        reactor: &mut Reactor,
        bond: &mut bond::Router,
        id: LinkId,
        packets: &[u8],
        segment: usize,
    ) {
        let Some(tcp) = &mut self.tcp else { return };
        match tcp.carrier.send(packets, segment) {
            Ok(()) if tcp.carrier.is_blocked() => bond.session().set_blocked(id, true),
            Ok(()) => {}
            Err(error) => self.fail_tcp(reactor, bond, error),
        }
    }

    pub fn serve_tcp(&mut self, reactor: &mut Reactor, bond: &mut bond::Router) {
        if let Err(error) = self.try_serve_tcp(reactor, bond) {
            self.fail_tcp(reactor, bond, error);
        }
    }

    fn try_serve_tcp(&mut self, reactor: &mut Reactor, bond: &mut bond::Router) -> io::Result<()> {
        let remote = self.remote();
        let Some(tcp) = &mut self.tcp else { return Ok(()) };
        let now = reactor.tick();
        let id = match tcp.id {
            Some(id) => id,
            None if !tcp.carrier.is_connected()? => return Ok(()),
            None => {
                let added = bond.add_link(now, for_carrier(&self.settings, Carrier::Tcp, remote));
                *tcp.id.insert(added.map_err(io::Error::other)?)
            }
        };
        if tcp.carrier.is_blocked() {
            tcp.carrier.flush()?;
            bond.session().set_blocked(id, tcp.carrier.is_blocked());
        }
        if let Some(packets) = tcp.carrier.receive(&mut reactor.scratch)? {
            for packet in packets {
                self.wire.tcp.down += packet.len() as u64 + u64::from(overhead(Carrier::Tcp, remote));
                let _ = bond.handle_packet(now, id, packet);
            }
            reactor.defer(Key::Carrier(self.slot));
        }
        Ok(())
    }

    /// Opens or closes the TCP connection, according to need.
    pub(super) fn steer_tcp(&mut self, reactor: &mut Reactor, bond: &mut bond::Router) {
        let needed = self.settings.carrier == CarrierChoice::Tcp || (self.may_fall_back() && self.fallback.wants_tcp());
        match &self.tcp {
            Some(_) if !needed || !self.settings.bond.enabled => self.close_tcp(reactor, bond),
            Some(tcp) if is_silent(tcp.state) && reactor.now - tcp.opened >= TCP_PATIENCE => {
                self.fail_tcp(reactor, bond, io::ErrorKind::TimedOut.into());
            }
            None if !needed => (self.tcp_retry_at, self.tcp_retry_after) = (reactor.now, FIRST_TCP_RETRY),
            None if self.settings.bond.enabled && reactor.now >= self.tcp_retry_at => match self.connect(reactor) {
                Ok(carrier) => {
                    self.tcp = Some(Tcp {
                        carrier,
                        remote: self.remote(),
                        id: None,
                        state: LinkState::Joining,
                        opened: reactor.now,
                    })
                }
                Err(error) => self.fail_tcp(reactor, bond, error),
            },
            _ => {}
        }
    }

    fn connect(&mut self, reactor: &mut Reactor) -> io::Result<TcpCarrier> {
        let (socket, remote) = self.socket(Type::STREAM)?;
        socket::start_connect(&socket, remote)?;
        reactor.watch_stream(&socket, Key::Carrier(self.slot))?;
        self.wire.tcp.up += TCP_ATTEMPT_COST / 2;
        TcpCarrier::new(socket.into())
    }

    fn fail_tcp(&mut self, reactor: &mut Reactor, bond: &mut bond::Router, error: io::Error) {
        if self.settings.carrier == CarrierChoice::Tcp {
            self.error = Some(error);
            self.attempt += usize::from(self.tcp.as_ref().is_none_or(|tcp| is_silent(tcp.state)));
        }
        self.close_tcp(reactor, bond);
        // Attempts may use a quarter of an idle budget.
        let affordable =
            self.settings.bond.idle_budget.map_or(0, |budget| 4 * 86_400 * TCP_ATTEMPT_COST / budget.max(1));
        self.tcp_retry_at = reactor.now + self.tcp_retry_after;
        self.tcp_retry_after =
            LAST_TCP_RETRY.max(Duration::from_secs(affordable.min(86_400))).min(self.tcp_retry_after * 2);
        reactor.wake_at(Key::Upkeep, self.tcp_retry_at);
    }

    pub(super) fn close_tcp(&mut self, reactor: &mut Reactor, bond: &mut bond::Router) {
        if let Some(id) = self.tcp.take().and_then(|tcp| tcp.id) {
            bond.remove_link(reactor.now, id);
        }
        self.announce(reactor);
    }
}
