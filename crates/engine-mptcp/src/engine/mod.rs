//! The `mptcp` engine: each intercepted connection crosses to the hub as one MPTCP connection, with a subflow in
//! each link's WireGuard tunnel. UDP and ping take turns over the tunnels. docs/mptcp.md describes the messages.

mod frames;
mod hub;
mod identity;
mod installation;
mod reactor;
mod relay;
mod router;
mod settings;
mod wire;

use std::sync::Arc;

use host::Context as _;
use host::watch::{Subscription, Watcher};
use mio::{Poll, Waker};
use model::engine::{FlowSnapshot, HubSettings, Notify, RouterSettings, Snapshot};
use proxy::data_path::{Remote, Thread};

pub use self::identity::{MAX_LINKS, hub_answers};
use self::reactor::{Job, Reactor, Role, Running, Source, WAKER, batch};
use self::settings::LinkSettings;
pub use self::settings::{HubSetup, RouterSetup};
use crate::{Error, Result};

/// A running data path. Dropping it resets its flows and removes what it installed.
pub struct Engine<S> {
    // First, so that no repair is asked of a thread that is stopping.
    _watcher: Watcher,
    thread: Thread<Job<S>>,
}

pub fn start_router(setup: RouterSetup, settings: RouterSettings, notify: Notify) -> Result<Engine<RouterSettings>> {
    Engine::start(settings, notify, |reactor| router::Router::new(reactor, setup))
}

pub fn start_hub(setup: HubSetup, settings: HubSettings, notify: Notify) -> Result<Engine<HubSettings>> {
    Engine::start(settings, notify, |reactor| hub::Hub::new(reactor, setup))
}

impl<S: Send + 'static> Engine<S> {
    fn start<R: Role<Settings = S>>(
        settings: S,
        notify: Notify,
        make_role: impl FnOnce(Reactor) -> Result<R> + Send + 'static,
    ) -> Result<Self> {
        let action = "start the data path";
        let changes = Subscription::new()?;
        let poll = Poll::new().cannot(action)?;
        let waker = Waker::new(poll.registry(), WAKER).cannot(action)?;
        let prepare = move || Running::new(poll, notify, make_role, settings);
        let thread = Thread::start(move || waker.wake(), prepare).cannot(action)??;
        let remote = Arc::clone(&thread.remote);
        let watcher = changes.watch(move |changed| ask(&remote, move |role| role.repair(changed.firewall))?)?;
        Ok(Self { _watcher: watcher, thread })
    }
}

impl<S: Send + 'static> model::engine::Engine<S> for Engine<S> {
    fn apply(&self, settings: S) -> std::result::Result<(), model::engine::Error> {
        Ok(ask(&self.thread.remote, |role| role.apply(settings))??)
    }

    fn snapshot(&self, busiest: usize) -> std::result::Result<Snapshot, model::engine::Error> {
        Ok(ask(&self.thread.remote, move |role| role.report(busiest))?)
    }
}

fn keep_busiest(flows: &mut Vec<FlowSnapshot>, count: usize) {
    flows.sort_by(|a, b| b.rate.total_cmp(&a.rate));
    flows.truncate(count);
}

fn ask<S, T: Send + 'static>(
    remote: &Remote<Job<S>>,
    job: impl FnOnce(&mut dyn Role<Settings = S>) -> T + Send + 'static,
) -> Result<T> {
    remote.ask(|reply| Box::new(move |role| drop(reply.send(job(role))))).ok_or(Error::Stopped)
}
