//! The kernel's table of tracked flows, searched by connection mark.

use std::io;

use model::UnbondedFlow;

use crate::mark;
use crate::netlink::{Attributes, Netlink, Payload};

// From linux/netfilter/nfnetlink_conntrack.h.
const GET: u16 = ((libc::NFNL_SUBSYS_CTNETLINK as u16) << 8) | 1;
const DELETE: u16 = ((libc::NFNL_SUBSYS_CTNETLINK as u16) << 8) | 2;
const HEADER: usize = 4;
const ORIGINAL_TUPLE: u16 = 1;
const STATUS: u16 = 3;
const MARK: u16 = 8;
const ID: u16 = 12;
const MARK_MASK: u16 = 21;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
/// The attribute for IPv4, and that for IPv6.
const SOURCE: [u16; 2] = [1, 3];
const DESTINATION: [u16; 2] = [2, 4];
const PROTOCOL_NUMBER: u16 = 1;
const DESTINATION_PORT: u16 = 3;
const SEEN_REPLY: u32 = 1 << 1;

/// A request for the flows of every family whose mark is `value` under `mask`.
fn marked(value: u32, mask: u32) -> Payload {
    Payload(vec![0; HEADER]).with(MARK, value.to_be_bytes()).with(MARK_MASK, mask.to_be_bytes())
}

/// Makes the kernel forget flows, so that their next packet is classified afresh.
pub(crate) fn forget_marked(value: u32, mask: u32) -> io::Result<()> {
    Netlink::open(libc::NETLINK_NETFILTER)?.request(DELETE, 0, &marked(value, mask).0).map(drop)
}

/// The flows that leave by a link outside the bond.
pub fn unbonded_flows() -> io::Result<Vec<UnbondedFlow>> {
    let request = marked(mark::ANY_LINK, mark::ANY_LINK);
    let entries = Netlink::open(libc::NETLINK_NETFILTER)?.dump(GET, &request.0)?;
    Ok(entries.iter().filter_map(|entry| parse(Attributes::after(HEADER, entry))).collect())
}

fn parse(entry: Attributes) -> Option<UnbondedFlow> {
    let number = |kind| entry.array(kind).map(u32::from_be_bytes);
    let tuple = entry.nested(ORIGINAL_TUPLE);
    let address = |kinds: [u16; 2]| kinds.into_iter().find_map(|kind| tuple.nested(TUPLE_ADDRESSES).address(kind));
    let protocol = tuple.nested(TUPLE_PROTOCOL);
    Some(UnbondedFlow {
        id: number(ID)?,
        mark: number(MARK)? & mark::MASK & !mark::UNBONDED_DATAGRAMS,
        is_tcp: protocol.array(PROTOCOL_NUMBER)? == [libc::IPPROTO_TCP as u8],
        source: address(SOURCE)?,
        destination: (address(DESTINATION)?, protocol.array(DESTINATION_PORT).map_or(0, u16::from_be_bytes)).into(),
        is_answered: number(STATUS)? & SEEN_REPLY != 0,
    })
}
