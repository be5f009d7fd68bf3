//! What a link's packets travel over: UDP, or TCP where UDP does not get through.

mod losses;
mod tcp;
mod udp;

pub use losses::Losses;
pub use tcp::TcpCarrier;
pub use udp::{BUFFERS, Inbox, UdpCarrier};

/// The most that one call to the protocol may produce, which is the most that one UDP send may hold.
pub const BURST: usize = 65_000;
/// Bursts sent for one session before sockets are read again.
pub const BURSTS_A_TURN: usize = 16;
