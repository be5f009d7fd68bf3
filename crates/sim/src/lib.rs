//! Routers and a hub, joined by channels in virtual time. A run depends on nothing but its seed.
#![cfg_attr(not(test), forbid(clippy::disallowed_methods, clippy::disallowed_types))]

mod apps;
mod elastic;
pub mod fleet;
pub mod flight;
pub mod link_sets;
pub mod radios;
mod record;
mod traffic;
pub mod trials;
mod wire;
mod world;

pub use elastic::Sender;
pub use record::Record;
pub use traffic::Traffic;
pub use wire::Direction;
pub use world::{Job, Setup, Site, Wire, World, entropy};
