//! A thread that sleeps until the kernel reports a change to the network.

use std::fmt::Display;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use netlink_sys::Socket;

use crate::{Context, Result};

/// Changes come in bursts: an address and its routes, say.
const SETTLE: Duration = Duration::from_millis(20);
/// The pause after each reaction, which bounds the cost of a fight with a program that keeps deleting rules.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// Some changes are not reported, such as a module that is loaded or a sysctl that is set, so look this often anyway.
const AUDIT: Duration = Duration::from_secs(5);

const ROUTING_GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
];

type Outcome<E> = std::result::Result<(), E>;

/// Subscribe before the first look at the machine, so that no change falls between the two.
pub struct Subscription {
    routing: Socket,
    /// Absent without privilege.
    firewall: Option<Socket>,
}

#[derive(Clone, Copy)]
pub struct Changed {
    pub firewall: bool,
}

/// Stops its thread when dropped.
pub struct Watcher {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Subscription {
    pub fn new() -> Result<Self> {
        let routing = subscribe(libc::NETLINK_ROUTE, &ROUTING_GROUPS).cannot("follow network changes")?;
        Ok(Self { routing, firewall: subscribe(libc::NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32]).ok() })
    }

    /// Calls `react` after each burst of changes, every few seconds, and sooner for as long as it fails.
    pub fn watch<E: Display>(self, react: impl FnMut(Changed) -> Outcome<E> + Send + 'static) -> Result<Watcher> {
        let (stop, stopped) = UnixStream::pair().cannot("make a socket pair")?;
        let thread = thread::Builder::new().name("host".into()).spawn(move || self.run(&stopped, react));
        Ok(Watcher { stop, thread: Some(thread.cannot("start a thread")?) })
    }

    fn run<E: Display>(self, stopped: &UnixStream, mut react: impl FnMut(Changed) -> Outcome<E>) {
        let stop = stopped.as_raw_fd();
        let all = [stop, self.routing.as_raw_fd(), self.firewall.as_ref().map_or(-1, Socket::as_raw_fd)];
        let mut failure = None;
        loop {
            readable(all, if failure.is_some() { RETRY } else { AUDIT });
            if readable([stop], SETTLE) {
                return;
            }
            drain(&self.routing);
            let outcome = react(Changed { firewall: self.firewall.as_ref().is_some_and(drain) });
            let message = outcome.err().map(|error| error.to_string());
            if let Some(message) = message.as_ref().filter(|_| message != failure) {
                tracing::warn!("{message}; trying again every {} s", RETRY.as_secs());
            }
            failure = message;
            readable([stop], PAUSE);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(std::net::Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn subscribe(family: libc::c_int, groups: &[u32]) -> io::Result<Socket> {
    let mut socket = Socket::new(family as isize)?;
    socket.bind_auto()?;
    socket.set_non_blocking(true)?;
    groups.iter().try_for_each(|group| socket.add_membership(*group))?;
    Ok(socket)
}

/// Discards the messages, since the state is read afresh anyway. Returns whether there were any, or any were lost.
fn drain(socket: &Socket) -> bool {
    let mut any = false;
    loop {
        match socket.recv(&mut [0; 16].as_mut_slice(), 0) {
            Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return any,
            _ => any = true,
        }
    }
}

/// Waits until one of the descriptors is readable. Negative ones are ignored.
fn readable<const N: usize>(descriptors: [RawFd; N], timeout: Duration) -> bool {
    let mut entries = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let timeout = timeout.as_millis() as libc::c_int;
    // SAFETY: the pointer and the length describe `entries`, which outlives the call.
    unsafe { libc::poll(entries.as_mut_ptr(), N as libc::nfds_t, timeout) > 0 }
}
