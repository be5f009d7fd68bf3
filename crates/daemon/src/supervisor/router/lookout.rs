//! Finds which links still reach the internet while no hub answers, for the traffic that leaves unbonded.
//!
//! A link is sound if its unbonded flows get answers. Failing that, it calls witnesses: the hubs' machines, the name
//! servers, and a few places that those flows went to. Nobody else is ever called.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use host::unbonded::Flow;

use super::errand::{Errand, spends_budgets};
use super::links::Links;
use super::way::{self, Way};
use super::{Event, resolve};
use crate::supervisor;

/// How often the kernel's flows are read.
const ROUND: Duration = Duration::from_secs(1);
/// How often witnesses are called when nothing seems wrong: to return to a better link, and since a flow that had
/// answers once shows no sign when they stop.
const ROUTINE: Duration = Duration::from_secs(8);
/// For this many rounds a flow without an answer is a sign of trouble. After that it is just a dead server.
const TELLING_ROUNDS: u8 = 3;
/// Of the places that answered, and of those that did not.
const MOST_WITNESSES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Witness {
    Port(SocketAddr),
    NameServer(SocketAddr),
    Host(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    None,
    /// This may come from a modem that has no connection, so it counts only when no link does better.
    Refused,
    Answered,
}

impl Witness {
    fn of(flow: &Flow) -> Self {
        match flow.destination {
            port if flow.is_tcp => Self::Port(port),
            server if server.port() == resolve::PORT => Self::NameServer(server),
            other => Self::Host(other.ip()),
        }
    }

    fn call(self, way: &Way) -> Evidence {
        let outcome = match self {
            Self::Port(port) => way.knock(port).map(|()| true),
            Self::NameServer(server) => resolve::is_answering(way, server),
            Self::Host(host) => way.ping(host),
        };
        match outcome {
            Ok(true) => Evidence::Answered,
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Evidence::Refused,
            _ => Evidence::None,
        }
    }
}

/// What the flows have shown during this outage.
#[derive(Default)]
struct Memory {
    /// For each flow that the kernel tracks: the rounds it has gone unanswered, or `None` once it was answered.
    flows: HashMap<u32, Option<u8>>,
    /// Newest first.
    answered: VecDeque<Witness>,
    unanswered: VecDeque<Witness>,
    routine_at: Option<Instant>,
    routines: u32,
    /// Rounds of trouble in a row.
    troubles: u32,
}

/// What one round's flows show of the link in use.
#[derive(Debug, Default, PartialEq, Eq)]
struct Signs {
    answers: bool,
    silences: bool,
}

impl Memory {
    /// `own` are the router's addresses on its links. Flows from them include the calls to witnesses.
    fn observe(&mut self, flows: &[Flow], in_use: Option<u32>, own: &[IpAddr], hubs: &[SocketAddr]) -> Signs {
        let before = std::mem::take(&mut self.flows);
        let mut signs = Signs::default();
        let is_outward = |to: IpAddr| way::is_public(to) && !own.contains(&to);
        for flow in flows.iter().filter(|flow| is_outward(flow.destination.ip()) && !hubs.contains(&flow.destination)) {
            let waited = before.get(&flow.id).copied().unwrap_or(Some(0));
            self.flows.insert(flow.id, waited.filter(|_| !flow.is_answered).map(|rounds| rounds.saturating_add(1)));
            let Some(waited) = waited else { continue };
            if flow.is_answered || waited == 0 {
                self.remember(Witness::of(flow), flow.is_answered);
            }
            if Some(flow.mark) == in_use && !own.contains(&flow.source) {
                signs.answers |= flow.is_answered;
                signs.silences |= !flow.is_answered && waited < TELLING_ROUNDS;
            }
        }
        signs
    }

    fn remember(&mut self, witness: Witness, has_answered: bool) {
        if has_answered {
            self.unanswered.retain(|other| *other != witness);
        }
        if !self.answered.contains(&witness) && !self.unanswered.contains(&witness) {
            let list = if has_answered { &mut self.answered } else { &mut self.unanswered };
            list.push_front(witness);
            list.truncate(MOST_WITNESSES);
        }
    }
}

/// The end of a round.
pub(in crate::supervisor) struct Sighting {
    memory: Memory,
    /// The links that were tried, and how well each did.
    links: Vec<(String, Evidence)>,
}

struct Round {
    memory: Memory,
    /// The cheapest first.
    ways: Vec<Way>,
    in_use: String,
    hubs: Vec<SocketAddr>,
    name_servers: Vec<SocketAddr>,
}

impl Round {
    fn run(mut self) -> Sighting {
        let devices = || self.ways.iter().filter_map(|way| Some((&way.link.name, way.link.device.as_ref()?)));
        let mark = devices().find(|(name, _)| **name == self.in_use).and_then(|(_, device)| device.mark);
        let attachments = devices().flat_map(|(_, device)| [device.v4, device.v6]).flatten();
        let own: Vec<_> = attachments.map(|attachment| attachment.address).collect();
        // A kernel that cannot list its flows leaves the other witnesses.
        let signs = self.memory.observe(&host::unbonded::flows().unwrap_or_default(), mark, &own, &self.hubs);

        let memory = &mut self.memory;
        memory.troubles = if signs.silences && !signs.answers { memory.troubles.saturating_add(1) } else { 0 };
        let is_routine = memory.routine_at.is_none_or(|at| at.elapsed() >= ROUTINE);
        if is_routine {
            (memory.routine_at, memory.routines) = (Some(Instant::now()), memory.routines.saturating_add(1));
        }
        let spends = spends_budgets(memory.troubles) || (is_routine && spends_budgets(memory.routines));
        let links = if is_routine || memory.troubles > 0 { self.try_links(signs.answers, spends) } else { Vec::new() };
        Sighting { memory: self.memory, links }
    }

    /// Tries the links that cost nothing together, and then each of the others until one is sound.
    fn try_links(&self, in_use_is_sound: bool, spends: bool) -> Vec<(String, Evidence)> {
        let servers = resolve::shared_servers(&self.name_servers).into_iter().filter(|one| way::is_public(one.ip()));
        let witnesses: Vec<_> = (self.hubs.iter().copied().map(Witness::Port).chain(servers.map(Witness::NameServer)))
            .chain(self.memory.answered.iter().chain(&self.memory.unanswered).copied())
            .collect();
        let mut tried = Vec::new();
        for group in self.ways.chunk_by(|one, next| !one.link.entry.is_metered() && !next.link.entry.is_metered()) {
            let mut calls = Vec::new();
            for way in group {
                let is_in_use = way.link.name == self.in_use;
                if is_in_use && in_use_is_sound {
                    tried.push((way.link.name.clone(), Evidence::Answered));
                } else if spends || way.link.entry.idle_budget.is_none() {
                    tried.push((way.link.name.clone(), Evidence::None));
                    calls.extend(witnesses.iter().map(|&witness| (way.clone(), witness)));
                } else if is_in_use {
                    // No dearer link may take over from one that was not tried.
                    return tried;
                }
            }
            for (evidence, name) in way::race(calls, |(way, witness)| (witness.call(&way), way.link.name)) {
                tried.iter_mut().filter(|(link, _)| *link == name).for_each(|(_, best)| *best = evidence.max(*best));
            }
            if tried.iter().any(|(_, evidence)| *evidence == Evidence::Answered) {
                break;
            }
        }
        tried
    }
}

#[derive(Default)]
pub(super) struct Lookout {
    errand: Errand,
    memory: Memory,
}

impl Lookout {
    /// Call this while unbonded traffic has links to choose from, and no hub vouches for them.
    pub fn watch(
        &mut self,
        events: &Sender<supervisor::Event>,
        links: &Links,
        hubs: Vec<SocketAddr>,
        name_servers: &[SocketAddr],
    ) {
        // The supervisor's own tick is a round long, and must not just miss this one.
        if !self.errand.is_due(ROUND / 2) {
            return;
        }
        let Some(in_use) = links.ranked_for_direct().first().map(|link| link.name.clone()) else { return };
        let mut ways: Vec<_> =
            links.fit_for_direct().map(|link| Way { link: link.clone(), trusts_tcp: false }).collect();
        ways.sort_by_key(|way| way.link.price());
        let memory = std::mem::take(&mut self.memory);
        let round = Round { memory, ways, in_use, hubs, name_servers: name_servers.to_vec() };
        self.errand.start(events, || Event::Sighted(Box::new(round.run())));
    }

    pub fn rest(&mut self) {
        self.memory = Memory::default();
    }

    /// If no link did well, the witnesses may be what is dead, and nothing changes.
    pub fn sighted(&mut self, sighting: Sighting, links: &mut Links) {
        self.errand.end();
        self.memory = sighting.memory;
        let best = sighting.links.iter().map(|(_, evidence)| *evidence).max();
        for (name, evidence) in sighting.links.iter().filter(|_| best > Some(Evidence::None)) {
            if Some(*evidence) == best { links.saw_working(name, None) } else { links.doubt(name) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARK: u32 = 7;

    fn flow(id: u32, to: &str, is_answered: bool) -> Flow {
        let (source, destination) = ([192, 168, 50, 2].into(), to.parse().unwrap());
        Flow { id, mark: MARK, is_tcp: true, source, destination, is_answered }
    }

    #[test]
    fn only_new_answers_from_the_internet_vouch_for_a_link() {
        let mut memory = Memory::default();
        let mut answers = |flow| memory.observe(&[flow], Some(MARK), &[], &[]).answers;
        assert!(!answers(flow(1, "192.168.100.1:80", true)), "a modem's own page");
        assert!(!answers(Flow { mark: MARK + 1, ..flow(2, "203.0.113.2:80", true) }), "another link's");
        assert_eq!([false, true, true].map(|is| answers(flow(3, "[2001:db8::2]:80", is))), [false, true, false]);
    }

    #[test]
    fn dead_servers_neither_alarm_for_long_nor_push_out_the_witnesses_that_answered() {
        let mut memory = Memory::default();
        memory.observe(&[flow(0, "203.0.113.2:80", true)], Some(MARK), &[], &[]);
        let dead: Vec<_> = (1..99).map(|id| flow(id, &format!("203.0.113.9:{id}"), false)).collect();
        let alarms = (0..9).filter(|_| memory.observe(&dead, Some(MARK), &[], &[]).silences).count();
        assert_eq!(alarms, usize::from(TELLING_ROUNDS));
        assert_eq!(memory.answered, [Witness::Port("203.0.113.2:80".parse().unwrap())]);
        assert_eq!(memory.unanswered.len(), MOST_WITNESSES);
    }
}
