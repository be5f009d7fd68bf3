//! Turns the data path's snapshots into status, in the same way on router and hub.

use std::time::Duration;

use super::{Bond, Code, Counters, Device, Direction, Flow, Flows, History, Limit, LimitCode, Link, LinkState};
use super::{Reason, Session, Traffic, Warning};
use crate::config::{Period, Rate, Role};
use crate::engine::{LinkSnapshot, PROCESSOR_BOUND, SessionSnapshot, Snapshot};

/// How many flows and devices a status lists.
pub(crate) const BUSIEST: usize = 10;

/// Puts what this end sent and received in the order up, down.
fn up_down<T>(role: Role, [sent, received]: [T; 2]) -> [T; 2] {
    match role {
        Role::Router => [sent, received],
        Role::Hub => [received, sent],
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn bits(bytes_a_second: f64) -> u64 {
    (bytes_a_second * 8.0) as u64
}

impl Link {
    pub(crate) fn set(&mut self, reason: Reason, detail: impl Into<String>) {
        use Reason::*;
        self.state = match reason {
            Delivering => LinkState::Healthy,
            Overdue | Lossy => LinkState::Failing,
            Joining | Silent | HubSilent | Absent | Down | NoRoute | Error => LinkState::Failed,
            Tier | Economy | Off | Quota => LinkState::Standby,
        };
        (self.reason, self.detail) = (reason, detail.into());
    }
}

fn reason(link: &LinkSnapshot, reachable: bool) -> (Reason, String) {
    use bond::{LinkState::*, Tier};
    let stats = &link.stats;
    let silent = stats.silent_for.map(|time| format!(" for {}", Period(time))).unwrap_or_default();
    let tier = || match stats.settings.tier {
        Tier::Overflow => (Reason::Tier, "used only when the others are full".into()),
        Tier::Backup => (Reason::Tier, "used only when the others are dead".into()),
        Tier::Always => (Reason::Economy, "cheaper links meet the demand".into()),
    };
    match (stats.state, &link.error) {
        _ if !stats.settings.enabled => (Reason::Off, "turned off on the router".into()),
        (Off, None) => (Reason::Absent, "removed by the router".into()),
        (Joining | Failed | Off, Some(error)) => (Reason::Error, error.clone()),
        (Joining | Failed, None) if !reachable => (Reason::HubSilent, "no link gets an answer".into()),
        // With no budget for it, a standby link is not tried until it is needed.
        (Joining, None) if stats.standby && stats.settings.idle_budget.is_some() => tier(),
        (Joining, None) => (Reason::Joining, "has not answered yet".into()),
        (Failed, None) => (Reason::Silent, format!("has delivered nothing{silent}")),
        (Suspect, _) => (Reason::Overdue, "an answer is overdue".into()),
        (Lossy, _) => (Reason::Lossy, format!("loses {:.0}% of packets", 100.0 * stats.loss.max(stats.receive_loss))),
        (Healthy, _) if stats.standby => tier(),
        (Healthy, _) if stats.competing => (Reason::Delivering, "shared with other traffic".into()),
        (Healthy, _) => (Reason::Delivering, "delivering".into()),
    }
}

fn link(role: Role, session: &SessionSnapshot, link: &LinkSnapshot, history: &History) -> Link {
    let (stats, settings) = (&link.stats, &link.stats.settings);
    let [sent, received] = history.traffic(&session.name, &settings.name, [link.wire_sent, link.wire_received]);
    let direction = |traffic, capacity_bps, full, loss| Direction { traffic, capacity_bps, cap_bps: None, full, loss };
    let sent = direction(sent, stats.capacity, stats.full, stats.loss);
    let [up, down] =
        up_down(role, [sent, direction(received, stats.peer_capacity, stats.peer_full, stats.receive_loss)]);
    let mut described = Link {
        name: settings.name.clone(),
        tier: settings.tier,
        carrier: Some(settings.carrier),
        remote: link.remote,
        mtu: Some(stats.mtu),
        rtt_ms: stats.rtt.map(milliseconds),
        min_rtt_ms: stats.min_rtt.map(milliseconds),
        loss: up.loss.max(down.loss),
        up: Direction { cap_bps: settings.cap.up, ..up },
        down: Direction { cap_bps: settings.cap.down, ..down },
        resent_bytes: stats.counters.resent_bytes,
        ..Link::default()
    };
    let (reason, detail) = reason(link, session.stats.reachable);
    described.set(reason, detail);
    described
}

pub(crate) fn bond(role: Role, session: &SessionSnapshot, history: &History, busy: f64) -> Bond {
    let stats = &session.stats;
    let links: Vec<_> = session.links.iter().map(|snapshot| link(role, session, snapshot, history)).collect();
    let busiest = session.flows.iter().map(|flow| {
        let [up_bytes, down_bytes] = up_down(role, [flow.sent, flow.received]);
        Flow {
            protocol: flow.protocol.to_string(),
            source: flow.source,
            destination: flow.destination.clone(),
            up_bytes,
            down_bytes,
            rate_bps: bits(flow.rate),
        }
    });
    Bond {
        session: Some(Session {
            cipher: stats.cipher.map(str::to_owned),
            mode: stats.options.mode,
            scheduler: stats.options.scheduler,
            congestion: stats.options.congestion,
            handshakes: stats.handshakes,
            buffered_bytes: stats.send_buffered + stats.receive_buffered,
            out_of_order_bytes: stats.out_of_order,
        }),
        up: Traffic::total(links.iter().map(|link| &link.up.traffic)),
        down: Traffic::total(links.iter().map(|link| &link.down.traffic)),
        limit: Some(limit(&links, stats.reachable, stats.memory_limited, busy)),
        flows: Flows { open: stats.flows, busiest: busiest.collect() },
        links,
    }
}

fn limit(links: &[Link], reachable: bool, memory_limited: bool, busy: f64) -> Limit {
    let (code, message) = if !reachable {
        (LimitCode::NoHub, "no link joins router and hub".to_owned())
    } else if busy >= PROCESSOR_BOUND {
        (LimitCode::Processor, format!("the processor: the data path is {:.0}% busy", busy * 100.0))
    } else if let Some(limit) = full_links(links) {
        return limit;
    } else if memory_limited {
        (LimitCode::Memory, "the memory budget".to_owned())
    } else {
        (LimitCode::Demand, "nothing: the links have room to spare".to_owned())
    };
    Limit { code, message }
}

/// The limit that the links set, if all those in use are full in one direction.
fn full_links(links: &[Link]) -> Option<Limit> {
    let in_use = || links.iter().filter(|link| link.state == LinkState::Healthy);
    let ways: [(_, Vec<_>); 2] =
        [("down", in_use().map(|link| &link.down).collect()), ("up", in_use().map(|link| &link.up).collect())];
    let (way, directions) = ways.into_iter().find(|(_, all)| !all.is_empty() && all.iter().all(|one| one.full))?;
    let at_cap = |one: &Direction| one.cap_bps.is_some_and(|cap| one.traffic.rate_bps >= cap / 10 * 8);
    let shares = in_use().zip(&directions).map(|(link, one)| {
        format!("{} {}{}", link.name, Rate(one.traffic.rate_bps), if at_cap(one) { " (its cap)" } else { "" })
    });
    Some(Limit {
        code: if directions.iter().any(|one| at_cap(one)) { LimitCode::Cap } else { LimitCode::Links },
        message: format!("the links, which are full {way}: {}", shares.collect::<Vec<_>>().join(", ")),
    })
}

pub(crate) fn devices(session: &SessionSnapshot) -> Vec<Device> {
    let devices = session.devices.iter();
    devices.map(|device| Device { address: device.address, flows: device.flows, rate_bps: bits(device.rate) }).collect()
}

pub(crate) fn counters(snapshot: &Snapshot) -> Counters {
    let (counters, dropped) = (snapshot.counters, snapshot.dropped);
    Counters {
        flows_opened: counters.flows_opened,
        flows_blocked_by_rule: counters.flows_blocked_by_rule,
        flows_refused_by_guard: counters.flows_refused_by_guard,
        flows_refused_by_limit: counters.flows_refused_by_limit,
        packets_malformed: dropped.malformed,
        packets_unauthenticated: dropped.unauthenticated,
        packets_replayed: dropped.replayed,
        packets_shed: dropped.overloaded,
        datagrams_dropped: counters.datagrams_dropped,
        sends_failed: counters.sends_failed,
    }
}

/// What the data path finds wrong, at either end.
pub(crate) fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = Warning> {
    let processor = (snapshot.busy >= PROCESSOR_BOUND)
        .then(|| Code::ProcessorLimit.says("the data path uses all of one core, so the processor limits the bond"));
    snapshot.problems.iter().map(Warning::from).chain(processor)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(name: &str, full: bool, cap_bps: Option<u64>) -> Link {
        let traffic = Traffic { rate_bps: 5_000_000, ..Traffic::default() };
        let down = Direction { traffic, full, cap_bps, ..Direction::default() };
        Link { name: name.into(), state: LinkState::Healthy, down, ..Link::default() }
    }

    #[test]
    fn links_are_the_limit_only_when_all_in_use_are_full() {
        let code = |links: &[Link]| limit(links, true, false, 0.1).code;
        let standby = Link { state: LinkState::Standby, ..link("sat", false, None) };
        assert_eq!(code(&[link("a", true, None), link("b", false, None)]), LimitCode::Demand);
        assert_eq!(code(&[link("a", true, None), link("b", true, Some(50_000_000)), standby]), LimitCode::Links);
        let capped = limit(&[link("a", true, None), link("b", true, Some(5_000_000))], true, false, 0.1);
        assert_eq!(capped.code, LimitCode::Cap);
        assert_eq!(capped.message, "the links, which are full down: a 5.00 Mbit/s, b 5.00 Mbit/s (its cap)");
    }

    #[test]
    fn a_busy_processor_is_named_even_when_the_links_seem_full() {
        assert_eq!(limit(&[link("a", true, None)], true, false, 0.97).code, LimitCode::Processor);
        let snapshot = Snapshot { busy: 0.97, ..Snapshot::default() };
        assert_eq!(warnings(&snapshot).map(|warning| warning.code).collect::<Vec<_>>(), ["processor-limit"]);
    }
}
