//! The sockets to which TPROXY delivers the LAN's TCP and UDP.

use std::net::Ipv4Addr;

use bond::Session;
use model::Protocol;
use model::engine::Intercept;
use proxy::transparent::{self, Intercepted, Listeners};

use super::datagrams::Via;
use super::flows::Flows;
use crate::Error;
use crate::reactor::{BATCH, Key, Reactor};
use crate::streams::Start;
use crate::usage::Facts;

pub struct Interception {
    families: Vec<Listeners>,
}

impl Interception {
    pub fn new(reactor: &mut Reactor, settings: &Intercept) -> Result<Self, Error> {
        let failed = Error::listen("intercepted traffic", (Ipv4Addr::LOCALHOST, settings.port).into());
        let families = transparent::listen(settings.port, settings.mark).map_err(failed)?;
        for (family, Listeners { tcp, udp }) in families.iter().enumerate() {
            reactor.watch(tcp, Key::InterceptedTcp(family))?;
            reactor.watch(udp, Key::InterceptedUdp(family))?;
        }
        Ok(Self { families })
    }

    pub fn accept(&self, reactor: &mut Reactor, session: &mut Session, flows: &mut Flows, family: usize) {
        let key = Key::InterceptedTcp(family);
        for _ in 0..BATCH {
            let Some((client, source)) = reactor.accept(&self.families[family].tcp, key) else { return };
            match transparent::describe(&client, source).ok().and_then(|seen| facts(Protocol::Tcp, seen)) {
                Some(facts) => flows.connect(reactor, session, client, Start::Open, facts),
                None => proxy::socket::reset_on_close(&client, true),
            }
        }
        reactor.defer(key);
    }

    pub fn receive(&self, reactor: &mut Reactor, session: &mut Session, flows: &mut Flows, family: usize) {
        reactor.drain(Key::InterceptedUdp(family), |reactor, buffer| {
            let (length, seen) = transparent::receive(&self.families[family].udp, buffer)?;
            if let Some(facts) = facts(Protocol::Udp, seen) {
                flows.send(reactor, session, facts, Via::Interception, &buffer[..length]);
            }
            Ok(())
        });
    }
}

/// `None` for what a program here sent straight to the port, which would otherwise reach the hub's loopback.
fn facts(protocol: Protocol, seen: Intercepted) -> Option<Facts> {
    let facts = Facts::new(protocol, Some(seen.source), seen.destination.into());
    (!seen.destination.ip().is_loopback()).then_some(Facts {
        interface: seen.interface,
        dscp: Some(seen.dscp),
        ..facts
    })
}
