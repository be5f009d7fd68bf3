//! Copying connections' packets, unchanged, to captures of their own.

use std::collections::{BTreeMap, VecDeque};
use std::fs::OpenOptions;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Analysis;
use super::analysis::Owner;
use crate::input::Kind;
use crate::output::{Guard, unwritable};
use crate::pcap::{self, Item};
use crate::text::{Table, joined};
use crate::{Error, Input, Report, Result};

const MAX_OPEN_FILES: usize = 128;
/// A pcapng section's header and interface descriptions, which every output repeats.
const MAX_HEADER_BYTES: usize = 16_000_000;

pub enum Selection {
    /// Each connection to a file of its own, and other TCP to one more.
    Each,
    /// These connections, to one file.
    Connections(Vec<usize>),
    /// TCP that belongs to no MPTCP connection, to one file.
    OtherTcp,
}

pub struct SplitOptions {
    pub selection: Selection,
    /// A folder for [`Selection::Each`]; otherwise a file, or `-` for standard output.
    pub output: Option<PathBuf>,
    pub overwrite: bool,
}

#[derive(Serialize)]
pub struct Split {
    pub files: Vec<SplitFile>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct SplitFile {
    pub path: PathBuf,
    /// Empty for the file of other TCP.
    pub connections: Vec<usize>,
    pub packets: u64,
    /// The section, and how many bytes of its headers, that the file has been given.
    #[serde(skip)]
    headers_written: Option<(usize, usize)>,
}

pub fn split(mut input: Input, options: &SplitOptions) -> Result<Split> {
    input.make_repeatable()?;
    let analysis = Analysis::of(&input)?;
    let stream = input.open()?;
    let files = plan(&analysis, options, &input.stem(), if stream.kind == Kind::PcapNg { "pcapng" } else { "pcap" })?;
    let guard = Guard { input: &input, overwrite: options.overwrite };
    let mut destinations = BTreeMap::new();
    for (index, file) in files.iter().enumerate() {
        if !is_stdout(&file.path) {
            guard.check(&file.path)?;
        }
        destinations.extend(file.connections.iter().map(|&number| (Owner::Connection(number), index)));
        destinations.extend(file.connections.is_empty().then_some((Owner::OtherTcp, index)));
    }

    let mut writer = Writer { guard, files, open: VecDeque::new(), section: 0, headers: Vec::new() };
    let mut replay = analysis.replay();
    pcap::read(stream, |item, bytes| {
        match item {
            Item::Section => (writer.section, writer.headers) = (writer.section + 1, bytes.to_vec()),
            Item::Interface if writer.headers.len() > MAX_HEADER_BYTES => {
                return Err(Error::Unusable {
                    name: input.name(),
                    problem: "describes too many interfaces".to_owned(),
                });
            }
            Item::Interface => writer.headers.extend_from_slice(bytes),
            Item::Packet(packet) => {
                if let Some(&index) = replay.add(&packet, |_, _| {}).and_then(|owner| destinations.get(&owner)) {
                    writer.write(index, bytes)?;
                    writer.files[index].packets += 1;
                }
            }
        }
        Ok(())
    })?;
    Ok(Split { files: writer.finish()?, warnings: analysis.warnings })
}

fn plan(analysis: &Analysis, options: &SplitOptions, stem: &str, extension: &str) -> Result<Vec<SplitFile>> {
    let name = |connections: &[usize]| match connections {
        [] => PathBuf::from(format!("{stem}-other.{extension}")),
        [number] => format!("{stem}-{number}.{extension}").into(),
        _ => format!("{stem}-selected.{extension}").into(),
    };
    let file = |path, connections| SplitFile { path, connections, packets: 0, headers_written: None };
    let single = |connections: Vec<usize>| {
        let path = match &options.output {
            Some(folder) if folder.is_dir() => folder.join(name(&connections)),
            Some(path) => path.clone(),
            None => name(&connections),
        };
        Ok(vec![file(path, connections)])
    };
    match &options.selection {
        Selection::Connections(numbers) => single(analysis.select(numbers)?),
        Selection::OtherTcp => single(Vec::new()),
        Selection::Each => {
            let folder = options.output.clone().unwrap_or_default();
            let names_a_capture = folder.extension().is_some_and(|ending| ending == "pcap" || ending == "pcapng");
            if is_stdout(&folder) || names_a_capture && !folder.is_dir() {
                let advice = "to write one file, choose its packets with --connection or --other";
                return Err(Error::Request(format!("{} is not a folder; {advice}", folder.display())));
            }
            let other = (analysis.totals.other_tcp_packets > 0).then(Vec::new);
            let groups = (0..analysis.connection_count()).map(|number| vec![number]).chain(other);
            Ok(groups.map(|connections| file(folder.join(name(&connections)), connections)).collect())
        }
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

struct Writer<'a> {
    guard: Guard<'a>,
    files: Vec<SplitFile>,
    /// By index in `files`, oldest first.
    open: VecDeque<(usize, BufWriter<Box<dyn Write>>)>,
    section: usize,
    headers: Vec<u8>,
}

impl Writer<'_> {
    /// Writes a block, after any headers that the file still lacks.
    fn write(&mut self, index: usize, block: &[u8]) -> Result<()> {
        let slot = match self.open.iter().rposition(|(open, _)| *open == index) {
            Some(slot) => slot,
            None => self.open_file(index)?,
        };
        let (file, out) = (&mut self.files[index], &mut self.open[slot].1);
        let written = file.headers_written.replace((self.section, self.headers.len()));
        let known = written.filter(|&(section, _)| section == self.section).map_or(0, |(_, length)| length);
        out.write_all(&self.headers[known..]).and_then(|()| out.write_all(block)).map_err(unwritable(&file.path))
    }

    fn open_file(&mut self, index: usize) -> Result<usize> {
        self.close_down_to(MAX_OPEN_FILES - 1)?;
        let SplitFile { path, headers_written, .. } = &self.files[index];
        let out: Box<dyn Write> = match headers_written {
            _ if is_stdout(path) => Box::new(io::stdout()),
            None => Box::new(self.guard.create(path)?),
            Some(_) => Box::new(OpenOptions::new().append(true).open(path).map_err(unwritable(path))?),
        };
        self.open.push_back((index, BufWriter::with_capacity(64 * 1024, out)));
        Ok(self.open.len() - 1)
    }

    fn close_down_to(&mut self, count: usize) -> Result<()> {
        let surplus = self.open.len().saturating_sub(count);
        self.open
            .drain(..surplus)
            .try_for_each(|(index, mut out)| out.flush().map_err(unwritable(&self.files[index].path)))
    }

    fn finish(mut self) -> Result<Vec<SplitFile>> {
        for index in 0..self.files.len() {
            if self.files[index].headers_written.is_none() {
                self.write(index, &[])?;
            }
        }
        self.close_down_to(0)?;
        Ok(self.files)
    }
}

impl Report for Split {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.files.is_empty() {
            return writeln!(out, "The capture holds no TCP, so nothing was written");
        }
        let mut table = Table::new(out, &["Connection", ">Packets", "File"]);
        for file in &self.files {
            let numbers = joined(&file.connections, ", ");
            let label = if numbers.is_empty() { "other TCP" } else { &numbers };
            table.row(&[&label, &file.packets, &file.path.display()])?;
        }
        table.finish()
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
