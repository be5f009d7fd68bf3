//! The event loop: each ready socket has a bounded turn, and timed work is done at a steady tick.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use host::Context;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use model::engine::{Notice, Notify, Snapshot};
use proxy::data_path::{EventLoop, Inbox};

use crate::Result;

pub const WAKER: Token = Token(usize::MAX);
const TICK: Duration = Duration::from_millis(100);
/// Datagrams or connections taken from one socket before the others get their turn.
const BATCH: usize = 64;

/// One end of the engine.
pub trait Role {
    type Settings;

    fn apply(&mut self, settings: Self::Settings) -> Result<()>;
    /// Does a bounded amount of work for a socket, and returns whether there may be more.
    fn ready(&mut self, token: Token) -> bool;
    fn tick(&mut self, now: Instant);
    /// Puts back whatever another program removed.
    fn repair(&mut self, firewall_changed: bool) -> Result<()>;
    fn report(&mut self, busiest: usize) -> Snapshot;
}

/// What a role is given by its event loop.
pub struct Reactor {
    registry: Registry,
    pub notify: Rc<dyn Fn(Notice) + Send>,
}

impl Reactor {
    /// Closing the descriptor ends the watch.
    pub fn watch(&self, socket: &impl AsFd, token: Token, interest: Interest) -> io::Result<()> {
        self.registry.register(&mut SourceFd(&socket.as_fd().as_raw_fd()), token, interest)
    }

    pub fn watch_stream(&self, socket: &impl AsFd, token: Token) -> io::Result<()> {
        self.watch(socket, token, Interest::READABLE | Interest::WRITABLE)
    }
}

/// Code to run on the data path's thread.
pub type Job<S> = Box<dyn FnOnce(&mut dyn Role<Settings = S>) + Send>;

pub struct Running<R> {
    role: R,
    poll: Poll,
    notify: Rc<dyn Fn(Notice) + Send>,
}

impl<R: Role> Running<R> {
    pub fn new(
        poll: Poll,
        notify: Notify,
        make_role: impl FnOnce(Reactor) -> Result<R>,
        settings: R::Settings,
    ) -> Result<Self> {
        let notify = Rc::from(notify);
        let registry = poll.registry().try_clone().cannot("start the data path")?;
        let mut role = make_role(Reactor { registry, notify: Rc::clone(&notify) })?;
        role.apply(settings)?;
        Ok(Self { role, poll, notify })
    }
}

impl<R: Role> EventLoop for Running<R> {
    type Command = Job<R::Settings>;

    fn run(&mut self, inbox: &Inbox<Self::Command>) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        let mut ready = Vec::new();
        let mut next_tick = Instant::now();
        loop {
            let now = Instant::now();
            if now >= next_tick {
                self.role.tick(now);
                next_tick = now + TICK;
            }
            match self.poll.poll(&mut events, Some(if ready.is_empty() { next_tick - now } else { Duration::ZERO })) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?,
            }
            ready.extend(events.iter().map(|event| event.token()).filter(|token| *token != WAKER));
            ready.sort_unstable();
            ready.dedup();
            ready.retain(|token| self.role.ready(*token));
            for job in inbox.try_iter() {
                let Some(job) = job else { return Ok(()) };
                job(&mut self.role);
            }
        }
    }

    fn report_failure(&self, why: String) {
        (self.notify)(Notice::Failed(why));
    }
}

/// Repeats `step` for at most one batch, and returns whether it could have gone on.
pub fn batch(mut step: impl FnMut() -> io::Result<()>) -> bool {
    let is_exhausted =
        |error: io::Error| error.kind() == io::ErrorKind::WouldBlock || proxy::socket::is_out_of_descriptors(&error);
    (0..BATCH).all(|_| !step().is_err_and(is_exhausted))
}

/// What a token names. Streams and datagram sockets are numbered by their place in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Listener(usize),
    /// A socket for messages inside a tunnel.
    Channel(usize),
    Datagrams(usize),
    Stream(usize),
    Tun,
}

impl From<Source> for Token {
    fn from(source: Source) -> Self {
        let (kind, number) = match source {
            Source::Listener(number) => (0, number),
            Source::Channel(number) => (1, number),
            Source::Datagrams(number) => (2, number),
            Source::Stream(number) => (3, number),
            Source::Tun => (4, 0),
        };
        Token(number << 3 | kind)
    }
}

impl From<Token> for Source {
    fn from(Token(token): Token) -> Self {
        match (token & 7, token >> 3) {
            (0, number) => Self::Listener(number),
            (1, number) => Self::Channel(number),
            (2, number) => Self::Datagrams(number),
            (3, number) => Self::Stream(number),
            _ => Self::Tun,
        }
    }
}
