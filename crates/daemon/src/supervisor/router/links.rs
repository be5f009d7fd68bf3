//! The links as they are now: the config's entries joined with the interfaces that match them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use config::{self, LinkEntry, RouterConfig};
use model::{Carrier, Profile, UpDown, engine};
use tracing::info;

use super::quota::Quotas;
use crate::Error;
use crate::state::StateFolder;

pub(super) const FILE: &str = "links.json";
/// Links last seen working within this time of each other are taken to be equally sound.
const EQUALLY_SOUND: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Link {
    pub name: String,
    pub entry: LinkEntry,
    /// Absent if the entry has no interface, or none that exists.
    pub device: Option<host::Link>,
    /// Turned off by command.
    pub off: bool,
    pub over_quota: bool,
}

impl Link {
    pub fn new(entry: LinkEntry, device: Option<&host::Link>) -> Self {
        let name = device.map_or_else(|| entry.name.clone(), |device| entry.link_name(&device.name));
        Self { name, entry, device: device.cloned(), off: false, over_quota: false }
    }

    /// Whether it could carry packets, were it allowed to.
    pub fn is_ready(&self) -> bool {
        self.device.as_ref().map_or(self.entry.interface.is_none(), host::Link::usable)
    }

    pub fn is_allowed(&self) -> bool {
        !self.off && !self.over_quota
    }

    /// Unbonded traffic takes the link for which this is least.
    pub fn price(&self) -> (model::Tier, u8, bool) {
        (self.entry.tier, self.entry.cost, self.entry.is_metered())
    }

    /// Whether `word`, from a rule or a command, means this link.
    pub fn is_called(&self, word: &str) -> bool {
        let device = self.device.as_ref().map(|device| &device.name);
        word == self.entry.name || [&self.name].into_iter().chain(device).any(|name| host::glob_matches(word, name))
    }

    pub fn settings(&self) -> model::LinkSettings {
        let entry = &self.entry;
        let profile = match entry.profile {
            Profile::Standard => model::LinkSettings::new(&self.name),
            Profile::Iridium => model::LinkSettings::iridium(&self.name),
        };
        let (known, usual) = (entry.known_rate, profile.known_rate);
        model::LinkSettings {
            tier: entry.tier,
            cost: entry.cost,
            enabled: self.is_allowed(),
            cap: entry.cap,
            known_rate: UpDown { up: known.up.or(usual.up), down: known.down.or(usual.down) },
            idle_budget: entry.idle_budget.or(profile.idle_budget),
            ..profile
        }
    }

    pub fn for_engine(&self, calling: bool, hub_candidates: Vec<SocketAddr>) -> engine::WanLink {
        let (device, settings) = (self.device.as_ref(), self.settings());
        let identity = device.map(|device| {
            (device.index, [&device.v4, &device.v6].map(|family| family.as_ref().map(|attached| attached.address)))
        });
        engine::WanLink {
            device: device.map(|device| device.name.clone()),
            generation: BuildHasherDefault::<DefaultHasher>::default().hash_one(identity),
            mark: device.and_then(|device| device.mark),
            ipv4: device.is_none_or(|device| device.v4.is_some()),
            ipv6: device.is_none_or(|device| device.v6.is_some()),
            mtu: device.map(|device| u16::try_from(device.mtu).unwrap_or(u16::MAX)),
            hub_address: self.entry.hub,
            hub_candidates,
            carrier: self.entry.carrier,
            bond: model::LinkSettings { idle_budget: settings.idle_budget.filter(|_| !calling), ..settings },
        }
    }
}

/// When a link was last seen to work, and over what.
struct Health {
    /// Forgotten once it is found not to.
    worked: Option<Instant>,
    carrier: Carrier,
}

pub(super) struct Links {
    /// What the host last reported.
    pub devices: Vec<host::Link>,
    /// In the config's order.
    pub current: Vec<Link>,
    /// The names of links, and of whole entries, that were turned off.
    off: BTreeSet<String>,
    /// Those of them that come back on at this time, unless confirmed. They are not saved as off.
    pub on_trial: BTreeMap<String, Instant>,
    health: HashMap<String, Health>,
}

impl Links {
    pub fn load(state: &mut StateFolder) -> Self {
        Self {
            devices: Vec::new(),
            current: Vec::new(),
            off: state.load(FILE),
            on_trial: BTreeMap::new(),
            health: HashMap::new(),
        }
    }

    /// Works the links out afresh, and says whether any has changed.
    pub fn refresh(&mut self, config: &RouterConfig, quotas: &Quotas) -> bool {
        for (name, _) in self.on_trial.extract_if(.., |_, deadline| Instant::now() >= *deadline) {
            info!("link {name} is on again, since turning it off was not confirmed");
            self.off.remove(&name);
        }
        let link = |(entry, device): (LinkEntry, Option<&host::Link>)| {
            let link = Link::new(entry, device);
            let off = self.off.contains(&link.name) || self.off.contains(&link.entry.name);
            let over_quota = link.entry.quota.is_some_and(|quota| quotas.left(&link.entry.name, quota) == 0);
            Link { off, over_quota, ..link }
        };
        let links: Vec<_> = pair(config, &self.devices).into_iter().map(link).collect();
        let ready =
            |links: &[Link]| links.iter().filter(|link| link.is_ready()).map(|link| link.name.clone()).collect();
        let (before, after): (BTreeSet<_>, BTreeSet<_>) = (ready(&self.current), ready(&links));
        after.difference(&before).for_each(|name| info!("link {name} is up"));
        before.difference(&after).for_each(|name| info!("link {name} is down"));
        self.health.retain(|name, _| after.contains(name));
        std::mem::replace(&mut self.current, links) != self.current
    }

