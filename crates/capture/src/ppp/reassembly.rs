//! Putting one direction's fragments back together, as a receiver following RFC 1990 would.

use serde::Serialize;

use super::blame::{Evidence, Fragment, KnownLosses, LossAttributor, Member};
use super::frame::Direction;
use super::sequence::SequenceFormat;
use crate::{Summary, Time};

/// The numbers of a longer gap are counted, but not attributed to links.
const MAX_ATTRIBUTED_GAP: i64 = 2048;
const MAX_LOSSES_LISTED: usize = 100_000;
/// A new bundle starts at 0, and may lose this many fragments before one arrives.
const MAX_OPENING_LOSSES: i64 = 64;

#[derive(Debug, Default, Serialize)]
pub struct Reassembly {
    pub direction: Direction,
    pub sequence_bits: u32,
    /// How many times numbering began anew, plus one.
    pub bundles: u64,
    pub packets_reassembled: u64,
    pub bytes_reassembled: u64,
    /// Packets of which only some fragments arrived. One lost whole shows only as lost fragments.
    pub packets_discarded: u64,
    pub bytes_discarded: u64,
    pub fragments_lost: u64,
    pub fragments_lost_on_unknown_link: u64,
    pub fragments_repeated: u64,
    /// Of packets cut off by the start or end of the files.
    pub fragments_unfinished: u64,
    /// From a packet's first fragment to its last.
    pub reassembly_time: Option<Summary>,
    /// How long whole packets then waited for earlier ones, or for a loss to be detected.
    pub held_time: Option<Summary>,
    pub links: Vec<LinkFigures>,
    pub losses: Vec<Loss>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packets: Option<Vec<Packet>>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct LinkFigures {
    pub fragments: u64,
    pub bytes: u64,
    pub damaged_frames: u64,
    pub fragments_lost: u64,
    /// Arrived intact on this link, and was thrown away.
    pub bytes_discarded: u64,
    /// By link: what was thrown away there because of this link's losses.
    pub bytes_discarded_on: Vec<u64>,
}

#[derive(Debug, Serialize)]
pub struct Loss {
    pub time: Time,
    pub sequence: u32,
    pub link: Option<usize>,
    pub evidence: Option<Evidence>,
}

#[derive(Debug, Serialize)]
pub struct Packet {
    pub time: Time,
    pub first_sequence: u32,
    /// The link of each fragment that arrived.
    pub links: Vec<usize>,
    pub bytes: u64,
    pub outcome: Outcome,
    pub lost_on: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Reassembled,
    Discarded,
    Unfinished,
}

/// What becomes of fragments, with the link to blame if they are discarded.
type Fate = (Outcome, Option<usize>);

const UNFINISHED: Fate = (Outcome::Unfinished, None);

impl Reassembly {
    pub(super) fn new(
        direction: Direction,
        format: SequenceFormat,
        members: &[Member<'_>],
        list_packets: bool,
    ) -> Self {
        let link = |member: &Member<'_>| LinkFigures {
            damaged_frames: member.damaged.len() as u64,
            bytes_discarded_on: vec![0; members.len()],
            ..LinkFigures::default()
        };
        Self {
            direction,
            sequence_bits: format.bits(),
            links: members.iter().map(link).collect(),
            packets: list_packets.then(Vec::new),
            ..Self::default()
        }
    }

