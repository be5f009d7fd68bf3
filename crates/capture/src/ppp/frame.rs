use serde::Serialize;

use crate::Time;
use crate::packet::split_ppp;

pub const LCP: u16 = 0xc021;
pub const MULTILINK: u16 = 0x003d;

/// The codes of LCP packets.
pub mod code {
    pub const CONFIGURE_REQUEST: u8 = 1;
    pub const CONFIGURE_ACK: u8 = 2;
    pub const CONFIGURE_NAK: u8 = 3;
    pub const CONFIGURE_REJECT: u8 = 4;
    pub const TERMINATE_REQUEST: u8 = 5;
    pub const TERMINATE_ACK: u8 = 6;
    pub const ECHO_REQUEST: u8 = 9;
    pub const ECHO_REPLY: u8 = 10;
}

/// A frame's direction, as seen by the end that recorded it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Direction {
    Sent,
    Received,
    /// Some kinds of capture do not say.
    #[default]
    Unknown,
}

impl Direction {
    pub const ALL: [Self; 3] = [Self::Sent, Self::Received, Self::Unknown];

    pub fn reversed(self) -> Self {
        match self {
            Self::Sent => Self::Received,
            Self::Received => Self::Sent,
            Self::Unknown => Self::Unknown,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Good,
    BadFcs,
    TooShort,
    TooLong,
    Aborted,
}

pub struct Frame<'a> {
    /// When its last byte passed.
    pub time: Time,
    pub direction: Direction,
    pub status: Status,
    /// Unescaped and without the frame check sequence; as much as was captured.
    pub data: &'a [u8],
    /// The length that `data` has when whole.
    pub length: usize,
}

impl<'a> Frame<'a> {
    /// The protocol and information of an undamaged frame.
    pub fn packet(&self) -> Option<(u16, &'a [u8])> {
        split_ppp(self.data).filter(|_| self.status == Status::Good)
    }

    /// The length that the information has when whole.
    pub fn information_length(&self) -> usize {
        self.packet().map_or(0, |(_, information)| information.len() + self.length - self.data.len())
    }

    pub fn lcp(&self) -> Option<Control<'a>> {
        self.packet().filter(|&(protocol, _)| protocol == LCP).and_then(|(_, information)| Control::parse(information))
    }
}

/// A packet of LCP, or of a protocol that borrows its layout.
pub struct Control<'a> {
    pub code: u8,
    pub id: u8,
    body: &'a [u8],
}

impl<'a> Control<'a> {
    pub fn parse(information: &'a [u8]) -> Option<Self> {
        let (&[code, id, high, low], padded) = information.split_first_chunk()?;
        let length = usize::from(u16::from_be_bytes([high, low])).checked_sub(4)?;
        Some(Self { code, id, body: padded.get(..length).unwrap_or(padded) })
    }

    /// The type and value of each configuration option, up to the first that is malformed.
    pub fn options(&self) -> impl Iterator<Item = (u8, &'a [u8])> + use<'a> {
        let configures = (code::CONFIGURE_REQUEST..=code::CONFIGURE_REJECT).contains(&self.code);
        let mut rest = if configures { self.body } else { &[] };
        std::iter::from_fn(move || {
            let (option, after) = rest.split_at_checked(usize::from(*rest.get(1)?))?;
            rest = after;
            Some((*option.first()?, option.get(2..)?))
        })
    }
}
