//! A router: the site's policy, each link's choice of carrier, admission and the NAT, around one session.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use bond::address::Address;
use bond::{Event, LinkId, ResetCode};
use jiff::civil::Date;
use model::config::{HubEntry, RouterConfig};
use model::engine::{HubTarget, LinkSnapshot, SessionSnapshot, Snapshot, WanLink};
use model::{Carrier, CarrierChoice, LinkSettings, Protocol, Time};
use policy::admission::{Admission, Refusal};
use policy::carrier::{Action, Carriers, MEASUREMENT_PERIOD, WireBytes};
use policy::nat::{FlowTable, Numbering, Pair};
use policy::rules::{Facts, Rules};
use policy::site::{HubProbe, Hubs, Links, Purpose, Quotas, Route, Site};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::hub::Hub;
use super::uplink::{Socket, Uplink};
use crate::Direction::{Down, Up};

/// How long a survey takes to report: a round trip. Links may change meanwhile.
const SURVEY_TIME: Duration = Duration::from_millis(60);

/// An answer that reached a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Echo {
    pub inside: SocketAddr,
    pub outside_port: u16,
    pub payload: Vec<u8>,
}

/// When a survey reports, why it was made, and whether each hub answered.
type Survey = (Time, Purpose, Vec<(HubEntry, bool)>);

struct Link {
    uplink: usize,
    settings: WanLink,
    carriers: Carriers,
    /// The session's link for each carrier that has one, with its socket.
    sockets: BTreeMap<Carrier, (LinkId, Option<Socket>)>,
}

pub struct Router {
    pub site: Site,
    /// One for each link of the config, in its order.
    pub uplinks: Vec<Uplink>,
    pub flows: FlowTable<()>,
    pub echoes: Vec<Echo>,
    pub today: Option<Date>,
    admission: Admission,
    hub: HubTarget,
    bond: bond::Router,
    links: BTreeMap<String, Link>,
    surveys: Vec<Survey>,
    next_tick: Time,
    rng: ChaCha8Rng,
}

fn connect(now: Time, config: &RouterConfig, hub: &HubTarget, seed: [u8; 32]) -> bond::Router {
    let (key, gate, options, limits) = (config.private_key.clone(), hub.gate.clone(), config.options, config.limits);
    let config = bond::RouterConfig { key, hub: hub.key, gate, options, limits, fast_aes: true, seed };
    bond::Router::with_entropy(now, config, crate::entropy(seed))
}

impl Router {
    pub fn new(config: RouterConfig, rules: Rules, seed: u64) -> Self {
        let (now, mut rng, hub) = (Time::ZERO, ChaCha8Rng::seed_from_u64(seed), config.hubs[0].target(Vec::new()));
        let (hubs, quotas) = (Hubs::new(now, BTreeMap::new()), Quotas::new(now, BTreeMap::new()));
        let mut admission = Admission::default();
        admission.rules = rules;
        Self {
            uplinks: config.links.iter().map(|_| Uplink::default()).collect(),
            bond: connect(now, &config, &hub, rng.random()),
            site: Site::new(now, config, true, Links::default(), hubs, quotas),
            flows: FlowTable::new(Numbering::Compact),
            echoes: Vec::new(),
            today: None,
            admission,
            hub,
            links: BTreeMap::new(),
            surveys: Vec::new(),
            next_tick: now,
            rng,
        }
    }

    /// A device sends a datagram. An error is a refusal that the device would be told of at once.
    pub fn send(&mut self, now: Time, inside: SocketAddr, to: SocketAddr, payload: &[u8]) -> Result<(), ResetCode> {
        let facts = Facts::new(Protocol::Udp, Some(inside), to.into());
        let pair = Pair::of(&facts, None).expect("it has an inside end");
        let slot = match self.flows.find(&pair) {
            Some(slot) => slot,
            None => {
                let address = Address::Udp { to: to.into(), association: self.flows.association_for(&pair) };
                let id =
                    self.admission.open(now, self.bond.session(), &facts, &address, false).map_err(Refusal::code)?;
                self.flows.insert(now, id, pair, facts, ())
            }
        };
        let flow = self.flows.get_mut(slot).expect("it was just found");
        self.bond.session().send_datagram(now, flow.id?, payload);
        flow.handle_sent(now, payload.len());
        Ok(())
    }

