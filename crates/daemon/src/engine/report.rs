//! What the data path tells the supervisor.

use std::net::{IpAddr, SocketAddr};

use bond::Carrier;
use proxy::Protocol;

use super::Counters;

/// A change of state, sent once when it happens.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// Whether any link reaches the hub. It starts out false, and again after a change of hub.
    HubReachable(bool),
    /// Whether the hub can reach IPv6 destinations; sent at the start of each session, and at each change.
    HubHasIpv6(bool),
    /// The hub had forgotten the session, so its flows were reset.
    HubRestarted,
    Link {
        name: String,
        state: bond::LinkState,
        carrier: Carrier,
    },
    /// On a hub: a router's session began or ended.
    Router {
        name: String,
        connected: bool,
    },
    /// The data path has ended with this error.
    Failed(String),
}

/// The [`Snapshot::busy`] above which a data path has no time to spare.
pub const PROCESSOR_BOUND: f64 = 0.9;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The share of the last second or so in which the data path had work, from 0 to 1.
    pub busy: f64,
    /// On a router: the hub has lately said that its own data path has no time to spare.
    pub hub_is_busy: bool,
    /// A router has one, with its hub; a hub has one for each connected router.
    pub sessions: Vec<SessionSnapshot>,
    pub counters: Counters,
    /// Packets that were malformed, unauthenticated or replayed.
    pub dropped: bond::DropCounters,
    /// Where the proxy port listens.
    pub proxy: Option<SocketAddr>,
    /// What is wrong now.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug)]
pub struct SessionSnapshot {
    /// On a hub, the router's name.
    pub name: String,
    pub stats: bond::SessionStats,
    /// One for each link, whereas `stats` has one for each carrier.
    pub links: Vec<LinkSnapshot>,
    /// As many as were asked for, those that moved most since the last such request first.
    pub flows: Vec<FlowSnapshot>,
    /// Likewise; empty on a hub, which does not learn the LAN's addresses.
    pub devices: Vec<DeviceSnapshot>,
}

#[derive(Clone, Debug)]
pub struct LinkSnapshot {
    pub remote: Option<SocketAddr>,
    /// Bytes with their IP and UDP or TCP headers, on either carrier, since a link of this name was first set.
    pub wire_sent: u64,
    pub wire_received: u64,
    /// Why the link has no socket, or why its last send failed.
    pub error: Option<String>,
    /// Of the carrier in use; its settings hold the link's name and that carrier.
    pub stats: bond::LinkStats,
}

#[derive(Clone, Debug)]
pub struct FlowSnapshot {
    pub protocol: Protocol,
    pub source: Option<SocketAddr>,
    pub destination: String,
    /// Bytes into and out of the bond at this end.
    pub sent: u64,
    pub received: u64,
    /// Bytes a second, both ways together.
    pub rate: f64,
}

#[derive(Clone, Debug)]
pub struct DeviceSnapshot {
    pub address: IpAddr,
    pub flows: usize,
    /// Bytes a second, both ways together.
    pub rate: f64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The name of a [`Code`](crate::status::Code).
    pub code: &'static str,
    /// The cause and its remedy.
    pub message: String,
}
