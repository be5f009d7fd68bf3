//! A file's frames, reduced to what comparing and reassembling need.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::frame::{Direction, Frame, MULTILINK};
use super::record::Event;
use super::sequence::SequenceFormat;
use super::source;
use super::uptime::{Ending, Period, Phase};
use crate::time::Span;
use crate::{Error, Input, Result, Time};

/// At 32 bytes each. Later frames are ignored, with a warning.
const MAX_FRAMES: usize = 5_000_000;

/// An undamaged frame.
pub struct Entry {
    pub time: Time,
    pub fingerprint: u64,
    pub information_bytes: u32,
    /// The first bytes of a Multilink fragment, padded with zeros.
    pub fragment: Option<[u8; 4]>,
}

/// What passed in one direction.
#[derive(Default)]
pub struct Traffic {
    pub entries: Vec<Entry>,
    /// When damaged frames passed while the link was up, which leaves out modem chat.
    pub damaged: Vec<Time>,
    pub sequence_format: Option<SequenceFormat>,
}

#[derive(Default)]
pub struct Log {
    pub name: String,
    traffic: [Traffic; 3],
    pub periods: Vec<Period>,
    pub span: Option<Span>,
    pub warnings: Vec<String>,
}

impl Log {
    pub fn read(input: &Input) -> Result<Self> {
        let mut log = Self { name: input.name(), ..Self::default() };
        let (mut phase, mut frames) = (Phase::default(), 0);
        log.warnings = source::read(input, |event| {
            frames += usize::from(matches!(event, Event::Frame(_)));
            match event {
                _ if frames > MAX_FRAMES => {}
                Event::Clock(time) | Event::Bytes { time, .. } => Span::extend(&mut log.span, time),
                Event::HangUp(time) => log.periods.extend(phase.end(Some(time), Ending::HungUp)),
                Event::Frame(frame) => {
                    log.periods.extend(phase.observe(&frame));
                    log.add(&frame, matches!(phase, Phase::Up { .. }));
                }
            }
            Ok(())
        })?;
        log.periods.extend(phase.end(None, Ending::EndOfFile));
        if frames > MAX_FRAMES {
            log.warnings.push(format!("{} has {frames} frames; the results cover the first {MAX_FRAMES}", log.name));
        }
        Ok(log)
    }

    fn add(&mut self, frame: &Frame<'_>, link_is_up: bool) {
        Span::extend(&mut self.span, frame.time);
        let traffic = &mut self.traffic[frame.direction as usize];
        let Some((protocol, information)) = frame.packet() else {
            return traffic.damaged.extend(link_is_up.then_some(frame.time));
        };
        traffic.sequence_format = SequenceFormat::agreed_in(frame).or(traffic.sequence_format);
        traffic.entries.push(Entry {
            time: frame.time,
            fingerprint: BuildHasherDefault::<DefaultHasher>::new().hash_one((protocol, information)),
            information_bytes: frame.information_length() as u32,
            fragment: (protocol == MULTILINK)
                .then(|| std::array::from_fn(|at| information.get(at).copied().unwrap_or(0))),
        });
    }

    pub fn traffic(&self, direction: Direction) -> &Traffic {
        &self.traffic[direction as usize]
    }

    pub fn require_directions(&self) -> Result<()> {
        if self.traffic(Direction::Unknown).entries.is_empty() {
            return Ok(());
        }
        let problem = "does not say which frames were sent and which received; use a pppd record file";
        Err(Error::Unusable { name: self.name.clone(), problem: problem.to_owned() })
    }
}
