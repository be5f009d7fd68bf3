//! Finds which links still reach the internet while no hub answers, for the traffic that leaves unbonded.
//!
//! A link is sound if its unbonded flows get answers. Failing that, it probes targets: the hubs' machines, the name
//! servers, and a few places that those flows went to. Nobody else is ever called.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use model::{Time, UnbondedFlow, is_public};

use super::links::{Link, Links};
use super::periodic::{Periodic, spends_budgets};

const DNS_PORT: u16 = 53;
/// How often the kernel's flows are read.
const ROUND: Duration = Duration::from_secs(1);
/// How often targets are called when nothing seems wrong: to return to a better link, and since a flow that had
/// answers once shows no sign when they stop.
const ROUTINE: Duration = Duration::from_secs(8);
/// For this many rounds a flow without an answer is a sign of trouble. After that it is just a dead server.
const WARNING_ROUNDS: u8 = 3;
/// Of the places that answered, and of those that did not.
const MOST_TARGETS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Port(SocketAddr),
    NameServer(SocketAddr),
    Host(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    None,
    /// This may come from a modem that has no connection, so it counts only when no link does better.
    Refused,
    Answered,
}

impl Target {
    fn of(flow: &UnbondedFlow) -> Self {
        match flow.destination {
            port if flow.is_tcp => Self::Port(port),
            server if server.port() == DNS_PORT => Self::NameServer(server),
            other => Self::Host(other.ip()),
        }
    }
}

/// What the flows have shown during this outage.
#[derive(Default)]
struct Memory {
    /// For each flow that the kernel tracks: the rounds it has gone unanswered, or `None` once it was answered.
    flows: HashMap<u32, Option<u8>>,
    /// Newest first.
    answered: VecDeque<Target>,
    unanswered: VecDeque<Target>,
    routine_at: Option<Time>,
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
    /// `own` are the router's addresses on its links. Flows from them include the calls to targets.
    fn observe(&mut self, flows: &[UnbondedFlow], in_use: Option<u32>, own: &[IpAddr], hubs: &[SocketAddr]) -> Signs {
        let before = std::mem::take(&mut self.flows);
        let mut signs = Signs::default();
        let is_outward = |to: IpAddr| is_public(to) && !own.contains(&to);
        for flow in flows.iter().filter(|flow| is_outward(flow.destination.ip()) && !hubs.contains(&flow.destination)) {
            let waited = before.get(&flow.id).copied().unwrap_or(Some(0));
            self.flows.insert(flow.id, waited.filter(|_| !flow.is_answered).map(|rounds| rounds.saturating_add(1)));
            let Some(waited) = waited else { continue };
            if flow.is_answered || waited == 0 {
                self.remember(Target::of(flow), flow.is_answered);
            }
            if Some(flow.mark) == in_use && !own.contains(&flow.source) {
                signs.answers |= flow.is_answered;
                signs.silences |= !flow.is_answered && waited < WARNING_ROUNDS;
            }
        }
        signs
    }

    fn remember(&mut self, target: Target, has_answered: bool) {
        if has_answered {
            self.unanswered.retain(|other| *other != target);
        }
        if !self.answered.contains(&target) && !self.unanswered.contains(&target) {
            let list = if has_answered { &mut self.answered } else { &mut self.unanswered };
            list.push_front(target);
            list.truncate(MOST_TARGETS);
        }
    }
}

/// The end of a round.
pub struct Outcome {
    memory: Memory,
    /// The links that were tried, and how well each did.
    links: Vec<(String, Evidence)>,
}

/// One check of the links.
pub struct Round {
    now: Time,
    memory: Memory,
    /// The cheapest first.
    links: Vec<Link>,
    in_use: String,
    hubs: Vec<SocketAddr>,
}

impl Round {
    /// `call` tries each target over its link, all at once, and returns the evidence with the link's name.
    pub fn run(
        mut self,
        flows: &[UnbondedFlow],
        name_servers: &[SocketAddr],
        call: impl Fn(Vec<(Link, Target)>) -> Vec<(Evidence, String)>,
    ) -> Outcome {
        let devices = || self.links.iter().filter_map(|link| Some((&link.name, link.device.as_ref()?)));
        let mark = devices().find(|(name, _)| **name == self.in_use).and_then(|(_, device)| device.mark);
        let attachments = devices().flat_map(|(_, device)| [device.v4, device.v6]).flatten();
        let own: Vec<_> = attachments.map(|attachment| attachment.address).collect();
        let signs = self.memory.observe(flows, mark, &own, &self.hubs);

        let memory = &mut self.memory;
        memory.troubles = if signs.silences && !signs.answers { memory.troubles.saturating_add(1) } else { 0 };
        let is_routine = memory.routine_at.is_none_or(|at| self.now - at >= ROUTINE);
        if is_routine {
            (memory.routine_at, memory.routines) = (Some(self.now), memory.routines.saturating_add(1));
        }
        let spends = spends_budgets(memory.troubles) || (is_routine && spends_budgets(memory.routines));
        let links = if is_routine || memory.troubles > 0 {
            self.try_links(signs.answers, spends, name_servers, call)
        } else {
            Vec::new()
        };
        Outcome { memory: self.memory, links }
    }

