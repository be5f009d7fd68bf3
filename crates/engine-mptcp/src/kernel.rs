//! Whether this kernel will speak MPTCP, and its sockets and counters.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::{fs, io};

use host::path_manager::NO_MPTCP;
use host::sysctl;
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Error, Result};

const SOL_MPTCP: libc::c_int = 284;
const MPTCP_INFO: libc::c_int = 1;

/// The ceilings up to which the kernel grows a connection's buffers.
pub(crate) const BUFFER_SYSCTLS: [&str; 2] = ["net/ipv4/tcp_rmem", "net/ipv4/tcp_wmem"];

pub fn check_enabled() -> Result<()> {
    match sysctl::read("net/mptcp/enabled").as_deref() {
        Ok("0") => Err(Error::Disabled),
        Ok(_) => Ok(()),
        Err(_) => Err(NO_MPTCP.into()),
    }
}

/// Fails unless new connections obey the kernel's own path manager.
pub(crate) fn check_path_manager() -> Result<()> {
    check_enabled()?;
    match sysctl::read("net/mptcp/pm_type") {
        Ok(kind) if kind != "0" => Err(Error::UserspacePathManager),
        _ => Ok(()),
    }
}

/// The settings that let buffers grow to `bytes`. A ceiling that is higher already is left alone.
pub(crate) fn buffer_settings(bytes: u64) -> Vec<(String, String)> {
    let raised = |key: &str| {
        let current = sysctl::read(key).ok()?;
        let (rest, ceiling) = current.rsplit_once(' ')?;
        (ceiling.parse::<u64>().ok()? < bytes).then(|| (key.to_owned(), format!("{rest} {bytes}")))
    };
    BUFFER_SYSCTLS.into_iter().filter_map(raised).collect()
}

pub fn socket(like: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(like), Type::STREAM, Some(Protocol::MPTCP))
}

/// How many subflows a connection has besides its first, or `None` if it is plain TCP.
pub fn extra_subflows(socket: &impl AsFd) -> Option<u8> {
    // The count is the first field of `struct mptcp_info`, of which the kernel copies as much as is asked for.
    let (mut count, mut length) = (0u8, 1);
    // SAFETY: the kernel writes at most `length` bytes to `count`, and both outlive the call.
    let failed = unsafe {
        libc::getsockopt(socket.as_fd().as_raw_fd(), SOL_MPTCP, MPTCP_INFO, (&raw mut count).cast(), &raw mut length)
    };
    (failed == 0).then_some(count)
}

/// One of the counters that `nstat` shows with the prefix `MPTcpExt`, or 0 if this kernel lacks it.
pub(crate) fn counter(name: &str) -> u64 {
    let text = fs::read_to_string("/proc/thread-self/net/netstat").unwrap_or_default();
    let mut rows = text.lines().filter_map(|line| line.strip_prefix("MPTcpExt:")).map(str::split_whitespace);
    let (Some(names), Some(values)) = (rows.next(), rows.next()) else { return 0 };
    names.zip(values).find(|(key, _)| *key == name).and_then(|(_, value)| value.parse().ok()).unwrap_or(0)
}
