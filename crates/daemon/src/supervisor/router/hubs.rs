//! Which hub is in use, where the hubs are, and whether the router has given up waiting for one.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use config::{HubEntry, RouterConfig};
use model::engine::LinkSnapshot;
use model::{Carrier, CarrierChoice, EngineKind, WithoutHub};
use tracing::info;

use super::addresses::{AddressBook, FILE};
use super::errand::{Errand, spends_budgets};
use super::links::{Link, Links};
use super::survey::{Route, Survey};
use super::way::{self, Way};
use super::{Event, resolve};
use crate::state::StateFolder;
use crate::supervisor;

/// How soon a name with no trusted address is looked up again.
const LOOKUP_RETRY: Duration = Duration::from_secs(2);
/// The spare hubs are tried once in this many `failover` times: a kilobyte a minute, by default.
const SPARE_CHECK: u32 = 6;
/// The same, when every link is metered.
const METERED_SPARE_CHECK: u32 = 90;

struct Lookup {
    errand: Errand,
    began: Instant,
    failure: Option<String>,
}

pub(super) struct Hubs {
    /// The place in the config of the hub in use.
    pub index: usize,
    /// `None` while the hub answers.
    pub silent_since: Option<Instant>,
    /// The hub has been silent for too long, and no other answers.
    pub given_up: bool,
    /// Whether the hub in use reaches IPv6; unknown until it has answered.
    pub ipv6: Option<bool>,
    /// The hubs that the router left, or skipped, because they did not answer.
    pub passed_over: Vec<HubEntry>,
    /// The hubs that are not in use, and did not answer when last tried.
    pub silent_spares: Vec<HubEntry>,
    spare_check: Errand,
    book: AddressBook,
    lookups: HashMap<String, Lookup>,
    survey: Errand,
    engine_check: Errand,
    /// The hub in use is silent because it runs the other engine.
    pub engine_differs: bool,
    /// Until when idle budgets are lifted.
    calling_until: Option<Instant>,
    events: Sender<supervisor::Event>,
}

impl Hubs {
    pub fn load(state: &mut StateFolder, events: &Sender<supervisor::Event>) -> Self {
        Self {
            index: 0,
            silent_since: Some(Instant::now()),
            given_up: false,
            ipv6: None,
            passed_over: Vec::new(),
            silent_spares: Vec::new(),
            spare_check: Errand::default(),
            book: AddressBook::new(state.load(FILE)),
            lookups: HashMap::new(),
            survey: Errand::default(),
            engine_check: Errand::default(),
            engine_differs: false,
            calling_until: None,
            events: events.clone(),
        }
    }

    /// The addresses that every link may use.
    pub fn trusted(&self, hub: &HubEntry) -> Vec<SocketAddr> {
        with_port(hub, self.book.trusted(&hub.endpoint.host).to_vec())
    }

    /// Those that are trusted or, while there is none, all that are being tried.
    pub fn addresses(&self, hub: &HubEntry) -> Vec<SocketAddr> {
        with_port(hub, self.book.known(&hub.endpoint.host))
    }

    /// Where one link looks for a hub, likeliest first.
    pub fn addresses_on(&self, hub: &HubEntry, link: &Link) -> Vec<SocketAddr> {
        with_port(hub, self.book.for_link(&hub.endpoint.host, &link.name))
    }

    /// Trusts the address at which a link hears the hub. Says whether that address is new.
    pub fn heard(&mut self, hub: &HubEntry, link: &LinkSnapshot, state: &mut StateFolder) -> bool {
        let heard = link.silent_for.and_then(|silence| Instant::now().checked_sub(silence));
        let (Some(remote), Some(heard)) = (link.remote, heard) else { return false };
        let (host, address) = (&hub.endpoint.host, remote.ip().to_canonical());
        let is_new = self.book.authenticated(host, &link.name, address, heard);
        if is_new {
            info!("{host} is at {address}");
            state.save(FILE, &self.book.trusted);
        }
        is_new
    }

    /// Why the hub's name could not be looked up.
    pub fn lookup_failure(&self, hub: &HubEntry) -> Option<&str> {
        self.lookups.get(&hub.endpoint.host)?.failure.as_deref()
    }

    /// Whether links with an idle budget should call the hub now. They otherwise call only when traffic waits, and
    /// none does while it is refused or sent directly.
    pub fn is_calling(&self) -> bool {
        self.given_up && self.calling_until.is_some_and(|until| Instant::now() < until)
    }

    pub fn set_reachable(&mut self, reachable: bool) {
        if reachable {
            (self.silent_since, self.given_up, self.engine_differs) = (None, false, false);
            self.survey.forget();
        } else if self.silent_since.is_none() {
            self.silent_since = Some(Instant::now());
            self.lookups.values_mut().for_each(|lookup| lookup.errand.runs = 0);
        }
    }