    /// Tries the links that cost nothing together, and then each of the others until one is sound.
    fn try_links(
        &self,
        in_use_is_sound: bool,
        spends: bool,
        name_servers: &[SocketAddr],
        call: impl Fn(Vec<(Link, Target)>) -> Vec<(Evidence, String)>,
    ) -> Vec<(String, Evidence)> {
        let servers = name_servers.iter().copied().filter(|one| is_public(one.ip()));
        let targets: Vec<_> = (self.hubs.iter().copied().map(Target::Port).chain(servers.map(Target::NameServer)))
            .chain(self.memory.answered.iter().chain(&self.memory.unanswered).copied())
            .collect();
        let mut tried = Vec::new();
        for group in self.links.chunk_by(|one, next| !one.entry.is_metered() && !next.entry.is_metered()) {
            let mut calls = Vec::new();
            for link in group {
                let is_in_use = link.name == self.in_use;
                if is_in_use && in_use_is_sound {
                    tried.push((link.name.clone(), Evidence::Answered));
                } else if spends || link.entry.idle_budget.is_none() {
                    tried.push((link.name.clone(), Evidence::None));
                    calls.extend(targets.iter().map(|&target| (link.clone(), target)));
                } else if is_in_use {
                    // No dearer link may take over from one that was not tried.
                    return tried;
                }
            }
            for (evidence, name) in call(calls) {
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
pub struct LinkCheck {
    pub task: Periodic,
    memory: Memory,
}

impl LinkCheck {
    /// The round that is due, if any. Call this while unbonded traffic has links to choose from, and no hub answers.
    pub fn poll_round(&mut self, now: Time, links: &Links, hubs: Vec<SocketAddr>) -> Option<Round> {
        // The supervisor's own tick is a round long, and must not just miss this one.
        if !self.task.is_due(now, ROUND / 2) {
            return None;
        }
        let in_use = links.ranked_for_direct().first()?.name.clone();
        let mut links: Vec<_> = links.fit_for_direct().cloned().collect();
        links.sort_by_key(Link::price);
        self.task.start();
        Some(Round { now, memory: std::mem::take(&mut self.memory), links, in_use, hubs })
    }

    /// The outage is over.
    pub fn forget(&mut self) {
        self.memory = Memory::default();
    }

    /// If no link did well, the targets may be what is dead, and nothing changes.
    pub fn handle_outcome(&mut self, now: Time, outcome: Outcome, links: &mut Links) {
        self.task.end(now);
        self.memory = outcome.memory;
        let best = outcome.links.iter().map(|(_, evidence)| *evidence).max();
        for (name, evidence) in outcome.links.iter().filter(|_| best > Some(Evidence::None)) {
            if Some(*evidence) == best { links.saw_working(now, name, None) } else { links.doubt(name) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARK: u32 = 7;

    fn flow(id: u32, to: &str, is_answered: bool) -> UnbondedFlow {
        let (source, destination) = ([192, 168, 50, 2].into(), to.parse().unwrap());
        UnbondedFlow { id, mark: MARK, is_tcp: true, source, destination, is_answered }
    }

    #[test]
    fn only_new_answers_from_the_internet_vouch_for_a_link() {
        let mut memory = Memory::default();
        let mut answers = |flow| memory.observe(&[flow], Some(MARK), &[], &[]).answers;
        assert!(!answers(flow(1, "192.168.100.1:80", true)), "a modem's own page");
        assert!(!answers(UnbondedFlow { mark: MARK + 1, ..flow(2, "203.0.113.2:80", true) }), "another link's");
        assert_eq!([false, true, true].map(|is| answers(flow(3, "[2001:db8::2]:80", is))), [false, true, false]);
    }

    #[test]
    fn dead_servers_neither_alarm_for_long_nor_push_out_the_targets_that_answered() {
        let mut memory = Memory::default();
        memory.observe(&[flow(0, "203.0.113.2:80", true)], Some(MARK), &[], &[]);
        let dead: Vec<_> = (1..99).map(|id| flow(id, &format!("203.0.113.9:{id}"), false)).collect();
        let alarms = (0..9).filter(|_| memory.observe(&dead, Some(MARK), &[], &[]).silences).count();
        assert_eq!(alarms, usize::from(WARNING_ROUNDS));
        assert_eq!(memory.answered, [Target::Port("203.0.113.2:80".parse().unwrap())]);
        assert_eq!(memory.unanswered.len(), MOST_TARGETS);
    }
}
