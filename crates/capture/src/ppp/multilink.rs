//! Following a Multilink bundle (RFC 1990) through the files of its links.

use std::io::{self, Write};

use serde::Serialize;

use super::blame::{Fragment, KnownLosses, Member};
use super::frame::Direction;
use super::log::{Entry, Log};
use super::pairing::Pairing;
use super::reassembly::{LinkFigures, Reassembly};
use super::sequence::{Header, SequenceFormat};
use crate::text::{self, Table, counted, joined, or_dash};
use crate::{Error, Input, Report, Result};

impl SequenceFormat {
    fn header_of(self, entry: &Entry) -> Option<Header> {
        self.read(&entry.fragment.filter(|_| entry.information_bytes as usize >= self.header_bytes())?)
    }

    /// As negotiated; or, where that was not recorded, the format in which the numbers rise by small steps.
    fn detect(logs: &[Log], direction: Direction) -> Self {
        let small_steps = |format: Self| {
            let on_link = |log: &Log| {
                let numbers: Vec<_> =
                    log.traffic(direction).entries.iter().filter_map(|entry| format.header_of(entry)).collect();
                numbers
                    .windows(2)
                    .filter(|pair| (1..=64).contains(&pair[1].sequence.wrapping_sub(pair[0].sequence)))
                    .count()
            };
            logs.iter().map(on_link).sum::<usize>()
        };
        let negotiated = logs.iter().find_map(|log| log.traffic(direction).sequence_format);
        negotiated.unwrap_or_else(|| {
            if small_steps(Self::Short) > small_steps(Self::Long) { Self::Short } else { Self::Long }
        })
    }
}

#[derive(Default)]
pub struct MultilinkOptions {
    /// The other end's file for each link, in the same order; or none.
    pub peers: Vec<Input>,
    pub sequence_format: Option<SequenceFormat>,
    pub list_packets: bool,
}

#[derive(Debug, Serialize)]
pub struct Bundle {
    /// Links are numbered by their place here.
    pub files: Vec<String>,
    pub directions: Vec<Reassembly>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    has_peers: bool,
}

/// `links` are the files of the bundle's links, all made at one end.
pub fn multilink(links: &[Input], options: &MultilinkOptions) -> Result<Bundle> {
    if !options.peers.is_empty() && options.peers.len() != links.len() {
        return Err(Error::Request(format!(
            "give --peer once for each of the {} links, in the same order",
            links.len()
        )));
    }
    let logs = links.iter().map(Log::read).collect::<Result<Vec<_>>>()?;
    let peers = options.peers.iter().map(Log::read).collect::<Result<Vec<_>>>()?;
    let files: Vec<_> = logs.iter().map(|log| log.name.clone()).collect();
    let mut warnings: Vec<_> = logs.iter().chain(&peers).flat_map(|log| log.warnings.clone()).collect();
    let end = logs.iter().filter_map(|log| log.span).map(|span| span.last).max().unwrap_or_default();
    let mut directions = Vec::new();
    for direction in [Direction::Received, Direction::Sent, Direction::Unknown] {
        let format = options.sequence_format.unwrap_or_else(|| SequenceFormat::detect(&logs, direction));
        let fragments = fragments(&logs, direction, format);
        if fragments.is_empty() {
            continue;
        }
        let known =
            if direction == Direction::Received { known_losses(&logs, &peers, format)? } else { KnownLosses::new() };
        let members: Vec<_> =
            logs.iter().map(|log| Member { periods: &log.periods, damaged: &log.traffic(direction).damaged }).collect();
        let mut reassembly = Reassembly::new(direction, format, &members, options.list_packets);
        reassembly.follow(fragments, &members, &known, end);
        if direction == Direction::Unknown {
            warnings
                .push("the capture gives no directions; the figures hold only if it is of one direction".to_owned());
        } else if direction == Direction::Sent && reassembly.fragments_lost > 0 {
            let missing = counted(reassembly.fragments_lost, "sent fragment");
            warnings.push(format!("the files lack {missing}; is a link's file missing?"));
        }
        directions.push(reassembly);
    }
    if directions.is_empty() {
        return Err(Error::Request(format!("there are no Multilink fragments in {}", files.join(", "))));
    }
    Ok(Bundle { files, directions, warnings, has_peers: !peers.is_empty() })
}

fn fragments(logs: &[Log], direction: Direction, format: SequenceFormat) -> Vec<Fragment> {
    let entries =
        logs.iter().enumerate().flat_map(|(link, log)| log.traffic(direction).entries.iter().map(move |e| (link, e)));
    let fragment = |(link, entry): (usize, &Entry)| {
        let Header { begins, ends, sequence } = format.header_of(entry)?;
        let bytes = u64::from(entry.information_bytes) - format.header_bytes() as u64;
        Some(Fragment { time: entry.time, link, number: sequence.into(), begins, ends, bytes })
    };
    entries.filter_map(fragment).collect()
}

