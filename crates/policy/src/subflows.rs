//! Which links carry data under the `mptcp` engine. The others have no MPTCP endpoint, and so carry nothing but probes.
//!
//! The kernel's `backup` flag would not do: it has one level, opens a subflow for every connection, and sends
//! retransmissions there.

use std::time::Duration;

use model::Time;

/// A round trip this far above three times the link's least holds up every connection that uses the link.
const TOLERANCE: Duration = Duration::from_secs(1);
/// With a round trip above this, a link is worse than any backup.
const UNBEARABLE: Duration = Duration::from_secs(5);
/// A delay that ends this soon was a queue of the router's own making, so the link is allowed twice as much.
const OWN_QUEUE: Duration = Duration::from_secs(5);
/// How long that allowance lasts.
const ALLOWANCE_LIFE: Duration = Duration::from_secs(600);
/// After a start or an outage, the time that better links get to answer too: a retry, and a satellite's handshake.
const HEAD_START: Duration = Duration::from_millis(3500);
/// When all links in use are replaced, the old ones stay this long and four round trips, until subflows have joined.
const HANDOVER: Duration = Duration::from_millis(200);
/// After an outage this long, TCP's retransmissions are so far apart that fresh subflows resume sooner.
const LONG_OUTAGE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delay {
    #[default]
    Usual,
    High,
    Unbearable,
}

/// Judges a link's round trips by its own least.
#[derive(Default)]
pub struct DelayMeter {
    pub delay: Delay,
    least: Option<Duration>,
    high_since: Option<Time>,
    /// A raised tolerance, and when it was granted.
    allowance: Option<(Duration, Time)>,
}

