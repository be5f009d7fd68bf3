//! The router's flows of both kinds.

use std::net::TcpStream;
use std::rc::Rc;

use bond::address::Address;
use bond::{Event, FlowId, Policy, ResetCode, Session};
use model::status::Code;
use proxy::{outbound, socket};

use super::admission::Admission;
use super::datagrams::{Datagrams, Via};
use super::names::{Names, Waiter};
use super::rules::Rules;
use crate::reactor::Reactor;
use crate::refusal;
use crate::streams::{Start, Streams};
use crate::usage::Facts;

pub struct Flows {
    pub admission: Admission,
    pub streams: Streams,
    pub datagrams: Datagrams,
    /// Some rule has a `destination`, so a name's addresses must be known before its flow opens.
    pub resolves_names: bool,
    names: Names,
}

impl Flows {
    /// `mark` is for the sockets that answer intercepted datagrams.
    pub fn new(mark: Option<u32>) -> Self {
        Self {
            admission: Admission::default(),
            streams: Streams::new(0),
            datagrams: Datagrams::new(mark),
            resolves_names: false,
            names: Names::default(),
        }
    }

    /// Carries a connection from the LAN to where `facts` says, or turns it away.
    pub fn connect(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        client: TcpStream,
        start: Start,
        mut facts: Facts,
    ) {
        if let Some(policy) = self.must_ask(reactor, &mut facts) {
            return self.ask(reactor, session, facts, policy, Waiter::Connection(client, start));
        }
        let address = Address::Tcp(facts.outside.clone());
        match (self.admission.open(reactor, session, &facts, &address, matches!(start, Start::Proxied(..))), start) {
            (Ok(flow), start) => self.streams.add(reactor, session, flow, client, start, facts),
            (Err(code), start) => turn_away(&client, &start, code),
        }
    }

    /// Carries a datagram or a ping from the LAN, opening its flow if it is the first.
    pub fn send(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        mut facts: Facts,
        via: Via<'_>,
        payload: &[u8],
    ) {
        if let Via::Socks(relay) = via
            && self.resolves_names
            && facts.outside.ip().is_none()
            && !self.datagrams.has_flow(&facts, via)
            && let Some(policy) = self.must_ask(reactor, &mut facts)
        {
            return self.ask(reactor, session, facts, policy, Waiter::Datagram(Rc::downgrade(relay), payload.into()));
        }
        self.datagrams.send(reactor, session, &mut self.admission, facts, via, payload);
    }

    /// The policy for a question to the hub, if the rules cannot decide without one.
    fn must_ask(&mut self, reactor: &Reactor, facts: &mut Facts) -> Option<Policy> {
        if !self.resolves_names || self.names.recall(reactor.now, facts) { None } else { self.admission.policy(facts) }
    }

    fn ask(&mut self, reactor: &mut Reactor, session: &mut Session, facts: Facts, policy: Policy, waiter: Waiter) {
        match self.names.ask(reactor.now, session, &facts, policy) {
            Some(waiting) => waiting.push((facts, waiter)),
            None => {
                reactor.journal.counters.flows_refused_by_limit += 1;
                self.resume(reactor, session, facts, waiter, Err(ResetCode::TOO_MANY_FLOWS));
            }
        }
    }

    fn resume(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        facts: Facts,
        waiter: Waiter,
        outcome: Result<(), ResetCode>,
    ) {
        match (waiter, outcome) {
            (Waiter::Connection(client, start), Ok(())) => self.connect(reactor, session, client, start, facts),
            (Waiter::Connection(client, start), Err(code)) => turn_away(&client, &start, code),
            (Waiter::Datagram(relay, payload), _) => match relay.upgrade().filter(|_| outcome.is_ok()) {
                Some(relay) => self.send(reactor, session, facts, Via::Socks(&relay), &payload),
                None => reactor.journal.counters.datagrams_dropped += 1,
            },
        }
    }

    /// Returns whether the event was for one of these flows.
    pub fn handle_event(&mut self, reactor: &mut Reactor, session: &mut Session, event: &Event) -> bool {
        if let Event::Reset { code, .. } = *event {
            note_refusal(reactor, code);
        }
        if self.streams.handle_event(reactor, event) || self.datagrams.handle_event(reactor, session, event) {
            return true;
        }
        let Some((waiting, outcome)) = self.names.handle_event(reactor.now, session, event) else { return false };
        waiting.into_iter().for_each(|(facts, waiter)| self.resume(reactor, session, facts, waiter, outcome));
        true
    }

    /// New rules apply to the flows that are open, too.
    pub fn set_rules(&mut self, session: &mut Session, rules: Rules) {
        if rules == self.admission.rules {
            return;
        }
        self.admission.rules = rules;
        let mut reconsider = |session: &mut Session, flow: FlowId, facts: &Facts| {
            self.admission.policy(facts).map(|policy| session.set_policy(flow, policy)).is_some()
        };
        self.streams.retain(session, &mut reconsider);
        self.datagrams.retain(session, reconsider);
    }

    pub fn reset_all(&mut self, session: &mut Session) {
        self.names.reset_all(session);
        self.streams.retain(session, |_, _, _| false);
        self.datagrams.retain(session, |_, _, _| false);
    }
}

fn turn_away(mut client: &TcpStream, start: &Start, code: ResetCode) {
    match start {
        Start::Proxied(dialect, ..) => drop(std::io::Write::write(&mut client, &dialect.denied(refusal::denial(code)))),
        _ => socket::reset_on_close(client, true),
    }
}

fn note_refusal(reactor: &mut Reactor, code: ResetCode) {
    let journal = &mut reactor.journal;
    match code {
        refusal::NOT_ALLOWED => journal.counters.flows_refused_by_guard += 1,
        refusal::HUB_LIMIT | ResetCode::TOO_MANY_FLOWS => {
            journal.counters.flows_refused_by_limit += 1;
            journal.note(reactor.now, Code::HubLimit, || {
                "the hub refuses new flows, because this router has reached a limit there; see the hub's status".into()
            });
        }
        refusal::PING_DENIED => journal.note(reactor.now, Code::PingDenied, || {
            format!("the hub is not allowed to send pings; on the hub, {}", outbound::PING_REMEDY)
        }),
        _ => {}
    }
}
