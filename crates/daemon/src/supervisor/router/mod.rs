//! The router's role: keeps the data path and the host in step with the config, the links and the hubs.

mod hubs;
mod links;
mod plan;
mod quota;
mod reach;
mod report;
mod resolve;
mod rules;
mod survey;
mod way;

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use host::Host;
use tracing::{debug, info};

use self::hubs::Hubs;
use self::links::Links;
use self::quota::{Quotas, Reading};
pub(crate) use self::reach::{Reach, try_links};
use super::data_path::{self, DataPath};
use super::{Role, needs_restart, notifier, restart_for};
use crate::config::{Config, RouterConfig};
use crate::engine::{Intercept, Notice, RouterSettings, RouterSetup, Snapshot};
use crate::state::StateFolder;
use crate::status::{Code, History, State, Status};
use crate::{Error, supervisor, system};

/// The shortest time between two looks at a quota that is about to run out.
const QUOTA_WATCH: Duration = Duration::from_millis(100);
/// The bytes a second that even an idle link is expected to burst to.
const SUDDEN_RATE: f64 = 25e6;

pub(super) enum Event {
    DevicesChanged,
    Resolved {
        host: String,
        addresses: Result<Vec<IpAddr>, String>,
    },
    Surveyed(survey::Findings),
    /// Whether the silent hub answered a handshake of the other engine.
    EngineChecked(bool),
}

/// All that is known of the site, from which [`plan`] works out what should be installed.
struct Site {
    config: RouterConfig,
    /// Whether traffic is taken from the kernel, rather than from the proxy port alone.
    intercepting: bool,
    links: Links,
    hubs: Hubs,
    quotas: Quotas,
    /// Every interface's index and name, while a rule needs them.
    interfaces: Vec<(u32, String)>,
    tun: Option<Arc<OwnedFd>>,
    /// See [`Hubs::is_calling`].
    calling: bool,
    /// The links that a speed test is using.
    lent: Option<Vec<String>>,
}

pub(super) struct Router {
    site: Site,
    engine: Box<dyn DataPath<RouterSettings>>,
    host: Host,
    /// What the host was last given.
    installed: host::Desired,
    /// Whether the data path has yet to be told of a change.
    engine_is_stale: bool,
    /// Why the last attempt to bring either up to date failed.
    failure: Option<String>,
    state: State,
    metered: Instant,
}

impl Site {
    /// Works out what follows from the config and the interfaces, and says whether the data path is affected.
    fn refresh(&mut self) -> bool {
        let needed = self.config.rules.iter().any(|rule| !rule.traffic.interfaces.is_empty());
        let interfaces = if needed { system::interfaces() } else { Vec::new() };
        let interfaces_changed = std::mem::replace(&mut self.interfaces, interfaces) != self.interfaces;
        let calling_changed = std::mem::replace(&mut self.calling, self.hubs.is_calling()) != self.calling;
        self.links.refresh(&self.config, &self.quotas) || interfaces_changed || calling_changed
    }

    /// Charges each quota. Returns how long the nearest could last if its link sped up.
    fn meter(&mut self, snapshot: &Snapshot, elapsed: Duration) -> Option<Duration> {
        let running = snapshot.sessions.first().map_or(&[][..], |session| &session.links);
        let (devices, today) = (system::device_bytes(), quota::today());
        let mut soonest = None;
        for link in &self.links.current {
            let running = running.iter().find(|running| running.stats.settings.name == link.name);
            let reading = Reading {
                bond: running.map(|running| running.wire_sent + running.wire_received),
                device: link.device.as_ref().and_then(|device| devices.get(&device.name).copied()),
            };
            let bytes = self.quotas.read(&link.name, reading);
            let Some(quota) = link.entry.quota else { continue };
            self.quotas.charge(&link.entry.name, quota, bytes, today);
            let left = self.quotas.left(&link.entry.name, quota);
            if left > 0 {
                let rate = (2.0 * bytes as f64 / elapsed.as_secs_f64()).max(SUDDEN_RATE);
                let lasts = Duration::try_from_secs_f64(left as f64 / rate);
                soonest = soonest.into_iter().chain(lasts).min();
            }
        }
        soonest
    }
}

