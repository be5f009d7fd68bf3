//! The header of a Multilink fragment, in either size (RFC 1990, section 3).

use super::frame::{Frame, code};

const SHORT_SEQUENCE_OPTION: u8 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceFormat {
    Short,
    Long,
}

pub(super) struct Header {
    pub begins: bool,
    pub ends: bool,
    pub sequence: u32,
}

impl SequenceFormat {
    /// An end that acknowledges the request for short numbers will send them, so this holds for the frame's direction.
    pub(super) fn agreed_in(frame: &Frame<'_>) -> Option<Self> {
        let ack = frame.lcp().filter(|control| control.code == code::CONFIGURE_ACK)?;
        Some(if ack.options().any(|(kind, _)| kind == SHORT_SEQUENCE_OPTION) { Self::Short } else { Self::Long })
    }

    pub(super) fn bits(self) -> u32 {
        if self == Self::Short { 12 } else { 24 }
    }

    pub(super) fn header_bytes(self) -> usize {
        if self == Self::Short { 2 } else { 4 }
    }

    pub(super) fn read(self, information: &[u8]) -> Option<Header> {
        let header = information.get(..self.header_bytes())?;
        let word = header.iter().fold(0, |word, &byte| word << 8 | u32::from(byte));
        Some(Header {
            begins: header[0] & 0x80 != 0,
            ends: header[0] & 0x40 != 0,
            sequence: word & ((1 << self.bits()) - 1),
        })
    }
}
