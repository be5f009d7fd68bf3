//! The router's flows of both kinds.

use std::net::TcpStream;

use bond::{Event, FlowId, ResetCode, Session};
use proxy::{outbound, socket};

use super::admission::Admission;
use super::datagrams::{Datagrams, Via};
use super::rules::Rules;
use crate::engine::address::Address;
use crate::engine::reactor::Reactor;
use crate::engine::refusal;
use crate::engine::streams::{Start, Streams};
use crate::engine::usage::Facts;

pub struct Flows {
    pub admission: Admission,
    pub streams: Streams,
    pub datagrams: Datagrams,
}

impl Flows {
    /// `mark` is for the sockets that answer intercepted datagrams.
    pub fn new(mark: Option<u32>) -> Self {
        Self { admission: Admission::default(), streams: Streams::new(0), datagrams: Datagrams::new(mark) }
    }

    /// Carries a connection from the LAN to where `facts` says, or turns it away.
    pub fn connect(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        client: TcpStream,
        start: Start,
        facts: Facts,
    ) {
        let address = Address::Tcp(facts.outside.clone());
        match (self.admission.open(reactor, session, &facts, &address, matches!(start, Start::Proxied(..))), start) {
            (Ok(flow), start) => self.streams.add(reactor, session, flow, client, start, facts),
            (Err(code), Start::Proxied(dialect, ..)) => {
                let _ = std::io::Write::write(&mut &client, &dialect.denied(refusal::denial(code)));
            }
            (Err(_), _) => socket::reset_on_close(&client, true),
        }
    }

    /// Carries a datagram or a ping from the LAN, opening its flow if it is the first.
    pub fn send(&mut self, reactor: &mut Reactor, session: &mut Session, facts: Facts, via: Via<'_>, payload: &[u8]) {
        self.datagrams.send(reactor, session, &mut self.admission, facts, via, payload);
    }

    /// Returns whether the event was for one of these flows.
    pub fn handle_event(&mut self, reactor: &mut Reactor, session: &mut Session, event: &Event) -> bool {
        if let Event::Reset { code, .. } = *event {
            note_refusal(reactor, code);
        }
        self.streams.handle_event(reactor, event) || self.datagrams.handle_event(reactor, session, event)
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
        self.streams.retain(session, |_, _, _| false);
        self.datagrams.retain(session, |_, _, _| false);
    }
}

fn note_refusal(reactor: &mut Reactor, code: ResetCode) {
    let journal = &mut reactor.journal;
    match code {
        refusal::NOT_ALLOWED => journal.counters.flows_refused_by_guard += 1,
        refusal::HUB_LIMIT | ResetCode::TOO_MANY_FLOWS => {
            journal.counters.flows_refused_by_limit += 1;
            journal.note(reactor.now, "hub-limit", || {
                "the hub refuses new flows, because this router has reached a limit there; see the hub's status".into()
            });
        }
        refusal::PING_DENIED => journal.note(reactor.now, "ping-denied", || {
            format!("the hub is not allowed to send pings; on the hub, {}", outbound::PING_REMEDY)
        }),
        _ => {}
    }
}
