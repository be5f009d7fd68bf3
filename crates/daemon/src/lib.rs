//! The router and hub roles.
//!
//! An [`Instance`] names a config and a state folder. Running it starts the supervisor, which keeps the data path
//! (`engine`) and the machine (the `host` crate) in step with the [`config`], and reports a [`status`].

mod atomic;
pub mod config;
mod control;
mod descriptors;
pub mod doctor;
mod engine;
mod error;
mod instance;
pub mod log;
mod serve;
pub mod speedtest;
mod state;
pub mod status;
mod supervisor;
mod system;
mod web;
mod wiring;

pub use error::Error;
pub use instance::{Instance, Switched};
pub use system::forbid_core_dumps;
