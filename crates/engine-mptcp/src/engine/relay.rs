//! Copies bytes between a plain TCP connection and an MPTCP one, with half-close and reset.
//!
//! A reset destroys whatever its sender has not had acknowledged. So a failure on one side is passed on only once the
//! other side has acknowledged all that came before it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use model::engine::FlowSnapshot;
use proxy::socket::unless_blocked;
use socket2::Socket;

use super::frames::{self, Decoder};

/// The most that is read at once, and so the most that one direction of a connection holds outside the kernel.
pub(super) const CHUNK: usize = 64 << 10;
/// Reads in one direction before other connections get their turn.
const ROUNDS: usize = 8;
/// What is read and thrown away on behalf of a side that has failed, for a peer that reads only once it has written.
/// It covers an ordinary request, and bounds what an aborted transfer can still cost.
const MOST_DISCARDED: u64 = 4 << 20;
/// A peer that has written more than that, and then reads nothing for this long, is stuck until it is reset.
const DEADLOCK: Duration = Duration::from_secs(10);

/// A connection that its peer sees reset, unless it was marked as finished before being dropped.
pub(super) struct Leg {
    pub stream: TcpStream,
    finished: bool,
    /// The first error. The kernel reports it once, and afterwards reads as if the peer had closed.
    failure: Option<io::ErrorKind>,
}

impl Leg {
    pub fn new(stream: impl Into<TcpStream>) -> Self {
        let stream = stream.into();
        // Also if this process is killed.
        proxy::socket::reset_on_close(&stream, true);
        Self { stream, finished: false, failure: None }
    }

    /// Fails if the connection has failed and left nothing to read.
    pub fn check(&self) -> io::Result<()> {
        unless_blocked(self.stream.peek(&mut [0])).map(drop)
    }

    /// Whether a connection that was started has been established, even if it has been reset since.
    pub fn has_connected(&self) -> io::Result<bool> {
        Ok(self.stream.peer_addr().is_ok() || unless_blocked(self.stream.peek(&mut [0]))?.is_some())
    }

    /// `None` if the call would have blocked, or failed.
    fn outcome<T>(&mut self, result: io::Result<T>) -> Option<T> {
        unless_blocked(result).unwrap_or_else(|error| {
            self.failure.get_or_insert(error.kind());
            None
        })
    }

    /// A side that is not being read reports its reset in no other way.
    fn poll_failure(&mut self) {
        self.outcome(self.stream.take_error().and_then(|error| error.map_or(Ok(()), Err)));
    }

    /// Writes until the socket is full, since only then does it promise an event.
    fn write_some(&mut self, bytes: &[u8]) -> usize {
        let mut written = 0;
        while written < bytes.len() && self.failure.is_none() {
            let Some(length) = self.outcome((&self.stream).write(&bytes[written..])) else { break };
            written += length;
        }
        written
    }

    fn unacknowledged(&self) -> u64 {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one `int` through the pointer, which outlives the call.
        unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes as u64
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        if self.finished {
            return proxy::socket::reset_on_close(&self.stream, false);
        }
        // Many kernels close an MPTCP connection gracefully whatever its linger time, but a disconnect resets it.
        let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as libc::sa_family_t, sa_data: [0; 14] };
        // SAFETY: the pointer and the length describe `nowhere`, which outlives the call.
        unsafe { libc::connect(self.stream.as_raw_fd(), &nowhere, size_of_val(&nowhere) as libc::socklen_t) };
    }
}

/// A non-blocking MPTCP socket, tuned like the plain ones as far as this kernel's MPTCP allows.
pub(super) fn mptcp_socket(like: SocketAddr) -> io::Result<Socket> {
    let socket = crate::kernel::socket(like)?;
    socket.set_nonblocking(true)?;
    let _ = proxy::socket::tune_for_relay(&socket);
    Ok(socket)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Waiting,
    /// It stopped only to let others have their turn.
    Unfinished,
    Closed,
}

enum Framing {
    None,
    Add,
    Remove(Decoder),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// The end has been read, and has yet to be passed on.
    Ending,
    Ended,
    /// The source has failed, and all that it left has been read.
    Cut,
}

