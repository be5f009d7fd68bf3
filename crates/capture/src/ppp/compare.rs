//! Comparing the records made at the two ends of a link.

use std::io::{self, Write};

use serde::Serialize;

use super::clock::Clock;
use super::frame::Direction;
use super::log::Log;
use super::pairing::Pairing;
use super::uptime::Period;
use crate::summary::quantile;
use crate::text::{self, Table, counted, or_dash};
use crate::time::Span;
use crate::{Error, Input, Report, Result, Time};

const LOSSES_SHOWN: usize = 20;

/// All times are by the first end's clock.
#[derive(Debug, Serialize)]
pub struct Comparison {
    /// How far the second end's clock is ahead.
    pub clock_offset_seconds: f64,
    /// How much further ahead it is at the end than at the start.
    pub clock_drift_seconds: f64,
    pub clock_offset_given: bool,
    pub first: End,
    pub second: End,
    pub both_up_seconds: f64,
    pub first_to_second: Crossing,
    pub second_to_first: Crossing,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct End {
    pub file: String,
    pub recorded_seconds: f64,
    pub up_seconds: f64,
    pub periods: Vec<Period>,
}

#[derive(Debug, Default, Serialize)]
pub struct Crossing {
    pub sent: u64,
    pub delivered: u64,
    /// Those that arrived damaged included.
    pub lost: u64,
    pub lost_bytes: u64,
    /// Sent before the receiver's file begins, or due after it ends.
    pub unobserved: u64,
    pub received_damaged: u64,
    /// Received, but not in the sender's file.
    pub unexpected: u64,
    pub delay: Option<Delay>,
    pub losses: Vec<Loss>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Delay {
    pub min_seconds: f64,
    pub median_seconds: f64,
    pub p95_seconds: f64,
    pub max_seconds: f64,
}

/// Frames lost one after another.
#[derive(Debug, Serialize)]
pub struct Loss {
    pub first_time: Time,
    pub last_time: Time,
    pub frames: u64,
}

/// `offset` is how far the second end's clock is ahead, if that is known.
pub fn compare(first: &Input, second: &Input, offset: Option<f64>) -> Result<Comparison> {
    if offset.is_some_and(|offset| !offset.is_finite()) {
        return Err(Error::Request("the offset must be a number of seconds".to_owned()));
    }
    let (first, second) = (Log::read(first)?, Log::read(second)?);
    let (forward, backward) = Pairing::both_ways(&first, &second)?;
    let mut warnings = [first.warnings.as_slice(), &second.warnings].concat();
    let clock = match offset {
        Some(offset) => Clock::fixed(offset),
        None => Clock::estimate(&forward, &backward).unwrap_or_else(|| {
            warnings.push("frames crossed in one direction only, so the clocks are assumed to agree".to_owned());
            Clock::fixed(0.0)
        }),
    };
    let (as_is, corrected) = (|time| time, |time| clock.correct(time));
    let (first, second) = (End::new(&first, as_is), End::new(&second, corrected));
    let both_up_seconds = overlap(&first.periods, &second.periods);
    Ok(Comparison {
        clock_offset_seconds: clock.first_offset(),
        clock_drift_seconds: clock.drift(),
        clock_offset_given: offset.is_some(),
        first_to_second: Crossing::new(&forward, as_is, corrected),
        second_to_first: Crossing::new(&backward, corrected, as_is),
        first,
        second,
        both_up_seconds,
        warnings,
    })
}

impl Crossing {
    fn new(pairing: &Pairing<'_>, sender_time: impl Fn(Time) -> Time, receiver_time: impl Fn(Time) -> Time) -> Self {
        let delays: Vec<f64> =
            pairing.delivered().map(|(sent, arrival)| receiver_time(arrival).since(sender_time(sent))).collect();
        let at = |fraction| quantile(delays.iter().copied(), fraction);
        let received = pairing.receiver.traffic(Direction::Received);
        let mut crossing = Self {
            sent: pairing.sent.len() as u64,
            delivered: delays.len() as u64,
            received_damaged: received.damaged.len() as u64,
            unexpected: (received.entries.len() - delays.len()) as u64,
            delay: (|| {
                Some(Delay {
                    min_seconds: at(0.0)?,
                    median_seconds: at(0.5)?,
                    p95_seconds: at(0.95)?,
                    max_seconds: at(1.0)?,
                })
            })(),
            ..Self::default()
        };
        let recorded = pairing.receiver.span.map(|span| receiver_time(span.first)..=receiver_time(span.last));
        let mut latest_delay = delays.first().copied().unwrap_or(0.0);
        let mut in_run = false;
        for (entry, arrival) in pairing.frames() {
            let time = sender_time(entry.time);
            let lost =
                arrival.is_none() && recorded.as_ref().is_some_and(|span| span.contains(&time.plus(latest_delay)));
            match (arrival, crossing.losses.last_mut()) {
                (Some(arrival), _) => latest_delay = receiver_time(arrival).since(time),
                (None, _) if !lost => crossing.unobserved += 1,
                (None, Some(run)) if in_run => (run.last_time, run.frames) = (time, run.frames + 1),
                (None, _) => crossing.losses.push(Loss { first_time: time, last_time: time, frames: 1 }),
            }
            if lost {
                crossing.lost += 1;
                crossing.lost_bytes += u64::from(entry.information_bytes);
            }
            in_run = lost;
        }
        crossing
    }
}

impl End {
    fn new(log: &Log, correct: impl Fn(Time) -> Time) -> Self {
        let periods: Vec<_> =
            log.periods.iter().map(|p| Period { up: correct(p.up), down: correct(p.down), ..*p }).collect();
        Self {
            file: log.name.clone(),
            recorded_seconds: log.span.map_or(0.0, Span::seconds),
            up_seconds: periods.iter().fold(0.0, |sum, period| sum + period.down.since(period.up)),
            periods,
        }
    }
}

fn overlap(mut first: &[Period], mut second: &[Period]) -> f64 {
    let mut seconds = 0.0;
    while let ([a, rest_of_first @ ..], [b, rest_of_second @ ..]) = (first, second) {
        seconds += a.down.min(b.down).since(a.up.max(b.up)).max(0.0);
        if a.down <= b.down { first = rest_of_first } else { second = rest_of_second }
    }
    seconds
}

impl Report for Comparison {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let basis =
            if self.clock_offset_given { "given" } else { "estimated, assuming the least delay is equal each way" };
        writeln!(out, "A is {}, B is {}. Times are by A's clock.", self.first.file, self.second.file)?;
        writeln!(out, "B's clock is off by {:+.2} s ({basis}).", self.clock_offset_seconds)?;
        if self.clock_drift_seconds.abs() >= 0.2 {
            writeln!(out, "It moves by a further {:+.2} s, which is allowed for.", self.clock_drift_seconds)?;
        }
        self.write_uptime(out)?;
        self.write_crossings(out)
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Comparison {
    fn write_uptime(&self, out: &mut dyn Write) -> io::Result<()> {
        let ends = [("A", &self.first), ("B", &self.second)];
        writeln!(out)?;
        let mut table = Table::new(out, &["End", "Up", "Down", ">For", "Ended by"]);
        for (label, end) in ends {
            for Period { up, down, ending } in &end.periods {
                table.row(&[&label, up, down, &text::seconds(down.since(*up)), ending])?;
            }
        }
        table.finish()?;
        for (label, end) in ends {
            write!(
                out,
                "{label} was up for {} of {}. ",
                text::seconds(end.up_seconds),
                text::seconds(end.recorded_seconds)
            )?;
        }
        writeln!(out, "Both were up for {}.\n", text::seconds(self.both_up_seconds))
    }

    fn write_crossings(&self, out: &mut dyn Write) -> io::Result<()> {
        let crossings = [("A -> B", &self.first_to_second), ("B -> A", &self.second_to_first)];
        let headings = [
            "Frames",
            ">Sent",
            ">Delivered",
            ">Lost",
            ">Damaged",
            ">Unobserved",
            ">Unexpected",
            ">Delay min/median/p95/max",
        ];
        let mut table = Table::new(out, &headings);
        for (label, crossing) in crossings {
            let Crossing { sent, delivered, lost, received_damaged, unobserved, unexpected, .. } = crossing;
            let lost = format!("{lost} ({})", text::percent(*lost as f64 / (lost + delivered).max(1) as f64));
            let delay = crossing.delay.map(|d| {
                format!("{:.2}/{:.2}/{:.2}/{:.2} s", d.min_seconds, d.median_seconds, d.p95_seconds, d.max_seconds)
            });
            table.row(&[&label, sent, delivered, &lost, received_damaged, unobserved, unexpected, &or_dash(delay)])?;
        }
        table.finish()?;

        let mut losses: Vec<_> =
            crossings.iter().flat_map(|(label, c)| c.losses.iter().map(move |loss| (label, loss))).collect();
        if losses.is_empty() {
            return Ok(());
        }
        losses.sort_by_key(|(_, loss)| std::cmp::Reverse(loss.frames));
        let omitted = losses.split_off(LOSSES_SHOWN.min(losses.len())).len();
        losses.sort_by_key(|(_, loss)| loss.first_time);
        writeln!(out)?;
        let mut table = Table::new(out, &["Lost", "From", ">Over", ">Frames"]);
        for (label, loss) in losses {
            table.row(&[
                label,
                &loss.first_time,
                &text::seconds(loss.last_time.since(loss.first_time)),
                &loss.frames,
            ])?;
        }
        table.finish()?;
        if omitted > 0 {
            writeln!(out, "and {}; --json lists all", counted(omitted as u64, "shorter run"))
        } else {
            Ok(())
        }
    }
}
