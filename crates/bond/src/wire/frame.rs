//! The frames inside a data packet.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Control, Reader, Writer, varint_len};
use crate::{Dropped, FlowId, MAX_DATAGRAM, TrafficClass};

const PADDING: u8 = 0x00;
const PING: u8 = 0x01;
const ACK: u8 = 0x02;
const CONTROL: Range<u8> = 0x10..0x80;
const STREAM: u8 = 0x80;
/// On both kinds of data frame: a length follows, where otherwise the data runs to the packet's end.
const COUNTED: u8 = 0x01;
const FIN: u8 = 0x02;
const ORDERED: u8 = 0x02;
const FRAGMENT: u8 = 0x04;
const CLASSED: u8 = 0x08;
/// Acknowledgement delays are counted in units of this many microseconds.
const DELAY_UNIT: u64 = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Ping,
    Ack(Ack),
    Control(Control),
    Stream(StreamHead, &'a [u8]),
    Datagram(DatagramHead, &'a [u8]),
    /// Padding, or a control frame of a later version.
    Ignored,
}

impl<'a> Frame<'a> {
    pub fn read(reader: &mut Reader<'a>) -> Result<Frame<'a>, Dropped> {
        let kind = reader.byte()?;
        let data = |reader: &mut Reader<'a>| if kind & COUNTED != 0 { reader.counted() } else { Ok(reader.rest()) };
        Ok(match kind {
            PADDING => {
                reader.rest();
                Frame::Ignored
            }
            PING => Frame::Ping,
            ACK => Frame::Ack(Ack::read(reader)?),
            _ if CONTROL.contains(&kind) => {
                Control::read(kind, reader.counted()?)?.map_or(Frame::Ignored, Frame::Control)
            }
            _ if kind & !(COUNTED | FIN) == STREAM => {
                let head =
                    StreamHead { flow: FlowId(reader.varint()?), offset: reader.varint()?, fin: kind & FIN != 0 };
                Frame::Stream(head, data(reader)?)
            }
            _ => {
                let role = [Role::Plain, Role::Coded, Role::Parity]
                    .into_iter()
                    .find(|&role| role as u8 == kind & !(COUNTED | ORDERED | FRAGMENT | CLASSED));
                let role = role.ok_or(Dropped::Malformed)?;
                let (flow, number) = (FlowId(reader.varint()?), reader.varint()?);
                let class = TrafficClass(if kind & CLASSED != 0 { reader.byte()? } else { 0 });
                let fragment = if kind & FRAGMENT != 0 { Some((reader.narrow()?, reader.narrow()?)) } else { None };
                let data = data(reader)?;
                if fragment
                    .is_some_and(|(offset, total)| total > MAX_DATAGRAM || data.len().saturating_add(offset) > total)
                {
                    return Err(Dropped::Malformed);
                }
                Frame::Datagram(
                    DatagramHead { flow, number, ordered: kind & ORDERED != 0, class, role, fragment },
                    data,
                )
            }
        })
    }

    pub fn write_ping(writer: &mut Writer) {
        writer.byte(PING);
    }

    /// Ends the payload, lengthening it to `len` bytes.
    pub fn pad(writer: &mut Writer, len: usize) {
        writer.claim(len.saturating_sub(writer.len())).fill(PADDING);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Ack {
    /// Highest first, and never empty.
    pub ranges: SmallVec<[Range<u64>; 4]>,
    /// When the highest packet arrived, in wrapping microseconds of the receiver's clock.
    pub received_at: u32,
    /// Microseconds from then until this frame was sent.
    pub delay: u64,
}

impl Ack {
    pub const MAX_RANGES: usize = 16;

    fn read(reader: &mut Reader) -> Result<Ack, Dropped> {
        let received_at = reader.fixed(4)? as u32;
        let delay = reader.varint()? * DELAY_UNIT;
        let count = usize::from(reader.byte()?);
        if !(1..=Ack::MAX_RANGES).contains(&count) {
            return Err(Dropped::Malformed);
        }
        let mut ranges = SmallVec::<[Range<u64>; 4]>::new();
        for _ in 0..count {
            let step = reader.varint()?;
            let end = ranges.last().map_or(Some(step), |above| above.start.checked_sub(step));
            let length = reader.varint()?;
            let range = end.and_then(|end| Some(end.checked_sub(length)?..end)).filter(|range| !range.is_empty());
            ranges.push(range.ok_or(Dropped::Malformed)?);
        }
        Ok(Ack { ranges, received_at, delay })
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.byte(ACK);
        writer.fixed(self.received_at.into(), 4);
        writer.varint(self.delay / DELAY_UNIT);
        writer.byte(self.ranges.len() as u8);
        let mut above = None;
        for range in &self.ranges {
            writer.varint(above.map_or(range.end, |above| above - range.end));
            writer.varint(range.end - range.start);
            above = Some(range.start);
        }
    }
}

/// How much of `wanted` fits in `room`, and whether it is written with its length.
fn fit(room: usize, wanted: usize, may_end_packet: bool) -> (usize, bool) {
    if may_end_packet && wanted >= room {
        (room, false)
    } else {
        (wanted.min(room.saturating_sub(varint_len(wanted.min(room) as u64))), true)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamHead {
    pub flow: FlowId,
    pub offset: u64,
    pub fin: bool,
}

impl StreamHead {
    /// Writes the head of a frame within `room` bytes, for as much of `wanted` as fits, and returns how much that
    /// is. `fin` is kept only if all fits.
    pub fn write(&mut self, writer: &mut Writer, room: usize, wanted: usize, may_end_packet: bool) -> Option<usize> {
        let room = room.checked_sub(1 + varint_len(self.flow.0) + varint_len(self.offset)).filter(|&room| room > 1)?;
        let (len, counted) = fit(room, wanted, may_end_packet);
        self.fin &= len == wanted;
        writer.byte(STREAM | if self.fin { FIN } else { 0 } | if counted { COUNTED } else { 0 });
        writer.varint(self.flow.0);
        writer.varint(self.offset);
        if counted {
            writer.varint(len as u64);
        }
        Some(len)
    }
}

/// A datagram's part in coding, and its frame's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Plain = 0x90,
    /// The receiver keeps a copy, from which to rebuild others of its block.
    Coded = 0xa0,
    Parity = 0xb0,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DatagramHead {
    pub flow: FlowId,
    pub number: u64,
    /// The receiver holds this datagram for those before it.
    pub ordered: bool,
    pub class: TrafficClass,
    pub role: Role,
    /// This piece's offset, and the whole datagram's length.
    pub fragment: Option<(usize, usize)>,
}

impl DatagramHead {
    fn len(&self) -> usize {
        let place = self.fragment.map_or(0, |(offset, total)| varint_len(offset as u64) + varint_len(total as u64));
        1 + varint_len(self.flow.0) + varint_len(self.number) + usize::from(self.class.0 != 0) + place
    }

    /// The room that `len` bytes are sure to fit in.
    pub fn size(&self, len: usize) -> usize {
        self.len() + varint_len(len as u64) + len.max(1)
    }

    /// As [`StreamHead::write`]. Unless this is a fragment, either all of `wanted` fits or nothing is written.
    pub fn write(&self, writer: &mut Writer, room: usize, wanted: usize, may_end_packet: bool) -> Option<usize> {
        let room = room.checked_sub(self.len()).filter(|&room| room > 1)?;
        let (len, counted) = fit(room, wanted, may_end_packet);
        if len < wanted && self.fragment.is_none() {
            return None;
        }
        let flags = [
            (self.ordered, ORDERED),
            (self.fragment.is_some(), FRAGMENT),
            (counted, COUNTED),
            (self.class.0 != 0, CLASSED),
        ];
        writer.byte(flags.iter().filter(|(set, _)| *set).fold(self.role as u8, |kind, (_, flag)| kind | flag));
        writer.varint(self.flow.0);
        writer.varint(self.number);
        if self.class.0 != 0 {
            writer.byte(self.class.0);
        }
        if let Some((offset, total)) = self.fragment {
            writer.varint(offset as u64);
            writer.varint(total as u64);
        }
        if counted {
            writer.varint(len as u64);
        }
        Some(len)
    }
}
