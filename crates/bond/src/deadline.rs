//! How long a datagram is worth delivering, and so which links it may take. Spans are seconds, and one way unless
//! they are called round trips.

use std::time::Duration;

use crate::Mode;
use crate::profile::Profile;

/// A paced flow's deadline is this much beyond the nearest link's delay, which on the ground is about the 200 ms that
/// a conversation bears (ITU-T G.114). It is at least this much beyond the farthest link's.
const PACED_SLACK: (f64, f64) = (0.18, 0.1);
/// An elastic flow takes any loss badly. Its deadline is this, and this many times the farthest link's delay: enough
/// for a resend to be lost too.
const ELASTIC_SLACK: (f64, f64) = (0.5, 6.0);
/// Its queue holds this, and a round trip. Only a sender that ignores the signals, or is still doubling, fills it.
const ELASTIC_WAIT: f64 = 0.2;
/// Any other datagram may spend this share of its spare time in the queue. The rest is for the link's own.
const QUEUED_SHARE: f64 = 0.8;
/// A queue may be this much longer while the nearest link is still finding its rate.
const STARTING_WAIT: f64 = 0.5;
/// The deadline while no link works.
const UNLINKED: f64 = 3.0;
/// Any flow may add links that are within this of the nearest. A farther one delays all that an ordered flow carries,
/// so it must multiply the rate by this much.
const NEAR: f64 = 0.1;
const WORTH_THE_DELAY: f64 = 2.5;
/// A receiver that is not told what has been given up holds a datagram for this long, and so can join only links
/// whose delays differ by this much.
pub(crate) const UNTOLD_HOLD: f64 = 0.045;
const UNTOLD_NEAR: f64 = 0.025;
/// One that is told holds it for this long at most.
pub(crate) const LONGEST_HOLD: f64 = 5.0;

/// A link that a flow may use.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub delay: f64,
    /// What it has shown, which is only a lower bound until it is measured.
    pub rate: f64,
    pub measured: bool,
    /// Whether its rate can be learnt with padding.
    pub free: bool,
    pub profile: &'static Profile,
}

/// What holds for a flow's datagrams, on the links that it has now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// The delays of the nearest link, and of the farthest that it may take.
    pub nearest: f64,
    pub farthest: f64,
    /// Out by the farthest, and back by the nearest.
    pub round_trip: f64,
    /// The summed rate of those links in bytes a second; infinite until the nearest has been filled.
    pub capacity: f64,
    pub deadline: f64,
    /// Whether that deadline is a rule's.
    pub ruled: bool,
    pub elastic: bool,
    /// Whether the mode lets bytes be spent on a loss that has not happened yet.
    pub speculates: bool,
    /// Whether losses are repaired and order restored, and whether an elastic flow is told to slow down.
    pub repairs: bool,
    pub signals: bool,
    /// Whether the peer knows the frames for marks, coding and giving up.
    pub extended: bool,
    /// The queue signals nothing up to the first wait, and drops what exceeds the second or the count.
    pub tolerated_wait: f64,
    pub longest_wait: f64,
    pub most_queued: usize,
}

impl Terms {
    /// `ruled` is a rule's deadline, and `session` the profile that holds while there is no link.
    pub fn new(
        links: impl Iterator<Item = Candidate> + Clone,
        session: &'static Profile,
        mode: Mode,
        ruled: Option<Duration>,
        elastic: bool,
        extended: bool,
    ) -> Terms {
        let ruled = ruled.map(|deadline| deadline.as_secs_f64());
        let first = links.clone().min_by(|a, b| a.delay.total_cmp(&b.delay));
        let (nearest, profile) = first.map_or((0.0, session), |link| (link.delay, link.profile));
        let rate_within = |delay| links.clone().filter(|link| link.delay <= delay).map(|link| link.rate).sum::<f64>();
        let worth_it =
            |link: &Candidate| rate_within(link.delay + NEAR) >= WORTH_THE_DELAY * rate_within(nearest + NEAR);
        let usable = |link: &Candidate| match ruled {
            _ if !profile.orders_datagrams => true,
            _ if elastic && !extended => link.delay <= nearest + UNTOLD_NEAR,
            Some(deadline) => link.delay < deadline,
            None => link.delay <= nearest + NEAR || worth_it(link),
        };
        let farthest = links.clone().filter(usable).map(|link| link.delay).fold(nearest, f64::max);
        // A sender that is slowed down before a far link has been measured takes long to grow into it.
        let unexplored = links
            .clone()
            .filter(|link| link.free && link.profile.pads && !link.measured && extended && ruled.is_none());
        let exploring = 2.0 * unexplored.map(|link| link.delay).filter(|&delay| delay > farthest).fold(0.0, f64::max);

        let round_trip = nearest + farthest;
        let starting = if first.is_some_and(|link| !link.measured) { STARTING_WAIT } else { 0.0 };
        let (deadline, longest_wait) = match ruled {
            Some(deadline) => (deadline, QUEUED_SHARE * (deadline - nearest)),
            None if first.is_none() => (UNLINKED, UNLINKED),
            None if elastic => {
                let queued = starting + 2.0 * exploring;
                (ELASTIC_SLACK.0 + ELASTIC_SLACK.1 * farthest + queued, ELASTIC_WAIT + round_trip + queued)
            }
            None => {
                let deadline = (nearest + PACED_SLACK.0).max(farthest + PACED_SLACK.1);
                (deadline, QUEUED_SHARE * (deadline - nearest) + starting)
            }
        };
        Terms {
            nearest,
            farthest,
            round_trip,
            capacity: if first.is_some_and(|link| link.measured) { rate_within(farthest) } else { f64::INFINITY },
            deadline,
            ruled: ruled.is_some(),
            elastic,
            speculates: matches!(mode, Mode::Balanced | Mode::Reliable),
            repairs: profile.repairs_datagrams || ruled.is_some(),
            signals: profile.repairs_datagrams,
            extended,
            tolerated_wait: ruled.map_or(exploring, |deadline| (deadline - farthest) / 2.0),
            longest_wait,
            most_queued: profile.queued_datagrams,
        }
    }
}