    pub fn saw_working(&mut self, name: &str, carrier: Option<Carrier>) {
        let carrier = carrier.or(self.carrier(name)).unwrap_or_default();
        self.health.insert(name.to_owned(), Health { worked: Some(Instant::now()), carrier });
    }

    pub fn doubt(&mut self, name: &str) {
        if let Some(health) = self.health.get_mut(name) {
            health.worked = None;
        }
    }

    fn worked(&self, name: &str) -> Option<Instant> {
        self.health.get(name)?.worked
    }

    pub fn works(&self, name: &str) -> bool {
        self.worked(name).is_some_and(|time| time.elapsed() < EQUALLY_SOUND)
    }

    /// What the link last worked over.
    pub fn carrier(&self, name: &str) -> Option<Carrier> {
        self.health.get(name).map(|health| health.carrier)
    }

    /// The links that may carry unbonded traffic. That has no queue of ours, so it would bury a very slow link.
    pub fn fit_for_direct(&self) -> impl Iterator<Item = &Link> {
        self.current
            .iter()
            .filter(|link| link.is_ready() && link.is_allowed() && link.entry.profile != Profile::Iridium)
    }

    /// The links that may carry unbonded traffic, best first: those most lately seen working, by tier and cost.
    pub fn ranked_for_direct(&self) -> Vec<&Link> {
        let worked = |link: &Link| self.worked(&link.name);
        let latest = self.fit_for_direct().filter_map(worked).max();
        let is_doubtful = |link| worked(link).map(|time| time + EQUALLY_SOUND) < latest;
        let mut ranked: Vec<_> = self.fit_for_direct().collect();
        ranked.sort_by_key(|&link| (is_doubtful(link), link.price()));
        ranked
    }

    /// The interface for unbonded traffic.
    pub fn best_for_direct(&self) -> Option<String> {
        self.ranked_for_direct().first()?.device.as_ref().map(|device| device.name.clone())
    }

    /// The links that a command's `word` means.
    pub fn called(&self, word: &str) -> Result<Vec<&Link>, Error> {
        let called: Vec<_> = self.current.iter().filter(|link| link.is_called(word)).collect();
        if called.is_empty() && !self.off.contains(word) {
            let names = || self.current.iter().map(|link| link.name.as_str());
            let advice = match config::nearest(word, names()) {
                Some(right) => format!("did you mean {right}?"),
                None => "`hawser status` lists them".to_owned(),
            };
            return Err(Error::Refused(format!("there is no link called {word}; {advice}")));
        }
        Ok(called)
    }

    pub fn switch(
        &mut self,
        word: &str,
        on: bool,
        trial: Option<Duration>,
        state: &mut StateFolder,
    ) -> Result<(), Error> {
        let called = self.called(word)?;
        let is_held =
            |link: &&&Link| word != link.entry.name && link.entry.is_pattern() && self.off.contains(&link.entry.name);
        if let Some(link) = called.iter().find(is_held).filter(|_| on) {
            return Err(Error::Refused(format!("all of {0} is off; run `hawser link '{0}' on`", link.entry.name)));
        }
        // An entry's name also covers its interfaces that are yet to come.
        let name = |link: &Link| if word == link.entry.name && !on { word.to_owned() } else { link.name.clone() };
        let names: BTreeSet<_> = called.into_iter().map(name).chain(on.then(|| word.to_owned())).collect();
        for name in names {
            let was_settled_off = self.on_trial.remove(&name).is_none() && self.off.contains(&name);
            if on {
                self.off.remove(&name);
                continue;
            }
            self.on_trial.extend(trial.filter(|_| !was_settled_off).map(|time| (name.clone(), Instant::now() + time)));
            self.off.insert(name);
        }
        self.save(state);
        info!("link {word} was turned {}", if on { "on" } else { "off" });
        Ok(())
    }

    /// Says whether any link was on trial.
    pub fn confirm(&mut self, state: &mut StateFolder) -> bool {
        let any = !std::mem::take(&mut self.on_trial).is_empty();
        if any {
            self.save(state);
        }
        any
    }

    fn save(&self, state: &mut StateFolder) {
        state.save(FILE, &Vec::from_iter(self.off.iter().filter(|name| !self.on_trial.contains_key(*name))));
    }
}

/// The interfaces that the host should follow.
pub(super) fn patterns(config: &RouterConfig) -> Vec<String> {
    config.links.iter().filter_map(|link| Some(link.interface.as_ref()?.0.clone())).collect()
}

/// Gives each interface to the entry that names it, or else to the first whose pattern it fits.
/// An entry that gets none still appears once, to be shown as absent.
pub(super) fn pair<'a>(config: &RouterConfig, devices: &'a [host::Link]) -> Vec<(LinkEntry, Option<&'a host::Link>)> {
    let devices = || devices.iter().filter(|device| !config.lan.iter().any(|lan| lan.matches(&device.name)));
    if config.links.is_empty() {
        return devices()
            .take(model::EngineKind::Bond.most_links())
            .map(|device| (LinkEntry::found(&device.name), Some(device)))
            .collect();
    }
    let owner = |device: &host::Link| {
        let fitting =
            config.links.iter().filter(|entry| entry.interface.as_ref().is_some_and(|i| i.matches(&device.name)));
        fitting.min_by_key(|entry| entry.is_pattern()).map(|entry| &entry.name)
    };
    let mut pairs = Vec::new();
    for entry in &config.links {
        let before = pairs.len();
        pairs.extend(
            devices().filter(|device| owner(device) == Some(&entry.name)).map(|one| (entry.clone(), Some(one))),
        );
        if pairs.len() == before {
            pairs.push((entry.clone(), None));
        }
    }
    pairs
}