struct Pipe {
    framing: Framing,
    /// What was read and could not be written yet.
    held: Vec<u8>,
    stage: Stage,
    bytes: u64,
    discarded: u64,
}

impl Pipe {
    fn new(framing: Framing, held: Vec<u8>) -> Self {
        Self { framing, held, stage: Stage::Open, bytes: 0, discarded: 0 }
    }

    /// Returns whether it stopped only to let others have their turn.
    fn pump(&mut self, from: &mut Leg, to: &mut Leg, scratch: &mut [u8]) -> bool {
        self.held.drain(..to.write_some(&self.held));
        for _ in 0..ROUNDS {
            if to.failure.is_some() {
                self.discarded += std::mem::take(&mut self.held).len() as u64;
            }
            if !self.held.is_empty() || self.discarded >= MOST_DISCARDED {
                return false;
            }
            self.held = Vec::new();
            if self.stage == Stage::Ending {
                self.stage = Stage::Ended;
                if !matches!(self.framing, Framing::Add) {
                    to.outcome(to.stream.shutdown(Shutdown::Write));
                }
            }
            let Some(bytes) = self.read(from, scratch) else { return false };
            self.held.extend(&bytes[to.write_some(bytes)..]);
        }
        true
    }

    /// Reads once, and returns what to write.
    fn read<'a>(&mut self, from: &mut Leg, scratch: &'a mut [u8]) -> Option<&'a [u8]> {
        if self.stage != Stage::Open {
            return None;
        }
        let (header, body) = scratch.split_at_mut(frames::HEADER);
        let read = from.outcome((&from.stream).read(body));
        if read == Some(0) && matches!(self.framing, Framing::Remove(_)) {
            from.failure = Some(io::ErrorKind::UnexpectedEof);
        }
        let mut length = match (read, from.failure) {
            (None, None) => return None,
            // A broken pipe is a reset that came after the peer's own end, so the stream is whole.
            (Some(length @ 1..), _) | (Some(length), None | Some(io::ErrorKind::BrokenPipe)) => length,
            (_, Some(_)) => {
                self.stage = Stage::Cut;
                return None;
            }
        };
        let (mut start, mut ended) = (frames::HEADER, length == 0);
        match &mut self.framing {
            Framing::None => {}
            Framing::Add => {
                header.copy_from_slice(&frames::header(length));
                start = 0;
            }
            Framing::Remove(decoder) => (length, ended) = (decoder.strip(&mut body[..length]), decoder.ended),
        }
        if ended {
            self.stage = Stage::Ending;
        }
        self.bytes += length as u64;
        Some(&scratch[start..frames::HEADER + length])
    }

    /// Whether nothing more will be written to `to`.
    fn is_spent(&self, to: &Leg) -> bool {
        to.failure.is_some() || (matches!(self.stage, Stage::Ended | Stage::Cut) && self.held.is_empty())
    }
}

/// Who is at the far end of a relay's MPTCP connection.
pub(super) enum Peer {
    /// Which is sent this opening, and answers with one byte.
    Hub(Vec<u8>),
    /// Which is sent this answer.
    Router(u8),
    /// Which knows nothing of frames.
    Server,
}

pub(super) struct Relay {
    plain: Leg,
    pub multipath: Leg,
    outward: Pipe,
    inward: Pipe,
    /// Whether the MPTCP side's first byte, which is not data, is still to come.
    awaits_answer: bool,
    pub answer: Option<u8>,
    measured: (Instant, u64),
    /// Once too much was discarded: a count of the bytes delivered, and since when that number has stood.
    stuck: Option<(u64, Instant)>,
}

