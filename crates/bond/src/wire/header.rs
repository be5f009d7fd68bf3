//! The clear header of a data packet, which is also its associated data.

use super::{Reader, Writer};
use crate::{Dropped, LinkId};

const DATA: u8 = 0x80;
const LONG_NUMBER: u8 = 0x40;
pub(crate) const SHORT_HEADER: usize = 7;
/// The authentication tag that ends a data packet.
pub(crate) const TAG: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub link: LinkId,
    /// The receiver's name for the keys.
    pub index: u32,
    /// When read from a short header, only its low 24 bits.
    pub number: u64,
    pub long: bool,
}

impl Header {
    pub fn is_data(packet: &[u8]) -> bool {
        packet.first().is_some_and(|first| first & DATA != 0)
    }

    pub fn len(&self) -> usize {
        SHORT_HEADER + if self.long { 3 } else { 0 }
    }

    pub fn read(packet: &[u8]) -> Result<Header, Dropped> {
        let mut reader = Reader(packet);
        let first = reader.byte()?;
        let long = first & LONG_NUMBER != 0;
        let index = reader.fixed(3)? as u32;
        Ok(Header { link: LinkId(first & 0x3f), index, number: reader.fixed(if long { 6 } else { 3 })?, long })
    }

    pub fn write(&self, packet: &mut [u8]) {
        let mut writer = Writer::new(packet);
        writer.byte(DATA | if self.long { LONG_NUMBER } else { 0 } | self.link.0);
        writer.fixed(self.index.into(), 3);
        writer.fixed(self.number, self.len() - 4);
    }

    /// The whole packet number nearest to `expected` (RFC 9000, A.3).
    pub fn number_near(&self, expected: u64) -> u64 {
        const SPAN: u64 = 1 << 24;
        let candidate = expected & !(SPAN - 1) | self.number;
        if self.long {
            self.number
        } else if candidate + SPAN / 2 <= expected {
            candidate + SPAN
        } else if candidate > expected + SPAN / 2 && candidate >= SPAN {
            candidate - SPAN
        } else {
            candidate
        }
    }
}
