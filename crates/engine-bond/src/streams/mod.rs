//! Relays between TCP connections and the streams of one session, on router and hub alike.
//!
//! A relay holds no data while its stream lasts, but for the proxy port's: it reads only what the stream has room for, and consumes only what the
//! socket took. Unless both directions end cleanly the connection is reset, so that a cut never looks like an end.
//! A reset comes after all that was received before it, however slowly that is read.

mod answer;
mod parting;

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bond::{Event, FlowId, Peek, ResetCode, Session, Time};
use proxy::farewell::{Farewell, Verdict};
use proxy::http::Exchange;
use proxy::negotiate::Dialect;
use proxy::{outbound, socket};
use rustc_hash::FxHashMap;
use slab::Slab;
use socket2::SockRef;

use super::reactor::{Key, Owner, Reactor, Ready};
use super::refusal;
use super::usage::{Facts, Usage};

/// Bytes moved each way before other flows have their turn.
const BUDGET: usize = 512 << 10;
const SLICES: usize = 32;
/// How long one of a name's addresses is tried when it has others.
const ATTEMPT: Duration = Duration::from_secs(3);

pub enum Start {
    /// The connection is established.
    Open,
    /// It is being made. Should that fail, these addresses are tried from last to first.
    Connecting(Vec<SocketAddr>),
    /// A client of the proxy port, who is answered once the hub has connected. It has already sent these bytes.
    Proxied(Dialect, Vec<u8>, Option<Box<Exchange>>),
}

enum Phase {
    Connecting(Vec<SocketAddr>),
    Unconfirmed(Dialect),
    Open,
    /// The flow is over, and the connection stays only to deliver what was written to it.
    Parting,
}

enum Outcome {
    Waiting,
    /// Out of budget, with more to do.
    Yielded,
    Ended,
    Failed(ResetCode),
}

struct Relay {
    flow: FlowId,
    socket: TcpStream,
    phase: Phase,
    usage: Usage,
    /// From a client of the proxy port, and not yet written to the stream.
    early: Vec<u8>,
    /// Not yet written to the socket: an answer for such a client, or what a lost session still held.
    answer: VecDeque<u8>,
    /// Both directions of a plain HTTP request pass through this.
    exchange: Option<Box<Exchange>>,
    /// The exchange cannot go on.
    malformed: bool,
    may_read: bool,
    may_write: bool,
    read_ended: bool,
    write_ended: bool,
    /// The connection was reset. What it had received before is still to be read and passed on.
    broken: bool,
    /// The peer has reset the stream, whose last bytes are still to be written to the socket.
    refused: bool,
    is_shut_down: bool,
    farewell: Farewell,
}

pub struct Streams {
    owner: Owner,
    relays: Slab<Relay>,
    by_flow: FxHashMap<FlowId, usize>,
    /// When a session was last lost with data unread.
    rescued_at: Option<Time>,
}

impl Streams {
    pub fn new(owner: Owner) -> Self {
        Self { owner, relays: Slab::new(), by_flow: FxHashMap::default(), rescued_at: None }
    }

    pub fn len(&self) -> usize {
        self.relays.len()
    }

    pub fn add(
        &mut self,
        reactor: &mut Reactor,
        session: &mut Session,
        flow: FlowId,
        socket: TcpStream,
        start: Start,
        facts: Facts,
    ) {
        socket::reset_on_close(&socket, true);
        let entry = self.relays.vacant_entry();
        let key = Key::Stream(self.owner, entry.key());
        if let Err(error) = reactor.watch_stream(&socket, key) {
            return session.reset(flow, refusal::code_for(&error));
        }
        let (phase, early, exchange) = match start {
            Start::Open => (Phase::Open, Vec::new(), None),
            Start::Connecting(others) => {
                limit_attempt(&socket, &others);
                (Phase::Connecting(others), Vec::new(), None)
            }
            Start::Proxied(dialect, early, exchange) => (Phase::Unconfirmed(dialect), early, exchange),
        };
        self.by_flow.insert(flow, entry.key());
        let slot = entry.key();
        entry.insert(Relay {
            flow,
            socket,
            phase,
            usage: Usage::new(reactor.now, facts),
            early,
            answer: VecDeque::new(),
            exchange,
            malformed: false,
            may_read: true,
            may_write: true,
            read_ended: false,
            write_ended: false,
            broken: false,
            refused: false,
            is_shut_down: false,
            farewell: Farewell::default(),
        });
        // At once, so that a request that is already here leaves in the same packet as the opening.
        self.handle(reactor, session, slot, Ready::default());
    }

