//! The protocol's statistics, in the words that the supervisor reads.

use bond::{DropCounters, LinkStats, SessionStats};
use model::engine::{LinkMeasurements, LinkSnapshot, PathMeasurements, SessionSnapshot};
use model::status::{Counters, Session};

/// Leaves the links and the busiest flows to the caller.
pub fn session(stats: &SessionStats) -> SessionSnapshot {
    SessionSnapshot {
        reachable: stats.reachable,
        open_flows: stats.flows,
        protocol: Some(Session {
            cipher: stats.cipher.map(str::to_owned),
            mode: stats.options.mode,
            scheduler: stats.options.scheduler,
            congestion: stats.options.congestion,
            handshakes: stats.handshakes,
            buffered_bytes: stats.send_buffered + stats.receive_buffered,
            out_of_order_bytes: stats.out_of_order,
        }),
        memory_limited: stats.memory_limited,
        ..SessionSnapshot::default()
    }
}

/// Leaves what only the link's socket knows to the caller.
pub fn link(stats: &LinkStats, resent_bytes: u64) -> LinkSnapshot {
    let settings = &stats.settings;
    LinkSnapshot {
        name: settings.name.clone(),
        enabled: settings.enabled,
        tier: settings.tier,
        state: stats.state,
        standby: stats.standby,
        carrier: settings.carrier,
        mtu: stats.mtu,
        rtt: stats.rtt,
        silent_for: stats.silent_for,
        measured: Some(LinkMeasurements {
            sending: PathMeasurements { capacity: stats.capacity, full: stats.full, loss: stats.loss },
            receiving: PathMeasurements {
                capacity: stats.peer_capacity,
                full: stats.peer_full,
                loss: stats.receive_loss,
            },
            min_rtt: stats.min_rtt,
            cap: settings.cap,
            has_idle_budget: settings.idle_budget.is_some(),
            competing: stats.competing,
            resent_bytes,
        }),
        ..LinkSnapshot::default()
    }
}

pub fn with_drops(counters: Counters, dropped: DropCounters) -> Counters {
    Counters {
        packets_malformed: dropped.malformed,
        packets_unauthenticated: dropped.unauthenticated,
        packets_replayed: dropped.replayed,
        packets_shed: dropped.overloaded,
        ..counters
    }
}
