//! Scheduling: whose data goes next, and on which link.

mod arrival;
mod boost;
mod classic;
mod fair;
#[cfg(test)]
mod fixture;

use self::fair::Fair;
use crate::profile::Profile;
use crate::{FlowId, FlowKind, LinkId, Options, Policy, SchedulerKind, Time};

/// A set of links, a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LinkSet(pub u64);

impl LinkSet {
    pub fn contains(self, link: LinkId) -> bool {
        self.0 >> link.0 & 1 != 0
    }

    pub fn without(self, link: LinkId) -> LinkSet {
        LinkSet(self.0 & !(1 << link.0))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<LinkId> for LinkSet {
    fn from_iter<I: IntoIterator<Item = LinkId>>(links: I) -> LinkSet {
        LinkSet(links.into_iter().fold(0, |set, link| set | 1 << link.0))
    }
}

/// A link as a scheduler sees it. Spans are seconds, sizes wire bytes, and rates bytes a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkView {
    pub id: LinkId,
    /// Whether it may send now.
    pub open: bool,
    /// One way, with no queue.
    pub delay: f64,
    /// What a packet handed to it now would wait, here and in the link.
    pub queue: f64,
    /// When that packet can be expected to have arrived, allowing for loss.
    pub arrival: f64,
    pub rate: f64,
    pub measured: bool,
    pub steady: bool,
    /// An answer is overdue.
    pub suspect: bool,
    pub packet_time: f64,
    /// Smoothed.
    pub rtt: f64,
    pub window: u64,
    pub in_flight: u64,
    /// Copies of frames that other links have sent wait for it.
    pub behind: bool,
    pub mtu: usize,
}

impl LinkView {
    /// What it carries in a round trip. For a controller that paces, `window` is only a ceiling well above that.
    fn cwnd(&self) -> f64 {
        (self.window as f64).min(self.rate * self.rtt)
    }

    /// Whole packets that the window has room for, though the pacer may let them go only one by one.
    fn free_packets(&self) -> u64 {
        ((self.cwnd() as u64).saturating_sub(self.in_flight) / self.mtu as u64).max(self.open.into())
    }
}

/// A flow with something to send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FlowView {
    pub id: FlowId,
    pub kind: FlowKind,
    pub policy: Policy,
    /// Bytes never sent, and bytes to send again.
    pub fresh: u64,
    pub lost: u64,
    /// The links that its policy, the tiers and their health allow it now.
    pub allowed: LinkSet,
    pub last_link: Option<LinkId>,
}

/// The session, as far as a scheduler may look into it.
pub(crate) trait SessionView {
    fn now(&self) -> Time;

    /// The links that can carry data, soonest arrival first.
    fn links(&self) -> &[LinkView];

    /// `None` if the flow has nothing to send.
    fn flow(&self, flow: FlowId) -> Option<FlowView>;

    /// The summed rate of the links in use.
    fn rate(&self) -> f64;

    /// That of the fastest link in use.
    fn profile(&self) -> &'static Profile;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pick {
    pub flow: FlowId,
    /// Whether its lost data goes first, or is left to a faster link.
    pub resend: bool,
    /// How many of a stream's unsent bytes to pass over, because other links will deliver them first.
    pub skip: u64,
    /// Worth resending at the first sign of delay, and not worth reordering.
    pub sparse: bool,
    /// Links that get a copy of the frame. A flow whose policy replicates it gets those copies anyway.
    pub copies: LinkSet,
}

pub(crate) trait Scheduler: Send {
    /// A flow that had nothing to send now has. It stays known until [`Scheduler::on_sent`] says it is drained, or
    /// [`Scheduler::forget`] is called; meanwhile [`SessionView::flow`] may find it empty.
    fn on_ready(&mut self, session: &dyn SessionView, flow: &FlowView);

    /// Chooses the flow whose next frame goes on `link`, which is open. Asked again for every frame of a burst.
    fn pick(&mut self, session: &dyn SessionView, link: &LinkView) -> Option<Pick>;

    /// A frame of the last pick was written. `bytes` is 0 if the flow's backlog vanished unsent.
    fn on_sent(&mut self, session: &dyn SessionView, flow: FlowId, bytes: usize, drained: bool);

    fn forget(&mut self, flow: FlowId);

    /// Whether `link`, having got no pick, should be filled with padding to learn its rate.
    fn wants_measured(&self, _session: &dyn SessionView, _link: &LinkView) -> bool {
        false
    }

    /// Whether an idle link repeats what a slower one has in flight.
    fn rescues(&self) -> bool {
        false
    }
}

pub(crate) fn scheduler(options: &Options) -> Box<dyn Scheduler> {
    let mode = options.mode;
    match options.scheduler {
        SchedulerKind::Arrival => Box::new(Fair::new(arrival::Arrival::new(mode), mode)),
        SchedulerKind::Boost => Box::new(boost::Boost::default()),
        SchedulerKind::MinRtt => Box::new(Fair::new(classic::MinRtt, mode)),
        SchedulerKind::RoundRobin => Box::new(Fair::new(classic::RoundRobin::default(), mode)),
        SchedulerKind::Redundant => Box::new(Fair::new(classic::Redundant, mode)),
        SchedulerKind::Otias => Box::new(Fair::new(classic::Otias, mode)),
    }
}