    /// Returns whether the event was for one of these streams.
    pub fn handle_event(&mut self, reactor: &mut Reactor, event: &Event) -> bool {
        if let Event::Unread { flow, bytes } = event {
            self.rescue(reactor.now, *flow, bytes);
            return true;
        }
        let (Event::Readable(flow) | Event::Writable(flow) | Event::Confirmed(flow) | Event::Reset { flow, .. }) =
            event
        else {
            return false;
        };
        let Some(&slot) = self.by_flow.get(flow) else { return false };
        match *event {
            Event::Reset { code, .. } => self.close_after_reset(reactor, slot, code),
            Event::Writable(_) => reactor.defer(Key::Stream(self.owner, slot)),
            _ => {
                self.relays[slot].confirm();
                reactor.defer(Key::Stream(self.owner, slot));
            }
        }
        true
    }

    pub fn handle(&mut self, reactor: &mut Reactor, session: &mut Session, slot: usize, ready: Ready) {
        let key = Key::Stream(self.owner, slot);
        let Some(relay) = self.relays.get_mut(slot) else { return };
        relay.may_read |= ready.readable || ready.failed;
        relay.may_write |= ready.writable || ready.failed;
        let outcome = match relay.phase {
            Phase::Parting => {
                if relay.has_parted(reactor, key) {
                    self.relays.remove(slot);
                }
                return;
            }
            Phase::Connecting(_) if !ready.writable && !ready.failed => Outcome::Waiting,
            Phase::Connecting(_) => relay.finish_connecting(reactor, session, key),
            Phase::Unconfirmed(_) | Phase::Open => {
                relay.broken |= ready.failed && matches!(relay.socket.take_error(), Ok(Some(_)));
                relay.pump(reactor, session)
            }
        };
        match outcome {
            // What it had received waits for room, and meanwhile nothing more is to be sent to it.
            Outcome::Waiting if relay.broken => return session.begin_reset(relay.flow, ResetCode::RESET),
            Outcome::Waiting if relay.refused && relay.attend(reactor, key) == Verdict::Hopeless => {
                relay.broken = true;
                session.reset(relay.flow, ResetCode::RESET);
            }
            Outcome::Waiting => return,
            Outcome::Yielded => return reactor.defer(key),
            Outcome::Ended => {
                socket::reset_on_close(&relay.socket, false);
                // The kernel can be left to finish what it has sent, but not to wait for a slow reader.
                if !socket::has_unsent(&relay.socket) {
                    self.by_flow.remove(&relay.flow);
                    self.relays.remove(slot);
                    return;
                }
            }
            Outcome::Failed(code) => session.reset(relay.flow, code),
        }
        self.part(reactor, slot);
    }

    fn close_after_reset(&mut self, reactor: &mut Reactor, slot: usize, code: ResetCode) {
        let relay = &mut self.relays[slot];
        if let Phase::Unconfirmed(dialect) = relay.phase {
            relay.answer = dialect.denied(refusal::denial(code)).into();
            if relay.flush_answer() {
                relay.shut_down();
                socket::reset_on_close(&relay.socket, false);
            }
        }
        self.part(reactor, slot);
    }

    /// Resets, at both ends, each stream for which `keep` returns false.
    pub fn retain(&mut self, session: &mut Session, mut keep: impl FnMut(&mut Session, FlowId, &Facts) -> bool) {
        self.by_flow.retain(|&flow, &mut slot| {
            let kept = keep(session, flow, &self.relays[slot].usage.facts);
            if !kept {
                session.reset(flow, ResetCode::RESET);
                self.relays.remove(slot);
            }
            kept
        });
    }

    pub fn usages(&mut self) -> impl Iterator<Item = &mut Usage> {
        self.relays.iter_mut().map(|(_, relay)| &mut relay.usage)
    }
}

/// Starts to connect to the last of `candidates` that has a route, and leaves the ones before it.
pub fn connect_to_any(candidates: &mut Vec<SocketAddr>) -> io::Result<TcpStream> {
    loop {
        match outbound::connect(candidates.pop().ok_or(io::ErrorKind::HostUnreachable)?) {
            Err(_) if !candidates.is_empty() => {}
            other => return other,
        }
    }
}

fn limit_attempt(socket: &TcpStream, others: &[SocketAddr]) {
    if !others.is_empty() {
        let _ = SockRef::from(socket).set_tcp_user_timeout(Some(ATTEMPT));
    }
}

