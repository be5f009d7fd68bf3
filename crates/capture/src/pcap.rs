//! Streaming the blocks of a pcap or pcapng file.

use pcap_parser::nom::{self, Needed};
use pcap_parser::traits::PcapNGPacketBlock;
use pcap_parser::{Block, InterfaceDescriptionBlock, PcapError, PcapHeader};

use crate::input::{Kind, Stream, describe_failure, read_some};
use crate::text::counted;
use crate::{Error, Result, Time};

const READ_BYTES: usize = 128 * 1024;
/// A block that claims to be longer is damage.
const MAX_BLOCK_BYTES: usize = 16 * 1024 * 1024;
const MAX_INTERFACES: usize = 65_536;
const PACKET_FLAGS_OPTION: u16 = 2;

pub struct Packet<'a> {
    pub time: Time,
    pub link_type: u16,
    /// As much as was captured.
    pub data: &'a [u8],
    /// The length on the wire.
    pub length: u32,
    pub outbound: Option<bool>,
}

pub enum Item<'a> {
    /// The file header, or the header of a pcapng section.
    Section,
    Interface,
    Packet(Packet<'a>),
}

/// Calls `visit` with each item and its bytes in the file. Returns a warning if the file does not end cleanly.
pub fn read(mut stream: Stream, mut visit: impl FnMut(Item<'_>, &[u8]) -> Result<()>) -> Result<Option<String>> {
    let mut format = match stream.kind {
        Kind::Pcap => Format::Pcap(None),
        Kind::PcapNg => Format::PcapNg(Section::default()),
        Kind::PppdRecord | Kind::Other => return Err(stream.wrong_kind("pcap and pcapng captures")),
    };
    let mut buffer = vec![0; READ_BYTES];
    let (mut start, mut end) = (0, 0);
    let (mut header_read, mut packets) = (false, 0);
    let problem = loop {
        let unread = &buffer[start..end];
        match format.parse(unread) {
            Ok((length, item)) => {
                header_read = true;
                packets += u64::from(matches!(item, Some(Item::Packet(_))));
                if let Some(item) = item {
                    visit(item, &unread[..length])?;
                }
                start += length;
            }
            Err(Stop::Incomplete) if unread.len() < MAX_BLOCK_BYTES => {
                buffer.copy_within(start..end, 0);
                (start, end) = (0, end - start);
                if end == buffer.len() {
                    buffer.resize(2 * end, 0);
                }
                match read_some(&mut stream.reader, &mut buffer[end..]) {
                    Ok(0) if end == 0 => return Ok(None),
                    Ok(0) => break "is cut short".to_owned(),
                    Ok(count) => end += count,
                    Err(error) => break describe_failure(&error),
                }
            }
            Err(_) => break "is damaged".to_owned(),
        }
    };
    if !header_read {
        return Err(Error::Unusable { name: stream.name, problem: format!("{problem} inside its file header") });
    }
    Ok(Some(format!("{} {problem} after {}; the results cover those", stream.name, counted(packets, "packet"))))
}

/// Like [`read`], for callers that want only the packets.
pub fn read_packets(stream: Stream, mut visit: impl FnMut(Packet<'_>) -> Result<()>) -> Result<Option<String>> {
    read(stream, |item, _| if let Item::Packet(packet) = item { visit(packet) } else { Ok(()) })
}

enum Stop {
    Incomplete,
    Damaged,
}

impl From<nom::Err<PcapError<&[u8]>>> for Stop {
    fn from(error: nom::Err<PcapError<&[u8]>>) -> Self {
        match error {
            nom::Err::Incomplete(Needed::Size(missing)) if missing.get() > MAX_BLOCK_BYTES => Self::Damaged,
            nom::Err::Incomplete(_) => Self::Incomplete,
            nom::Err::Error(_) | nom::Err::Failure(_) => Self::Damaged,
        }
    }
}

enum Format {
    Pcap(Option<PcapHeader>),
    PcapNg(Section),
}

impl Format {
    /// The length of the first block in `bytes`, and what it holds if that is of interest.
    fn parse<'a>(&mut self, bytes: &'a [u8]) -> std::result::Result<(usize, Option<Item<'a>>), Stop> {
        let (rest, item) = match self {
            Self::Pcap(header @ None) => {
                let (rest, parsed) = pcap_parser::parse_pcap_header(bytes)?;
                *header = Some(parsed);
                (rest, Some(Item::Section))
            }
            Self::Pcap(Some(header)) => {
                let (rest, record) = if header.is_modified_format() {
                    pcap_parser::parse_pcap_frame_modified(bytes)
                } else if header.is_bigendian() {
                    pcap_parser::parse_pcap_frame_be(bytes)
                } else {
                    pcap_parser::parse_pcap_frame(bytes)
                }?;
                let tick = if header.is_nanosecond_precision() { 1 } else { 1000 };
                let packet = Packet {
                    time: Time::from_nanos(
                        i128::from(record.ts_sec) * 1_000_000_000 + i128::from(record.ts_usec) * tick,
                    ),
                    // The upper bits describe the frame check sequence.
                    link_type: header.network.0 as u16,
                    data: record.data,
                    length: record.origlen.max(record.caplen),
                    outbound: None,
                };
                (rest, Some(Item::Packet(packet)))
            }
            Self::PcapNg(section) => {
                let parse = if section.big_endian { pcap_parser::parse_block_be } else { pcap_parser::parse_block_le };
                let (rest, block) = parse(bytes)?;
                (rest, section.interpret(block)?)
            }
        };
        Ok((bytes.len() - rest.len(), item))
    }
}

#[derive(Default)]
struct Section {
    big_endian: bool,
    interfaces: Vec<Interface>,
    /// Simple packet blocks carry no time, and take that of the packet before.
    latest: Time,
}

struct Interface {
    link_type: u16,
    ticks_per_second: i128,
    offset_seconds: i64,
}

impl Section {
    fn interpret<'a>(&mut self, block: Block<'a>) -> std::result::Result<Option<Item<'a>>, Stop> {
        let (interface, data, length, outbound) = match block {
            Block::SectionHeader(header) => {
                *self = Self { big_endian: header.big_endian(), ..Self::default() };
                return Ok(Some(Item::Section));
            }
            Block::InterfaceDescription(_) if self.interfaces.len() == MAX_INTERFACES => return Err(Stop::Damaged),
            Block::InterfaceDescription(description) => {
                self.interfaces.push(Interface::new(&description, self.big_endian).ok_or(Stop::Damaged)?);
                return Ok(Some(Item::Interface));
            }
            Block::EnhancedPacket(packet) => {
                let interface = self.interfaces.get(packet.if_id as usize).ok_or(Stop::Damaged)?;
                self.latest = interface.time(u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low));
                let flags = packet.options.iter().find(|option| option.code.0 == PACKET_FLAGS_OPTION);
                let low_byte = flags.and_then(|flags| flags.value().get(if self.big_endian { 3 } else { 0 }));
                let outbound = low_byte.map(|byte| byte & 3).filter(|bits| matches!(bits, 1 | 2)).map(|bits| bits == 2);
                (interface, &packet.data[..packet.packet_data().len()], packet.origlen, outbound)
            }
            Block::SimplePacket(packet) => {
                let captured = packet.data.len().min(packet.origlen as usize);
                (self.interfaces.first().ok_or(Stop::Damaged)?, &packet.data[..captured], packet.origlen, None)
            }
            _ => return Ok(None),
        };
        let length = length.max(data.len() as u32);
        Ok(Some(Item::Packet(Packet { time: self.latest, link_type: interface.link_type, data, length, outbound })))
    }
}

impl Interface {
    fn new(description: &InterfaceDescriptionBlock<'_>, big_endian: bool) -> Option<Self> {
        let base: i128 = if description.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        // The parser reads this option as little-endian in either kind of section.
        let offset = description.if_tsoffset;
        Some(Self {
            link_type: description.linktype.0 as u16,
            ticks_per_second: base.checked_pow(u32::from(description.if_tsresol & 0x7f))?,
            offset_seconds: if big_endian { offset.swap_bytes() } else { offset },
        })
    }

    fn time(&self, ticks: u64) -> Time {
        let nanos = i128::from(ticks) * 1_000_000_000 / self.ticks_per_second;
        Time::from_nanos(nanos + i128::from(self.offset_seconds) * 1_000_000_000)
    }
}
