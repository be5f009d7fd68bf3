//! The router's role: keeps the data path and the host in step with the config, the links and the hubs.

mod addresses;
mod choice;
mod commands;
mod errand;
mod hubs;
mod links;
mod lookout;
mod plan;
mod quota;
mod reach;
mod report;
mod resolve;
mod rules;
mod survey;
mod way;

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use host::Host;
use tracing::{debug, info};

use self::choice::Choice;
use self::hubs::Hubs;
use self::links::Links;
use self::lookout::{Lookout, Sighting};
use self::quota::{Quotas, Reading};
pub(crate) use self::reach::{Reach, try_links};
use super::engines;
use super::{Ending, Role, needs_restart, notifier, restart_for};
use crate::report::History;
use crate::state::StateFolder;
use crate::{Error, descriptors, supervisor, system, wiring};
use config::{Config, HubEntry, RouterConfig};
use model::WithoutHub;
use model::engine::Engine;
use model::engine::{Intercept, Notice, RouterSettings, RouterSetup, Snapshot};
use model::status::{Code, State, Status, Warning};

/// The shortest time between two looks at a quota that is about to run out.
const QUOTA_WATCH: Duration = Duration::from_millis(100);
/// The bytes a second that even an idle link is expected to burst to.
const SUDDEN_RATE: f64 = 25e6;
/// How often the config is compared with the machine's interfaces.
const WIRING_CHECK: Duration = Duration::from_secs(2);

pub(super) enum Event {
    DevicesChanged,
    /// One answer for a hub's name, over this link or from the machine itself.
    Offered {
        host: String,
        link: Option<String>,
        addresses: Vec<IpAddr>,
    },
    LookedUp {
        host: String,
        failure: Option<String>,
    },
    /// The first other hub that answers, while the one in use is silent.
    Surveyed(Option<HubEntry>),
    /// The spare hubs that do not answer.
    SparesChecked(Vec<HubEntry>),
    Sighted(Box<Sighting>),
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
    choice: Option<Choice>,
    /// Why the proxy port cannot be served yet.
    proxy_obstacle: Option<io::Error>,
}

pub(super) struct Router {
    site: Site,
    engine: Box<dyn Engine<RouterSettings>>,
    host: Host,
    /// What the host was last given.
    installed: host::Desired,
    /// Whether the data path has yet to be told of a change.
    engine_is_stale: bool,
    /// Why the last attempt to bring either up to date failed.
    failure: Option<String>,
    state: State,
    metered: Instant,
    lookout: Lookout,
    /// Where the config and the interfaces disagreed, and when that was.
    wiring: Option<(Instant, Vec<Warning>)>,
    events: Sender<supervisor::Event>,
}

impl Site {
    /// Works out what follows from the config and the interfaces, and says whether the data path is affected.
    fn refresh(&mut self) -> bool {
        let needed = self.config.rules.iter().any(|rule| !rule.traffic.interfaces.is_empty());
        let interfaces = if needed { system::interfaces() } else { Vec::new() };
        let interfaces_changed = std::mem::replace(&mut self.interfaces, interfaces) != self.interfaces;
        let calling_changed = std::mem::replace(&mut self.calling, self.hubs.is_calling()) != self.calling;
        let (is_connected, has_given_up) = (self.hubs.silent_since.is_none(), self.hubs.given_up);
        self.choice = self.choice.and_then(|choice| choice.advance(Instant::now(), is_connected, has_given_up));
        let proxy_opens = self.proxy_obstacle.take().is_some() && {
            self.proxy_obstacle = proxy_obstacle(&self.config);
            self.proxy_obstacle.is_none()
        };
        self.links.refresh(&self.config, &self.quotas) || interfaces_changed || calling_changed || proxy_opens
    }

    /// Notes which links hear the hub, and where. Says whether the data path is affected.
    fn observe(&mut self, snapshot: &Snapshot, state: &mut StateFolder) -> bool {
        let links = snapshot.sessions.iter().flat_map(|session| &session.links);
        let mut found_address = false;
        for link in links.filter(|link| link.state == model::engine::LinkState::Healthy) {
            // A link that is not probed stays healthy however long the hub is silent.
            if self.hubs.silent_since.is_none() {
                self.links.saw_working(&link.name, Some(link.carrier));
            }
            found_address |= self.hubs.heard(&self.config.hubs[self.hubs.index], link, state);
        }
        found_address
    }