impl Relay {
    fn confirm(&mut self) {
        if let Phase::Unconfirmed(dialect) = self.phase {
            self.broken |= self.socket.write_all(&dialect.granted()).is_err();
            self.phase = Phase::Open;
        }
    }

    fn finish_connecting(&mut self, reactor: &mut Reactor, session: &mut Session, key: Key) -> Outcome {
        let Phase::Connecting(others) = &mut self.phase else { return Outcome::Waiting };
        match self.socket.take_error().unwrap_or_else(Some) {
            None if self.socket.peer_addr().is_err() => return Outcome::Waiting,
            None => {}
            // It was made, and the server has already spoken and reset it.
            Some(error) if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) => self.broken = true,
            Some(error) if others.is_empty() => return Outcome::Failed(refusal::code_for(&error)),
            Some(_) => {
                return match connect_to_any(others).and_then(|next| reactor.watch_stream(&next, key).map(|()| next)) {
                    Ok(next) => {
                        socket::reset_on_close(&next, true);
                        limit_attempt(&next, others);
                        self.socket = next;
                        Outcome::Waiting
                    }
                    Err(error) => Outcome::Failed(refusal::code_for(&error)),
                };
            }
        }
        if !others.is_empty() {
            let _ = SockRef::from(&self.socket).set_tcp_user_timeout(None);
        }
        self.phase = Phase::Open;
        session.confirm(self.flow);
        self.pump(reactor, session)
    }

    fn pump(&mut self, reactor: &mut Reactor, session: &mut Session) -> Outcome {
        let more_out = matches!(self.phase, Phase::Open)
            && !self.broken
            && if self.exchange.is_some() { self.response_to_socket(session) } else { self.stream_to_socket(session) };
        let more_in = self.socket_to_stream(reactor, session);
        if self.read_ended && self.broken || self.malformed {
            Outcome::Failed(ResetCode::RESET)
        } else if self.read_ended && self.write_ended {
            Outcome::Ended
        } else if more_in || more_out {
            Outcome::Yielded
        } else {
            Outcome::Waiting
        }
    }

    /// Returns whether the budget ran out.
    fn stream_to_socket(&mut self, session: &mut Session) -> bool {
        let mut moved = 0;
        while self.may_write && !self.broken && !self.write_ended {
            if moved >= BUDGET {
                return true;
            }
            let mut slices = [IoSlice::new(&[]); SLICES];
            let written = match session.peek(self.flow, &mut slices) {
                Peek::Blocked => break,
                Peek::Finished => {
                    self.write_ended = true;
                    self.shut_down();
                    break;
                }
                Peek::Data(count) => {
                    SockRef::from(&self.socket).send_vectored_with_flags(&slices[..count], libc::MSG_NOSIGNAL)
                }
            };
            match written {
                Ok(bytes) => {
                    session.consume(self.flow, bytes);
                    self.usage.received += bytes as u64;
                    moved += bytes;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.may_write = false,
                Err(_) => self.broken = true,
            }
        }
        false
    }

    /// Returns whether the budget ran out.
    fn socket_to_stream(&mut self, reactor: &mut Reactor, session: &mut Session) -> bool {
        let mut moved = 0;
        while self.flush_early(reactor, session) && (self.may_read || self.broken) && !self.read_ended {
            if moved >= BUDGET {
                return true;
            }
            let room = session.room(self.flow).min(reactor.scratch.len());
            if room == 0 {
                self.refused = session.is_reset_by_peer(self.flow);
                break;
            }
            match self.socket.read(&mut reactor.scratch[..room]) {
                Ok(0) => {
                    self.read_ended = true;
                    if !self.broken {
                        session.finish(self.flow);
                    }
                }
                Ok(bytes) => {
                    let data = &reactor.scratch[..bytes];
                    match &mut self.exchange {
                        None => self.usage.sent += session.write(reactor.now, self.flow, data) as u64,
                        Some(exchange) => self.malformed |= exchange.pass_request(data, &mut self.early).is_err(),
                    }
                    moved += bytes;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.broken => self.may_read = false,
                Err(_) => (self.broken, self.read_ended) = (true, true),
            }
        }
        false
    }

    /// Returns whether more may be read.
    fn flush_early(&mut self, reactor: &Reactor, session: &mut Session) -> bool {
        if !self.early.is_empty() {
            let taken = session.write(reactor.now, self.flow, &self.early);
            self.usage.sent += taken as u64;
            self.early = self.early.split_off(taken);
            self.refused = session.is_reset_by_peer(self.flow);
        }
        self.early.is_empty() && !self.malformed
    }
}
