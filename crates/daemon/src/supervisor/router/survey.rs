//! Finds which hubs answer.

use std::io;
use std::net::SocketAddr;

use config::HubEntry;
use model::{Carrier, EngineKind, LinkSettings, SecretKey};
use policy::site::{Link, Route};

use super::probe::{self, Probe};

/// Tries all the routes to one hub at once.
pub(super) fn answers(engine: EngineKind, key: &SecretKey, hub: &HubEntry, routes: &[Route]) -> bool {
    let (key, hub) = (key.clone(), hub.clone());
    let calls = probe::race(routes.to_vec(), move |Route { link, address, carrier }| match engine {
        EngineKind::Bond => shakes_hands(&link, address, carrier, &key, &hub).unwrap_or(false),
        #[cfg(not(feature = "mptcp"))]
        EngineKind::Mptcp => false,
        #[cfg(feature = "mptcp")]
        EngineKind::Mptcp => {
            let call =
                |socket| engine_mptcp::engine::hub_answers(&socket, key.0, hub.public_key.0, link.probe_timeout());
            link.udp(address).and_then(call).unwrap_or(false)
        }
    });
    calls.iter().any(|answered| answered)
}

pub(super) fn shakes_hands(
    link: &Link,
    address: SocketAddr,
    carrier: Carrier,
    key: &SecretKey,
    hub: &HubEntry,
) -> io::Result<bool> {
    let socket = if carrier == Carrier::Tcp { link.tcp(address)? } else { link.udp(address)?.into() };
    engine_bond::hub_answers(
        &socket,
        key,
        &hub.target(Vec::new()),
        LinkSettings { carrier, ..link.settings() },
        link.probe_timeout(),
    )
}
