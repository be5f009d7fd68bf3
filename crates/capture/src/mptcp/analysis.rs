//! A pass over a capture, and the store of what it found.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{self, Read, Seek, SeekFrom, Write};

use serde::Serialize;
use tempfile::SpooledTempFile;

use super::Connection;
use super::connection::LiveConnection;
use super::sample::Sample;
use super::segment::{Segment, Skipped};
use super::tracker::{ConnectionId, MAX_OPEN_SUBFLOWS, Tracker};
use crate::pcap::{self, Packet};
use crate::text::{counted, joined};
use crate::{Error, Input, Result};

/// Reports beyond this size go to a temporary file, which leaves about 32 bytes in memory for each connection.
const REPORT_BYTES_IN_MEMORY: usize = 8_000_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    pub packets: u64,
    pub mptcp_packets: u64,
    pub other_tcp_packets: u64,
    pub malformed_options: u64,
    pub packets_with_cut_options: u64,
    pub packets_with_bad_headers: u64,
    pub tcp_fragments: u64,
    pub packets_of_unknown_link_type: u64,
}

/// The MPTCP connections of a capture, numbered from 0 in order of appearance.
pub struct Analysis {
    pub totals: Totals,
    pub warnings: Vec<String>,
    reports: RefCell<SpooledTempFile>,
    index: Vec<Stored>,
    /// By subflow id.
    owners: Vec<ConnectionId>,
}

struct Stored {
    id: ConnectionId,
    offset: u64,
    length: usize,
}

impl Analysis {
    pub fn of(input: &Input) -> Result<Self> {
        let reports = RefCell::new(SpooledTempFile::new(REPORT_BYTES_IN_MEMORY));
        let mut analysis =
            Self { totals: Totals::default(), warnings: Vec::new(), reports, index: Vec::new(), owners: Vec::new() };
        let mut tracker = Tracker::default();
        let mut unknown_link_types = BTreeSet::new();
        let ending = pcap::read_packets(input.open()?, |packet| {
            let totals = &mut analysis.totals;
            totals.packets += 1;
            match Segment::decode(&packet) {
                Ok(segment) => {
                    totals.malformed_options += u64::from(segment.options.malformed);
                    totals.packets_with_cut_options += u64::from(segment.options.cut);
                    match tracker.add(&segment, &mut |_, _| {}) {
                        Some(_) => totals.mptcp_packets += 1,
                        None => totals.other_tcp_packets += 1,
                    }
                }
                Err(Skipped::NotTcp) => {}
                Err(Skipped::Fragment) => totals.tcp_fragments += 1,
                Err(Skipped::BadHeader) => totals.packets_with_bad_headers += 1,
                Err(Skipped::UnknownLinkType) => {
                    totals.packets_of_unknown_link_type += 1;
                    unknown_link_types.insert(packet.link_type);
                }
            }
            tracker.sweep().into_iter().try_for_each(|(id, connection)| analysis.store(id, *connection))
        })?;
        let link_types = joined(unknown_link_types, ", ");
        if !link_types.is_empty() && analysis.totals.packets_of_unknown_link_type == analysis.totals.packets {
            let problem = format!("has link type {link_types}, not Ethernet, Linux cooked, raw IP, loopback or PPP");
            return Err(Error::Unusable { name: input.name(), problem });
        }
        analysis.warnings.extend(ending);
        analysis.warn(&link_types, tracker.evicted);
        tracker.finish().try_for_each(|(id, connection)| analysis.store(id, *connection))?;
        analysis.index.sort_unstable_by_key(|stored| stored.id);
        Ok(analysis)
    }

