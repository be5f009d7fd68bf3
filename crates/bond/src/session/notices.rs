//! Control frames that must arrive, and what happens when they do or do not.

use std::collections::VecDeque;

use super::Session;
use crate::flow::Body;
use crate::link::{Carried, Fate, Notice};
use crate::wire::Control;
use crate::{Limits, Time};

#[derive(Default)]
pub(super) struct Notices {
    queue: VecDeque<Notice>,
    /// Some of the queue is worth a packet of its own.
    urgent: bool,
    /// When the rest becomes so.
    pub due: Option<Time>,
}

impl Notices {
    pub fn push(&mut self, notice: Notice) {
        self.queue.push_back(notice);
        self.urgent = true;
    }

    /// It goes with the next packet, or on its own at `due`.
    pub fn push_lazily(&mut self, notice: Notice, due: Time) {
        self.queue.push_back(notice);
        self.due.get_or_insert(due);
    }

    pub fn wake(&mut self, now: Time) {
        self.urgent |= self.due.take_if(|due| *due <= now).is_some();
    }

    pub fn has_urgent(&self) -> bool {
        self.urgent
    }

    /// A peer that provokes notices and never acknowledges them has its packets refused from here on.
    pub fn is_full(&self, limits: &Limits) -> bool {
        self.queue.len() > 4 * limits.flows as usize + 1024
    }

    pub fn front(&self) -> Option<Notice> {
        self.queue.front().copied()
    }

    pub fn pop(&mut self) {
        self.queue.pop_front();
        if self.queue.is_empty() {
            (self.urgent, self.due) = (false, None);
        }
    }
}

impl Session {
    /// The frame that says it now, and the notice as sent; `None` if there is no longer anything to say.
    pub(super) fn frame_for(&mut self, notice: Notice) -> Option<(Control, Notice)> {
        let control = match notice {
            Notice::Open(flow) => Control::Open { flow, opening: Some(self.flows.get(&flow)?.opening.clone()?) },
            Notice::Confirm(flow) => Control::Confirm(flow),
            Notice::Reset { flow, code, after } => Control::Reset { flow, code, after },
            Notice::Consumed(id, mut offset) => {
                if let Some(flow) = self.flows.get_mut(&id)
                    && let Body::Stream(_, receive) = &flow.body
                {
                    (offset, flow.report_queued) = (offset.max(receive.consumed), false);
                }
                return Some((Control::Consumed { flow: id, offset }, Notice::Consumed(id, offset)));
            }
            Notice::Policy(id) => {
                let flow = self.flows.get(&id)?;
                Control::Policy { flow: id, version: flow.policy_version, policy: flow.policy }
            }
            Notice::Link(link, _) => {
                let update = self.slot(link).update();
                let sent = Notice::Link(link, update.version);
                return Some((Control::Link(Box::new(update)), sent));
            }
            Notice::Options => Control::Options { version: self.options_version, options: self.options },
        };
        Some((control, notice))
    }

    /// Acknowledgements die with their links. This spares the peer resending what has been read.
    pub(super) fn report_reading(&mut self) {
        for id in self.flow_ids() {
            if let Some(flow) = self.flows.get_mut(&id)
                && let Body::Stream(_, receive) = &mut flow.body
                && receive.report()
                && !std::mem::replace(&mut flow.report_queued, true)
            {
                self.notices.push(Notice::Consumed(id, receive.consumed));
            }
        }
    }

    pub(super) fn apply_fates(&mut self) {
        let mut fates = std::mem::take(&mut self.fates);
        let mut queue = fates.drain(..).peekable();
        while let Some(fate) = queue.next() {
            match fate {
                Fate::Arrived(Carried::Stream(flow, mut range)) => {
                    // One acknowledgement usually covers a long run of one flow.
                    while let Some(Fate::Arrived(Carried::Stream(same, next))) = queue.peek()
                        && (*same, next.start) == (flow, range.end)
                    {
                        range.end = next.end;
                        queue.next();
                    }
                    self.edit_sending(flow, |send, pool| send.on_acked(pool, range));
                }
                Fate::Again(Carried::Stream(flow, range)) => self.edit_sending(flow, |send, _| send.on_lost(range)),
                Fate::Recalled(flow, range) => self.edit_sending(flow, |send, _| send.recall(range)),
                Fate::Arrived(Carried::Notice(Notice::Open(flow))) => {
                    self.edit(flow, |flow, _| flow.opening = None);
                }
                Fate::Arrived(Carried::Notice(Notice::Link(link, version))) => {
                    let link = self.slot(link);
                    link.introduced |= version >= link.born;
                }
                Fate::Arrived(Carried::Notice(_)) => {}
                // A silent link introduces itself in each of its probes. A busy one sends none.
                Fate::Again(Carried::Notice(Notice::Link(link, version)))
                    if self.slot(link).born == version && !self.slot(link).is_healthy() => {}
                Fate::Again(Carried::Notice(notice)) => self.notices.push(notice),
            }
        }
        drop(queue);
        self.fates = fates;
    }
}