    /// `end` is when the files end.
    pub(super) fn follow(
        &mut self,
        mut fragments: Vec<Fragment>,
        members: &[Member<'_>],
        known: &KnownLosses,
        end: Time,
    ) {
        fragments.sort_by_key(|fragment| fragment.time);
        for fragment in &fragments {
            self.links[fragment.link].fragments += 1;
            self.links[fragment.link].bytes += fragment.bytes;
        }
        for mut bundle in self.number(fragments, &bundle_starts(members)) {
            let count = bundle.len();
            bundle.sort_by_key(|fragment| fragment.number);
            bundle.dedup_by_key(|fragment| fragment.number);
            self.fragments_repeated += (count - bundle.len()) as u64;
            self.bundles += 1;
            self.walk(&bundle, LossAttributor::new(members, &bundle, known, end));
        }
    }

    /// Unwraps the sequence numbers, and parts the fragments where a new bundle began.
    fn number(&self, fragments: Vec<Fragment>, bundle_starts: &[Time]) -> Vec<Vec<Fragment>> {
        let half = 1 << (self.sequence_bits - 1);
        let mut bundles: Vec<Vec<Fragment>> = Vec::new();
        let (mut highest, mut starts_before) = (0, 0);
        for fragment in fragments {
            let step = i64::from(self.sequence(fragment.number - highest + half)) - half;
            let starts = bundle_starts.partition_point(|&start| start <= fragment.time);
            let restarted = starts > starts_before
                && fragment.number < MAX_OPENING_LOSSES
                && !(1..=MAX_OPENING_LOSSES).contains(&step);
            starts_before = starts;
            match bundles.last_mut().filter(|_| !restarted) {
                Some(bundle) => {
                    bundle.push(Fragment { number: highest + step, ..fragment });
                    highest += step.max(0);
                }
                None => {
                    highest = fragment.number;
                    bundles.push(vec![fragment]);
                }
            }
        }
        bundles
    }

    fn sequence(&self, number: i64) -> u32 {
        number as u32 & ((1 << self.sequence_bits) - 1)
    }

    fn walk(&mut self, bundle: &[Fragment], mut attributor: LossAttributor<'_>) {
        // The fragments since `start` are of one packet, which is incomplete if `broken` is set.
        let (mut start, mut broken) = (0, Some(UNFINISHED));
        // Packets are delivered in order, so none leaves before this.
        let mut released = Time::default();
        for (index, fragment) in bundle.iter().enumerate() {
            let missing = bundle[index.saturating_sub(1)].number + 1..fragment.number;
            let gap = self.attribute_gap(missing, fragment.time, &mut attributor, &mut released);
            // The gap's first loss is charged to the packet before it, and its last loss to the packet after it.
            if start < index {
                broken = broken.or(gap.map(|(first, _)| first));
            } else {
                broken = gap.map(|(_, last)| last).or(broken).filter(|_| !fragment.begins);
            }
            if fragment.begins && start < index {
                self.settle(&bundle[start..index], broken.take().unwrap_or((Outcome::Discarded, None)), &mut released);
                start = index;
            }
            if fragment.ends {
                let whole = if bundle[start].begins { Outcome::Reassembled } else { Outcome::Discarded };
                self.settle(&bundle[start..=index], broken.take().unwrap_or((whole, None)), &mut released);
                start = index + 1;
            }
        }
        self.settle(&bundle[start..], broken.unwrap_or(UNFINISHED), &mut released);
    }

    /// Returns what the first and the last missing fragment mean for their packets.
    fn attribute_gap(
        &mut self,
        missing: std::ops::Range<i64>,
        time: Time,
        attributor: &mut LossAttributor<'_>,
        released: &mut Time,
    ) -> Option<(Fate, Fate)> {
        if missing.end - missing.start > MAX_ATTRIBUTED_GAP {
            self.fragments_lost += (missing.end - missing.start) as u64;
            self.fragments_lost_on_unknown_link += (missing.end - missing.start) as u64;
            return Some(((Outcome::Discarded, None), (Outcome::Discarded, None)));
        }
        let fates = missing.map(|number| {
            let sequence = self.sequence(number);
            let Some(attribution) = attributor.attribute(number, sequence, time) else { return UNFINISHED };
            let (link, evidence) = attribution.culprit.unzip();
            *released = attribution.detected.max(*released);
            self.fragments_lost += 1;
            *link.map_or(&mut self.fragments_lost_on_unknown_link, |link| &mut self.links[link].fragments_lost) += 1;
            if self.losses.len() < MAX_LOSSES_LISTED {
                self.losses.push(Loss { time, sequence, link, evidence });
            }
            (Outcome::Discarded, link)
        });
        fates.fold(None, |so_far, fate| Some((so_far.map_or(fate, |(first, _)| first), fate)))
    }

    fn settle(&mut self, fragments: &[Fragment], (outcome, lost_on): Fate, released: &mut Time) {
        let times = fragments.iter().map(|fragment| fragment.time);
        let Some((began, completed)) = times.clone().min().zip(times.max()) else { return };
        let bytes = fragments.iter().map(|fragment| fragment.bytes).sum();
        match outcome {
            // An idle link sends empty packets, only to show how far it has got.
            Outcome::Reassembled if bytes == 0 => return,
            Outcome::Reassembled => {
                self.packets_reassembled += 1;
                self.bytes_reassembled += bytes;
                *released = completed.max(*released);
                Summary::add(&mut self.reassembly_time, completed.since(began));
                Summary::add(&mut self.held_time, released.since(completed));
            }
            Outcome::Discarded => {
                self.packets_discarded += 1;
                self.bytes_discarded += bytes;
                for fragment in fragments {
                    self.links[fragment.link].bytes_discarded += fragment.bytes;
                    if let Some(culprit) = lost_on {
                        self.links[culprit].bytes_discarded_on[fragment.link] += fragment.bytes;
                    }
                }
            }
            Outcome::Unfinished => self.fragments_unfinished += fragments.len() as u64,
        }
        let first_sequence = self.sequence(fragments[0].number);
        if let Some(packets) = &mut self.packets {
            let links = fragments.iter().map(|fragment| fragment.link).collect();
            packets.push(Packet { time: completed, first_sequence, links, bytes, outcome, lost_on });
        }
    }
}

/// The times at which a link came up while no other was.
fn bundle_starts(members: &[Member<'_>]) -> Vec<Time> {
    let mut periods: Vec<_> = members.iter().flat_map(|member| member.periods).collect();
    periods.sort_by_key(|period| period.up);
    let mut up_until = None;
    let mut bundle_starts = Vec::new();
    for period in periods {
        bundle_starts.extend((up_until < Some(period.up)).then_some(period.up));
        up_until = up_until.max(Some(period.down));
    }
    bundle_starts
}
