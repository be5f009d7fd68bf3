//! What the parts of a session have in common.

use std::collections::VecDeque;

use super::notices::Notices;
use super::selection::Selection;
use crate::link::Fate;
use crate::settings::Role;
use crate::{Event, FlowId, Limits, Options, Time};

pub(super) struct Context {
    pub role: Role,
    /// The last time that the driver gave.
    pub now: Time,
    pub limits: Limits,
    pub options: Options,
    pub options_version: u64,
    pub selection: Selection,
    /// While no link works: since when flows have been waiting for one.
    pub outage_since: Option<Time>,
    /// What waits to be told: to the peer, to the driver, and by the links to the flows.
    pub notices: Notices,
    pub events: VecDeque<Event>,
    pub fates: Vec<Fate>,
}

impl Context {
    /// Whether it is this end that gives out `flow`.
    pub fn is_own(&self, flow: FlowId) -> bool {
        flow.0 % 2 == self.role as u64
    }
}
