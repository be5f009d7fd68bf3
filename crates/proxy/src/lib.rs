//! What every engine needs at its two ends: a thread to run on, interception and proxy ports on the router, and
//! outbound sockets behind the destination guard on the hub.
//!
//! Every socket made here is non-blocking, and is left to the caller's event loop.

pub mod data_path;
pub mod guard;
pub mod negotiate;
pub mod outbound;
pub mod packet;
pub mod resolve;
pub mod socket;
pub mod socks;
pub mod transparent;
pub mod tun;

mod http;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

pub use guard::Guard;

/// Room for any UDP payload.
pub const MAX_DATAGRAM: usize = 65_535;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    /// Ping, over IPv4 or IPv6.
    Icmp,
}

impl Protocol {
    pub const ALL: &[Self] = &[Self::Tcp, Self::Udp, Self::Icmp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Icmp => "icmp",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Where a client wants to go. A name is resolved by the hub.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Address(SocketAddr),
    Name(Box<str>, u16),
}

impl Destination {
    /// Reads an address or a host name of at most 255 bytes. The characters allowed in a name are safe to print.
    pub fn from_host(host: &[u8], port: u16) -> Option<Self> {
        let host = str::from_utf8(host).ok()?;
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Some(SocketAddr::new(ip, port).into());
        }
        let plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        (plain && (1..=255).contains(&host.len())).then(|| Self::Name(host.into(), port))
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(address.ip()),
            Self::Name(..) => None,
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Address(address) => address.port(),
            Self::Name(_, port) => *port,
        }
    }
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Self::Address(socket::canonical(address))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
        }
    }
}
