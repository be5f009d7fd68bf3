//! What the supervisor tells the engine.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use proxy::Guard;

use crate::wireguard::Key;

pub struct RouterSetup {
    pub key: Key,
    pub state_dir: PathBuf,
    /// The most TCP connections, and separately the most UDP and ping flows.
    pub most_flows: usize,
    /// Reach IPv4 servers that speak MPTCP themselves without the hub.
    pub direct: bool,
}

pub struct RouterSettings {
    /// The hub's public key.
    pub hub: Key,
    pub links: Vec<LinkSettings>,
    /// Where pings arrive, and where everything for the LAN but TCP is written.
    pub tun: Option<Arc<OwnedFd>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkSettings {
    pub name: String,
    pub device: Option<String>,
    pub mark: Option<u32>,
    /// Changes when the link needs a fresh socket.
    pub generation: u64,
    pub mtu: Option<u16>,
    /// The hub's addresses that this link has a route to, tried in turn.
    pub hub_addresses: Vec<SocketAddr>,
    /// Used only while no other link works.
    pub backup: bool,
    /// Of the backup links that work, only the cheapest are used.
    pub cost: u8,
    /// A link that is not enabled sends nothing.
    pub enabled: bool,
}

pub struct HubSetup {
    pub key: Key,
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
}

#[derive(Clone, Default)]
pub struct HubSettings {
    /// A router that is left out loses its tunnels and its flows at once.
    pub routers: Vec<(String, Key)>,
    pub guard: Guard,
    /// Sockets for each router.
    pub most_flows: usize,
}
