//! The hub's routers, each with its session.

use bond::{Path, Received, RouterId, Time};
use relay::{Owner, Reactor};

use super::peer::{Context, Outside, Peer};

/// The routers, and the protocol's state for them.
pub struct Sessions {
    pub bond: bond::Hub,
    /// By [`RouterId`].
    pub peers: Vec<Option<Peer>>,
    /// Those that may have something to transmit, or a new deadline.
    pub touched: Vec<Owner>,
    pub outside: Outside,
}

impl Sessions {
    pub fn get<'a>(&'a mut self, reactor: &'a mut Reactor, owner: Owner) -> Option<(&'a mut Peer, Context<'a>)> {
        let peer = self.peers.get_mut(owner as usize)?.as_mut()?;
        let session = self.bond.session(RouterId(owner))?;
        Some((peer, Context { reactor, session, outside: &mut self.outside }))
    }

    /// Does something to a router that has a session, and sees to what follows from it.
    pub fn with(&mut self, reactor: &mut Reactor, owner: Owner, work: impl FnOnce(&mut Peer, &mut Context<'_>)) {
        let Some((peer, mut context)) = self.get(reactor, owner) else { return };
        work(peer, &mut context);
        peer.serve_events(&mut context);
        if !std::mem::replace(&mut peer.is_touched, true) {
            self.touched.push(owner);
        }
    }

    pub fn with_each(&mut self, reactor: &mut Reactor, mut work: impl FnMut(&mut Peer, &mut Context<'_>)) {
        for owner in 0..self.peers.len() {
            self.with(reactor, owner as Owner, &mut work);
        }
    }

    /// `None` if the packet was dropped, which the protocol counts.
    pub fn receive(&mut self, reactor: &mut Reactor, now: Time, path: Path, packet: &mut [u8]) -> Option<Received> {
        let received = self.bond.handle_packet(now, path, packet).ok()?;
        if let Received::Session(RouterId(owner)) = received {
            self.with(reactor, owner, |_, _| {});
        }
        Some(received)
    }
}
