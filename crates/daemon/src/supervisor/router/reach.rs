//! Tries each link's way to each hub, for a router that is not running.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use config::{HubEntry, RouterConfig};

use super::addresses::{self, Trusted};
use super::links::{self, Link};
use super::way::{self, Way};
use super::{resolve, survey};
use crate::Error;

pub(crate) enum Reach {
    NotReady,
    Off,
    Unresolved(String),
    /// The link's name server gave this local address, at which no hub answers.
    Portal(IpAddr),
    /// The hub's machine answers that nothing listens.
    Refused,
    /// Whether the hub answers a handshake over UDP, and whether its TCP port accepts.
    Hub {
        udp: bool,
        tcp: bool,
    },
}

/// What was tried, in words, and how it went.
pub(crate) fn try_links(config: &RouterConfig, state_dir: &Path) -> Result<Vec<(String, Reach)>, Error> {
    let devices = host::list_links(&links::patterns(config))?;
    let off: Vec<String> = crate::state::peek(state_dir, links::FILE).unwrap_or_default();
    let (mut outcomes, mut attempts) = (Vec::new(), Vec::new());
    for (entry, device) in links::pair(config, &devices) {
        let way = Way { link: Link::new(entry, device), trusts_tcp: false };
        if off.contains(&way.link.name) || off.contains(&way.link.entry.name) {
            outcomes.push((way.link.name, Reach::Off));
        } else if way.link.is_ready() {
            attempts.extend(config.hubs.iter().map(|hub| (way.clone(), hub.clone())));
        } else {
            outcomes.push((way.link.name, Reach::NotReady));
        }
    }
    let config = config.clone();
    let trusted: Trusted = crate::state::peek(state_dir, addresses::FILE).unwrap_or_default();
    outcomes.extend(way::race(attempts, move |(way, hub)| {
        let trusted = trusted.get(&hub.endpoint.host).map_or(&[][..], Vec::as_slice);
        (format!("{} to {}", way.link.name, hub.endpoint), try_way(&way, &hub, &config, trusted))
    }));
    outcomes.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(outcomes)
}

fn try_way(way: &Way, hub: &HubEntry, config: &RouterConfig, trusted: &[IpAddr]) -> Reach {
    let (mut addresses, mut doubtful) = (Vec::from_iter(way.link.entry.hub.or(hub.endpoint.address())), Vec::new());
    if addresses.is_empty() {
        let (host, ways, mut found) = (&hub.endpoint.host, std::slice::from_ref(way), trusted.to_vec());
        let outcome = resolve::look_up(host, ways, &config.name_servers, !config.proxy_only, |link, answer| {
            let is_doubtful = |ip: &&IpAddr| link.is_some() && !way::is_public(**ip) && !trusted.contains(ip);
            doubtful.extend(answer.iter().filter(is_doubtful).copied());
            found.extend(answer);
        });
        if let (Err(why), true) = (outcome, found.is_empty()) {
            return Reach::Unresolved(why);
        }
        found.sort();
        found.dedup();
        addresses.extend(found.into_iter().map(|ip| SocketAddr::new(ip, hub.endpoint.port)));
    }
    let addresses = || addresses.iter().copied().filter(|address| way.reaches(address.ip()));
    let udp = addresses().any(|address| survey::shakes_hands(way, address, &config.private_key, hub).unwrap_or(false));
    let credible = addresses().filter(|address| udp || !doubtful.contains(&address.ip()));
    let knocks: Vec<_> = credible.map(|address| way.knock(address).map_err(|error| error.kind())).collect();
    match (knocks.contains(&Ok(())), doubtful.first()) {
        (false, Some(&portal)) if !udp => Reach::Portal(portal),
        (false, _) if !udp && knocks.contains(&Err(io::ErrorKind::ConnectionRefused)) => Reach::Refused,
        (tcp, _) => Reach::Hub { udp, tcp },
    }
}
