//! TCP options, and the MPTCP ones among them.

use std::net::IpAddr;

use super::Signal;

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const WINDOW_SCALE: u8 = 3;
const SACK: u8 = 5;
const TIMESTAMPS: u8 = 8;
const MPTCP: u8 = 30;

#[derive(Default)]
pub struct Options {
    pub window_scale: Option<u8>,
    /// The right edge of the first block, which is the newest data to have arrived.
    pub selective_ack: Option<u32>,
    pub timestamps: Option<Timestamps>,
    /// Whether there is any MPTCP option, even a malformed one.
    pub multipath: bool,
    pub capable: Option<Capable>,
    pub join: Option<Join>,
    pub data_ack: Option<DataNumber>,
    pub mapping: Option<Mapping>,
    pub signals: Vec<Signal>,
    pub malformed: u8,
    /// Whether the snapshot length cut options off.
    pub cut: bool,
}

#[derive(Clone, Copy)]
pub struct Timestamps {
    pub value: u32,
    pub echo: u32,
}

#[derive(Clone, Copy)]
pub struct Capable {
    pub version: u8,
    pub checksums: bool,
    pub sender_key: Option<u64>,
    pub receiver_key: Option<u64>,
    /// Version 1 maps the first data with this instead of a DSS option.
    pub data_length: Option<u16>,
}

#[derive(Clone, Copy)]
pub enum Join {
    Syn { token: u32, address_id: u8, backup: bool },
    SynAck { backup: bool },
    Ack,
}

/// A data sequence number, or its low half.
#[derive(Clone, Copy)]
pub enum DataNumber {
    Short(u32),
    Long(u64),
}

#[derive(Clone, Copy)]
pub struct Mapping {
    pub data_sequence: DataNumber,
    pub subflow_sequence: u32,
    /// Counts DATA_FIN as one byte. Zero is the infinite mapping, which announces fallback.
    pub length: u16,
    pub data_fin: bool,
}

impl Options {
    /// `bytes` is what was captured of `length` bytes of options.
    pub fn parse(bytes: &[u8], length: usize) -> Self {
        let mut options = Self { cut: bytes.len() < length, ..Self::default() };
        let mut at = 0;
        while let Some(&kind) = bytes.get(at).filter(|&&kind| kind != END) {
            if kind == NO_OPERATION {
                at += 1;
                continue;
            }
            options.multipath |= kind == MPTCP;
            let end = at + bytes.get(at + 1).map_or(2, |&size| usize::from(size));
            if end < at + 2 || end > length {
                // Without a length there is no finding the next option.
                options.malformed += 1;
                break;
            }
            let Some(body) = bytes.get(at + 2..end) else { break };
            if options.read(kind, Fields(body)).is_none() {
                options.malformed += 1;
            }
            at = end;
        }
        options
    }

    pub fn has_dss(&self) -> bool {
        self.data_ack.is_some() || self.mapping.is_some()
    }

    /// Whether the sender can be seen to have put no MPTCP option in the segment.
    pub fn is_plain(&self) -> bool {
        !self.multipath && !self.cut && self.malformed == 0
    }

    fn read(&mut self, kind: u8, mut body: Fields<'_>) -> Option<()> {
        match (kind, body.0.len()) {
            (WINDOW_SCALE, 1) => self.window_scale = Some(body.u8()?.min(14)),
            (SACK, 8 | 16 | 24 | 32) => self.selective_ack = Some(body.u64()? as u32),
            (TIMESTAMPS, 8) => self.timestamps = Some(Timestamps { value: body.u32()?, echo: body.u32()? }),
            (WINDOW_SCALE | SACK | TIMESTAMPS, _) => return None,
            (MPTCP, _) => self.read_multipath(body)?,
            _ => {}
        }
        Some(())
    }

    fn read_multipath(&mut self, mut body: Fields<'_>) -> Option<()> {
        // As the RFCs count it, with the kind and length bytes.
        let length = body.0.len() + 2;
        let first = body.u8()?;
        let (subtype, low_bits, last_bit) = (first >> 4, first & 0xf, first & 1 == 1);
        match (subtype, length) {
            (0, 4 | 22 | 24) if low_bits == 0 => return None,
            (0, 4 | 12 | 20 | 22 | 24) => {
                self.capable = Some(Capable {
                    version: low_bits,
                    checksums: body.u8()? & 0x80 != 0,
                    sender_key: body.u64(),
                    receiver_key: body.u64(),
                    data_length: body.u16(),
                });
            }
            (1, 12) => self.join = Some(Join::Syn { address_id: body.u8()?, token: body.u32()?, backup: last_bit }),
            (1, 16) => self.join = Some(Join::SynAck { backup: last_bit }),
            (1, 24) => self.join = Some(Join::Ack),
            (2, _) => self.read_dss(body)?,
            (3, 8 | 10 | 16 | 18 | 20 | 22 | 28 | 30) => {
                let address_id = body.u8()?;
                let address = if length < 20 { IpAddr::from(body.take::<4>()?) } else { body.take::<16>()?.into() };
                let port = if length % 4 == 2 { body.u16() } else { None };
                // Version 0 has the IP version, 4 or 6, where version 1 has its echo bit.
                self.signals.push(Signal::AddAddress { address_id, address, port, echo: last_bit });
            }
            (4, 4..) => self.signals.push(Signal::RemoveAddress { address_ids: body.0.to_vec() }),
            (5, 3 | 4) => self.signals.push(Signal::Priority { backup: last_bit }),
            (6, 12) => self.signals.push(Signal::Fail {}),
            (7, 12) => self.signals.push(Signal::FastClose {}),
            (8, 4) => self.signals.push(Signal::Reset { reason: body.u8()?, transient: last_bit }),
            // Reserved for experiments.
            (15, _) => {}
            _ => return None,
        }
        Some(())
    }

    fn read_dss(&mut self, mut body: Fields<'_>) -> Option<()> {
        let flags = body.u8()?;
        let [has_ack, long_ack, has_mapping, long_mapping, data_fin] = [1, 2, 4, 8, 16].map(|bit| flags & bit != 0);
        let data_ack = if has_ack { Some(body.data_number(long_ack)?) } else { None };
        let mut mapping = None;
        if has_mapping {
            let data_sequence = body.data_number(long_mapping)?;
            mapping = Some(Mapping { data_sequence, subflow_sequence: body.u32()?, length: body.u16()?, data_fin });
            let _checksum = body.u16();
        }
        body.0.is_empty().then(|| (self.data_ack, self.mapping) = (data_ack, mapping))
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn u8(&mut self) -> Option<u8> {
        self.take().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Option<u16> {
        self.take().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }

    fn data_number(&mut self, long: bool) -> Option<DataNumber> {
        if long { self.u64().map(DataNumber::Long) } else { self.u32().map(DataNumber::Short) }
    }
}
