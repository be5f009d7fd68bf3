//! The event loop: sockets, timers and unfinished work all become entries in one queue.
//!
//! A turn serves the links first, then other work for at most [`TURN`], and then transmits. A handler does a
//! bounded amount and defers the rest, so that acknowledgements and pacing stay punctual under any load.

mod load;
mod timers;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bond::Time;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use model::engine::{Notice, Notify, Snapshot};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use proxy::data_path::{EventLoop, Inbox};
use rustc_hash::FxHashMap;

use self::load::{Load, time_runnable};
use self::timers::Timers;
use super::Error;
use super::carrier::Losses;
use super::journal::Journal;

pub const WAKER: Token = Token(usize::MAX);
const ALARM: Token = Token(usize::MAX - 1);
const TURN: Duration = Duration::from_micros(500);
/// Datagrams or connections taken from one socket before the others have their turn.
pub const BATCH: usize = 32;
const SCRATCH: usize = 256 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Which of a hub's routers something belongs to; always 0 on a router.
pub type Owner = u32;

/// What an event or a timer is for. Slots are reused, so a handler must tolerate being called for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// Another thread has left something to collect.
    Woken,
    /// A session's deadline, or the rest of what it has to transmit.
    Session(Owner),
    /// The UDP socket of a router's link, or of one of a hub's addresses.
    Link(usize),
    /// The TCP connection of a link.
    Carrier(usize),
    /// A TCP connection to the hub that has yet to show an authentic packet.
    Stranger(usize),
    CarrierListener(usize),
    /// Slow, periodic work.
    Upkeep,
    Stream(Owner, usize),
    /// A datagram flow on the router.
    Datagrams(usize),
    /// A socket of the hub that faces the internet, other than a stream.
    Port(Owner, usize),
    InterceptedTcp(usize),
    InterceptedUdp(usize),
    Tun,
    ProxyListener,
    ProxyClient(usize),
    Forwards,
}

/// What a socket reported; all false for a timer or for deferred work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ready {
    pub readable: bool,
    pub writable: bool,
    pub failed: bool,
}

pub enum Command<S> {
    Apply(Box<S>, mpsc::Sender<Result<(), Error>>),
    Snapshot(usize, mpsc::Sender<Snapshot>),
}

/// The router's or the hub's side of the data path.
pub trait Role {
    type Settings;

    fn apply(&mut self, reactor: &mut Reactor, settings: Self::Settings) -> Result<(), Error>;
    fn handle(&mut self, reactor: &mut Reactor, key: Key, ready: Ready);
    /// Ends a turn: serves the protocol's deadlines and events, and transmits.
    fn flush(&mut self, reactor: &mut Reactor);
    fn snapshot(&mut self, reactor: &mut Reactor, busiest: usize) -> Snapshot;
    fn reset_flows(&mut self, reactor: &mut Reactor);
}

pub struct Running<R> {
    pub role: R,
    pub reactor: Reactor,
}

impl<R: Role> EventLoop for Running<R> {
    type Command = Command<R::Settings>;

    fn run(&mut self, inbox: &Inbox<Self::Command>) -> io::Result<()> {
        self.reactor.run(&mut self.role, inbox)
    }

    fn report_failure(&self, why: String) {
        self.reactor.journal.tell(Notice::Failed(why));
    }
}

pub struct Reactor {
    /// As of the last [`Reactor::tick`].
    pub now: Time,
    /// For any handler to read into.
    pub scratch: Box<[u8]>,
    pub journal: Journal,
    pub waker: Arc<Waker>,
    origin: Instant,
    poll: Poll,
    /// By file descriptor, which is also the token.
    keys: Vec<Key>,
    pending: FxHashMap<Key, Ready>,
    urgent: VecDeque<Key>,
    ordinary: VecDeque<Key>,
    timers: Timers,
    /// `epoll` alone counts in milliseconds, which is too coarse for pacing.
    alarm: TimerFd,
    alarm_at: Option<Time>,
    load: Load,
}