    /// The place in a new config of the hub to use: the same one, if it is still there.
    pub fn place_in(&self, old: &RouterConfig, new: &RouterConfig) -> usize {
        let in_use = &old.hubs[self.index];
        let same = new.hubs.iter().position(|hub| hub == in_use);
        same.or_else(|| new.hubs.iter().position(|hub| hub.public_key == in_use.public_key)).unwrap_or(0)
    }

    /// Starts whichever errands are due.
    pub fn tick(&mut self, config: &RouterConfig, links: &Links, intercepting: bool, without_hub: WithoutHub) {
        let is_configured = |host: &str| config.hubs.iter().any(|hub| hub.endpoint.host == host);
        self.lookups.retain(|host, _| is_configured(host));
        self.book.retain(is_configured, |name| links.current.iter().any(|link| link.name == name && link.is_ready()));
        self.passed_over.retain(|hub| config.hubs.contains(hub));
        self.silent_spares.retain(|hub| config.hubs.contains(hub) && *hub != config.hubs[self.index]);
        for hub in config.hubs.iter().filter(|hub| hub.endpoint.address().is_none()) {
            self.look_up_if_due(hub, config, links, intercepting);
        }
        self.check_engine_if_due(config, links);
        self.check_spares_if_due(config, links);
        let is_overdue = self.silent_since.is_some_and(|since| since.elapsed() >= config.failover);
        if !is_overdue || !self.survey.is_due(config.failover) {
            return;
        }
        let survey = self.survey_of_spares(config, &self.ways(links, self.survey.runs));
        if without_hub != WithoutHub::Wait && intercepting && spends_budgets(self.survey.runs) {
            self.calling_until = Some(Instant::now() + (config.failover / 3).max(Duration::from_secs(2)));
        }
        self.survey.start(&self.events, move || Event::Surveyed(survey.first_answering()));
    }

    /// Each link's ways to a hub.
    fn routes(&self, hub: &HubEntry, ways: &[Way]) -> Vec<Route> {
        let trusted = self.trusted(hub);
        let mut routes = Vec::new();
        for way in ways {
            let own = way.link.entry.hub;
            let addresses = own.map_or_else(|| self.addresses_on(hub, &way.link), |own| vec![own]);
            for address in addresses.into_iter().filter(|address| way.reaches(address.ip())) {
                // A portal accepts connections at the address that it gave.
                let is_credible = own.is_some() || trusted.contains(&address) || way::is_public(address.ip());
                routes.push((Way { trusts_tcp: way.trusts_tcp && is_credible, ..way.clone() }, address));
            }
        }
        routes
    }

    fn survey_of_spares(&self, config: &RouterConfig, ways: &[Way]) -> Survey {
        let spares = config.hubs.iter().enumerate().filter(|(index, _)| *index != self.index);
        let hubs = spares.map(|(_, hub)| (hub.clone(), self.routes(hub, ways))).collect();
        Survey { engine: config.engine, key: config.private_key.clone(), hubs }
    }

    /// A spare that does not answer is otherwise found out only when it is needed.
    fn check_spares_if_due(&mut self, config: &RouterConfig, links: &Links) {
        if config.hubs.len() < 2 || self.silent_since.is_some() {
            return;
        }
        let mut ways = self.ways(links, 0);
        ways.retain(|way| way.link.entry.idle_budget.is_none() && links.works(&way.link.name));
        let is_free = ways.iter().any(|way| !way.link.entry.is_metered());
        ways.retain(|way| !is_free || !way.link.entry.is_metered());
        let every = match is_free {
            true if self.silent_spares.is_empty() => SPARE_CHECK,
            true => 1,
            false => METERED_SPARE_CHECK,
        };
        let is_looking_up = self.lookups.values().any(|lookup| !lookup.errand.is_due(Duration::ZERO));
        if !ways.is_empty() && !is_looking_up && self.spare_check.is_due(config.failover * every) {
            let survey = self.survey_of_spares(config, &ways);
            self.spare_check.start(&self.events, move || Event::SparesChecked(survey.silent()));
        }
    }

    pub fn spares_checked(&mut self, silent: Vec<HubEntry>) {
        self.spare_check.end();
        // An outage of the links silences every hub.
        if self.silent_since.is_none() {
            self.silent_spares = silent;
        }
    }

    /// The list of hubs has changed.
    pub fn check_spares_soon(&mut self) {
        self.spare_check.forget();
    }

