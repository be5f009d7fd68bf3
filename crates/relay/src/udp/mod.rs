//! The sockets of the NAT for UDP and ping, around the tables of [`policy::nat`].

mod batch;
mod hub;
mod router;

pub use hub::{Ports, Reply};
pub use router::Datagrams;
