//! PPP (RFC 1661) in pppd's record files and in captures, and Multilink PPP (RFC 1990).
//!
//! `source` turns either kind of file into frames. `frames` and `watch` take them as they come; `compare` and
//! `multilink` work on a `log` of each file.

mod align;
mod blame;
mod clock;
mod compare;
mod describe;
mod frame;
mod frames;
mod hdlc;
mod health;
mod log;
mod multilink;
mod pairing;
mod reassembly;
mod record;
mod sequence;
mod source;
mod uptime;
mod watch;

pub use compare::{Comparison, compare};
pub use frame::Direction;
pub use frames::{FramesOptions, list_frames};
pub use health::Health;
pub use multilink::{Bundle, MultilinkOptions, multilink};
pub use sequence::SequenceFormat;
pub use uptime::Ending;
pub use watch::{Snapshot, Watcher};