    pub(super) fn step(&mut self, now: Time, hubs: &[Hub], buffer: &mut [u8]) {
        for (_, purpose, tried) in self.surveys.extract_if(.., |(due, ..)| *due <= now) {
            self.site.hubs.handle_survey(now, purpose, tried, &self.site.config);
        }
        if now >= self.next_tick {
            self.next_tick = now + MEASUREMENT_PERIOD;
            self.each_second(now);
        }
        if self.site.refresh(now) || self.site.config.hubs[self.site.hubs.index].public_key != self.hub.key {
            self.apply(now);
        }
        self.start_surveys(now, hubs);
        for link in self.links.values_mut() {
            let uplink = &mut self.uplinks[link.uplink];
            link.steer(now, &mut self.bond, uplink, hubs, &mut self.rng);
            while let Some((socket, mut packet)) = uplink.receive(now, Down, |_| true) {
                if let Some(&(id, _)) = link.sockets.get(&socket.carrier).filter(|(_, open)| *open == Some(socket)) {
                    // The router counts what it drops.
                    let _ = self.bond.handle_packet(now, id, &mut packet);
                }
            }
        }
        self.bond.handle_timeout(now);
        while let Some(event) = self.bond.session().poll_event() {
            self.handle_event(now, event, buffer);
        }
        while let Some(transmit) = self.bond.poll_transmit(now, buffer) {
            for link in self.links.values() {
                if let Some(&(_, Some(socket))) = link.sockets.values().find(|(id, _)| *id == transmit.link) {
                    self.uplinks[link.uplink].send(now, Up, socket, &buffer[..transmit.len], transmit.segment);
                }
            }
        }
    }

    fn each_second(&mut self, now: Time) {
        let (stats, mut links) = (self.bond.stats(now), Vec::new());
        for (name, link) in &mut self.links {
            let udp = stats.links.iter().find(|stats| stats.id == link.sockets[&Carrier::Udp].0).expect("it was added");
            link.carriers.handle_measurement(now, WireBytes::default(), udp);
            let ((carrier, state), wire_sent) = (link.carriers.in_use(), self.uplinks[link.uplink].bytes);
            links.push(LinkSnapshot { name: name.clone(), state, carrier, wire_sent, ..LinkSnapshot::default() });
        }
        let sessions = vec![SessionSnapshot { links, ..SessionSnapshot::default() }];
        let snapshot = Snapshot { sessions, ..Snapshot::default() };
        self.site.observe(now, &snapshot);
        self.site.meter(now, self.today, &snapshot, &HashMap::new());
        self.end_flows(|timeout| timeout <= now);
    }

    fn end_flows(&mut self, is_over: impl Fn(Time) -> bool) {
        let over = self.flows.iter_mut().filter(|(_, flow)| is_over(flow.poll_timeout())).map(|(slot, _)| slot);
        for slot in Vec::from_iter(over) {
            if let Some(Ok(id)) = self.flows.remove(slot).map(|flow| flow.id) {
                self.bond.session().reset(id, ResetCode::RESET);
            }
        }
    }

    fn apply(&mut self, now: Time) {
        let wanted = self.site.engine_settings();
        if wanted.hub.key != self.hub.key {
            self.end_flows(|_| true);
            self.links.clear();
            self.bond = connect(now, &self.site.config, &wanted.hub, self.rng.random());
        }
        self.hub = wanted.hub;
        for (uplink, settings) in wanted.links.into_iter().enumerate() {
            let (choice, addresses) = (settings.carrier, settings.hub_addresses(&self.hub.addresses));
            let link = self.links.entry(settings.bond.name.clone()).or_insert_with(|| {
                let udp = self.bond.add_link(now, settings.bond.clone()).expect("too many links");
                let carriers = Carriers::new(now, choice, settings.bond.clone(), addresses.clone());
                Link { uplink, settings: settings.clone(), carriers, sockets: [(Carrier::Udp, (udp, None))].into() }
            });
            link.carriers.handle_settings(now, choice, settings.bond.clone(), addresses, false);
            link.settings = settings;
            link.sockets.iter().for_each(|(&carrier, &(id, _))| self.bond.update_link(now, id, link.over(carrier)));
        }
    }

