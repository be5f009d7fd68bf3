//! When a link was up, by what LCP said at one end.

use serde::Serialize;

use super::frame::{Direction, Frame, code};
use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Period {
    pub up: Time,
    pub down: Time,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    #[strum(to_string = "terminated by LCP")]
    Terminated,
    #[strum(to_string = "hung up")]
    HungUp,
    /// Negotiation began again. The period ends at the last frame before that.
    #[strum(to_string = "negotiation restarted")]
    Restarted,
    #[strum(to_string = "end of file")]
    EndOfFile,
}

#[derive(Clone, Copy, Default)]
pub enum Phase {
    #[default]
    Unknown,
    /// Holds the direction of the first Configure-Ack.
    Negotiating(Option<Direction>),
    Up {
        since: Time,
        latest: Time,
    },
    Down(Ending),
}

/// Each method returns the period that it ended, if any.
impl Phase {
    pub fn observe(&mut self, frame: &Frame<'_>) -> Option<Period> {
        frame.packet()?;
        let up = Self::Up { since: frame.time, latest: frame.time };
        *self = match (frame.lcp().map(|control| control.code), *self) {
            (Some(code::TERMINATE_REQUEST | code::TERMINATE_ACK), _) => {
                return self.end(Some(frame.time), Ending::Terminated);
            }
            (Some(code::CONFIGURE_ACK), Self::Negotiating(Some(direction)))
                if direction == frame.direction.reversed() =>
            {
                up
            }
            (Some(code::CONFIGURE_ACK), Self::Negotiating(_) | Self::Unknown) => {
                Self::Negotiating(Some(frame.direction))
            }
            (Some(code::CONFIGURE_REQUEST..=code::CONFIGURE_REJECT), Self::Negotiating(_)) => *self,
            (Some(code::CONFIGURE_REQUEST | code::CONFIGURE_NAK), _) => {
                let ended = self.end(None, Ending::Restarted);
                *self = Self::Negotiating(None);
                return ended;
            }
            (_, Self::Up { since, latest }) => Self::Up { since, latest: latest.max(frame.time) },
            // Frames that were in flight do not revive a link.
            (_, Self::Down(_)) => *self,
            (_, Self::Unknown | Self::Negotiating(_)) => up,
        };
        None
    }

    /// With no `time`, the link is taken to have lasted until its latest frame.
    pub fn end(&mut self, time: Option<Time>, ending: Ending) -> Option<Period> {
        match std::mem::replace(self, Self::Down(ending)) {
            Self::Up { since, latest } => Some(Period { up: since, down: latest.max(time.unwrap_or(latest)), ending }),
            _ => None,
        }
    }
}