    /// Each engine's hub ignores the other's handshake, so only trying the other tells that from a hub that is down.
    fn check_engine_if_due(&mut self, config: &RouterConfig, links: &Links) {
        let never_answered =
            self.ipv6.is_none() && self.silent_since.is_some_and(|since| since.elapsed() >= config.failover / 2);
        if !never_answered || !self.engine_check.is_due(config.failover) {
            return;
        }
        let mut ways = self.ways(links, 0);
        ways.retain(|way| way.link.entry.idle_budget.is_none());
        ways.iter_mut().for_each(|way| way.trusts_tcp = false);
        let engine = if config.engine == EngineKind::Bond { EngineKind::Mptcp } else { EngineKind::Bond };
        let hub = &config.hubs[self.index];
        let hubs = vec![(hub.clone(), self.routes(hub, &ways))];
        let survey = Survey { engine, key: config.private_key.clone(), hubs };
        self.engine_check.start(&self.events, move || Event::EngineChecked(survey.first_answering().is_some()));
    }

    pub fn engine_checked(&mut self, differs: bool) {
        self.engine_check.end();
        self.engine_differs = differs && self.silent_since.is_some();
    }

    fn look_up_if_due(&mut self, hub: &HubEntry, config: &RouterConfig, links: &Links, intercepting: bool) {
        let host = &hub.endpoint.host;
        let runs = self.lookups.get(host).map_or(0, |lookup| lookup.errand.runs);
        let mut ways = self.ways(links, runs);
        let fresh = || Lookup { errand: Errand::default(), began: Instant::now(), failure: None };
        let lookup = self.lookups.entry(host.clone()).or_insert_with(fresh);
        let every = match self.silent_since {
            // A spare may have moved.
            None if self.silent_spares.contains(hub) => {
                ways.retain(|way| way.link.entry.idle_budget.is_none());
                config.failover * SPARE_CHECK
            }
            None => Duration::MAX,
            Some(_) if !self.book.trusted(host).is_empty() => config.failover,
            Some(_) => (LOOKUP_RETRY * (1 + runs / 4)).min(config.failover),
        };
        if lookup.errand.is_due(every) && links.current.iter().any(|link| link.is_ready()) {
            let (host, servers, events) = (host.clone(), config.name_servers.clone(), self.events.clone());
            lookup.began = Instant::now();
            lookup.errand.start(&self.events, move || {
                let outcome = resolve::look_up(&host, &ways, &servers, intercepting, |link, addresses| {
                    let (host, link) = (host.clone(), link.map(str::to_owned));
                    let _ = events.send(supervisor::Event::Router(Event::Offered { host, link, addresses }));
                });
                Event::LookedUp { host, failure: outcome.err() }
            });
        }
    }

    /// The links for an errand that has run `runs` times in vain. On its first run, those with an idle budget join in
    /// only if there is no other.
    fn ways(&self, links: &Links, runs: u32) -> Vec<Way> {
        let usable = || links.current.iter().filter(|link| link.is_ready() && link.is_allowed());
        let all_budgeted = usable().all(|link| link.entry.idle_budget.is_some());
        let spends = spends_budgets(runs) || (runs == 0 && all_budgeted);
        let ways = usable().filter(|link| spends || link.entry.idle_budget.is_none()).map(|link| {
            // A middlebox may accept any connection, so one counts only where UDP is known to fail, or when the
            // hub has never answered and there are no flows to lose.
            let trusts_tcp = match link.entry.carrier {
                CarrierChoice::Auto => self.ipv6.is_none() || links.carrier(&link.name) == Some(Carrier::Tcp),
                fixed => fixed == CarrierChoice::Tcp,
            };
            Way { link: link.clone(), trusts_tcp }
        });
        ways.collect()
    }

    /// An answer that came over `link`, or with none, from this machine and so for all of them.
    pub fn offered(&mut self, host: &str, link: Option<&str>, addresses: &[IpAddr], links: &Links) {
        for one in links.current.iter().filter(|one| link.is_none_or(|link| link == one.name)) {
            self.book.offer(Instant::now(), host, &one.name, addresses);
        }
    }

    pub fn looked_up(&mut self, host: &str, failure: Option<String>) {
        let Some(lookup) = self.lookups.get_mut(host) else { return };
        lookup.errand.end();
        lookup.failure = failure;
        self.book.lookup_ended(host, lookup.began);
    }

    pub fn surveyed(&mut self, answering: Option<&HubEntry>, config: &RouterConfig) {
        self.survey.end();
        // The hub may have answered, and even gone again, while the survey ran.
        if self.silent_since.is_none_or(|since| since.elapsed() < config.failover) {
            return self.survey.forget();
        }
        match config.hubs.iter().position(|hub| Some(hub) == answering) {
            Some(index) => {
                info!("moving to the hub at {}, which answers", config.hubs[index].endpoint);
                self.passed_over = config.hubs[..index].to_vec();
                (self.index, self.silent_since) = (index, Some(Instant::now()));
                self.check_spares_soon();
            }
            None => self.given_up = true,
        }
    }
}

fn with_port(hub: &HubEntry, found: Vec<IpAddr>) -> Vec<SocketAddr> {
    let found = found.into_iter().map(|ip| SocketAddr::new(ip, hub.endpoint.port));
    hub.endpoint.address().into_iter().chain(found).collect()
}
