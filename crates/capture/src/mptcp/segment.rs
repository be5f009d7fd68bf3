//! Decoding a packet's TCP header, however little of the rest was captured.

use std::net::SocketAddr;

use etherparse::IpNumber;

use super::options::Options;
use crate::packet::{Carried, split_ppp, unwrap_ip, unwrap_link};
use crate::pcap::{self, Packet};
use crate::{Input, Time};

const FIXED_HEADER_BYTES: usize = 20;
/// Beyond anything that segmentation offload makes.
const MAX_PAYLOAD_BYTES: usize = 1 << 24;

/// Calls `visit` with every TCP segment, multipath or not. Returns a warning if the file does not end cleanly.
pub fn read_segments(input: &Input, mut visit: impl FnMut(&Segment)) -> crate::Result<Option<String>> {
    pcap::read_packets(input.open()?, |packet| {
        Segment::decode(&packet).iter().for_each(&mut visit);
        Ok(())
    })
}

pub struct Segment {
    pub time: Time,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub sequence: u32,
    pub ack: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
    pub window: u16,
    pub(super) options: Options,
    pub payload_bytes: u32,
    pub frame_bytes: u32,
}

/// Why a packet yields no segment.
pub enum Skipped {
    NotTcp,
    UnknownLinkType,
    Fragment,
    BadHeader,
}

impl Segment {
    pub(super) fn decode(packet: &Packet<'_>) -> Result<Self, Skipped> {
        let ip = match unwrap_link(packet) {
            Carried::Ip(ip) => ip,
            Carried::Ppp { frame, .. } => match split_ppp(frame) {
                Some((0x21 | 0x57, ip)) => ip,
                _ => return Err(Skipped::NotTcp),
            },
            Carried::Other => return Err(Skipped::NotTcp),
            Carried::UnknownLinkType => return Err(Skipped::UnknownLinkType),
        };
        let ip = unwrap_ip(ip, packet.length as usize - packet.data.len()).ok_or(Skipped::BadHeader)?;
        if ip.protocol != IpNumber::TCP {
            return Err(Skipped::NotTcp);
        }
        if ip.fragmented {
            return Err(Skipped::Fragment);
        }
        let (fixed, rest) = ip.data.split_first_chunk::<FIXED_HEADER_BYTES>().ok_or(Skipped::BadHeader)?;
        let half_word = |at: usize| u16::from_be_bytes([fixed[at], fixed[at + 1]]);
        let word = |at: usize| u32::from(half_word(at)) << 16 | u32::from(half_word(at + 2));
        let header_bytes = usize::from(fixed[12] >> 4) * 4;
        let option_bytes = header_bytes.checked_sub(FIXED_HEADER_BYTES).ok_or(Skipped::BadHeader)?;
        let payload_bytes = ip.length.checked_sub(header_bytes).filter(|&bytes| bytes <= MAX_PAYLOAD_BYTES);
        let [fin, syn, rst, has_ack] = [1, 2, 4, 16].map(|bit| fixed[13] & bit != 0);
        Ok(Self {
            time: packet.time,
            source: SocketAddr::new(ip.source, half_word(0)),
            destination: SocketAddr::new(ip.destination, half_word(2)),
            sequence: word(4),
            ack: has_ack.then(|| word(8)),
            syn,
            fin,
            rst,
            window: half_word(14),
            options: Options::parse(rest.get(..option_bytes).unwrap_or(rest), option_bytes),
            payload_bytes: payload_bytes.ok_or(Skipped::BadHeader)? as u32,
            frame_bytes: packet.length,
        })
    }

    /// Whether this is the first segment of a handshake.
    pub fn opens(&self) -> bool {
        self.syn && self.ack.is_none()
    }
}
