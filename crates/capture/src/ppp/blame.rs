//! Which link lost a fragment. The receiver cannot see that, so without the sender's files it is inferred.

use std::collections::HashMap;

use serde::Serialize;

use super::uptime::Period;
use crate::Time;
use crate::summary::quantile;

/// A link may be blamed for this long after it went down, since the sender learns of that late.
const GRACE_SECONDS: f64 = 30.0;
/// A fragment missing this near the end of the files may merely have been on its way.
const IN_FLIGHT_SECONDS: f64 = 2.0;
/// Short sequence numbers repeat, so the sender's record of a loss counts only near its time.
const SAME_FRAGMENT_SECONDS: f64 = 120.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// The other end's file shows on which link it was sent.
    SenderRecord,
    /// A damaged frame arrived on the link where the fragment was due.
    DamagedFrame,
    /// The link skipped more numbers than it usually does.
    SequenceGap,
}

#[derive(Clone, Copy)]
pub struct Fragment {
    pub time: Time,
    pub link: usize,
    /// The sequence number: as sent at first, and then unwrapped.
    pub number: i64,
    pub begins: bool,
    pub ends: bool,
    pub bytes: u64,
}

/// What is known of one link, besides its fragments.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub periods: &'a [Period],
    pub damaged: &'a [Time],
}

/// By sequence number as sent: the link that lost it, and when it was due.
pub type KnownLosses = HashMap<u32, Vec<(usize, Time)>>;

pub struct Attribution {
    pub culprit: Option<(usize, Evidence)>,
    /// When every link had passed the number, or gone down: the receiver waits until then (RFC 1990, section 4.1).
    pub detected: Time,
}

pub struct LossAttributor<'a> {
    links: Vec<LinkHistory<'a>>,
    known: &'a KnownLosses,
    end: Time,
}

struct LinkHistory<'a> {
    member: Member<'a>,
    /// The number and time of each fragment, in order of number.
    fragments: Vec<(i64, Time)>,
    /// The usual step between its numbers.
    stride: f64,
    /// The last number that it delivered or was blamed for.
    latest: Option<i64>,
    damaged_used: usize,
}

impl<'a> LossAttributor<'a> {
    /// `fragments` are those of one bundle, in order of number, and `end` is when the files end.
    pub fn new(members: &[Member<'a>], fragments: &[Fragment], known: &'a KnownLosses, end: Time) -> Self {
        let history = |(link, &member)| {
            let fragments: Vec<_> = fragments.iter().filter(|f| f.link == link).map(|f| (f.number, f.time)).collect();
            let stride = quantile(fragments.windows(2).map(|pair| (pair[1].0 - pair[0].0) as f64), 0.5);
            LinkHistory {
                member,
                stride: stride.unwrap_or(members.len() as f64).max(1.0),
                fragments,
                latest: None,
                damaged_used: 0,
            }
        };
        Self { links: members.iter().enumerate().map(history).collect(), known, end }
    }

    /// Call it for missing numbers in rising order. `sequence` is the number as sent, and `time` is when the next
    /// fragment came. Returns `None` if the files end too soon to tell.
    pub fn attribute(&mut self, number: i64, sequence: u32, time: Time) -> Option<Attribution> {
        let recorded =
            self.known.get(&sequence).into_iter().flatten().map(|&(link, due)| (due.since(time).abs(), link));
        let recorded = recorded.filter(|&(apart, _)| apart < SAME_FRAGMENT_SECONDS).min_by(|a, b| a.0.total_cmp(&b.0));
        let mut candidates: Vec<_> =
            self.links.iter().enumerate().filter_map(|(link, s)| s.candidate(link, number, time)).collect();
        let detected = candidates.iter().map(|candidate| candidate.passed).fold(time, Time::max);
        let maybe_in_flight =
            self.end.since(time) < IN_FLIGHT_SECONDS && candidates.iter().any(|candidate| candidate.silent);

        candidates.sort_by(|a, b| b.weight().partial_cmp(&a.weight()).unwrap_or(std::cmp::Ordering::Equal));
        let likeliest =
            candidates.first().filter(|best| candidates.get(1).is_none_or(|next| next.weight() < best.weight()));
        let culprit = match (recorded, likeliest) {
            (Some((_, link)), _) => Some((link, Evidence::SenderRecord)),
            (None, Some(&Candidate { link, damaged: Some(index), .. })) => {
                self.links[link].damaged_used = index + 1;
                Some((link, Evidence::DamagedFrame))
            }
            (None, _) if maybe_in_flight => return None,
            (None, candidate) => candidate.map(|candidate| (candidate.link, Evidence::SequenceGap)),
        };
        if let Some((link, _)) = culprit {
            self.links[link].latest = Some(number);
        }
        Some(Attribution { culprit, detected })
    }
}

/// The evidence that one link lost the fragment.
struct Candidate {
    link: usize,
    /// The index of a damaged frame that could be the fragment.
    damaged: Option<usize>,
    /// Whether the link's gap has room for a fragment at its usual stride.
    has_room: bool,
    /// How far past its turn the link is, in strides.
    overdue: f64,
    passed: Time,
    /// Whether nothing later came on it.
    silent: bool,
}

impl Candidate {
    fn weight(&self) -> (bool, bool, f64) {
        (self.damaged.is_some(), self.has_room, self.overdue)
    }
}

impl LinkHistory<'_> {
    /// `None` if the link was not up.
    fn candidate(&self, link: usize, number: i64, time: Time) -> Option<Candidate> {
        let Member { periods, damaged } = self.member;
        let period = periods[..periods.partition_point(|period| period.up <= time)].last();
        let period = period.filter(|period| time.since(period.down) <= GRACE_SECONDS)?;
        let (earlier, later) = self.fragments.split_at(self.fragments.partition_point(|fragment| fragment.0 < number));
        let (before, after) = (earlier.last(), later.first().filter(|fragment| fragment.1 <= period.down));
        let latest = self.latest.max(before.map(|fragment| fragment.0));
        let strides = |numbers: i64| numbers as f64 / self.stride;
        let passed = after.map_or(period.down, |fragment| fragment.1);
        let first_damaged =
            damaged.partition_point(|&at| at < before.map_or(period.up, |f| f.1)).max(self.damaged_used);
        Some(Candidate {
            link,
            damaged: damaged.get(first_damaged).filter(|&&at| at <= passed).map(|_| first_damaged),
            has_room: after.is_none_or(|after| strides(after.0 - latest.unwrap_or(number - self.stride as i64)) > 1.5),
            overdue: latest.map_or(1.0, |latest| strides(number - latest)),
            passed,
            silent: after.is_none(),
        })
    }
}
