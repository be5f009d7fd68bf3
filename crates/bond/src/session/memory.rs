//! The memory that a session's flows hold, and how much more each may take.

use super::context::Context;
use crate::flow::{Body, FLOW_FLOOR, Flow, Handle, Pool, Usage};
use crate::{Limits, Time};

/// Unsent data that keeps the links fed between two visits of the driver: seconds of the bond, within these bytes.
const FEED_SECONDS: f64 = 0.004;
const FEED_BYTES: (f64, f64) = (65_536.0, 524_288.0);
const MIN_WINDOW: f64 = 262_144.0;

#[derive(Default)]
pub(super) struct Memory {
    pub usage: Usage,
    pub pool: Pool,
    /// When the budget last held a stream back.
    pub limited_at: Option<Time>,
    pub dropped_datagrams: u64,
}

/// What the datagram queues of one direction may hold, in all.
pub(super) fn datagram_budget(limits: &Limits) -> u64 {
    (limits.memory / 4).max(1 << 18)
}

impl Memory {
    /// Changes a flow, and counts what it then holds.
    pub fn track<R>(&mut self, flow: &mut Flow, change: impl FnOnce(&mut Flow, &mut Pool) -> R) -> R {
        self.usage -= flow.usage();
        let result = change(flow, &mut self.pool);
        self.usage += flow.usage();
        result
    }

    /// How much a stream may take now, and whether the budget is what limits it. `waiting` flows share the links.
    pub fn room(&self, cx: &Context, flow: &Flow, waiting: usize) -> (usize, bool) {
        let (Body::Stream(send, _), None, Handle::Held | Handle::Resetting) = (&flow.body, flow.reset, flow.handle)
        else {
            return (0, false);
        };
        let (selection, sharers) = (&cx.selection, waiting.max(1) as f64);
        let feed = ((selection.rate * FEED_SECONDS).clamp(FEED_BYTES.0, FEED_BYTES.1) / sharers).max(FLOW_FLOOR as f64);
        let ahead = feed + 1.25 * selection.head_start / sharers;
        let unsent_room = (ahead as u64).saturating_sub(send.fresh());

        // A stream may hold twice what is free, so some is always left for the next one.
        let held = send.outstanding().saturating_sub(FLOW_FLOOR);
        let free = cx.limits.memory.saturating_sub(self.usage.sending);
        let budget = FLOW_FLOOR + (free + held) / 3 * 2;
        let window = (selection.window.max(MIN_WINDOW) + ahead) as u64;
        let credit = window.min(budget).saturating_sub(send.outstanding());
        if send.finished || (unsent_room as f64) < feed / 2.0 {
            (0, false)
        } else if credit < FLOW_FLOOR / 4 {
            (0, budget < window)
        } else {
            (unsent_room.min(credit) as usize, credit < unsent_room && budget < window)
        }
    }
}
