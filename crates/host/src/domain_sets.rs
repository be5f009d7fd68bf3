//! The firewall's sets of the addresses that lists of domains stand for, and the copies of DNS answers that fill them.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use model::DomainAddress;
use netlink_packet_core::NetlinkBuffer;

use crate::netlink::{Attributes, Netlink, Payload};
use crate::nft::ROUTER_TABLE;
use crate::routing::Family;
use crate::set_elements;

/// The netfilter log group to which the firewall copies DNS answers.
pub(crate) const LOG_GROUP: u16 = 6143;

// From linux/netfilter/nfnetlink_log.h.
const HEADER: usize = 4;
const CONFIGURE: u16 = ((libc::NFNL_SUBSYS_ULOG as u16) << 8) | libc::NFULNL_MSG_CONFIG as u16;

/// `is_scoped` names the set whose addresses each hold for one LAN.
pub(crate) fn name(list: usize, is_scoped: bool, family: Family) -> String {
    format!("live_domains{list}_{}{}", if is_scoped { "lan" } else { "all" }, if family == Family::V4 { 4 } else { 6 })
}

fn set_of(member: &DomainAddress) -> String {
    name(member.list, member.lan.is_some(), Family::of(member.address))
}

/// A handle that any thread may use. The addresses outlive each reloading of the firewall.
#[derive(Clone, Default)]
pub struct DomainSets(Arc<Mutex<Members>>);

#[derive(Default)]
pub(crate) struct Members {
    all: BTreeSet<DomainAddress>,
    netlink: Option<Netlink>,
}

impl DomainSets {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns once the kernel has the change.
    pub fn update(&self, added: &[DomainAddress], removed: &[DomainAddress]) {
        let mut members = self.lock();
        added.iter().for_each(|member| members.change(member, true));
        removed.iter().for_each(|member| members.change(member, false));
    }

    pub fn replace(&self, wanted: &BTreeSet<DomainAddress>) {
        let had = self.lock().all.clone();
        self.update(
            &Vec::from_iter(wanted.difference(&had).copied()),
            &Vec::from_iter(had.difference(wanted).copied()),
        );
    }
}

impl Members {
    /// A set that is not there yet is filled when the table is loaded.
    fn change(&mut self, member: &DomainAddress, is_member: bool) {
        _ = if is_member { self.all.insert(*member) } else { self.all.remove(member) };
        let mut key = member.lan.map_or(Vec::new(), |lan| lan.to_ne_bytes().into());
        match member.address {
            IpAddr::V4(address) => key.extend(address.octets()),
            IpAddr::V6(address) => key.extend(address.octets()),
        }
        self.netlink = self.netlink.take().or_else(|| Netlink::open(libc::NETLINK_NETFILTER).ok());
        if let Some(Err(error)) =
            self.netlink.as_mut().map(|netlink| set_elements::change(netlink, &set_of(member), &key, is_member))
        {
            tracing::debug!("cannot change {}: {error}", set_of(member));
        }
    }

    /// The commands that fill the sets of a table that has this many lists.
    pub fn commands(&self, lists: usize) -> String {
        let command = |member: &DomainAddress| {
            let lan = member.lan.map(|lan| format!("{lan} . ")).unwrap_or_default();
            format!("add element inet {ROUTER_TABLE} {} {{ {lan}{} }}\n", set_of(member), member.address)
        };
        self.all.iter().filter(|member| member.list < lists).map(command).collect()
    }
}

/// The firewall's copies of DNS answers.
pub struct AnswerLog(netlink_sys::Socket);

impl AnswerLog {
    pub fn open() -> io::Result<Self> {
        let mut netlink = Netlink::open(libc::NETLINK_NETFILTER)?;
        let [high, low] = LOG_GROUP.to_be_bytes();
        let whole_packets = [&u32::MAX.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
        let request = Payload(vec![0, 0, high, low])
            .with(libc::NFULA_CFG_CMD as u16, [libc::NFULNL_CFG_CMD_BIND as u8])
            .with(libc::NFULA_CFG_MODE as u16, whole_packets)
            // Each is sent at once, and not gathered with others.
            .with(libc::NFULA_CFG_QTHRESH as u16, 1u32.to_be_bytes());
        netlink.request(CONFIGURE, 0, &request.0)?;
        let socket = netlink.into_socket();
        socket.set_non_blocking(true)?;
        socket.set_no_enobufs(true)?;
        Ok(Self(socket))
    }

    /// The next IP packet that is waiting, after the index of the LAN that it was for.
    pub fn receive(&self) -> Option<(Option<u32>, Vec<u8>)> {
        let datagram = self.0.recv_from_full().ok()?.0;
        let attributes = Attributes::after(HEADER, NetlinkBuffer::new_checked(&datagram[..]).ok()?.payload());
        let lan = attributes.array(libc::NFULA_IFINDEX_OUTDEV as u16).map(u32::from_be_bytes);
        Some((lan, attributes.bytes(libc::NFULA_PAYLOAD as u16).unwrap_or_default().to_vec()))
    }
}

impl AsFd for AnswerLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
