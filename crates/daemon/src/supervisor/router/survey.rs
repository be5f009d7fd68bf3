//! Finds which hubs answer.
//!
//! Changing hub resets every flow, so it is never done on a guess: the silence may be an outage of all the links,
//! which the flows would outlive.

use std::io;
use std::net::SocketAddr;

use config::HubEntry;
use model::{CarrierChoice, EngineKind, SecretKey};

use super::way::{self, Way};

/// A link, and an address at which it may find a hub.
pub(super) type Route = (Way, SocketAddr);

pub(super) struct Survey {
    pub engine: EngineKind,
    pub key: SecretKey,
    /// In order of preference.
    pub hubs: Vec<(HubEntry, Vec<Route>)>,
}

impl Survey {
    pub fn first_answering(&self) -> Option<HubEntry> {
        self.hubs.iter().find(|(hub, routes)| self.is_answered_by(hub, routes)).map(|(hub, _)| hub.clone())
    }

    pub fn silent(&self) -> Vec<HubEntry> {
        self.hubs.iter().filter(|(hub, routes)| !self.is_answered_by(hub, routes)).map(|(hub, _)| hub.clone()).collect()
    }

    fn is_answered_by(&self, hub: &HubEntry, routes: &[Route]) -> bool {
        let (engine, key, hub) = (self.engine, self.key.clone(), hub.clone());
        let calls = way::race(routes.to_vec(), move |(way, address)| match engine {
            EngineKind::Bond => answers(&way, address, &key, &hub),
            #[cfg(not(feature = "mptcp"))]
            EngineKind::Mptcp => false,
            #[cfg(feature = "mptcp")]
            EngineKind::Mptcp => {
                let call = |socket| engine_mptcp::engine::hub_answers(&socket, key.0, hub.public_key.0, way.patience());
                way.udp(address).and_then(call).unwrap_or(false)
            }
        });
        calls.iter().any(|answered| answered)
    }
}

fn answers(way: &Way, address: SocketAddr, key: &SecretKey, hub: &HubEntry) -> bool {
    let over_udp =
        || way.link.entry.carrier != CarrierChoice::Tcp && shakes_hands(way, address, key, hub).unwrap_or(false);
    over_udp() || (way.trusts_tcp && way.knock(address).is_ok())
}

pub(super) fn shakes_hands(way: &Way, address: SocketAddr, key: &SecretKey, hub: &HubEntry) -> io::Result<bool> {
    let socket = way.udp(address)?;
    engine_bond::hub_answers(&socket, key, &hub.target(Vec::new()), way.link.settings(), way.patience())
}