impl DelayMeter {
    pub fn note(&mut self, now: Time, sample: Duration) {
        let least = *self.least.insert(self.least.map_or(sample, |least| least.min(sample)));
        self.allowance.take_if(|(_, granted)| now - *granted > ALLOWANCE_LIFE);
        let tolerance = self.allowance.map_or(TOLERANCE, |(tolerance, _)| tolerance);
        // The way back is at half the tolerance, so that a delay near the limit does not flap.
        let limit = 3 * least + if self.delay == Delay::Usual { tolerance } else { tolerance / 2 };
        if sample > limit.min(UNBEARABLE) {
            self.high_since.get_or_insert(now);
            if self.delay != Delay::Unbearable {
                self.delay = if sample > UNBEARABLE { Delay::Unbearable } else { Delay::High };
            }
        } else {
            if self.high_since.take().is_some_and(|since| now - since < OWN_QUEUE) && self.delay == Delay::High {
                self.allowance = Some(((2 * tolerance).min(UNBEARABLE), now));
            }
            self.delay = Delay::Usual;
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Candidate {
    /// It exists and is turned on.
    pub usable: bool,
    pub live: bool,
    /// `None` for a primary link, which comes before any backup.
    pub backup_cost: Option<u8>,
    pub delay: Delay,
    pub rtt: Duration,
}

/// Sets of links, with a bit for each slot.
#[derive(Default)]
pub struct Selection {
    /// Those that take datagrams and new connections.
    pub serving: u8,
    /// Those that have endpoints. Through an outage they stay, as connections have nothing else to come back to.
    pub joined: u8,
    handover_ends: Option<Time>,
    first_answer: Option<Time>,
    outage_began: Option<Time>,
}

impl Selection {
    /// Returns whether a long outage has just ended, so that every subflow should be replaced.
    pub fn update(&mut self, now: Time, links: &[Candidate]) -> bool {
        let rank = |link: &Candidate| (link.delay == Delay::Unbearable, link.backup_cost, link.delay == Delay::High);
        let Some(best) = links.iter().filter(|link| link.live).map(rank).min() else {
            (self.serving, self.first_answer) = (0, None);
            self.outage_began.get_or_insert(now);
            return false;
        };
        let is_early = now - *self.first_answer.get_or_insert(now) < HEAD_START;
        if self.serving == 0
            && is_early
            && links.iter().any(|link| link.usable && !link.live && link.backup_cost < best.1)
        {
            return false;
        }
        let chosen = || links.iter().enumerate().filter(|(_, link)| link.live && rank(link) == best);
        self.serving = chosen().fold(0, |slots, (slot, _)| slots | 1 << slot);
        if self.joined != 0 && self.joined & self.serving == 0 {
            let slowest = chosen().map(|(_, link)| link.rtt).max().unwrap_or_default();
            self.handover_ends = Some(now + HANDOVER + 4 * slowest);
        }
        self.handover_ends.take_if(|end| now >= *end);
        self.joined = self.serving | if self.handover_ends.is_some() { self.joined } else { 0 };
        self.outage_began.take().is_some_and(|began| now - began >= LONG_OUTAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(30);

    fn link(backup_cost: Option<u8>) -> Candidate {
        Candidate { usable: true, live: true, backup_cost, delay: Delay::Usual, rtt: RTT }
    }

    #[test]
    fn the_cheapest_working_links_serve_and_the_old_ones_stay_only_for_the_handover() {
        let mut links = [link(None), link(Some(255)), link(Some(1)), link(Some(1))];
        let (mut selection, mut now) = (Selection::default(), Time::ZERO);
        let mut step = |links: &[Candidate]| {
            now += Duration::from_secs(1);
            selection.update(now, links);
            (selection.serving, selection.joined)
        };
        assert_eq!(step(&links), (0b0001, 0b0001));
        links[0].live = false;
        assert_eq!([step(&links), step(&links)], [(0b1100, 0b1101), (0b1100, 0b1100)]);
        links[2].live = false;
        assert_eq!(step(&links), (0b1000, 0b1000));
        links[3].live = false;
        assert_eq!([step(&links), step(&links)], [(0b0010, 0b1010), (0b0010, 0b0010)]);
        links[0].live = true;
        assert_eq!([step(&links), step(&links)], [(0b0001, 0b0011), (0b0001, 0b0001)]);
    }

    #[test]
    fn a_backup_that_answers_first_waits_for_the_primary_but_not_for_ever() {
        let links = [Candidate { live: false, ..link(None) }, link(Some(0))];
        let (mut selection, start) = (Selection::default(), Time::ZERO);
        selection.update(start, &links);
        assert_eq!((selection.serving, selection.joined), (0, 0));
        selection.update(start + HEAD_START, &links);
        assert_eq!(selection.serving, 0b10);
    }

    #[test]
    fn subflows_are_replaced_once_after_a_long_outage_and_not_after_a_short_one() {
        let (mut selection, start) = (Selection::default(), Time::ZERO);
        let steps = [(0, true), (1, false), (3, true), (4, false), (60, false), (61, true), (62, true)];
        let replaced = steps.map(|(second, live)| {
            selection.update(start + Duration::from_secs(second), &[Candidate { live, ..link(None) }])
        });
        assert_eq!(replaced, [false, false, false, false, false, true, false]);
    }

    #[test]
    fn a_delayed_link_gives_way_to_its_equals_first_and_to_a_backup_last() {
        let serving = |delay, other| {
            let mut selection = Selection::default();
            selection.update(Time::ZERO, &[Candidate { delay, ..link(None) }, other]);
            selection.serving
        };
        assert_eq!(serving(Delay::High, link(None)), 0b10);
        assert_eq!(serving(Delay::High, link(Some(0))), 0b01);
        assert_eq!(serving(Delay::Unbearable, link(Some(0))), 0b10);
        assert_eq!(serving(Delay::Unbearable, Candidate::default()), 0b01);
    }

    #[test]
    fn a_climbing_delay_is_noticed_and_a_queue_that_drains_is_allowed_for() {
        let (mut meter, start) = (DelayMeter::default(), Time::ZERO);
        let mut note = |second, millis| {
            meter.note(start + Duration::from_secs(second), Duration::from_millis(millis));
            meter.delay
        };
        let climb = [note(0, 30), note(1, 900), note(2, 1200), note(12, 6000), note(30, 900), note(31, 40)];
        use Delay::*;
        assert_eq!(climb, [Usual, Usual, High, Unbearable, Unbearable, Usual]);
        assert_eq!([note(40, 1200), note(42, 40), note(50, 1200), note(700, 1200)], [High, Usual, Usual, High]);
    }
}
