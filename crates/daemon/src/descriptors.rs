//! Keeps descriptors for management, so that a daemon full of flows still answers, reloads and saves.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use model::EngineKind;
use policy::admission::flows_within;

/// Enough for one reload: its caller, the config, netlink, and the pipes to `nft`.
const RESERVE: usize = 16;

/// Held against what is not a flow, such as callers that say nothing.
static HELD: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

/// How many flows a router can hold and still leave management its share.
pub(crate) fn most_flows(engine: EngineKind) -> u32 {
    // A flow of the `mptcp` engine holds a socket at each end.
    let each = if engine == EngineKind::Mptcp { 2 } else { 1 };
    proxy::socket::raise_descriptor_limit().map_or(u32::MAX, |limit| (flows_within(limit) / each).max(1))
}

/// Takes as much of the reserve as there is room for.
pub(crate) fn fill_reserve() {
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    while held.len() < RESERVE
        && let Ok(spare) = io::stdin().as_fd().try_clone_to_owned()
    {
        held.push(spare);
    }
}

/// Frees the reserve for use, and says whether there was any.
pub(crate) fn release_reserve() -> bool {
    !std::mem::take(&mut *HELD.lock().unwrap_or_else(PoisonError::into_inner)).is_empty()
}