impl Router {
    pub fn start(
        config: RouterConfig,
        events: &Sender<supervisor::Event>,
        state: &mut StateFolder,
    ) -> Result<Self, Error> {
        let intercepting = !config.proxy_only && host::check_privilege().is_ok();
        let (links, hubs, quotas) = (Links::load(state), Hubs::load(state, events), Quotas::load(state));
        let mut site = Site {
            config,
            intercepting,
            links,
            hubs,
            quotas,
            interfaces: Vec::new(),
            tun: None,
            calling: false,
            lent: None,
        };
        let installed = site.host_state();
        host::preflight(&installed)?;
        let intercept =
            Intercept { port: host::TPROXY_PORT, mark: host::mark::DIRECT, forward_mark: host::mark::FORWARD };
        let setup = RouterSetup {
            key: site.config.private_key.clone(),
            limits: site.config.limits,
            intercept: intercepting.then_some(intercept),
            pin_to_core: site.config.core,
        };
        // The data path comes first, so that a busy port changes nothing, and no packet is diverted to nobody.
        let engine =
            data_path::start_router(&site.config, state.path(), setup, site.engine_settings(), notifier(events))?;
        let events = events.clone();
        let host = Host::start(state.path(), installed.clone(), move |_: &[host::Link]| {
            let _ = events.send(supervisor::Event::Router(Event::DevicesChanged));
        })?;
        site.links.devices = host.links();
        site.tun = host.tun();
        let (state, metered) = (site.state(), Instant::now());
        let mut router = Self { site, engine, host, installed, engine_is_stale: true, failure: None, state, metered };
        if let Err(error) = router.apply() {
            router.host.stop()?;
            return Err(error);
        }
        if let Some(proxy) = router.engine.snapshot(0)?.proxy {
            info!("serving SOCKS5 and HTTP on {proxy}");
        }
        Ok(router)
    }

    fn apply(&mut self) -> Result<(), Error> {
        self.engine_is_stale |= self.site.refresh();
        if self.engine_is_stale {
            self.engine.apply(self.site.engine_settings())?;
            self.engine_is_stale = false;
        }
        let desired = self.site.host_state();
        if desired != self.installed {
            self.host.apply(desired.clone())?;
            self.installed = desired;
        }
        Ok(())
    }

    /// Brings everything up to date. A failure becomes a warning, and the next tick tries again.
    fn reconcile(&mut self) {
        self.failure = self.apply().err().map(|error| error.to_string());
        let site = &mut self.site;
        site.hubs.tick(&site.config, &site.links, site.intercepting);
        if std::mem::replace(&mut self.state, site.state()) != self.state {
            let hub = &site.config.hubs[site.hubs.index].endpoint;
            match self.state {
                State::Connected => info!("connected to the hub at {hub}"),
                State::Direct => info!("no hub answers, so new connections go out directly"),
                State::Blocked => info!("no hub answers, so new connections are refused"),
                _ => info!("waiting for the hub at {hub}"),
            }
        }
    }

    /// Puts a config in force, host first, since the links that the host finds depend on it.
    fn adopt(&mut self, config: RouterConfig, hub: usize) -> Result<(), Error> {
        (self.site.config, self.site.hubs.index, self.engine_is_stale) = (config, hub, true);
        self.site.refresh();
        let desired = self.site.host_state();
        if desired.links != self.installed.links {
            self.host.apply(desired.clone())?;
            (self.installed, self.site.links.devices) = (desired, self.host.links());
        }
        self.apply()
    }
}

fn log_link(name: &str, state: bond::LinkState, carrier: bond::Carrier) {
    match state {
        bond::LinkState::Healthy => info!("link {name} is healthy, over {}", carrier.name().to_uppercase()),
        bond::LinkState::Failed => info!("link {name} has failed"),
        bond::LinkState::Lossy => info!("link {name} loses too much to be used"),
        passing => debug!("link {name} is {passing:?}"),
    }
}