impl Reactor {
    pub fn new(poll: Poll, waker: Arc<Waker>, notify: Notify) -> io::Result<Self> {
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        poll.registry().register(&mut SourceFd(&alarm.as_fd().as_raw_fd()), ALARM, Interest::READABLE)?;
        Ok(Self {
            now: Time::ZERO,
            scratch: vec![0; SCRATCH].into(),
            journal: Journal::new(notify),
            waker,
            origin: Instant::now(),
            poll,
            keys: Vec::new(),
            pending: FxHashMap::default(),
            urgent: VecDeque::new(),
            ordinary: VecDeque::new(),
            timers: Timers::default(),
            alarm,
            alarm_at: None,
            load: Load::default(),
        })
    }

    /// Reads the clock.
    pub fn tick(&mut self) -> Time {
        self.now = Time::from_origin(self.origin.elapsed());
        self.now
    }

    pub fn is_saturated(&self) -> bool {
        self.load.busy >= model::engine::PROCESSOR_BOUND
    }

    /// Reports each time that `socket` becomes readable, until it is closed.
    pub fn watch(&mut self, socket: &impl AsFd, key: Key) -> io::Result<()> {
        self.register(socket, key, Interest::READABLE)
    }

    /// Like [`Reactor::watch`], and also when it becomes writable.
    pub fn watch_stream(&mut self, socket: &impl AsFd, key: Key) -> io::Result<()> {
        self.register(socket, key, Interest::READABLE | Interest::WRITABLE)
    }

