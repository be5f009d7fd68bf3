//! Which destinations are reached without the hub.
//!
//! The hub finds out whether a server speaks MPTCP while it connects for the router, so discovery costs no extra
//! connection. The router's next connection goes straight there, and back to the hub if MPTCP does not get through.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

const MEMORY: Duration = Duration::from_secs(600);
const MOST_REMEMBERED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    Hub,
    /// Through the hub, which is asked to find out.
    HubAsking,
    Direct,
}

pub(super) struct Destinations {
    enabled: bool,
    known: HashMap<SocketAddr, (bool, Instant)>,
}

impl Destinations {
    pub fn new(enabled: bool) -> Self {
        Self { enabled, known: HashMap::new() }
    }

    pub fn path_to(&self, destination: SocketAddr) -> Path {
        match self.known.get(&destination).filter(|(_, learnt)| learnt.elapsed() < MEMORY) {
            _ if !self.enabled || destination.is_ipv6() => Path::Hub,
            Some((true, _)) => Path::Direct,
            Some((false, _)) => Path::Hub,
            None => Path::HubAsking,
        }
    }

    pub fn learn(&mut self, destination: SocketAddr, reachable_directly: bool) {
        if self.known.len() >= MOST_REMEMBERED {
            // Forgetting costs no more than one connection through the hub for each.
            self.known.clear();
        }
        self.known.insert(destination, (reachable_directly, Instant::now()));
    }
}
