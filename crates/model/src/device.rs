//! What the kernel says of the links' interfaces, and of the flows that leave by them outside the bond.

use std::net::{IpAddr, SocketAddr};

/// An interface that is a link.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LinkDevice {
    pub name: String,
    /// Changes when the interface is deleted and made again.
    pub index: u32,
    /// The position of the first pattern that matched, if there were patterns.
    pub pattern: Option<usize>,
    pub mtu: u32,
    /// Whether it is enabled and has a carrier.
    pub up: bool,
    pub v4: Option<Attachment>,
    pub v6: Option<Attachment>,
    /// The socket mark that selects this link's routing table, where it has one.
    pub mark: Option<u32>,
}

impl LinkDevice {
    pub fn usable(&self) -> bool {
        self.up && (self.v4.is_some() || self.v6.is_some())
    }
}

/// A link's place in one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub address: IpAddr,
    /// Absent on point-to-point links, and on those that reach only their own subnet.
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnbondedFlow {
    pub id: u32,
    /// The [`LinkDevice::mark`] of its link.
    pub mark: u32,
    pub is_tcp: bool,
    pub source: IpAddr,
    /// With port 0 if the protocol has none.
    pub destination: SocketAddr,
    pub is_answered: bool,
}
