//! The daemon's main thread. It turns the config, the links and the clock into settings for the data path and the
//! host, answers the control socket, and never touches a packet.

mod data_path;
mod hub;
mod journal;
mod mptcp;
mod reload;
mod router;

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{info, warn};

use self::journal::Journal;
use self::reload::Keeper;
pub(crate) use self::router::{Reach, try_links};
use crate::config::Config;
use crate::control::{self, Answer, Caller, Request};
use crate::engine::{Notice, Notify, Snapshot};
use crate::error::cannot;
use crate::state::StateFolder;
use crate::status::{self, History, Status, describe};
use crate::web::{self, Timeline, View};
use crate::{Error, Instance};

const TICK: Duration = Duration::from_secs(1);
const TRIM_INTERVAL: Duration = Duration::from_secs(30);

/// The queue of these has no bound of its own: each is a change of state or a local caller, never a packet or a flow.
enum Event {
    Stop,
    Reload,
    Request(Request, Caller),
    View(Sender<View>),
    Notice(Notice),
    Router(router::Event),
}

/// What a router or a hub adds to the supervisor.
trait Role {
    /// Applies a changed config, or fails and keeps the old one.
    fn reconfigure(&mut self, config: Config) -> Result<(), Error>;
    fn snapshot(&self, busiest: usize) -> Result<Snapshot, Error>;
    /// Fills in the role's part of a status.
    fn describe(&self, snapshot: &Snapshot, history: &History, status: &mut Status);
    fn notice(&mut self, notice: Notice);
    fn handle(&mut self, _event: router::Event, _state: &mut StateFolder) {}
    /// Does what is due, and says how soon it wants another call if that is sooner than the next tick.
    fn tick(&mut self, _snapshot: &Snapshot, _state: &mut StateFolder) -> Option<Duration> {
        None
    }
    fn switch_link(&mut self, name: &str, on: bool, state: &mut StateFolder) -> Result<(), Error>;
    /// Confines a speed test's flows to these links, and keeps a proxy port open for them, until called with none.
    fn lend_links(&mut self, _links: Option<Vec<String>>) -> Result<(), Error> {
        Ok(())
    }
    /// Undoes what the role installed. Dropping it instead leaves the system as a crash would.
    fn stop(self: Box<Self>, state: &mut StateFolder) -> Result<(), Error>;
}

struct Supervisor {
    role: Box<dyn Role>,
    keeper: Keeper,
    history: History,
    journal: Journal,
    timeline: Timeline,
    web: Option<SocketAddr>,
    /// Whoever runs a speed test now.
    tester: Option<Caller>,
    started: Instant,
    trimmed: Instant,
    state: StateFolder,
}

pub(crate) fn run(instance: &Instance) -> Result<(), Error> {
    // A mistake is reported before the state folder is made, unless an earlier config waits there to stand in.
    if !Keeper::has_fallback(&instance.state_dir) {
        Config::load(&instance.config)?;
    }
    let mut state = StateFolder::lock(&instance.state_dir)?;

    let (events, inbox) = mpsc::channel();
    forward_signals(events.clone())?;
    let requests = events.clone();
    let server = control::Server::start(state.path(), move |request, caller| {
        let _ = requests.send(Event::Request(request, caller));
    });
    // On a full disk there may be no room even for a socket, and that is no reason to stay offline.
    let server = server.inspect_err(|error| warn!("no control socket, so only signals will work: {error}"));
    // The config is read once the socket is there, so that no `invite` or `revoke` falls between the two.
    let (keeper, config) = Keeper::open(&instance.config, &mut state)?;
    info!("Hawser {} starts as {}", env!("CARGO_PKG_VERSION"), config.summary());
    let web = serve_web(&config, events.clone())?;
    let role: Box<dyn Role> = match config {
        Config::Hub(config) => Box::new(hub::Hub::start(config, &events, &state)?),
        Config::Router(config) => Box::new(router::Router::start(config, &events, &mut state)?),
    };
    let (history, journal, timeline, tester) = Default::default();
    let mut supervisor = Supervisor {
        role,
        keeper,
        history,
        journal,
        timeline,
        web,
        tester,
        started: Instant::now(),
        trimmed: Instant::now(),
        state,
    };
    tell_systemd(NotifyState::Ready);
    supervisor.serve(&inbox)?;
    tell_systemd(NotifyState::Stopping);
    let outcome = supervisor.role.stop(&mut supervisor.state);
    // The socket goes before the lock, so that it is never a successor's that is removed.
    drop(server);
    outcome.inspect(|()| info!("stopped"))
}

/// Does nothing unless systemd started this process.
fn tell_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

fn serve_web(config: &Config, events: Sender<Event>) -> Result<Option<SocketAddr>, Error> {
    let address = web::start(config.web(), move || {
        let (reply, view) = mpsc::channel();
        events.send(Event::View(reply)).ok()?;
        view.recv().ok()
    })?;
    Ok(address.inspect(|address| info!("the status page is at http://{address}/")))
}

fn forward_signals(events: Sender<Event>) -> Result<(), Error> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM]).map_err(cannot("listen for signals"))?;
    let forward = move || {
        for signal in signals.forever() {
            let _ = events.send(if signal == SIGHUP { Event::Reload } else { Event::Stop });
        }
    };
    thread::Builder::new().name("signals".into()).spawn(forward).map(drop).map_err(cannot("start a thread"))
}

