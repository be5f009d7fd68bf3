//! The hub's ports that are forwarded to one router. Each stays open for as long as the flow that asked for it.

use std::collections::HashMap;
use std::net::{Ipv6Addr, TcpListener};

use bond::{FlowId, ResetCode, Session, refusal};
use model::Protocol;
use relay::udp::Ports;
use relay::{Key, Owner, Reactor};

#[derive(Default)]
pub struct Forwards {
    /// The port's number, and for UDP its slot in the router's [`Ports`].
    by_request: HashMap<FlowId, (u16, Option<usize>)>,
    pub listeners: HashMap<u16, TcpListener>,
}

impl Forwards {
    pub fn open(
        &mut self,
        reactor: &mut Reactor,
        ports: &mut Ports,
        owner: Owner,
        request: FlowId,
        (protocol, port): (Protocol, u16),
    ) -> Result<(), ResetCode> {
        let opened = match protocol {
            Protocol::Tcp => proxy::socket::listen_tcp((Ipv6Addr::UNSPECIFIED, port).into()).and_then(|listener| {
                reactor.watch(&listener, Key::ForwardedTcp(owner, port))?;
                self.listeners.insert(port, listener);
                Ok(None)
            }),
            _ => ports.forward(reactor, port).map(Some),
        };
        self.by_request.insert(request, (port, opened.map_err(|_| refusal::PORT_UNAVAILABLE)?));
        Ok(())
    }

    /// Closes a port, and resets its UDP callers. `code` tells the router why. Returns whether the request was known.
    pub fn close(&mut self, session: &mut Session, ports: &mut Ports, request: FlowId, code: ResetCode) -> bool {
        match self.by_request.remove(&request) {
            Some((_, Some(slot))) => {
                ports.mappings.remove(slot).into_iter().for_each(|caller| session.reset(caller, ResetCode::RESET));
            }
            Some((port, None)) => drop(self.listeners.remove(&port)),
            None => return false,
        }
        session.reset(request, code);
        true
    }

    /// Closes each port for which `keep` returns false.
    pub fn retain(&mut self, session: &mut Session, ports: &mut Ports, code: ResetCode, keep: impl Fn(u16) -> bool) {
        let gone = self.by_request.iter().filter(|(_, (port, _))| !keep(*port)).map(|(&request, _)| request);
        for request in Vec::from_iter(gone) {
            self.close(session, ports, request, code);
        }
    }
}