    fn start_surveys(&mut self, now: Time, hubs: &[Hub]) {
        for probe in self.site.poll_hub_probes(now) {
            let HubProbe::Survey { purpose, engine, hubs: asked } = probe else { panic!("no hub has a name here") };
            let answers = |route: &Route| {
                let is_open = self.uplinks[self.links[&route.link.name].uplink].passes(route.carrier);
                is_open && engine == self.site.config.engine && is_running(hubs, route.address)
            };
            let tried = asked.into_iter().map(|(hub, routes)| (hub, routes.iter().any(answers)));
            self.surveys.push((now + SURVEY_TIME, purpose, tried.collect()));
        }
    }

    fn handle_event(&mut self, now: Time, event: Event, buffer: &mut [u8]) {
        match event {
            Event::Established { .. } => self.site.hubs.ipv6 = Some(false),
            Event::Reachable(reachable) => self.site.hubs.set_reachable(now, reachable),
            Event::Link { link: id, state } => {
                for link in self.links.values_mut() {
                    if let Some((&carrier, _)) = link.sockets.iter().find(|(_, (own, _))| *own == id) {
                        link.carriers.handle_state(now, carrier, state);
                    }
                }
            }
            Event::Readable(id) => {
                let Some(flow) = self.flows.find_by_id(id).and_then(|slot| self.flows.get_mut(slot)) else { return };
                while let Some(length) = self.bond.session().receive_datagram(id, buffer) {
                    flow.handle_received(now, length);
                    let (&port, payload) = buffer[..length].split_first_chunk().expect("an echo starts with a port");
                    let (inside, outside_port) = (flow.pair.inside, u16::from_be_bytes(port));
                    self.echoes.push(Echo { inside, outside_port, payload: payload.to_vec() });
                }
            }
            Event::Reset { flow, code } => {
                if let Some(slot) =
                    self.flows.find_by_id(flow).filter(|&slot| !self.flows.handle_reset(now, slot, code))
                {
                    self.flows.remove(slot);
                }
            }
            _ => {}
        }
    }
}

fn is_running(hubs: &[Hub], address: SocketAddr) -> bool {
    hubs.iter().any(|hub| hub.address == address && hub.is_running())
}

impl Link {
    fn over(&self, carrier: Carrier) -> LinkSettings {
        let is_used = carrier == Carrier::Tcp || self.settings.carrier != CarrierChoice::Tcp;
        LinkSettings { carrier, enabled: self.settings.bond.enabled && is_used, ..self.settings.bond.clone() }
    }

    /// Opens and closes sockets as the policy says. TCP loses nothing, so here it breaks as soon as it would.
    fn steer(&mut self, now: Time, bond: &mut bond::Router, uplink: &Uplink, hubs: &[Hub], rng: &mut ChaCha8Rng) {
        let works = self.carriers.remote().is_some_and(|hub| is_running(hubs, hub)) && !uplink.is_cut;
        let is_broken = !works && self.sockets.contains_key(&Carrier::Tcp);
        if is_broken {
            self.carriers.handle_failure(now, Carrier::Tcp);
        }
        let mut action =
            if is_broken { Some(Action::CloseTcp { timed_out: true }) } else { self.carriers.poll_action(now) };
        while let Some(next) = action {
            let mut socket = |carrier| self.carriers.remote().map(|hub| Socket { carrier, port: rng.random(), hub });
            match next {
                Action::OpenUdp => {
                    self.sockets.get_mut(&Carrier::Udp).expect("it is always there").1 = socket(Carrier::Udp)
                }
                Action::OpenTcp if works => {
                    let id = bond.add_link(now, self.over(Carrier::Tcp)).expect("too many links");
                    self.sockets.insert(Carrier::Tcp, (id, socket(Carrier::Tcp)));
                }
                Action::OpenTcp => self.carriers.handle_failure(now, Carrier::Tcp),
                Action::CloseTcp { .. } => {
                    self.sockets.remove(&Carrier::Tcp).into_iter().for_each(|(id, _)| bond.remove_link(now, id))
                }
            }
            action = self.carriers.poll_action(now);
        }
    }
}
