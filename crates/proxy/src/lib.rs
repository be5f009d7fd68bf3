//! What every engine needs at its two ends: a thread to run on, interception and proxy ports on the router, and
//! outbound sockets behind the destination guard on the hub.
//!
//! Every socket made here is non-blocking, and is left to the caller's event loop.

pub mod data_path;
pub mod farewell;
pub mod guard;
pub mod http;
pub mod negotiate;
pub mod outbound;
pub mod packet;
pub mod resolve;
pub mod socket;
pub mod socks;
pub mod transparent;
pub mod tun;

pub use guard::Guard;

/// Room for any UDP payload.
pub const MAX_DATAGRAM: usize = 65_535;
