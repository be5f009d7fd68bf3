//! The NAT for UDP and ping, which is split between router and hub.
//!
//! The router keeps a flow for each pair of ends until it has been idle for a while ([`FlowTable`]). Flows from one
//! inside address and port carry the same *association* number, for which the hub keeps one outside port
//! ([`Mappings`]). That port takes datagrams only from where those flows lead. In RFC 4787's words, this is
//! endpoint-independent mapping with address and port-dependent filtering.
//!
//! Both tables hold a `T` for the caller beside each entry: a socket in a daemon, and anything in a simulator.

mod flows;
mod mappings;

use std::time::Duration;

pub use flows::{Flow, FlowTable, Numbering, Pair};
pub use mappings::{Contact, Mappings, Purpose};

/// How long an idle flow lasts, as RFC 4787 recommends.
const IDLE: Duration = Duration::from_secs(300);
/// For DNS and ping, which leave many flows behind and never return to them.
const IDLE_BRIEF: Duration = Duration::from_secs(30);

/// How long an idle flow lasts where no message ends one, so that each end expires its own. A table that is over three
/// quarters full keeps them briefly, since most are DNS queries that were answered long ago.
pub fn idle_limit(open: usize, most: usize) -> Duration {
    if open > most / 4 * 3 { IDLE_BRIEF } else { IDLE }
}
