//! `hawser mptcp` and the `mptcp` engine, on the real kernel.

mod engine;
mod engine_faults;
mod engine_links;
mod engine_repairs;
mod engine_resets;
mod engine_shares;
mod openvpn;
mod probe;
mod setup;
mod support;
mod wireguard;