    /// Needed only for a descriptor that has duplicates; closing is enough for any other.
    pub fn unwatch(&mut self, socket: &impl AsFd) {
        let _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_fd().as_raw_fd()));
    }

    /// Lends the scratch buffer to code that needs the reactor too. That code must not relay a stream.
    pub fn with_scratch<T>(&mut self, work: impl FnOnce(&mut Self, &mut [u8]) -> T) -> T {
        let mut scratch = std::mem::take(&mut self.scratch);
        let result = work(self, &mut scratch);
        self.scratch = scratch;
        result
    }

    /// Calls `receive` for each datagram waiting at `key`, until it fails with `WouldBlock` or has had its share.
    pub fn drain(&mut self, key: Key, mut receive: impl FnMut(&mut Self, &mut [u8]) -> io::Result<()>) {
        self.with_scratch(|reactor, buffer| {
            let is_empty =
                |result: io::Result<()>| result.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            if !(0..BATCH).any(|_| is_empty(receive(reactor, &mut buffer[..proxy::MAX_DATAGRAM]))) {
                reactor.defer(key);
            }
        });
    }

    /// Watching a socket again gives it a new key, and reports its present state.
    fn register(&mut self, socket: &impl AsFd, key: Key, interest: Interest) -> io::Result<()> {
        let fd = socket.as_fd().as_raw_fd();
        let index = fd as usize;
        if self.keys.len() <= index {
            self.keys.resize(index + 1, Key::Woken);
        }
        self.keys[index] = key;
        match self.poll.registry().register(&mut SourceFd(&fd), Token(index), interest) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.poll.registry().reregister(&mut SourceFd(&fd), Token(index), interest)
            }
            other => other,
        }
    }

    /// The next connection waiting at the listener that is watched as `key`.
    pub fn accept(&mut self, listener: &impl AsFd, key: Key) -> Option<(std::net::TcpStream, std::net::SocketAddr)> {
        loop {
            match socket2::SockRef::from(listener).accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((stream, from)) => return Some((stream.into(), proxy::socket::canonical(from.as_socket()?))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // No new event would come for those that are already waiting.
                    self.journal.note_socket_error(self.now, &error);
                    self.wake_at(key, self.now + ACCEPT_RETRY);
                    return None;
                }
            }
        }
    }

    /// Has `key` handled soon, after the work that is already waiting.
    pub fn defer(&mut self, key: Key) {
        self.enqueue(key, Ready::default());
    }

    /// Has `key` handled at `time`. A key has one timer, and keeps the earlier time.
    pub fn wake_at(&mut self, key: Key, time: Time) {
        self.timers.set(key, time);
    }

    /// Like [`Reactor::wake_at`], but on a whole second, so that idle flows share their wake-ups.
    pub fn wake_around(&mut self, key: Key, time: Time) {
        self.wake_at(key, Time::from_origin(Duration::from_secs(time.since_origin().as_secs() + 1)));
    }

    fn enqueue(&mut self, key: Key, ready: Ready) {
        match self.pending.entry(key) {
            Entry::Occupied(entry) => {
                let known = entry.into_mut();
                known.readable |= ready.readable;
                known.writable |= ready.writable;
                known.failed |= ready.failed;
            }
            Entry::Vacant(entry) => {
                entry.insert(ready);
                match key {
                    Key::Session(_) | Key::Link(_) | Key::Carrier(_) => self.urgent.push_back(key),
                    _ => self.ordinary.push_back(key),
                }
            }
        }
    }

    fn run<R: Role>(&mut self, role: &mut R, inbox: &Inbox<Command<R::Settings>>) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        loop {
            self.tick();
            role.flush(self);
            if self.wait(&mut events)? {
                self.defer(Key::Woken);
                for command in inbox.try_iter() {
                    match command {
                        Some(Command::Apply(settings, reply)) => drop(reply.send(role.apply(self, *settings))),
                        Some(Command::Snapshot(busiest, reply)) => drop(reply.send(self.snapshot(role, busiest))),
                        None => {
                            role.reset_flows(self);
                            role.flush(self);
                            return Ok(());
                        }
                    }
                }
            }
            for _ in 0..self.urgent.len() {
                let key = self.urgent.pop_front();
                self.dispatch(role, key);
            }
            let end = self.tick() + TURN;
            for _ in 0..self.ordinary.len() {
                let key = self.ordinary.pop_front();
                self.dispatch(role, key);
                if self.tick() >= end {
                    break;
                }
            }
        }
    }

    fn dispatch(&mut self, role: &mut impl Role, key: Option<Key>) {
        if let Some((key, ready)) = key.and_then(|key| self.pending.remove_entry(&key)) {
            role.handle(self, key, ready);
        }
    }

    /// Sleeps unless there is work, and queues what has become ready. Returns whether another thread called.
    fn wait(&mut self, events: &mut Events) -> io::Result<bool> {
        let before = self.tick();
        let next = self.timers.next();
        let has_work = !self.pending.is_empty() || next.is_some_and(|time| time <= before);
        // An alarm that rings early costs less than setting one at every turn.
        if let Some(time) =
            next.filter(|&time| !has_work && self.alarm_at.is_none_or(|set| set <= before || time < set))
        {
            self.alarm.set(Expiration::OneShot((time - before).into()), TimerSetTimeFlags::empty())?;
            self.alarm_at = Some(time);
        }
        match self.poll.poll(events, has_work.then_some(Duration::ZERO)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        let now = self.tick();
        self.load.record(now, if has_work { Duration::ZERO } else { now - before }, time_runnable);

        let mut woken = false;
        for event in events.iter() {
            match event.token() {
                WAKER => woken = true,
                ALARM => self.alarm_at = None,
                Token(fd) => {
                    let readable = event.is_readable() || event.is_read_closed();
                    let writable = event.is_writable() || event.is_write_closed();
                    self.enqueue(self.keys[fd], Ready { readable, writable, failed: event.is_error() });
                }
            }
        }
        while let Some(key) = self.timers.pop_due(now) {
            self.defer(key);
        }
        Ok(woken)
    }

    fn snapshot(&mut self, role: &mut impl Role, busiest: usize) -> Snapshot {
        self.journal.note_losses(self.now, Losses::take());
        let of_role = role.snapshot(self, busiest);
        Snapshot { busy: self.load.busy, problems: self.journal.problems(self.now), ..of_role }
    }
}
