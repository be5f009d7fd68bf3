//! Judging a link's health by its recent frames and echoes.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;

use super::frame::{Direction, Frame, Status, code};
use super::record::Event;
use super::uptime::{Ending, Phase};
use crate::Time;
use crate::summary::quantile;
use crate::text::counted;

pub const WINDOW_SECONDS: usize = 30;
const ECHOES_KEPT: usize = 16;
const MISSED_ECHOES_TO_FAIL: usize = 3;
/// Or three intervals between echoes, if that is longer.
const SILENT_SECONDS_TO_FAIL: f64 = 30.0;
/// How long an echo may take before there is a round trip to go by.
const FIRST_ECHO_SECONDS: f64 = 5.0;
/// The share of received frames, in the window, that may be damaged.
const DAMAGE_TOLERATED: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    #[strum(to_string = "healthy")]
    Healthy,
    #[strum(to_string = "FAILING")]
    Failing,
    #[strum(to_string = "FAILED")]
    Failed,
}

#[derive(Clone, Copy, Default)]
pub struct Second {
    pub bytes: [u64; 2],
    frames_received: u64,
    frames_damaged: u64,
}

struct Echo {
    id: u8,
    sent: Time,
    round_trip: Option<f64>,
}

#[derive(Default)]
pub struct History {
    pub clock: Option<Time>,
    pub phase: Phase,
    /// By Unix second; only the latest are kept.
    seconds: BTreeMap<i64, Second>,
    echoes: VecDeque<Echo>,
    /// The last two echo requests from the other end.
    peer_echoes: [Option<Time>; 2],
    last_heard: Option<Time>,
}

impl History {
    pub fn add(&mut self, event: Event<'_>) {
        match event {
            Event::Clock(time) => self.clock = Some(time),
            Event::Bytes { time, direction, count } => self.second(time).bytes[direction as usize] += count as u64,
            Event::HangUp(time) => drop(self.phase.end(Some(time), Ending::HungUp)),
            Event::Frame(frame) => self.add_frame(&frame),
        }
    }

    fn second(&mut self, time: Time) -> &mut Second {
        if self.seconds.len() > 2 * WINDOW_SECONDS {
            let now = time.whole_seconds();
            self.seconds.retain(|second, _| (now - WINDOW_SECONDS as i64..=now).contains(second));
        }
        self.seconds.entry(time.whole_seconds()).or_default()
    }

    fn add_frame(&mut self, frame: &Frame<'_>) {
        self.phase.observe(frame);
        let is_up = matches!(self.phase, Phase::Up { .. });
        if frame.direction == Direction::Received {
            let (second, good) = (self.second(frame.time), frame.status == Status::Good);
            second.frames_received += 1;
            second.frames_damaged += u64::from(is_up && !good);
            self.last_heard = good.then_some(frame.time).or(self.last_heard);
        }
        let Some(control) = frame.lcp() else { return };
        match (control.code, frame.direction) {
            (code::CONFIGURE_REQUEST, _) => (self.echoes, self.peer_echoes) = Default::default(),
            (code::ECHO_REQUEST, Direction::Sent) => {
                if self.echoes.len() == ECHOES_KEPT {
                    self.echoes.pop_front();
                }
                self.echoes.push_back(Echo { id: control.id, sent: frame.time, round_trip: None });
            }
            (code::ECHO_REQUEST, _) => self.peer_echoes = [self.peer_echoes[1], Some(frame.time)],
            (code::ECHO_REPLY, Direction::Received) => {
                if let Some(echo) = self.echoes.iter_mut().rfind(|echo| echo.id == control.id) {
                    echo.round_trip.get_or_insert(frame.time.since(echo.sent).max(0.0));
                }
            }
            _ => {}
        }
    }

    pub fn window(&self, now: Time) -> impl Iterator<Item = Second> {
        let seconds = now.whole_seconds() + 1 - WINDOW_SECONDS as i64..=now.whole_seconds();
        seconds.map(|second| self.seconds.get(&second).copied().unwrap_or_default())
    }

    /// How long an echo may take before it is a bad sign.
    fn echo_timeout(&self) -> f64 {
        let usual = quantile(self.echoes.iter().filter_map(|echo| echo.round_trip), 0.5);
        usual.map_or(FIRST_ECHO_SECONDS, |usual| (3.0 * usual).max(usual + 1.0))
    }

    /// Leaves out echoes that may still be answered in good time.
    pub fn round_trips(&self, now: Time) -> impl DoubleEndedIterator<Item = Option<f64>> {
        let echo_timeout = self.echo_timeout();
        let settled =
            self.echoes.iter().filter(move |echo| echo.round_trip.is_some() || now.since(echo.sent) > echo_timeout);
        settled.map(|echo| echo.round_trip)
    }

    fn echo_interval(&self) -> Option<f64> {
        let own = quantile(self.echoes.iter().zip(self.echoes.iter().skip(1)).map(|(a, b)| b.sent.since(a.sent)), 0.5);
        own.or(self.peer_echoes[1].zip(self.peer_echoes[0]).map(|(later, earlier)| later.since(earlier)))
    }

    pub fn trouble(&self, now: Time) -> Option<(Health, String)> {
        let (failed, failing) = (|reason| Some((Health::Failed, reason)), |reason| Some((Health::Failing, reason)));
        let silence_limit = SILENT_SECONDS_TO_FAIL.max(3.0 * self.echo_interval().unwrap_or(0.0));
        let silence = match (self.phase, self.last_heard) {
            (Phase::Unknown, _) => return failed("no PPP frames yet".to_owned()),
            (Phase::Down(ending), _) => return failed(ending.to_string()),
            (Phase::Negotiating(_), Some(heard)) if now.since(heard) < silence_limit => {
                return failing("negotiating".to_owned());
            }
            (Phase::Negotiating(_), _) => return failed("no answer to negotiation".to_owned()),
            (Phase::Up { since, .. }, heard) => now.since(heard.unwrap_or(since)),
        };
        let missed = self.round_trips(now).rev().take_while(Option::is_none).count();
        let unanswered = format!("{} unanswered", counted(missed as u64, "echo request"));
        let silent = format!("nothing received for {silence:.0} s");
        let slow = self.round_trips(now).next_back().flatten().filter(|&latest| latest > self.echo_timeout());
        let (received, damaged) =
            self.window(now).fold((0, 0), |sum, s| (sum.0 + s.frames_received, sum.1 + s.frames_damaged));
        match slow {
            _ if silence >= silence_limit => failed(silent),
            // Echoes can starve in the queue of a link that is still delivering.
            _ if missed >= MISSED_ECHOES_TO_FAIL && silence > self.echo_timeout() => failed(unanswered),
            _ if missed > 0 => failing(unanswered),
            _ if silence >= silence_limit / 2.0 => failing(silent),
            Some(latest) => failing(format!("round trip up to {latest:.1} s")),
            None if damaged > 1 && damaged as f64 > DAMAGE_TOLERATED * received as f64 => {
                failing(format!("{damaged} of {received} frames damaged"))
            }
            None => None,
        }
    }
}
