//! Following record files as pppd writes them, and showing each link's state.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use serde::Serialize;

use super::frame::Direction;
use super::health::{Health, History, WINDOW_SECONDS};
use super::record::{RecordParser, SET_CLOCK};
use super::uptime::Phase;
use crate::input::{Kind, wrong_kind};
use crate::text::{self, Table, counted};
use crate::{Error, Report, Result, Time};

const ECHOES_SHOWN: usize = 5;

#[derive(Debug, Serialize)]
pub struct Snapshot {
    pub time: Time,
    pub links: Vec<LinkState>,
}

#[derive(Debug, Serialize)]
pub struct LinkState {
    pub file: PathBuf,
    pub health: Health,
    pub reason: Option<String>,
    pub up_seconds: Option<f64>,
    /// Bytes on the line in each of the last 30 seconds, oldest first.
    pub sent_bytes: Vec<u64>,
    pub received_bytes: Vec<u64>,
    /// Oldest first, and `None` for an echo that is overdue.
    pub echo_round_trip_seconds: Vec<Option<f64>>,
}

pub struct Watcher(Vec<Link>);

impl Watcher {
    /// The files need not exist yet.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(paths.into_iter().map(|path| Link { path, ..Link::default() }).collect())
    }

    /// Reads what the files have gained, from the start if one was truncated or replaced.
    pub fn poll(&mut self) -> Result<()> {
        self.0.iter_mut().try_for_each(Link::poll)
    }

    /// The latest time in any file.
    pub fn latest_time(&self) -> Option<Time> {
        self.0.iter().filter_map(|link| link.history.clock).max()
    }

    pub fn snapshot(&self, now: Time) -> Snapshot {
        Snapshot { time: now, links: self.0.iter().map(|link| link.state(now)).collect() }
    }
}

#[derive(Default)]
struct Link {
    path: PathBuf,
    /// The file's device and inode, if it exists.
    identity: Option<(u64, u64)>,
    offset: u64,
    parser: RecordParser,
    history: History,
}

impl Link {
    fn poll(&mut self) -> Result<()> {
        let name = self.path.display().to_string();
        let unreadable = |source| Error::Read { name: name.clone(), source };
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.identity = None;
                return Ok(());
            }
            file => file.map_err(unreadable)?,
        };
        let metadata = file.metadata().map_err(unreadable)?;
        let identity = Some((metadata.dev(), metadata.ino()));
        if identity != self.identity {
            *self = Self { path: self.path.clone(), identity, ..Self::default() };
        } else if metadata.len() < self.offset {
            // pppd carries on in a file that was rotated under it, without setting the clock again.
            self.offset = 0;
            self.parser.drop_unfinished();
        }
        if self.history.clock.is_none() {
            let mut head = Vec::new();
            (&file).take(64).read_to_end(&mut head).map_err(unreadable)?;
            let barely_begun = head.len() < 5 && head.first().is_none_or(|&kind| kind == SET_CLOCK);
            if Kind::of(&head) != Kind::PppdRecord && !barely_begun {
                return Err(wrong_kind(&name, &head, "uncompressed pppd record files"));
            }
        }
        let mut buffer = vec![0; 64 * 1024];
        while let count @ 1.. = file.read_at(&mut buffer, self.offset).map_err(unreadable)? {
            self.offset += count as u64;
            self.parser.feed(&buffer[..count], &mut |event| self.history.add(event));
        }
        Ok(())
    }

    fn state(&self, now: Time) -> LinkState {
        let history = &self.history;
        let (health, reason) = match self.identity {
            None => (Health::Failed, Some("no such file".to_owned())),
            Some(_) => history.trouble(now).map_or((Health::Healthy, None), |(health, reason)| (health, Some(reason))),
        };
        let round_trips: Vec<_> = history.round_trips(now).collect();
        let bytes = |direction: Direction| history.window(now).map(|second| second.bytes[direction as usize]).collect();
        LinkState {
            file: self.path.clone(),
            health,
            reason,
            up_seconds: match history.phase {
                Phase::Up { since, .. } if health != Health::Failed => Some(now.since(since).max(0.0)),
                _ => None,
            },
            sent_bytes: bytes(Direction::Sent),
            received_bytes: bytes(Direction::Received),
            echo_round_trip_seconds: round_trips[round_trips.len().saturating_sub(ECHOES_SHOWN)..].to_vec(),
        }
    }
}

impl Report for Snapshot {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let healthy = self.links.iter().filter(|link| link.health == Health::Healthy).count();
        writeln!(out, "{}: {healthy} of {} healthy", self.time, counted(self.links.len() as u64, "link"))?;
        let peak = self.links.iter().flat_map(|link| link.sent_bytes.iter().chain(&link.received_bytes)).max();
        let bar = |&bytes: &u64| {
            ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(8 * bytes).div_ceil(peak.map_or(1, |&p| p.max(1))) as usize]
        };
        for link in &self.links {
            write!(out, "\n{}: {}", link.file.display(), link.health)?;
            link.reason.iter().try_for_each(|reason| write!(out, ", {reason}"))?;
            writeln!(out, "{}", link.up_seconds.map_or(String::new(), |up| format!(" (up {up:.0} s)")))?;
            let mut table = Table::new(out, &["", "Last 30 s", ">Total", ">Mean"]);
            for (label, bytes) in [("  sent", &link.sent_bytes), ("  received", &link.received_bytes)] {
                let total: u64 = bytes.iter().sum();
                let mean = text::rate(total as f64 * 8.0 / WINDOW_SECONDS as f64);
                table.row(&[&label, &bytes.iter().map(bar).collect::<String>(), &text::bytes(total), &mean])?;
            }
            let echo =
                |round_trip: &Option<f64>| round_trip.map_or("lost".to_owned(), |seconds| format!("{seconds:.1}"));
            let echoes: Vec<_> = link.echo_round_trip_seconds.iter().map(echo).collect();
            table.row(&[&"  echoes, s", &if echoes.is_empty() { "none".to_owned() } else { echoes.join(" ") }])?;
            table.finish()?;
        }
        Ok(())
    }

    fn warnings(&self) -> &[String] {
        &[]
    }
}
