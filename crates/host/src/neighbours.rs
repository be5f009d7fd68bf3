//! The kernel's table of neighbours, which pairs a LAN's IP addresses with Ethernet ones.

use std::io;
use std::net::IpAddr;

use model::Mac;

use crate::netlink::{Attributes, CREATE, Netlink, Payload};

/// The size of a `struct ndmsg`, and where its interface index and its flags are.
const HEADER: usize = 12;
const INDEX: std::ops::Range<usize> = 4..8;
const FLAGS: usize = 10;

fn request(interface: u32, address: IpAddr, flags: u8) -> Payload {
    let mut header = vec![0; HEADER];
    (header[0], header[FLAGS]) = (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8, flags);
    header[INDEX].copy_from_slice(&interface.to_ne_bytes());
    Payload(header).address(libc::NDA_DST, address)
}

fn read(message: &[u8]) -> Option<(u32, IpAddr, Mac)> {
    let (interface, attributes) = (message.get(INDEX)?.try_into().ok()?, Attributes::after(HEADER, message));
    let mac = attributes.array(libc::NDA_LLADDR).filter(|mac: &[u8; 6]| mac[0] & 1 == 0 && *mac != [0; 6])?;
    Some((u32::from_ne_bytes(interface), attributes.address(libc::NDA_DST)?, Mac(mac)))
}

/// Every neighbour with an Ethernet address of its own, after its interface's index.
pub(crate) fn all(netlink: &mut Netlink) -> io::Result<Vec<(u32, IpAddr, Mac)>> {
    Ok(netlink.dump(libc::RTM_GETNEIGH, &[0; HEADER])?.iter().filter_map(|message| read(message)).collect())
}

pub enum Neighbour {
    Known(Mac),
    /// The kernel has been asked to find it, which takes a round trip on the LAN.
    Sought,
    /// The interface has no Ethernet addresses, or this process may not ask.
    None,
}

pub fn find(netlink: &mut Netlink, interface: u32, address: IpAddr) -> Neighbour {
    let mut ask = |kind, create, flags| netlink.request(kind, create, &request(interface, address, flags).0);
    let mut entry = ask(libc::RTM_GETNEIGH, 0, 0).ok().and_then(|mut entries| entries.pop());
    if entry.as_deref().and_then(read).is_none() && ask(libc::RTM_NEWNEIGH, CREATE, libc::NTF_USE).is_ok() {
        entry = ask(libc::RTM_GETNEIGH, 0, 0).ok().and_then(|mut entries| entries.pop());
    }
    let Some(entry) = entry else { return Neighbour::None };
    let state = entry.get(8..FLAGS).and_then(|bytes| bytes.try_into().ok()).map_or(0, u16::from_ne_bytes);
    match read(&entry) {
        Some((.., mac)) => Neighbour::Known(mac),
        None if state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0 => Neighbour::Sought,
        None => Neighbour::None,
    }
}
