//! Starts each system under test on a network.

pub mod hawser;
mod openvpn;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use netns::Namespace;

use crate::dialer::Dialer;
use crate::network::{self, Network, Routing};
use crate::program::{self, Program};
use crate::scenario::system::Kind;
use crate::scenario::{Case, Link, System};

/// Enough for 400 Mbit/s over 600 ms, twice over.
const TUNED_BUFFER: u64 = 64 << 20;

/// A system that is ready for traffic.
pub struct Running {
    pub programs: Vec<Program>,
    /// Where applications run, and how they connect.
    pub client: Namespace,
    pub dialer: Dialer,
    /// Hawser's daemons, whose status holds some of the measures.
    pub instances: Vec<hawser::Instance>,
}

/// Names the package, if the system needs a program that is missing.
pub fn check_installed(system: &System) -> Result<()> {
    let needed: &[&str] = match system.kind {
        Kind::OpenvpnUdp => &["openvpn"],
        Kind::OpenvpnMptcp => &["openvpn", "mptcpize"],
        _ => &[],
    };
    needed.iter().try_for_each(|name| program::find(name).map(drop))
}

/// The links that the system may use, with its shaper in front of them.
pub fn links(system: &System, all: &[Link]) -> Vec<Link> {
    let mut links = all.to_vec();
    links.retain(|link| system.option("link").is_none_or(|name| name == link.name));
    if system.option("shaper").is_some() {
        let directions = links.iter_mut().flat_map(|link| [&mut link.down, &mut link.up]);
        directions.for_each(|config| config.shaper = Some(channel::Shaper::IRIDIUM));
    }
    links
}

pub fn routing(system: &System, links: &[Link]) -> Routing {
    if matches!(system.kind, Kind::Bond | Kind::Engine) {
        return Routing::default();
    }
    Routing {
        direct: true,
        multipath: matches!(system.kind, Kind::Mptcp | Kind::OpenvpnMptcp | Kind::Parallel),
        first: links.iter().position(|link| system.option("first") == Some(&link.name)).unwrap_or(0),
        congestion: Some(system.option("congestion").unwrap_or("cubic").to_owned()),
    }
}

pub fn start(system: &System, case: &Case, network: &Network, binary: &Path, folder: &Path) -> Result<Running> {
    let in_router =
        |dialer| Running { programs: Vec::new(), client: network.router.clone(), dialer, instances: Vec::new() };
    match system.kind {
        Kind::Bond | Kind::Engine => hawser::start(system, case, network, binary, folder),
        Kind::Tcp => tune(network, system.buffer()).map(|()| in_router(Dialer::default())),
        Kind::Parallel => {
            let sources = (0..network.links.len()).map(network::router_address).collect();
            tune(network, system.buffer()).map(|()| in_router(Dialer { sources, ..Dialer::default() }))
        }
        Kind::Mptcp => {
            allow_subflows(&[&network.router, &network.origin])?;
            tune(network, system.buffer()).map(|()| in_router(Dialer { mptcp: true, ..Dialer::default() }))
        }
        Kind::OpenvpnUdp | Kind::OpenvpnMptcp => {
            tune(network, None)?;
            openvpn::start(system, network, folder)
        }
    }
}

/// Sets how far TCP's buffers may grow.
fn tune(network: &Network, buffer: Option<u64>) -> Result<()> {
    let largest = buffer.unwrap_or(TUNED_BUFFER).clamp(4096, i32::MAX as u64);
    for namespace in network.namespaces() {
        namespace.sysctl("net.ipv4.tcp_rmem", &format!("4096 {} {largest}", largest.min(131_072)))?;
        namespace.sysctl("net.ipv4.tcp_wmem", &format!("4096 {} {largest}", largest.min(16_384)))?;
    }
    Ok(())
}

fn allow_subflows(ends: &[&Namespace]) -> Result<()> {
    for namespace in ends {
        namespace.sysctl("net.mptcp.enabled", "1").context("this kernel lacks MPTCP (CONFIG_MPTCP)")?;
        namespace.ip("mptcp limits set subflows 8 add_addr_accepted 8")?;
    }
    Ok(())
}

/// How long a system may take to connect over these links.
fn connect_limit(links: &[Link]) -> Duration {
    Duration::from_secs(30) + 30 * links.iter().map(Link::round_trip).max().unwrap_or_default()
}