    /// Whether unbonded traffic has, or soon will have, links to choose from that no hub vouches for.
    fn needs_lookout(&self) -> bool {
        let is_silent = self.hubs.silent_since.is_some_and(|since| since.elapsed() >= self.config.failover / 2);
        let has_traffic =
            self.without_hub() == WithoutHub::Direct || self.config.bypasses.iter().any(|one| one.link.is_none());
        let is_needed = self.state() == State::Direct || (is_silent && has_traffic);
        self.intercepting && is_needed && self.links.fit_for_direct().count() > 1
    }

    /// Charges each quota. Returns how long the nearest could last if its link sped up.
    fn meter(&mut self, snapshot: &Snapshot, elapsed: Duration) -> Option<Duration> {
        let running = snapshot.sessions.first().map_or(&[][..], |session| &session.links);
        let (devices, today) = (system::device_bytes(), quota::today());
        self.quotas.forget_devices_except(|name| self.links.current.iter().any(|link| link.name == name));
        let mut soonest = None;
        for link in &self.links.current {
            let running = running.iter().find(|running| running.name == link.name);
            let reading = Reading {
                bond: running.map(|running| running.wire_sent + running.wire_received),
                device: link
                    .device
                    .as_ref()
                    .and_then(|device| Some((device.name.as_str(), *devices.get(&device.name)?))),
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
        let config = within_descriptors(config);
        let intercepting = !config.proxy_only && host::check_privilege().is_ok();
        let (links, hubs, mut quotas) = (Links::load(state), Hubs::load(state, events), Quotas::load(state));
        quotas.follow(&config.links);
        // A router that intercepts can carry traffic without its proxy port, and an address may be yet to come.
        let proxy_obstacle = proxy_obstacle(&config).filter(|error| intercepting || is_absent_address(error));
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
            choice: None,
            proxy_obstacle,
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
            engines::start_router(&site.config, state.path(), setup, site.engine_settings(), notifier(events))?;
        let was_blocked = host::is_recorded(state.path());
        let changes = events.clone();
        let host = Host::start(state.path(), installed.clone(), move |_: &[host::Link]| {
            let _ = changes.send(supervisor::Event::Router(Event::DevicesChanged));
        })?;
        site.links.devices = host.links();
        site.tun = host.tun();
        let mut router = Self {
            state: site.state(),
            site,
            engine,
            host,
            installed,
            engine_is_stale: true,
            failure: None,
            metered: Instant::now(),
            lookout: Lookout::default(),
            wiring: None,
            events: events.clone(),
        };
        if let Err(error) = router.apply() {
            if !was_blocked {
                router.host.stop()?;
            }
            return Err(error);
        }
        // The owner has given up interception, and its block would stop this router's own packets.
        if was_blocked && router.site.config.proxy_only && host::check_privilege().is_ok() {
            host::undo_abandoned(state.path(), false)?;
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
        let without_hub = site.without_hub();
        site.hubs.tick(&site.config, &site.links, site.intercepting, without_hub);
        if site.needs_lookout() {
            let hubs = site.config.hubs.iter().flat_map(|hub| site.hubs.trusted(hub)).collect();
            self.lookout.watch(&self.events, &site.links, hubs, &site.config.name_servers);
        } else {
            self.lookout.rest();
        }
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
        if config.proxy != self.site.config.proxy {
            self.site.proxy_obstacle = proxy_obstacle(&config).filter(is_absent_address);
        }
        if config.hubs != self.site.config.hubs {
            self.site.hubs.check_spares_soon();
        }
        self.site.quotas.follow(&config.links);
        self.wiring = None;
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

fn proxy_obstacle(config: &RouterConfig) -> Option<io::Error> {
    proxy::socket::listen_tcp(config.proxy?).err()
}

fn is_absent_address(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AddrNotAvailable
}

/// The config, with no more flows than there are descriptors for.
fn within_descriptors(mut config: RouterConfig) -> RouterConfig {
    let most = descriptors::most_flows();
    if config.limits.flows > most {
        info!("the limit on open files leaves room for {most} flows");
        config.limits.flows = most;
    }
    config
}

fn log_link(name: &str, state: model::engine::LinkState, carrier: model::Carrier) {
    match state {
        model::engine::LinkState::Healthy => info!("link {name} is healthy, over {}", carrier.name().to_uppercase()),
        model::engine::LinkState::Failed => info!("link {name} has failed"),
        model::engine::LinkState::Lossy => info!("link {name} loses too much to be used"),
        passing => debug!("link {name} is {passing:?}"),
    }
}

impl Role for Router {
    fn reconfigure(&mut self, config: Config) -> Result<(), Error> {
        let Config::Router(new) = config else { return Err(restart_for("`role`")) };
        let new = within_descriptors(new);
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
        Ok(self.engine.snapshot(busiest)?)
    }

    fn describe(&self, snapshot: &Snapshot, history: &History, status: &mut Status) {
        self.site.describe(snapshot, history, status);
        status.warnings.extend(self.failure.iter().map(|failure| Code::NotApplied.says(failure)));
        status.warnings.extend(self.wiring.iter().flat_map(|(_, warnings)| warnings).cloned());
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

    fn handle(&mut self, event: Event, _: &mut StateFolder) {
        let site = &mut self.site;
        match event {
            Event::DevicesChanged => (site.links.devices, site.tun) = (self.host.links(), self.host.tun()),
            Event::Offered { host, link, addresses } => {
                site.hubs.offered(&host, link.as_deref(), &addresses, &site.links)
            }
            Event::LookedUp { host, failure } => site.hubs.looked_up(&host, failure),
            Event::EngineChecked(differs) => site.hubs.engine_checked(differs),
            Event::Surveyed(answering) => site.hubs.surveyed(answering.as_ref(), &site.config),
            Event::SparesChecked(silent) => return site.hubs.spares_checked(silent),
            Event::Sighted(sighting) => {
                self.lookout.sighted(*sighting, &mut site.links);
                return self.reconcile();
            }
        }
        self.engine_is_stale = true;
        self.reconcile();
    }

    fn tick(&mut self, snapshot: &Snapshot, state: &mut StateFolder) -> Option<Duration> {
        self.engine_is_stale |= self.site.observe(snapshot, state);
        if self.wiring.as_ref().is_none_or(|(checked, _)| checked.elapsed() >= WIRING_CHECK) {
            self.wiring = Some((Instant::now(), wiring::examine(&self.site.config, &self.site.links.devices)));
        }
        let elapsed = std::mem::replace(&mut self.metered, Instant::now()).elapsed();
        let lasts = self.site.meter(snapshot, elapsed);
        self.reconcile();
        self.site.quotas.save_if_due(state);
        lasts.map(|time| time.max(QUOTA_WATCH))
    }

    fn router(&mut self) -> Result<&mut Router, Error> {
        Ok(self)
    }

    fn lend_links(&mut self, links: Option<Vec<String>>) -> Result<(), Error> {
        (self.site.lent, self.engine_is_stale) = (links, true);
        self.apply().inspect_err(|_| self.site.lent = None)
    }

    fn stop(self: Box<Self>, ending: Ending, state: &mut StateFolder) -> Result<(), Error> {
        let Self { mut site, engine, host, installed, .. } = *self;
        if let Ok(snapshot) = engine.snapshot(0) {
            site.observe(&snapshot, state);
            site.meter(&snapshot, Duration::ZERO);
        }
        site.quotas.save(state);
        // The data path resets its flows as it stops, and that needs the routes to be in place.
        drop(engine);
        if ending == Ending::Restore || !site.intercepting || site.config.without_hub == WithoutHub::Direct {
            drop(site);
            return Ok(host.stop()?);
        }
        site.choice = None;
        let blocking = site.host_state();
        if blocking != installed {
            host.apply(blocking)?;
        }
        info!("traffic stays blocked until Hawser starts again; `hawser down` lifts the block");
        Ok(())
    }
}
