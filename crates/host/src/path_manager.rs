//! The kernel's MPTCP path manager, as `ip mptcp` drives it.

use std::io;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::error::tolerate;
use crate::netlink::{Attributes, Netlink, Payload};
use crate::{Context, Error, Result};

// From linux/mptcp.h.
const ADD_ADDRESS: u8 = 1;
const DELETE_ADDRESS: u8 = 2;
const GET_ADDRESS: u8 = 3;
const SET_LIMITS: u8 = 5;
const GET_LIMITS: u8 = 6;
const ENDPOINT: u16 = 1;
const ACCEPTED_ADDRESSES: u16 = 2;
const SUBFLOWS: u16 = 3;
const FAMILY: u16 = 1;
const ID: u16 = 2;
const ADDRESS_V4: u16 = 3;
const ADDRESS_V6: u16 = 4;
const FLAGS: u16 = 6;
const INTERFACE: u16 = 7;

pub const NO_MPTCP: Error = Error::KernelLacks {
    feature: "MPTCP",
    remedy: "use Linux 5.16 or later, built with CONFIG_MPTCP and CONFIG_MPTCP_IPV6",
};

/// An address that MPTCP connections use besides the one they began on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    /// An interface index, or 0.
    pub interface: u32,
    pub flags: u32,
}

impl Endpoint {
    /// Announced to the peer.
    pub const SIGNAL: u32 = 1;
    /// Opens a subflow.
    pub const SUBFLOW: u32 = 2;
    /// Carries data only when the others cannot.
    pub const BACKUP: u32 = 4;
    /// Opens a subflow to every address that the peer announces, not only to its first.
    pub const FULLMESH: u32 = 8;
    /// Made by the kernel for an address that a subflow happened to use.
    pub const IMPLICIT: u32 = 16;

    /// As `ip mptcp` spells them.
    pub fn flag_names(&self) -> Vec<&'static str> {
        let names = ["signal", "subflow", "backup", "fullmesh", "implicit"].into_iter().enumerate();
        names.filter(|(bit, _)| self.flags & (1 << bit) != 0).map(|(_, name)| name).collect()
    }

    pub fn is_implicit(&self) -> bool {
        self.flags & Self::IMPLICIT != 0
    }
}

/// For each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Subflows besides the first.
    pub subflows: u32,
    /// Addresses announced by the peer that are connected to.
    pub accepted_addresses: u32,
}

pub struct PathManager {
    netlink: Netlink,
    family: u16,
}

impl PathManager {
    pub fn open() -> Result<Self> {
        let mut netlink = Netlink::open(libc::NETLINK_GENERIC).cannot("open a netlink socket")?;
        let family = netlink.generic_family("mptcp_pm").cannot("find the MPTCP path manager")?;
        Ok(Self { netlink, family: family.ok_or(NO_MPTCP)? })
    }

    pub fn endpoints(&mut self) -> Result<Vec<Endpoint>> {
        Ok(self.numbered()?.into_iter().map(|(_, endpoint)| endpoint).collect())
    }

    fn numbered(&mut self) -> Result<Vec<(u8, Endpoint)>> {
        let replies =
            self.netlink.dump(self.family, &Payload::generic(GET_ADDRESS).0).cannot("list the MPTCP endpoints")?;
        let parse = |reply: &Vec<u8>| {
            let fields = Attributes::after(Payload::GENERIC_HEADER, reply).nested(ENDPOINT);
            let endpoint = Endpoint {
                address: fields.address(ADDRESS_V4).or(fields.address(ADDRESS_V6))?,
                interface: fields.u32(INTERFACE).unwrap_or(0),
                flags: fields.u32(FLAGS).unwrap_or(0),
            };
            Some((u8::from_ne_bytes(fields.array(ID)?), endpoint))
        };
        Ok(replies.iter().filter_map(parse).collect())
    }

    /// Open connections start a subflow from it at once.
    pub fn add(&mut self, endpoint: Endpoint) -> Result<()> {
        let (family, kind) =
            if endpoint.address.is_ipv4() { (libc::AF_INET, ADDRESS_V4) } else { (libc::AF_INET6, ADDRESS_V6) };
        let fields = Payload::default()
            .with(FAMILY, (family as u16).to_ne_bytes())
            .address(kind, endpoint.address)
            .with(FLAGS, endpoint.flags.to_ne_bytes())
            .with(INTERFACE, endpoint.interface.to_ne_bytes());
        match self.send(Payload::generic(ADD_ADDRESS).nest(ENDPOINT, fields)) {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => Err(Error::KernelLacks {
                feature: "room for another MPTCP endpoint",
                remedy: "use fewer links; each address family of a link takes one endpoint",
            }),
            other => other.cannot(format!("add the MPTCP endpoint {}", endpoint.address)),
        }
    }

    /// Removes the endpoints that `unwanted` picks, which closes their subflows.
    pub fn remove(&mut self, unwanted: impl Fn(&Endpoint) -> bool) -> Result<()> {
        for (id, endpoint) in self.numbered()?.into_iter().filter(|(_, endpoint)| unwanted(endpoint)) {
            let request = Payload::generic(DELETE_ADDRESS).nest(ENDPOINT, Payload::default().with(ID, [id]));
            // The kernel's answer for an endpoint that has gone meanwhile.
            tolerate(self.send(request), &[libc::EINVAL])
                .cannot(format!("remove the MPTCP endpoint {}", endpoint.address))?;
        }
        Ok(())
    }

    pub fn limits(&mut self) -> Result<Limits> {
        let replies =
            self.netlink.request(self.family, 0, &Payload::generic(GET_LIMITS).0).cannot("read the MPTCP limits")?;
        let fields = replies.first().map(|reply| Attributes::after(Payload::GENERIC_HEADER, reply)).unwrap_or_default();
        Ok(Limits {
            subflows: fields.u32(SUBFLOWS).unwrap_or(0),
            accepted_addresses: fields.u32(ACCEPTED_ADDRESSES).unwrap_or(0),
        })
    }

    pub fn set_limits(&mut self, limits: Limits) -> Result<()> {
        let request = Payload::generic(SET_LIMITS)
            .with(SUBFLOWS, limits.subflows.to_ne_bytes())
            .with(ACCEPTED_ADDRESSES, limits.accepted_addresses.to_ne_bytes());
        self.send(request).cannot("set the MPTCP limits")
    }

    fn send(&mut self, request: Payload) -> io::Result<()> {
        self.netlink.request(self.family, 0, &request.0).map(drop)
    }
}