fn known_losses(logs: &[Log], peers: &[Log], format: SequenceFormat) -> Result<KnownLosses> {
    let mut known = KnownLosses::new();
    for (link, (log, peer)) in logs.iter().zip(peers).enumerate() {
        let (inward, outward) = Pairing::both_ways(peer, log)?;
        // This end's clock less the other's, give or take the delay.
        let first_lags = inward.delivered().chain(outward.delivered().map(|(here, there)| (there, here)));
        let mut lag = first_lags.map(|(there, here)| here.since(there)).next().unwrap_or(0.0);
        for (entry, arrival) in inward.frames() {
            match (arrival, format.header_of(entry)) {
                (Some(arrival), _) => lag = arrival.since(entry.time),
                (None, Some(header)) => known.entry(header.sequence).or_default().push((link, entry.time.plus(lag))),
                (None, None) => {}
            }
        }
    }
    Ok(known)
}

impl Report for Bundle {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        for (index, reassembly) in self.directions.iter().enumerate() {
            if index > 0 {
                writeln!(out)?;
            }
            write_totals(out, reassembly)?;
            self.write_links(out, reassembly)?;
            write_packets(out, reassembly)?;
        }
        Ok(())
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn write_totals(out: &mut dyn Write, reassembly: &Reassembly) -> io::Result<()> {
    let title = match reassembly.direction {
        Direction::Sent => "Sent",
        Direction::Received => "Received",
        Direction::Unknown => "Captured",
    };
    let whole = format!(
        "{} ({})",
        counted(reassembly.packets_reassembled, "whole packet"),
        text::bytes(reassembly.bytes_reassembled)
    );
    writeln!(
        out,
        "{title}: {whole} in {}, {}-bit numbers",
        counted(reassembly.bundles, "bundle"),
        reassembly.sequence_bits
    )?;
    if reassembly.fragments_lost > 0 {
        let (lost, packets) =
            (counted(reassembly.fragments_lost, "fragment"), counted(reassembly.packets_discarded, "packet"));
        writeln!(
            out,
            "Lost {lost}, and so discarded {} that arrived of {packets}",
            text::bytes(reassembly.bytes_discarded)
        )?;
    }
    if let Some((assembling, held)) =
        reassembly.reassembly_time.zip(reassembly.held_time).filter(|_| reassembly.direction != Direction::Sent)
    {
        writeln!(
            out,
            "Min/mean/max to reassemble {}, then held for order {}",
            text::spread(assembling),
            text::spread(held)
        )?;
    }
    Ok(())
}

impl Bundle {
    fn write_links(&self, out: &mut dyn Write, reassembly: &Reassembly) -> io::Result<()> {
        let headings =
            ["Link", "File", ">Fragments", ">Data", ">Damaged", ">Lost", ">Discarded here", "Its losses discarded"];
        let mut table = Table::new(out, &headings);
        for (link, (file, figures)) in self.files.iter().zip(&reassembly.links).enumerate() {
            let LinkFigures { fragments, damaged_frames, fragments_lost, .. } = figures;
            let victims = figures.bytes_discarded_on.iter().enumerate().filter(|(_, bytes)| **bytes > 0);
            let cost =
                victims.map(|(victim, &bytes)| format!("{} on {victim}", text::bytes(bytes))).collect::<Vec<_>>();
            let [data, discarded] = [figures.bytes, figures.bytes_discarded].map(text::bytes);
            table.row(&[
                &link,
                file,
                fragments,
                &data,
                damaged_frames,
                fragments_lost,
                &discarded,
                &cost.join(", "),
            ])?;
        }
        table.finish()?;
        if reassembly.fragments_lost_on_unknown_link > 0 {
            writeln!(
                out,
                "No link could be blamed for {}",
                counted(reassembly.fragments_lost_on_unknown_link, "fragment")
            )?;
        }
        if reassembly.fragments_lost > 0 && reassembly.direction == Direction::Received && !self.has_peers {
            writeln!(out, "Which link lost a fragment is inferred; with --peer it is exact")?;
        }
        Ok(())
    }
}

fn write_packets(out: &mut dyn Write, reassembly: &Reassembly) -> io::Result<()> {
    let Some(packets) = &reassembly.packets else { return Ok(()) };
    writeln!(out)?;
    let mut table = Table::new(out, &["Time", ">Fragment", "Links", ">Bytes", "Outcome", "Lost on"]);
    for packet in packets {
        let links = joined(&packet.links, " ");

        table.row(&[
            &packet.time,
            &packet.first_sequence,
            &links,
            &packet.bytes,
            &packet.outcome,
            &or_dash(packet.lost_on),
        ])?;
    }
    table.finish()
}
