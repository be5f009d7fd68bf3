//! The `bond` engine: one thread that moves bytes between sockets and the protocol.
//!
//! docs/flows.md describes what the two ends say to each other.

mod carrier;
mod hub;
mod journal;
mod probe;
mod reactor;
mod refusal;
mod report;
mod router;
mod streams;
mod totals;
mod usage;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use mio::{Poll, Waker};
use model::engine::{self, HubSettings, HubSetup, Notify, RouterSettings, RouterSetup, Snapshot};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use proxy::data_path::Thread;

pub use probe::hub_answers;
use reactor::{Command, Reactor, Role, Running};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address} for {purpose}: {cause}{}", listen_remedy(cause))]
    Listen { purpose: &'static str, address: SocketAddr, cause: io::Error },
    #[error("cannot pin the data path to core {0}: this process may not run there; choose another core, or none")]
    Pin(usize),
    #[error("the rules name more than 64 different sets of links; merge some")]
    TooManyLinkSets,
    #[error("the data path has stopped")]
    Stopped,
    #[error("the data path failed: {0}")]
    Io(#[from] io::Error),
}

impl Error {
    fn listen(purpose: &'static str, address: SocketAddr) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Listen { purpose, address, cause }
    }
}

fn listen_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "; stop the program that holds the port (`ss -lntup` names it), or use another",
        io::ErrorKind::AddrNotAvailable => "; use an address that this machine has",
        io::ErrorKind::PermissionDenied => "; run as root, or use a port above 1023 and no interception",
        _ => "",
    }
}

/// A running data path. Dropping it resets its flows, tells the peer and ends the thread.
pub struct Engine<S>(Thread<Command<S>>);

/// Returns once the router's ports are bound.
pub fn start_router(
    setup: RouterSetup,
    settings: RouterSettings,
    notify: Notify,
) -> Result<Engine<RouterSettings>, Error> {
    Engine::start(setup.pin_to_core, settings, notify, move |reactor| router::Router::new(reactor, setup))
}

/// Returns once the hub's ports are bound.
pub fn start_hub(setup: HubSetup, settings: HubSettings, notify: Notify) -> Result<Engine<HubSettings>, Error> {
    Engine::start(setup.pin_to_core, settings, notify, move |reactor| hub::Hub::new(reactor, setup))
}

impl<S: Send + 'static> Engine<S> {
    fn start<R: Role<Settings = S>>(
        core: Option<usize>,
        settings: S,
        notify: Notify,
        make_role: impl FnOnce(&mut Reactor) -> Result<R, Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), reactor::WAKER)?);
        let own_waker = Arc::clone(&waker);
        let prepare = move || -> Result<_, Error> {
            core.map(pin).transpose()?;
            let mut reactor = Reactor::new(poll, own_waker, notify)?;
            let mut role = make_role(&mut reactor)?;
            role.apply(&mut reactor, settings)?;
            Ok(Running { role, reactor })
        };
        Thread::start(move || waker.wake(), prepare)?.map(Self)
    }
}

impl<S: Send + 'static> engine::Engine<S> for Engine<S> {
    fn apply(&self, settings: S) -> Result<(), engine::Error> {
        Ok(self.0.remote.ask(|reply| Command::Apply(Box::new(settings), reply)).ok_or(Error::Stopped)??)
    }

    fn snapshot(&self, busiest: usize) -> Result<Snapshot, engine::Error> {
        Ok(self.0.remote.ask(|reply| Command::Snapshot(busiest, reply)).ok_or(Error::Stopped)?)
    }
}

fn pin(core: usize) -> Result<(), Error> {
    let mut cores = CpuSet::new();
    cores.set(core).and_then(|()| sched_setaffinity(Pid::from_raw(0), &cores)).map_err(|_| Error::Pin(core))
}

/// Whether this processor has the instructions that make AES-GCM faster than ChaCha20.
fn has_fast_aes() -> bool {
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    return is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq");
    #[cfg(target_arch = "aarch64")]
    return std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64")))]
    false
}
