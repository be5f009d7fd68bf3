//! Schedulers, congestion controllers, rules and modes, in virtual time.

mod congestion;
mod costs;
mod datagrams;
mod modes;
mod pairings;
mod rules;
mod schedulers;
mod support;
