//! The memory that a session's flows hold, and how much more each may take.

use super::context::Context;
use crate::flow::{Body, FLOW_FLOOR, Flow, Handle, Pool, SPARE_MESSAGE, Usage};
use crate::wire::DatagramHead;
use crate::{Limits, Time};

/// Unsent data that keeps the links fed between two visits of the driver: seconds of the bond, within these bytes.
const FEED_SECONDS: f64 = 0.004;
const FEED_BYTES: (f64, f64) = (65_536.0, 524_288.0);
const MIN_WINDOW: f64 = 262_144.0;
/// A datagram is dropped after waiting this many seconds and a round trip, or this long with no link at all.
const DATAGRAM_WAIT: f64 = 0.06;
const DATAGRAM_WAIT_UNLINKED: f64 = 3.0;
/// This many of a flow's newest datagrams are kept whatever their age.
const KEPT_DATAGRAMS: usize = 3;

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

    /// Drops a flow's oldest unsent datagrams while they are too many or too old.
    pub fn trim_outbox(&mut self, cx: &Context, flow: &mut Flow) {
        let link = cx.selection.views.iter().find(|view| Some(view.id) == flow.last_link).or(cx.selection.best());
        let patience = link.map_or(DATAGRAM_WAIT_UNLINKED, |link| {
            DATAGRAM_WAIT + 2.0 * link.delay + if link.measured { 0.0 } else { 0.5 }
        });
        let stale = cx.now.minus_seconds(patience);
        let free = datagram_budget(&cx.limits).saturating_sub(self.usage.outboxes - flow.usage().outboxes);
        self.dropped_datagrams += self.track(flow, |flow, pool| {
            let Body::Datagram(outbox, _) = &mut flow.body else { return 0 };
            let before = outbox.len();
            while (outbox.held > free / 2
                || outbox.len() > cx.selection.profile.queued_datagrams
                || outbox.len() > KEPT_DATAGRAMS && outbox.oldest().is_some_and(|at| at < stale))
                && outbox.drop_oldest(pool)
            {}
            (before - outbox.len()) as u64
        });
    }

    /// Stores a datagram from the peer, if the flow then holds no more than half of what the others leave.
    pub fn store_datagram(&mut self, cx: &Context, flow: &mut Flow, head: &DatagramHead, data: &[u8]) {
        let free = datagram_budget(&cx.limits).saturating_sub(self.usage.inboxes - flow.usage().inboxes);
        self.dropped_datagrams += self.track(flow, |flow, pool| {
            let most = (free / 2).checked_sub(SPARE_MESSAGE as u64);
            let (Body::Datagram(_, inbox), Some(most)) = (&mut flow.body, most) else { return 1 };
            let fits = inbox.make_room(head, data.len(), most);
            if fits {
                inbox.insert(cx.now, pool, head, data);
            }
            u64::from(!fits)
        });
    }
}