fn notifier(events: &Sender<Event>) -> Notify {
    let events = events.clone();
    Box::new(move |notice| drop(events.send(Event::Notice(notice))))
}

/// Refuses a reload that changes any of the settings named.
fn needs_restart<const N: usize>(changes: [(&str, bool); N]) -> Result<(), Error> {
    match changes.into_iter().find(|(_, changed)| *changed) {
        Some((key, _)) => Err(restart_for(key)),
        None => Ok(()),
    }
}

fn restart_for(key: &str) -> Error {
    Error::Refused(format!("{key} cannot change while Hawser runs; restart it to apply that"))
}

impl Supervisor {
    /// Returns when asked to stop, or with an error if the data path has failed.
    fn serve(&mut self, inbox: &Receiver<Event>) -> Result<(), Error> {
        let (mut next_sample, mut next_tick) = (self.started, self.started);
        loop {
            let now = Instant::now();
            if now >= next_tick {
                let snapshot = self.role.snapshot(0)?;
                let sooner = self.role.tick(&snapshot, &mut self.state);
                if now >= next_sample {
                    next_sample = now + TICK;
                    self.each_second(now, &snapshot);
                }
                next_tick = sooner.map_or(next_sample, |wait| next_sample.min(now + wait));
            }
            match inbox.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
                Err(_) => {}
                Ok(Event::Stop) => return Ok(()),
                Ok(Event::Request(Request::Stop, caller)) => {
                    caller.answer(&Answer::Done);
                    return Ok(());
                }
                Ok(Event::Request(request, caller)) => {
                    let answer = self.answer(request).unwrap_or_else(|error| Answer::Refused(error.to_string()));
                    caller.answer(&answer);
                    if matches!(answer, Answer::Proxy(_)) {
                        self.tester = Some(caller);
                    }
                }
                Ok(Event::View(reply)) => {
                    let status = self.status(&self.role.snapshot(describe::BUSIEST)?);
                    let _ = reply.send(View { status, timeline: self.timeline.clone() });
                }
                // A failure is kept as a warning, since a signal has nobody to answer.
                Ok(Event::Reload) => drop(self.keeper.reload(None, &mut *self.role, &mut self.state)),
                Ok(Event::Notice(Notice::Failed(error))) => return Err(Error::DataPath(error)),
                Ok(Event::Notice(notice)) => self.role.notice(notice),
                Ok(Event::Router(event)) => self.role.handle(event, &mut self.state),
            }
        }
    }

    fn each_second(&mut self, now: Instant, snapshot: &Snapshot) {
        self.history.record(now, snapshot);
        self.keeper.roll_back_if_due(now, &mut *self.role);
        self.state.retry();
        if now - self.trimmed >= TRIM_INTERVAL {
            self.trimmed = now;
            crate::system::return_free_memory();
        }
        if self.tester.take_if(|tester| tester.has_left()).is_some() {
            // If this fails, the role reports it and tries again.
            let _ = self.role.lend_links(None);
        }
        let status = self.status(snapshot);
        self.timeline.record(&status);
        self.journal.record(now, status.warnings);
        // The snapshot came from the data path, so this vouches for both threads.
        tell_systemd(NotifyState::Watchdog);
    }

    fn answer(&mut self, request: Request) -> Result<Answer, Error> {
        let (role, state) = (&mut *self.role, &mut self.state);
        match request {
            Request::Status => {
                let snapshot = role.snapshot(describe::BUSIEST)?;
                return Ok(Answer::Status(Box::new(self.status(&snapshot))));
            }
            Request::Reload { confirm_within } => self.keeper.reload(confirm_within, role, state)?,
            Request::Edited(file) => self.keeper.reload_edited(&file, role, state)?,
            Request::Confirm => self.keeper.confirm(state)?,
            Request::Link { name, on } => role.switch_link(&name, on, state)?,
            Request::Speedtest(_) if self.tester.as_ref().is_some_and(|tester| !tester.has_left()) => {
                return Err(Error::Refused("another speed test is running".into()));
            }
            Request::Speedtest(links) => {
                role.lend_links(Some(links))?;
                let proxy = role.snapshot(0)?.proxy;
                return proxy
                    .map(Answer::Proxy)
                    .ok_or_else(|| Error::Refused("this daemon has no links to test".into()));
            }
            Request::Stop => unreachable!("the main loop handles a stop itself"),
        }
        Ok(Answer::Done)
    }

    fn status(&self, snapshot: &Snapshot) -> Status {
        let mut status = Status {
            version: status::VERSION,
            software: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_s: self.started.elapsed().as_secs(),
            proxy: snapshot.proxy,
            web: self.web,
            processor: snapshot.busy,
            counters: describe::counters(snapshot),
            warnings: describe::warnings(snapshot).collect(),
            ..Status::default()
        };
        self.role.describe(snapshot, &self.history, &mut status);
        if status.engine == crate::config::EngineKind::Mptcp {
            mptcp::trim(&mut status);
        }
        status.warnings.extend(self.keeper.warnings().chain(self.state.warnings()));
        status
    }
}
