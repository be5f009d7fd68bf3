//! Flows: streams with their own order and credit, and datagram flows.
//!
//! The sender shares out the memory budget: it knows what each flow has written that the far reader has not yet
//! taken, so an idle flow holds no credit, and a new one needs no round trip to get some.

mod chunks;
mod inbox;
mod outbox;
mod receive;
mod send;

use std::ops::{AddAssign, SubAssign};

pub(crate) use chunks::{Pool, SPARE_MESSAGE};
pub(crate) use inbox::Inbox;
pub(crate) use outbox::{KEPT, Outbox, Space};
pub(crate) use receive::ReceiveHalf;
pub(crate) use send::SendHalf;

use crate::{FlowKind, LinkId, Opening, Policy, ResetCode, Time};

/// What every stream may have outstanding, whatever is left of [`crate::Limits::memory`].
pub const FLOW_FLOOR: u64 = 16 << 10;

/// The memory that a queued datagram takes.
fn held(message: &Vec<u8>) -> u64 {
    message.capacity() as u64 + 64
}

pub(crate) enum Body {
    Stream(SendHalf, ReceiveHalf),
    Datagram(Outbox, Inbox),
}

pub(crate) struct Flow {
    pub body: Body,
    pub policy: Policy,
    pub policy_version: u64,
    /// Held by the opener until the peer has it.
    pub opening: Option<Opening>,
    /// False while the peer's data has overtaken its opening.
    pub announced: bool,
    /// On the opener: no confirmation has come. On the other end: none has been sent.
    pub unconfirmed: bool,
    /// On thrifty links a long first message waits until the far connection stands.
    pub awaits_confirmation: bool,
    pub tells_confirmation: bool,
    pub wants_readable: bool,
    pub wants_writable: bool,
    pub report_queued: bool,
    /// Whether the scheduler knows that it has something to send.
    pub queued: bool,
    /// The driver has seen the end of the peer's stream.
    pub read_to_end: bool,
    /// The driver has reset it; it stays only to deliver what was written.
    pub abandoned: bool,
    /// Though it is abandoned, the driver has more to write.
    pub writes_on: bool,
    /// The peer has reset it, with effect once the bytes before this offset are read.
    pub reset: Option<(ResetCode, u64)>,
    /// A writer that waited for room has been woken, to learn that none will come.
    pub writer_told_of_reset: bool,
    pub timer: Option<Time>,
    pub last_link: Option<LinkId>,
    pub changed_link: Option<Time>,
}

impl Flow {
    pub fn new(kind: FlowKind) -> Flow {
        Flow {
            body: match kind {
                FlowKind::Stream => Body::Stream(SendHalf::default(), ReceiveHalf::default()),
                FlowKind::Datagram => Body::Datagram(Outbox::default(), Inbox::default()),
            },
            policy: Policy::default(),
            policy_version: 0,
            opening: None,
            announced: false,
            unconfirmed: false,
            awaits_confirmation: false,
            tells_confirmation: false,
            wants_readable: true,
            wants_writable: false,
            report_queued: false,
            queued: false,
            read_to_end: false,
            abandoned: false,
            writes_on: false,
            reset: None,
            writer_told_of_reset: false,
            timer: None,
            last_link: None,
            changed_link: None,
        }
    }

    pub fn kind(&self) -> FlowKind {
        match self.body {
            Body::Stream(..) => FlowKind::Stream,
            Body::Datagram(..) => FlowKind::Datagram,
        }
    }

    /// Bytes that wait to be sent for the first time, and again.
    pub fn backlog(&self) -> (u64, u64) {
        match &self.body {
            Body::Stream(..) if self.awaits_confirmation => (0, 0),
            Body::Stream(send, _) => (send.fresh(), send.lost()),
            Body::Datagram(outbox, _) => (outbox.waiting, 0),
        }
    }

    pub fn is_readable(&self) -> bool {
        match &self.body {
            Body::Stream(_, receive) => receive.is_readable() && !self.read_to_end,
            Body::Datagram(_, inbox) => inbox.is_readable(),
        }
    }

    /// Whether the driver is done with it.
    pub fn is_let_go(&self) -> bool {
        self.abandoned && !self.writes_on
    }

    /// Whether nothing is left to do for it. It stays while the peer may hold more than the floor for it.
    pub fn is_spent(&self) -> bool {
        match &self.body {
            Body::Stream(send, _) => {
                (self.is_let_go() || send.finished && self.read_to_end)
                    && (self.opening.is_none() || self.abandoned && send.written == 0)
                    && send.all_acked()
                    && send.outstanding() <= FLOW_FLOOR
            }
            Body::Datagram(..) => self.abandoned,
        }
    }

    pub fn usage(&self) -> Usage {
        match &self.body {
            Body::Stream(send, receive) => Usage {
                sending: send.outstanding().saturating_sub(FLOW_FLOOR),
                receiving: receive.span().saturating_sub(FLOW_FLOOR),
                ..Usage::default()
            },
            Body::Datagram(outbox, inbox) => Usage { outboxes: outbox.held, inboxes: inbox.held, ..Usage::default() },
        }
    }
}

/// Bytes counted against the memory budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub sending: u64,
    pub receiving: u64,
    pub outboxes: u64,
    pub inboxes: u64,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Usage) {
        self.sending += other.sending;
        self.receiving += other.receiving;
        self.outboxes += other.outboxes;
        self.inboxes += other.inboxes;
    }
}

impl SubAssign for Usage {
    fn sub_assign(&mut self, other: Usage) {
        self.sending -= other.sending;
        self.receiving -= other.receiving;
        self.outboxes -= other.outboxes;
        self.inboxes -= other.inboxes;
    }
}
