//! A WireGuard interface: the kernel's where there is one, and `boringtun` on a TUN device where not.

mod filter;
mod interface;
mod kernel;
mod userspace;

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use boringtun::x25519;

pub use self::filter::Filter;
pub(crate) use self::interface::Interface;
pub use self::kernel::Kernel;
pub use self::userspace::{Userspace, answers};
use crate::Result;

pub type Key = [u8; 32];

/// WireGuard's header and tag, and the UDP and IPv6 headers around them.
pub const OVERHEAD: u32 = 80;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Config {
    pub private_key: Key,
    /// Without it, any free port is used.
    pub listen: Option<SocketAddr>,
    /// The link to send by. The kernel's WireGuard goes by the mark alone.
    pub device: Option<String>,
    pub mark: Option<u32>,
    /// A change asks for a fresh port.
    pub generation: u64,
    /// What peers may send to. The kernel's WireGuard leaves this to the firewall.
    pub filter: Option<Filter>,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub public_key: Key,
    /// The one address inside the tunnel that this peer may send from, and is reached at.
    pub address: Ipv6Addr,
    /// Without it, the peer has to call first.
    pub endpoint: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    pub endpoint: Option<SocketAddr>,
    pub sent: u64,
    pub received: u64,
    /// Packets that the socket would not take.
    pub failed_sends: u64,
}

impl Transfer {
    pub(crate) fn add(&mut self, later: Self) {
        self.endpoint = later.endpoint;
        self.sent += later.sent;
        self.received += later.received;
        self.failed_sends += later.failed_sends;
    }
}

pub trait Tunnel: Send {
    /// Moves to this config. Peers that stay keep their sessions.
    fn configure(&mut self, config: &Config) -> Result<()>;
    /// Shakes hands now, where that can be asked for, in case the peer has restarted.
    fn renew(&mut self) {}
    fn transfers(&mut self) -> HashMap<Key, Transfer>;
}

/// Makes the interface, which is down and has no address yet.
fn create(name: &str) -> Result<Box<dyn Tunnel>> {
    match Kernel::create(name) {
        Ok(tunnel) => Ok(Box::new(tunnel)),
        Err(why) => {
            tracing::info!("{name} uses WireGuard in user space: {why}");
            Ok(Box::new(Userspace::create(name)?))
        }
    }
}

pub fn public_key(private_key: Key) -> Key {
    x25519::PublicKey::from(&x25519::StaticSecret::from(private_key)).to_bytes()
}

fn encode(key: &Key) -> String {
    BASE64_STANDARD.encode(key)
}

fn decode(text: &str) -> Option<Key> {
    BASE64_STANDARD.decode(text).ok()?.try_into().ok()
}
