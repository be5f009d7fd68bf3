//! Finds which hubs answer.
//!
//! Changing hub resets every flow, so it is never done on a guess: the silence may be an outage of all the links,
//! which the flows would outlive.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bond::{SecretKey, Time};

use super::way::{self, Way};
use crate::config::{CarrierChoice, EngineKind, HubEntry};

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
            EngineKind::Mptcp => {
                let call = |socket| mptcp::engine::hub_answers(&socket, key.0, hub.public_key.0, way.patience());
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

/// Goes as far as the hub's reply. Its keys are never used, so the hub leaves this router's session alone.
pub(super) fn shakes_hands(way: &Way, address: SocketAddr, key: &SecretKey, hub: &HubEntry) -> io::Result<bool> {
    let socket = way.udp(address)?;
    let started = Instant::now();
    let clock = || Time::from_origin(started.elapsed());
    let config = bond::RouterConfig {
        key: key.clone(),
        hub: hub.public_key,
        gate: hub.invitation_key.clone(),
        options: bond::Options::default(),
        limits: bond::Limits::default(),
        fast_aes: false,
        seed: rand::random(),
    };
    let mut router = bond::Router::new(clock(), config);
    let settings = bond::LinkSettings { tier: bond::Tier::Always, idle_budget: None, ..way.link.settings() };
    let link = router.add_link(clock(), settings).map_err(io::Error::other)?;
    let mut buffer = vec![0; bond::MAX_PACKET];
    while started.elapsed() < way.patience() {
        router.handle_timeout(clock());
        while let Some(transmit) = router.poll_transmit(clock(), &mut buffer) {
            buffer[..transmit.len].chunks(transmit.segment).try_for_each(|packet| socket.send(packet).map(drop))?;
        }
        let wake = router.poll_timeout().map_or(Duration::MAX, Time::since_origin).min(way.patience());
        if let Some(length) = way::receive(&socket, &mut buffer, started + wake)?
            && router.handle_packet(clock(), link, &mut buffer[..length]).is_ok()
            && router.stats(clock()).cipher.is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}