impl Relay {
    pub fn new(plain: Leg, multipath: Leg, peer: Peer) -> Self {
        let awaits_answer = matches!(peer, Peer::Hub(_));
        let framed = |first| (Pipe::new(Framing::Add, first), Framing::Remove(Decoder::default()));
        let (outward, inward) = match peer {
            Peer::Hub(opening) => framed(opening),
            Peer::Router(answer) => framed(vec![answer]),
            Peer::Server => (Pipe::new(Framing::None, Vec::new()), Framing::None),
        };
        let inward = Pipe::new(inward, Vec::new());
        Self {
            plain,
            multipath,
            outward,
            inward,
            awaits_answer,
            answer: None,
            measured: (Instant::now(), 0),
            stuck: None,
        }
    }

    /// Gives the MPTCP connection up, as its peer has forgotten it. What it has brought is still delivered.
    pub fn abandon(&mut self) {
        self.multipath.failure = Some(io::ErrorKind::ConnectionAborted);
    }

    /// Whether it must be pumped at every tick, since no event says that the last byte was acknowledged.
    pub fn is_closing(&self) -> bool {
        self.plain.failure.or(self.multipath.failure).is_some()
            || (self.inward.stage == Stage::Ended && self.outward.stage == Stage::Ended)
    }

    /// Once it is closed, dropping the relay ends both connections: with a reset, unless both directions were whole.
    pub fn pump(&mut self, scratch: &mut [u8]) -> Progress {
        let Self { plain, multipath, inward, outward, .. } = self;
        if self.awaits_answer {
            let mut byte = [0];
            self.answer = multipath.outcome((&multipath.stream).read_exact(&mut byte)).map(|()| byte[0]);
            self.awaits_answer = self.answer.is_none() && multipath.failure.is_none();
        }
        let more =
            (!self.awaits_answer && inward.pump(multipath, plain, scratch)) | outward.pump(plain, multipath, scratch);
        for (pipe, source) in [(&*inward, &mut *multipath), (&*outward, &mut *plain)] {
            if pipe.stage != Stage::Open || !pipe.held.is_empty() || pipe.discarded >= MOST_DISCARDED {
                source.poll_failure();
            }
        }
        if self.has_delivered_all() || self.is_deadlocked() {
            let whole = self.inward.stage == Stage::Ended && self.outward.stage == Stage::Ended;
            let finished = whole && self.plain.failure.is_none();
            (self.plain.finished, self.multipath.finished) = (whole, finished);
            return Progress::Closed;
        }
        if more { Progress::Unfinished } else { Progress::Waiting }
    }

    fn directions(&self) -> [(&Pipe, &Leg); 2] {
        [(&self.inward, &self.plain), (&self.outward, &self.multipath)]
    }

    fn unacknowledged(&self) -> u64 {
        let working = self.directions().into_iter().filter(|(_, to)| to.failure.is_none());
        working.map(|(_, to)| to.unacknowledged()).sum()
    }

    /// A clean close waits too, because the kernel soon gives up on a closed socket whose peer does not read.
    fn has_delivered_all(&self) -> bool {
        // Until it answers, the hub may not have accepted the connection that holds the data.
        let unclaimed = self.awaits_answer && self.outward.bytes > 0;
        !unclaimed && self.directions().iter().all(|(pipe, to)| pipe.is_spent(to)) && self.unacknowledged() == 0
    }

    fn is_deadlocked(&mut self) -> bool {
        if self.inward.discarded.max(self.outward.discarded) < MOST_DISCARDED {
            return false;
        }
        let written = self.inward.bytes + self.outward.bytes;
        let delivered = written.wrapping_sub(self.unacknowledged());
        self.stuck.take_if(|(before, _)| *before != delivered);
        self.stuck.get_or_insert((delivered, Instant::now())).1.elapsed() >= DEADLOCK
    }

    pub fn report(&mut self, source: Option<SocketAddr>, destination: SocketAddr) -> FlowSnapshot {
        let (sent, received) = (self.outward.bytes, self.inward.bytes);
        let (since, before) = std::mem::replace(&mut self.measured, (Instant::now(), sent + received));
        let rate = (sent + received - before) as f64 / since.elapsed().as_secs_f64().max(1e-3);
        FlowSnapshot {
            protocol: model::Protocol::Tcp,
            source,
            destination: destination.to_string(),
            sent,
            received,
            rate,
        }
    }
}
