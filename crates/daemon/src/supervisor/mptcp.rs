//! Puts the `mptcp` engine behind the same seam as the bond's data path.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use bond::{Carrier, LinkState, Tier};
use mptcp::engine::{self as kernel, Engine, FlowReport, LinkReport, Report, SessionReport};

use super::data_path::DataPath;
use crate::Error;
use crate::config::{HubConfig, RouterConfig};
use crate::engine::{FlowSnapshot, HubSettings, LinkSettings, LinkSnapshot, Notice, Notify, Problem};
use crate::engine::{RouterSettings, SessionSnapshot, Snapshot};
use crate::status::{LimitCode, Status};

pub(super) fn start_router(
    config: &RouterConfig,
    state_dir: &Path,
    settings: RouterSettings,
    notify: Notify,
) -> Result<Engine<kernel::RouterSettings>, Error> {
    let setup = kernel::RouterSetup {
        key: config.private_key.0,
        state_dir: state_dir.into(),
        most_flows: config.limits.flows as usize,
        direct: config.mptcp_direct,
    };
    Ok(kernel::start_router(setup, settings.into(), relay(notify))?)
}

pub(super) fn start_hub(
    config: &HubConfig,
    state_dir: &Path,
    settings: HubSettings,
    notify: Notify,
) -> Result<Engine<kernel::HubSettings>, Error> {
    let setup = kernel::HubSetup { key: config.private_key.0, state_dir: state_dir.into(), listen: config.listen };
    Ok(kernel::start_hub(setup, settings.into(), relay(notify))?)
}

impl<Ours: Into<Theirs>, Theirs: Send + 'static> DataPath<Ours> for Engine<Theirs> {
    fn apply(&self, settings: Ours) -> Result<(), Error> {
        Ok(Engine::apply(self, settings.into())?)
    }

    fn snapshot(&self, busiest: usize) -> Result<Snapshot, Error> {
        Ok(snapshot(self.report(busiest)?))
    }
}

impl From<RouterSettings> for kernel::RouterSettings {
    fn from(settings: RouterSettings) -> Self {
        let links = settings.links.iter().map(|link| link_settings(link, &settings.hub.addresses)).collect();
        Self { hub: settings.hub.key.0, links, tun: settings.tun }
    }
}

fn link_settings(link: &LinkSettings, hub: &[SocketAddr]) -> kernel::LinkSettings {
    kernel::LinkSettings {
        name: link.bond.name.clone(),
        device: link.device.clone(),
        mark: link.mark,
        generation: link.generation,
        mtu: link.mtu,
        hub_addresses: link.hub_addresses(hub),
        backup: link.bond.tier == Tier::Backup,
        cost: link.bond.cost,
        enabled: link.bond.enabled,
    }
}

impl From<HubSettings> for kernel::HubSettings {
    fn from(settings: HubSettings) -> Self {
        let routers = settings.routers.into_iter().map(|router| (router.name, router.key.0)).collect();
        Self { routers, guard: settings.guard, most_flows: settings.limits.flows as usize }
    }
}

/// Leaves out of a status what only the bond measures.
pub(super) fn trim(status: &mut Status) {
    for bond in status.routers.iter_mut().map(|router| &mut router.bond).chain([&mut status.bond]) {
        bond.session = None;
        bond.limit.take_if(|limit| limit.code != LimitCode::NoHub);
    }
}

fn relay(notify: Notify) -> kernel::Notify {
    Box::new(move |notice| {
        notify(match notice {
            kernel::Notice::HubReachable(reachable) => Notice::HubReachable(reachable),
            kernel::Notice::HubHasIpv6(has) => Notice::HubHasIpv6(has),
            kernel::Notice::HubRestarted => Notice::HubRestarted,
            kernel::Notice::Link { name, live } => {
                let state = if live { LinkState::Healthy } else { LinkState::Failed };
                Notice::Link { name, state, carrier: Carrier::Udp }
            }
            kernel::Notice::Router { name, connected } => Notice::Router { name, connected },
            kernel::Notice::Failed(error) => Notice::Failed(error),
        })
    })
}

fn snapshot(report: Report) -> Snapshot {
    Snapshot {
        sessions: report.sessions.into_iter().map(session).collect(),
        counters: report.counters,
        dropped: bond::DropCounters { malformed: report.messages_malformed, ..Default::default() },
        problems: report.problems.into_iter().map(|(code, message)| Problem { code, message }).collect(),
        ..Snapshot::default()
    }
}

/// Queues, loss and capacity are the kernel's business here, and stay at their defaults.
fn session(report: SessionReport) -> SessionSnapshot {
    let stats = bond::SessionStats {
        reachable: report.links.iter().any(|link| link.live),
        flows: report.flows,
        ..Default::default()
    };
    SessionSnapshot {
        name: report.name,
        stats,
        links: report.links.into_iter().map(link).collect(),
        flows: report.busiest.into_iter().map(flow).collect(),
        devices: Vec::new(),
    }
}

fn link(report: LinkReport) -> LinkSnapshot {
    let tier = if report.backup { Tier::Backup } else { Tier::Always };
    let stats = bond::LinkStats {
        state: match (report.live, report.silent_for) {
            (true, _) if report.delayed => LinkState::Suspect,
            (true, _) => LinkState::Healthy,
            (false, Some(_)) => LinkState::Failed,
            (false, None) => LinkState::Joining,
        },
        standby: report.standby,
        rtt: report.rtt,
        mtu: report.mtu,
        silent_for: report.silent_for,
        settings: bond::LinkSettings {
            tier,
            cost: report.cost,
            enabled: report.enabled,
            ..bond::LinkSettings::new(report.name)
        },
        id: bond::LinkId(0),
        path: None,
        capacity: None,
        peer_capacity: None,
        full: false,
        peer_full: false,
        min_rtt: None,
        queue_delay: Duration::ZERO,
        loss: 0.0,
        receive_loss: 0.0,
        competing: false,
        in_flight: 0,
        counters: bond::LinkCounters::default(),
    };
    let transfer = report.transfer;
    LinkSnapshot {
        remote: transfer.endpoint,
        wire_sent: transfer.sent,
        wire_received: transfer.received,
        error: report.error,
        stats,
    }
}

fn flow(FlowReport { source, destination, sent, received, rate }: FlowReport) -> FlowSnapshot {
    FlowSnapshot { protocol: proxy::Protocol::Tcp, source, destination: destination.to_string(), sent, received, rate }
}
