//! The elements of the router's nftables sets, over netlink: `nft` takes too long for what changes every second.

use std::io;

use crate::netlink::{Attributes, CREATE, Netlink, Payload};
use crate::nft::ROUTER_TABLE;

// From linux/netfilter/nf_tables.h.
const HEADER: usize = 4;
const LIST_TABLE: u16 = 1;
const LIST_SET: u16 = 2;
const LIST_ELEMENTS: u16 = 3;
const LIST_ITEM: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_EXPRESSION: u16 = 7;
const DATA_VALUE: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const COUNTER_BYTES: u16 = 1;

fn kind(message: libc::c_int) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn naming(set: &str) -> Payload {
    Payload(vec![libc::NFPROTO_INET as u8, 0, 0, 0]).text(LIST_TABLE, ROUTER_TABLE).text(LIST_SET, set)
}

/// Adds a key to a set, or removes it.
pub(crate) fn change(netlink: &mut Netlink, set: &str, key: &[u8], is_member: bool) -> io::Result<()> {
    let element = Payload::default().nest(ELEMENT_KEY, Payload::default().with(DATA_VALUE, key));
    let request = naming(set).nest(LIST_ELEMENTS, Payload::default().nest(LIST_ITEM, element));
    let (message, flags) = if is_member { (libc::NFT_MSG_NEWSETELEM, CREATE) } else { (libc::NFT_MSG_DELSETELEM, 0) };
    netlink.transact(kind(message), flags, &request.0)
}

/// Each address in a set of counters, with its bytes.
pub(crate) fn counters(netlink: &mut Netlink, set: &str) -> io::Result<Vec<(std::net::IpAddr, u64)>> {
    let messages = netlink.dump(kind(libc::NFT_MSG_GETSETELEM), &naming(set).0)?;
    let elements = messages.iter().flat_map(|message| Attributes::after(HEADER, message).nested(LIST_ELEMENTS).items());
    let read = |element: Attributes| {
        let bytes = element.nested(ELEMENT_EXPRESSION).nested(EXPRESSION_DATA).array(COUNTER_BYTES)?;
        Some((element.nested(ELEMENT_KEY).address(DATA_VALUE)?, u64::from_be_bytes(bytes)))
    };
    Ok(elements.filter_map(read).collect())
}
