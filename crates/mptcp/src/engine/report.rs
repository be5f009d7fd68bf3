//! What the engine tells the supervisor.

use std::net::SocketAddr;
use std::time::Duration;

use super::Counters;
use crate::wireguard::Transfer;

/// A change of state, sent once when it happens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    HubReachable(bool),
    HubHasIpv6(bool),
    HubRestarted,
    Link { name: String, live: bool },
    Router { name: String, connected: bool },
    Failed(String),
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// A router has one, with its hub; a hub has one for each router that it has heard from.
    pub sessions: Vec<SessionReport>,
    pub counters: Counters,
    pub messages_malformed: u64,
    /// Each with a stable code.
    pub problems: Vec<(&'static str, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct SessionReport {
    /// On a hub, the router's name.
    pub name: String,
    pub links: Vec<LinkReport>,
    pub flows: usize,
    pub busiest: Vec<FlowReport>,
}

#[derive(Clone, Debug, Default)]
pub struct LinkReport {
    pub name: String,
    pub live: bool,
    /// It answers, but far later than it used to.
    pub delayed: bool,
    /// It is a backup that is not needed now.
    pub standby: bool,
    pub backup: bool,
    pub cost: u8,
    pub enabled: bool,
    /// `None` if it has never answered.
    pub silent_for: Option<Duration>,
    pub rtt: Option<Duration>,
    /// Inside the tunnel.
    pub mtu: u16,
    pub transfer: Transfer,
    pub error: Option<String>,
}

#[derive(Clone, Debug)]
pub struct FlowReport {
    pub source: Option<SocketAddr>,
    pub destination: SocketAddr,
    /// Bytes into and out of MPTCP at this end.
    pub sent: u64,
    pub received: u64,
    /// Bytes a second, both ways together, since the flow was last looked at.
    pub rate: f64,
}

pub(super) fn keep_busiest(flows: &mut Vec<FlowReport>, count: usize) {
    flows.sort_by(|a, b| b.rate.total_cmp(&a.rate));
    flows.truncate(count);
}