impl Role for Router {
    fn reconfigure(&mut self, config: Config) -> Result<(), Error> {
        let Config::Router(new) = config else { return Err(restart_for("`role`")) };
        let (old, old_hub) = (self.site.config.clone(), self.site.hubs.index);
        needs_restart([
            ("`engine`", new.engine != old.engine),
            ("`direct`", new.mptcp_direct != old.mptcp_direct),
            ("`private_key`", new.private_key != old.private_key),
            ("whether the router intercepts", new.proxy_only != old.proxy_only),
            ("[limits]", new.limits != old.limits),
            ("[web]", new.web != old.web),
            ("`core`", new.core != old.core),
        ])?;
        let hub = self.site.hubs.place_in(&old, &new);
        let outcome = self.adopt(new, hub);
        if outcome.is_err() {
            // If even this fails, `reconcile` reports it and keeps trying.
            let _ = self.adopt(old, old_hub);
        }
        self.reconcile();
        outcome
    }

    fn snapshot(&self, busiest: usize) -> Result<Snapshot, Error> {
        self.engine.snapshot(busiest)
    }

    fn describe(&self, snapshot: &Snapshot, history: &History, status: &mut Status) {
        self.site.describe(snapshot, history, status);
        status.warnings.extend(self.failure.iter().map(|failure| Code::NotApplied.says(failure)));
    }

    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::HubReachable(reachable) => self.site.hubs.set_reachable(reachable),
            Notice::HubHasIpv6(ipv6) => self.site.hubs.ipv6 = Some(ipv6),
            Notice::HubRestarted => return info!("the hub had forgotten this router's flows, so they were reset"),
            Notice::Link { name, state, carrier } => return log_link(&name, state, carrier),
            other => return debug!("{other:?}"),
        }
        self.reconcile();
    }

    fn handle(&mut self, event: Event, state: &mut StateFolder) {
        let site = &mut self.site;
        match event {
            Event::DevicesChanged => (site.links.devices, site.tun) = (self.host.links(), self.host.tun()),
            Event::Resolved { host, addresses } => site.hubs.resolved(host, addresses, state),
            Event::EngineChecked(differs) => site.hubs.engine_checked(differs),
            Event::Surveyed(findings) => {
                findings.sound_links.iter().for_each(|name| site.links.saw_working(name, None));
                site.hubs.surveyed(&findings, &site.config);
            }
        }
        self.engine_is_stale = true;
        self.reconcile();
    }

    fn tick(&mut self, snapshot: &Snapshot, state: &mut StateFolder) -> Option<Duration> {
        for link in snapshot.sessions.iter().flat_map(|session| &session.links).map(|link| &link.stats) {
            if link.state == bond::LinkState::Healthy {
                self.site.links.saw_working(&link.settings.name, Some(link.settings.carrier));
            }
        }
        let elapsed = std::mem::replace(&mut self.metered, Instant::now()).elapsed();
        let lasts = self.site.meter(snapshot, elapsed);
        self.reconcile();
        self.site.quotas.save_if_due(state);
        lasts.map(|time| time.max(QUOTA_WATCH))
    }

    fn switch_link(&mut self, name: &str, on: bool, state: &mut StateFolder) -> Result<(), Error> {
        self.site.links.switch(name, on, state)?;
        self.reconcile();
        Ok(())
    }

    fn lend_links(&mut self, links: Option<Vec<String>>) -> Result<(), Error> {
        (self.site.lent, self.engine_is_stale) = (links, true);
        self.apply().inspect_err(|_| self.site.lent = None)
    }

    fn stop(self: Box<Self>, state: &mut StateFolder) -> Result<(), Error> {
        let Self { mut site, engine, host, .. } = *self;
        if let Ok(snapshot) = engine.snapshot(0) {
            site.meter(&snapshot, Duration::ZERO);
        }
        site.quotas.save(state);
        // The data path resets its flows as it stops, and that needs the routes to be in place.
        drop((engine, site));
        Ok(host.stop()?)
    }
}
