//! What this machine has for flows.

use policy::admission::Holdings;

/// The most memory that a router's flows may take.
pub fn memory_ceiling() -> u64 {
    policy::memory::ceiling(config::machine_memory())
}

/// What a hub's routers may hold together. `descriptors` is its limit on open files.
pub fn hub_capacity(descriptors: u64) -> Holdings {
    let ports = proxy::outbound::ephemeral_ports().unwrap_or(u16::MAX.into());
    Holdings::of_hub(descriptors, ports, config::machine_memory())
}
