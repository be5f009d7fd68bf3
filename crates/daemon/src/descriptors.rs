//! Keeps descriptors for management, so that a daemon full of flows still answers, reloads and saves.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

/// For links, listeners, errands, the status page's clients and `nft`.
const BESIDES_FLOWS: u64 = 128;
/// A flow may hold a socket at each end, as it does in the `mptcp` engine.
const EACH_FLOW: u64 = 2;
/// Enough for one reload: its caller, the config, netlink, and the pipes to `nft`.
const RESERVE: usize = 16;

/// Held against what is not a flow, such as callers that say nothing.
static HELD: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

/// How many flows a router can hold and still leave management its share.
pub(crate) fn most_flows() -> u32 {
    let Ok(limit) = proxy::socket::raise_descriptor_limit() else { return u32::MAX };
    let for_flows = limit.saturating_sub(BESIDES_FLOWS).max(limit / 4);
    u32::try_from(for_flows / EACH_FLOW).unwrap_or(u32::MAX)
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
