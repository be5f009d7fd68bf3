//! Port forwards: asks the hub to listen, and puts its callers through to the LAN under their own addresses.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use bond::address::Address;
use bond::{Event, FlowId, Policy, ResetCode, Session, Time, refusal};
use model::Protocol;
use model::engine::Forward;
use model::status::Code;
use policy::rules::Facts;
use proxy::{outbound, socket, transparent};
use relay::stream::{Leg, Start};
use relay::{Key, Reactor};

use super::flows::Flows;

/// A refused request is repeated, at intervals that double between these, in case the hub's config has changed.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

pub struct Forwards {
    /// Absent without root, when the LAN sees the router's address instead of the caller's.
    mark: Option<u32>,
    requests: Vec<Request>,
}

struct Request {
    forward: Forward,
    /// The hub listens for as long as this flow lasts.
    flow: Option<FlowId>,
    refusal: Option<ResetCode>,
    retry_at: Time,
    retry_after: Duration,
}

/// Someone has reached a forwarded port, and the hub has opened `flow` for them.
pub struct Call {
    pub flow: FlowId,
    pub protocol: Protocol,
    pub port: u16,
    pub caller: SocketAddr,
}

impl Forwards {
    pub fn new(mark: Option<u32>) -> Self {
        Self { mark, requests: Vec::new() }
    }

    pub fn set(&mut self, reactor: &mut Reactor, session: &mut Session, forwards: Vec<Forward>) {
        let mut old = std::mem::take(&mut self.requests);
        for forward in forwards {
            let known = old.iter().position(|request| request.is_for(forward.protocol, forward.hub_port));
            self.requests.push(match known {
                Some(index) => Request { forward, ..old.swap_remove(index) },
                None => Request { forward, flow: None, refusal: None, retry_at: Time::ZERO, retry_after: FIRST_RETRY },
            });
        }
        for flow in old.into_iter().filter_map(|request| request.flow) {
            session.reset(flow, ResetCode::RESET);
        }
        self.report(reactor);
    }

    /// Asks for each port that the hub does not hold and that is due.
    pub fn request(&mut self, reactor: &mut Reactor, session: &mut Session) {
        for request in self.requests.iter_mut().filter(|request| request.flow.is_none()) {
            if request.retry_at <= reactor.now {
                let address = Address::Listen { protocol: request.forward.protocol, port: request.forward.hub_port };
                request.flow = session.open(reactor.now, address.opening(Policy::default(), true)).ok();
                request.flow.inspect(|&flow| session.pin(flow));
                request.retry_at = reactor.now + request.retry_after;
            }
            if request.flow.is_none() {
                reactor.wake_at(Key::Forwards, request.retry_at);
            }
        }
    }

    pub fn handle_event(&mut self, reactor: &mut Reactor, event: &Event) {
        let (Event::Confirmed(flow) | Event::Reset { flow, .. }) = *event else { return };
        let Some(request) = self.requests.iter_mut().find(|request| request.flow == Some(flow)) else { return };
        (request.refusal, request.retry_after) = match *event {
            Event::Reset { code: ResetCode::RESET | ResetCode::SESSION_LOST, .. } | Event::Confirmed(_) => {
                (None, FIRST_RETRY)
            }
            Event::Reset { code, .. } => (Some(code), LAST_RETRY.min(request.retry_after * 2)),
            _ => return,
        };
        if matches!(event, Event::Reset { .. }) {
            request.flow = None;
            reactor.wake_at(Key::Forwards, request.retry_at);
        }
        self.report(reactor);
    }

    fn report(&self, reactor: &mut Reactor) {
        let refused = self.requests.iter().find_map(|request| Some((request.forward, request.refusal?)));
        let Some((Forward { protocol, hub_port, .. }, code)) = refused else {
            return reactor.journal.clear(Code::ForwardRefused);
        };
        let cause = match code {
            refusal::NOT_ALLOWED => "it is not granted; add it to this router's `forwards` in the hub's config",
            refusal::PORT_UNAVAILABLE => "it is in use there, or is below 1024 on an unprivileged hub; choose another",
            refusal::UNSUPPORTED => "the hub is too old to forward ports; upgrade it",
            _ => "this router has reached a limit there; see the hub's status",
        };
        reactor
            .journal
            .raise(Code::ForwardRefused, format!("the hub does not forward {protocol} port {hub_port}: {cause}"));
    }

    /// Connects a caller to the forward's target. A hub can reach nothing on the LAN but those targets.
    pub fn answer(
        &self,
        reactor: &mut Reactor,
        session: &mut Session,
        flows: &mut Flows,
        call: Call,
    ) -> Result<(), ResetCode> {
        let request = self.requests.iter().find(|request| request.is_for(call.protocol, call.port));
        let target = request.ok_or(refusal::REFUSED)?.forward.to;
        let facts = Facts { port: Some(target.port()), ..Facts::new(call.protocol, Some(target), call.caller.into()) };
        let Some(policy) = flows.admission.policy(&facts) else {
            reactor.journal.counters.flows_blocked_by_rule += 1;
            return Err(refusal::BLOCKED);
        };
        session.set_policy(call.flow, policy);
        reactor.journal.counters.flows_opened += 1;

        // Only an address that could answer from beyond the hub is worth keeping, or safe to assume.
        let can_pose =
            call.caller.is_ipv4() == target.is_ipv4() && !target.ip().is_loopback() && is_routable(call.caller);
        let mark = self.mark.filter(|_| can_pose);
        let connected = if call.protocol == Protocol::Tcp {
            mark.map_or_else(|| outbound::connect(target), |mark| transparent::connect_from(call.caller, target, mark))
                .map(|socket| {
                    flows.streams.add(
                        reactor,
                        session,
                        call.flow,
                        Leg::new(socket),
                        Start::Connecting(Vec::new()),
                        facts,
                    )
                })
        } else {
            udp_socket(call.caller, target, mark)
                .and_then(|socket| flows.datagrams.add_forward(reactor, call.flow, socket, facts))
                .map(|slot| flows.deliver(reactor, session, call.flow, slot))
        };
        connected.map_err(|error| {
            reactor.journal.note_socket_error(reactor.now, &error);
            relay::refusal::code_for(&error)
        })
    }
}

impl Request {
    fn is_for(&self, protocol: Protocol, port: u16) -> bool {
        (self.forward.protocol, self.forward.hub_port) == (protocol, port)
    }
}

fn is_routable(caller: SocketAddr) -> bool {
    let ip = caller.ip();
    let link_local = matches!(ip, std::net::IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || link_local)
}

fn udp_socket(caller: SocketAddr, target: SocketAddr, mark: Option<u32>) -> io::Result<UdpSocket> {
    let socket = match mark {
        Some(mark) => transparent::udp_from(caller, mark)
            .or_else(|_| transparent::udp_from(SocketAddr::new(caller.ip(), 0), mark))?,
        None => socket::bind_udp(SocketAddr::new(socket::unspecified_like(target.ip()), 0))?,
    };
    socket.connect(target)?;
    Ok(socket)
}
