//! Finds which hubs answer.

use std::io;
use std::net::SocketAddr;

use config::HubEntry;
use model::{CarrierChoice, EngineKind, SecretKey};
use policy::site::{Link, Route};

use super::probe::{self, Probe};

/// Tries all the routes to one hub at once.
pub(super) fn answers(engine: EngineKind, key: &SecretKey, hub: &HubEntry, routes: &[Route]) -> bool {
    let (key, hub) = (key.clone(), hub.clone());
    let calls = probe::race(routes.to_vec(), move |Route { link, address, trusts_tcp }| match engine {
        EngineKind::Bond => {
            let uses_udp = link.entry.carrier != CarrierChoice::Tcp;
            (uses_udp && shakes_hands(&link, address, &key, &hub).unwrap_or(false))
                || (trusts_tcp && link.tcp(address).is_ok())
        }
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

pub(super) fn shakes_hands(link: &Link, address: SocketAddr, key: &SecretKey, hub: &HubEntry) -> io::Result<bool> {
    engine_bond::hub_answers(&link.udp(address)?, key, &hub.target(Vec::new()), link.settings(), link.probe_timeout())
}
