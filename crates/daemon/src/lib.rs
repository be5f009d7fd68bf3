//! The router and hub roles.
//!
//! An [`Instance`] names a config and a state folder. Running it starts the supervisor, which keeps the data path
//! (`engine`) and the machine (the `host` crate) in step with the [`config`], and reports a [`status`].

mod atomic;
pub mod config;
mod control;
pub mod doctor;
mod engine;
mod error;
mod instance;
mod serve;
pub mod speedtest;
mod state;
pub mod status;
mod supervisor;
mod system;
mod web;

pub use error::Error;
pub use instance::Instance;
