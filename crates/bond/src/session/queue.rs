//! The flows that have something to send, and the scheduler that orders them.

use rustc_hash::FxHashMap;

use super::context::Context;
use crate::flow::FlowTable;
use crate::profile::Profile;
use crate::schedule::{self, FlowView, LinkView, Pick, Scheduler, SessionView};
use crate::{FlowId, Options, Policy, Time};

pub(super) struct SendQueue {
    pub scheduler: Box<dyn Scheduler>,
    /// How many flows are queued: in all, and of those that are kept to labelled links.
    pub waiting: usize,
    pub waiting_labelled: usize,
    /// And of each device that has any.
    waiting_by_device: FxHashMap<u16, usize>,
}

impl SendQueue {
    pub fn new(options: &Options) -> SendQueue {
        let (scheduler, waiting_by_device) = (schedule::scheduler(options), FxHashMap::default());
        SendQueue { scheduler, waiting: 0, waiting_labelled: 0, waiting_by_device }
    }

    /// A flow can expect one part in this many of the links: devices take turns, and then their flows.
    pub fn sharers(&self, policy: &Policy) -> usize {
        let devices = self.waiting_by_device.len();
        self.waiting_by_device.get(&policy.device).map_or(devices + 1, |flows| devices * flows)
    }

    pub fn push(&mut self, cx: &Context, flows: &mut FlowTable, id: FlowId) {
        self.set_queued(flows, id, true);
        let snapshot = Snapshot { cx, flows };
        snapshot.flow(id).inspect(|view| self.scheduler.on_ready(&snapshot, view));
    }

    pub fn pick(&mut self, cx: &Context, flows: &FlowTable, link: &LinkView) -> Option<Pick> {
        (self.waiting > 0).then(|| self.scheduler.pick(&Snapshot { cx, flows }, link))?
    }

    /// The flow leaves the queue if it has nothing more to send.
    pub fn on_sent(&mut self, cx: &Context, flows: &mut FlowTable, id: FlowId, bytes: usize) {
        let drained = flows.get(&id).is_none_or(|flow| flow.backlog() == (0, 0));
        self.scheduler.on_sent(&Snapshot { cx, flows }, id, bytes, drained);
        if drained {
            self.set_queued(flows, id, false);
        }
    }

    pub fn forget(&mut self, flows: &mut FlowTable, id: FlowId) {
        self.scheduler.forget(id);
        self.set_queued(flows, id, false);
    }

    pub fn wants_measured(&self, cx: &Context, flows: &FlowTable, link: &LinkView) -> bool {
        self.scheduler.wants_measured(&Snapshot { cx, flows }, link)
    }

    fn set_queued(&mut self, flows: &mut FlowTable, id: FlowId, queued: bool) {
        let Some(flow) = flows.get_mut(&id).filter(|flow| flow.queued != queued) else { return };
        flow.queued = queued;
        let step = if queued { 1 } else { -1 };
        self.waiting = self.waiting.saturating_add_signed(step);
        let of_device = self.waiting_by_device.entry(flow.policy.device).or_default();
        *of_device = of_device.saturating_add_signed(step);
        if *of_device == 0 {
            self.waiting_by_device.remove(&flow.policy.device);
        }
        if flow.policy.links.is_some() {
            self.waiting_labelled = self.waiting_labelled.saturating_add_signed(step);
        }
    }
}

/// What a scheduler is shown.
struct Snapshot<'a> {
    cx: &'a Context,
    flows: &'a FlowTable,
}

impl SessionView for Snapshot<'_> {
    fn now(&self) -> Time {
        self.cx.now
    }

    fn links(&self) -> &[LinkView] {
        &self.cx.selection.views
    }

    fn flow(&self, id: FlowId) -> Option<FlowView> {
        let flow = self.flows.get(&id)?;
        let (fresh, lost) = flow.backlog();
        (fresh + lost > 0).then(|| FlowView {
            id,
            kind: flow.kind(),
            policy: flow.policy,
            fresh,
            lost,
            allowed: self.cx.selection.allowed(flow.policy.links),
            last_link: flow.last_link,
            terms: self.cx.terms(flow),
        })
    }

    fn rate(&self) -> f64 {
        self.cx.selection.rate
    }

    fn profile(&self) -> &'static Profile {
        self.cx.selection.profile
    }
}
