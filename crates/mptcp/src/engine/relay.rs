//! Copies bytes between a plain TCP connection and an MPTCP one, with half-close and reset.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Instant;

use proxy::socket::unless_blocked;
use socket2::Socket;

use super::FlowReport;
use super::frames::{self, Decoder};

/// The most that is read at once, and so the most that one direction of a connection holds outside the kernel.
pub(super) const CHUNK: usize = 64 << 10;
/// Reads in one direction before other connections get their turn.
const ROUNDS: usize = 8;

/// A connection that its peer sees reset, unless it was marked as finished before being dropped.
pub(super) struct Leg {
    pub stream: TcpStream,
    finished: bool,
}

impl Leg {
    pub fn new(stream: impl Into<TcpStream>) -> Self {
        let stream = stream.into();
        // Also if this process is killed.
        proxy::socket::reset_on_close(&stream, true);
        Self { stream, finished: false }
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

struct Pipe {
    framing: Framing,
    /// What was read and could not be written yet.
    held: Vec<u8>,
    /// Whether the last byte has been read, and whether that has been passed on.
    ended: bool,
    closed: bool,
    bytes: u64,
}

impl Pipe {
    fn new(framing: Framing, held: Vec<u8>) -> Self {
        Self { framing, held, ended: false, closed: false, bytes: 0 }
    }

    fn pump(&mut self, from: &TcpStream, to: &TcpStream, scratch: &mut [u8]) -> io::Result<Progress> {
        let written = write_some(to, &self.held)?;
        self.held.drain(..written);
        for _ in 0..ROUNDS {
            if !self.held.is_empty() {
                return Ok(Progress::Waiting);
            }
            self.held = Vec::new();
            if self.ended {
                if !std::mem::replace(&mut self.closed, true) && !matches!(self.framing, Framing::Add) {
                    to.shutdown(Shutdown::Write)?;
                }
                return Ok(Progress::Closed);
            }
            let Some(bytes) = unless_blocked(self.read(from, scratch))? else { return Ok(Progress::Waiting) };
            self.held.extend(&bytes[write_some(to, bytes)?..]);
        }
        Ok(Progress::Unfinished)
    }

    /// Reads once, and returns what to write.
    fn read<'a>(&mut self, mut from: &TcpStream, scratch: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let (header, body) = scratch.split_at_mut(frames::HEADER);
        let mut length = from.read(body)?;
        self.ended = length == 0;
        let mut start = frames::HEADER;
        match &mut self.framing {
            Framing::None => {}
            Framing::Add => {
                header.copy_from_slice(&frames::header(length));
                start = 0;
            }
            Framing::Remove(_) if length == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Framing::Remove(decoder) => (length, self.ended) = (decoder.strip(&mut body[..length]), decoder.ended),
        }
        self.bytes += length as u64;
        Ok(&scratch[start..frames::HEADER + length])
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

/// Writes until the socket is full, since only then does it promise an event.
fn write_some(mut to: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    let mut written = 0;
    while written < bytes.len() {
        let Some(length) = unless_blocked(to.write(&bytes[written..]))? else { break };
        written += length;
    }
    Ok(written)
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
        Self { plain, multipath, outward, inward, awaits_answer, answer: None, measured: (Instant::now(), 0) }
    }

    /// After an error, dropping the relay resets both connections.
    pub fn pump(&mut self, scratch: &mut [u8]) -> io::Result<Progress> {
        let (plain, mut multipath) = (&self.plain.stream, &self.multipath.stream);
        if self.awaits_answer {
            let mut byte = [0];
            if unless_blocked(multipath.read_exact(&mut byte))?.is_some() {
                (self.awaits_answer, self.answer) = (false, Some(byte[0]));
            }
        }
        let inward =
            if self.awaits_answer { Progress::Waiting } else { self.inward.pump(multipath, plain, scratch)? };
        let outward = self.outward.pump(plain, multipath, scratch)?;
        // A side that is not being read reports its reset in no other way.
        for (pipe, source) in [(&self.inward, multipath), (&self.outward, plain)] {
            if (pipe.ended || !pipe.held.is_empty()) && (inward, outward) != (Progress::Closed, Progress::Closed) {
                source.take_error()?.map_or(Ok(()), Err)?;
            }
        }
        Ok(match (inward, outward) {
            (Progress::Closed, Progress::Closed) => {
                (self.plain.finished, self.multipath.finished) = (true, true);
                Progress::Closed
            }
            (Progress::Unfinished, _) | (_, Progress::Unfinished) => Progress::Unfinished,
            _ => Progress::Waiting,
        })
    }

    pub fn report(&mut self, source: Option<SocketAddr>, destination: SocketAddr) -> FlowReport {
        let (sent, received) = (self.outward.bytes, self.inward.bytes);
        let (since, before) = std::mem::replace(&mut self.measured, (Instant::now(), sent + received));
        let rate = (sent + received - before) as f64 / since.elapsed().as_secs_f64().max(1e-3);
        FlowReport { source, destination, sent, received, rate }
    }
}
