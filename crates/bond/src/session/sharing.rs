//! Which flows give way when the table of flows, or the memory, is full.

use super::context::Context;
use super::flows::Flows;
use crate::flow::{Body, FLOW_FLOOR, Flow};
use crate::{FlowId, FlowKind, ResetCode, victims};

/// Seconds for which a stream must have been held back, while its reader kept reading, before others give way to it.
/// Shorter transfers are not worth another's reset.
const STARVED_SECONDS: f64 = 1.0;
/// A stream is stalled when it has had no room for this many seconds, because of its reader or of a dead link.
const STALLED_SECONDS: f64 = 1.0;
/// Stalled streams may always keep one part in this many of the memory.
const STALLED_PART: u64 = 3;
/// Seconds between two searches for stalled streams, each of which walks every flow.
const SEARCH_SECONDS: f64 = 0.25;

impl Flows {
    /// Whether `device` may open a flow. If the table is full, another flow is reset for it.
    pub fn admit_own(&mut self, cx: &mut Context, device: u16, kind: FlowKind) -> bool {
        // Openings leave in order and ahead of data, so the biggest holder must not add to a queue of them that stands.
        // Refusing a datagram costs less than refusing a connection.
        let is_crowding = cx.notices.is_half_full(&cx.limits) || kind == FlowKind::Datagram && cx.notices.lags(cx.now);
        if cx.notices.is_full(&cx.limits) || is_crowding && 2 * self.shares.held_by(device) > self.shares.most() {
            return false;
        }
        self.table.len() < cx.limits.flows as usize || self.displace(cx, device)
    }

    /// Resets one flow so that `device` can have another, unless it has its share already.
    pub fn displace(&mut self, cx: &mut Context, device: u16) -> bool {
        let standing = |id| self.table.get(&id).map(|flow| flow.standing(cx.is_own(id))).unwrap_or_default();
        let Some(victim) = self.shares.victim(cx.now, Some(device), standing) else { return false };
        self.displaced += 1;
        self.abort(cx, victim, ResetCode::RESET);
        true
    }

    /// The budget has just held a stream back. If that has gone on for long, stalled streams give way.
    pub fn on_held_back(&mut self, cx: &mut Context, id: FlowId) {
        let now = cx.now;
        self.memory.limited_at = Some(now);
        let Some(Flow { body: Body::Stream(send, _), .. }) = self.table.get_mut(&id).map(|flow| &mut **flow) else {
            return;
        };
        // A stream that moves is held back again each round trip, and one that is stalled has left much unread.
        let gap = cx.selection.window_seconds.max(STARVED_SECONDS / 4.0);
        let spell = send.intake.held_back.filter(|&(_, last)| now.seconds_since(last) < gap);
        let since = spell.map_or(now, |(since, _)| since);
        send.intake.held_back = Some((since, now));
        let is_moving = send.intake.recent(now, cx.selection.window_seconds) >= send.unread() as f64;
        if is_moving && now.seconds_since(since) >= STARVED_SECONDS && now >= self.memory.next_search {
            self.memory.next_search = now.plus_seconds(SEARCH_SECONDS);
            self.reset_stalled(cx, id);
        }
    }

    /// What was sent cannot be taken back, so only a reset frees it. The device whose stalled streams hold most loses
    /// its idlest, until they are all within their part.
    fn reset_stalled(&mut self, cx: &mut Context, spared: FlowId) {
        let patience = STALLED_SECONDS.max(cx.selection.window_seconds);
        let stalled = Vec::from_iter(self.table.iter().filter_map(|(&id, flow)| {
            let (Body::Stream(send, _), bytes @ 1..) = (&flow.body, flow.usage().sending) else { return None };
            let is_stuck = send.unread() > FLOW_FLOOR || cx.selection.allowed(flow.policy.links).is_empty();
            let is_stalled = id != spared && is_stuck && cx.now.seconds_since(send.intake.written_at) >= patience;
            is_stalled.then_some((flow.policy.device, send.intake.written_at, bytes, id))
        }));
        let held: u64 = stalled.iter().map(|&(_, _, bytes, _)| bytes).sum();
        for id in victims(stalled.into_iter(), held.saturating_sub(cx.limits.memory / STALLED_PART)) {
            self.abort(cx, id, ResetCode::RESET);
        }
    }
}
