//! The hub's TCP connections: an MPTCP connection from a router, and a plain one to where that names.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use model::engine::FlowSnapshot;
use proxy::socket::unless_blocked;

use super::Gate;
use crate::engine::identity::RouterId;
use crate::engine::relay::{self, Leg, Peer, Progress, Relay};
use crate::engine::wire::{CONNECTED, CONNECTED_BY_MPTCP, Opening};
use crate::engine::{Reactor, Source};
use crate::kernel::extra_subflows;

/// How long a router may take to say where a connection leads.
const OPENING_PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Stream {
    pub router: RouterId,
    /// Absent only while it moves from one state to the next.
    state: Option<State>,
}

enum State {
    Reading { inner: Leg, opening: Vec<u8>, since: Instant },
    Connecting { inner: Leg, outer: Leg, destination: SocketAddr },
    Open { relay: Box<Relay>, destination: SocketAddr },
}

impl Stream {
    pub fn new(router: RouterId, inner: Leg) -> Self {
        Self { router, state: Some(State::Reading { inner, opening: Vec::new(), since: Instant::now() }) }
    }

    /// After an error, the connections have been reset.
    pub fn advance(
        &mut self,
        reactor: &Reactor,
        gate: &mut Gate,
        key: usize,
        scratch: &mut [u8],
    ) -> io::Result<Progress> {
        let (state, progress) = match self.state.take().ok_or(io::ErrorKind::NotConnected)? {
            State::Reading { inner, mut opening, since } => {
                let missing = (Opening::LENGTH - opening.len()) as u64;
                if unless_blocked((&inner.stream).take(missing).read_to_end(&mut opening))?.is_none() {
                    (State::Reading { inner, opening, since }, Progress::Waiting)
                } else {
                    let opening = Opening::decode(&opening).ok_or(io::ErrorKind::InvalidData)?;
                    let outer = connect(gate, opening)?;
                    reactor.watch_stream(&outer.stream, Source::Stream(key).into())?;
                    (State::Connecting { inner, outer, destination: opening.destination }, Progress::Waiting)
                }
            }
            State::Connecting { inner, outer, destination } => {
                inner.check()?;
                if outer.has_connected()? {
                    let answer = if extra_subflows(&outer.stream).is_some() { CONNECTED_BY_MPTCP } else { CONNECTED };
                    (
                        State::Open { relay: Relay::new(outer, inner, Peer::Router(answer)).into(), destination },
                        Progress::Unfinished,
                    )
                } else {
                    (State::Connecting { inner, outer, destination }, Progress::Waiting)
                }
            }
            State::Open { mut relay, destination } => {
                let progress = relay.pump(scratch);
                (State::Open { relay, destination }, progress)
            }
        };
        self.state = Some(state);
        Ok(progress)
    }

    /// For a router that has forgotten it. Returns whether it may still have data to deliver.
    pub fn abandon(&mut self) -> bool {
        let Some(State::Open { relay, .. }) = &mut self.state else { return false };
        relay.abandon();
        true
    }

    pub fn is_closing(&self) -> bool {
        matches!(&self.state, Some(State::Open { relay, .. }) if relay.is_closing())
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        matches!(self.state, Some(State::Reading { since, .. }) if now - since > OPENING_PATIENCE)
    }

    pub fn report(&mut self) -> Option<FlowSnapshot> {
        let Some(State::Open { relay, destination }) = &mut self.state else { return None };
        Some(relay.report(None, *destination))
    }
}

fn connect(gate: &mut Gate, Opening { destination, try_mptcp }: Opening) -> io::Result<Leg> {
    if !gate.permits(destination.ip()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    if !try_mptcp {
        return proxy::outbound::connect(destination).map(Leg::new);
    }
    let socket = relay::mptcp_socket(destination)?;
    proxy::socket::start_connect(&socket, destination)?;
    Ok(Leg::new(socket))
}
