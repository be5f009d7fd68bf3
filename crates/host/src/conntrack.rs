//! Makes the kernel forget tracked flows, so that their next packet is classified afresh.

use std::io;

use crate::netlink::{Netlink, Payload};

const DELETE: u16 = ((libc::NFNL_SUBSYS_CTNETLINK as u16) << 8) | 2;
const ATTRIBUTE_MARK: u16 = 8;
const ATTRIBUTE_MARK_MASK: u16 = 21;

pub(crate) fn forget_marked(value: u32, mask: u32) -> io::Result<()> {
    let any_family = Payload(vec![0; 4]);
    let request = any_family.with(ATTRIBUTE_MARK, value.to_be_bytes()).with(ATTRIBUTE_MARK_MASK, mask.to_be_bytes());
    Netlink::open(libc::NETLINK_NETFILTER)?.request(DELETE, 0, &request.0).map(drop)
}