    fn warn(&mut self, link_types: &str, evicted: u64) {
        let totals = &self.totals;
        let problems: [(u64, &str, &str); 6] = [
            (totals.malformed_options, "malformed option", "skipped"),
            (
                totals.packets_with_cut_options,
                "packet",
                "lost TCP options to the snapshot length; 160 bytes keeps them",
            ),
            (totals.packets_with_bad_headers, "packet", "skipped for a bad or incomplete IP or TCP header"),
            (totals.tcp_fragments, "IP fragment", "of TCP skipped"),
            (totals.packets_of_unknown_link_type, "packet", &format!("of link type {link_types} skipped")),
            (evicted, "idle connection", &format!("ended early, with over {MAX_OPEN_SUBFLOWS} subflows open at once")),
        ];
        let present = problems.into_iter().filter(|&(count, ..)| count > 0);
        self.warnings.extend(present.map(|(count, noun, problem)| format!("{} {problem}", counted(count, noun))));
    }

    fn store(&mut self, id: ConnectionId, connection: LiveConnection) -> Result<()> {
        for subflow in &connection.subflows {
            self.owners.resize(self.owners.len().max(subflow.id + 1), id);
            self.owners[subflow.id] = id;
        }
        let bytes =
            postcard::to_allocvec(&connection.report()).map_err(|error| Error::Temporary(io::Error::other(error)))?;
        let offset = self.index.last().map_or(0, |last| last.offset + last.length as u64);
        self.index.push(Stored { id, offset, length: bytes.len() });
        self.reports.get_mut().write_all(&bytes).map_err(Error::Temporary)
    }

    pub fn connection_count(&self) -> usize {
        self.index.len()
    }

    pub fn connection(&self, number: usize) -> Result<Connection> {
        let stored = self.stored(number)?;
        let load = || {
            let mut bytes = vec![0; stored.length];
            let mut reports = self.reports.borrow_mut();
            reports.seek(SeekFrom::Start(stored.offset))?;
            reports.read_exact(&mut bytes)?;
            postcard::from_bytes::<Connection>(&bytes).map_err(io::Error::other)
        };
        let mut connection = load().map_err(Error::Temporary)?;
        connection.outline.number = number;
        Ok(connection)
    }

    pub fn connections(&self) -> impl Iterator<Item = Result<Connection>> {
        (0..self.connection_count()).map(|number| self.connection(number))
    }

    /// The numbers asked for, in order and without repeats; or all, if none was.
    pub(super) fn select(&self, numbers: &[usize]) -> Result<Vec<usize>> {
        if numbers.is_empty() {
            return Ok((0..self.connection_count()).collect());
        }
        BTreeSet::from_iter(numbers).into_iter().map(|&number| self.stored(number).map(|_| number)).collect()
    }

    fn stored(&self, number: usize) -> Result<&Stored> {
        self.index.get(number).ok_or(Error::NoSuchConnection { number, count: self.index.len() })
    }

    fn number_of(&self, id: ConnectionId) -> Option<usize> {
        self.index.binary_search_by_key(&id, |stored| stored.id).ok()
    }

    pub(super) fn replay(&self) -> Replay<'_> {
        Replay { analysis: self, tracker: Tracker::default(), packets_left: self.totals.packets }
    }
}

/// A second pass, which knows the number that each packet's connection will end up with.
pub(super) struct Replay<'a> {
    analysis: &'a Analysis,
    tracker: Tracker,
    /// A capture that is still being written has more by now.
    packets_left: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    Connection(usize),
    OtherTcp,
}

impl Replay<'_> {
    pub fn add(&mut self, packet: &Packet<'_>, mut observe: impl FnMut(usize, Sample)) -> Option<Owner> {
        self.packets_left = self.packets_left.checked_sub(1)?;
        let analysis = self.analysis;
        let subflow = self.tracker.add(&Segment::decode(packet).ok()?, &mut |id, sample| {
            if let Some(number) = analysis.number_of(id) {
                observe(number, sample);
            }
        });
        self.tracker.sweep();
        match subflow {
            Some(subflow) => analysis.number_of(*analysis.owners.get(subflow)?).map(Owner::Connection),
            None => Some(Owner::OtherTcp),
        }
    }
}
