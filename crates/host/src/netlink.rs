//! Blocking netlink requests, for any netlink family.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    DefaultNla, Emitable, ErrorBuffer, NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NlasIterator,
};
pub use netlink_packet_core::{NLM_F_CREATE as CREATE, NLM_F_REPLACE as REPLACE};
use netlink_sys::{Socket, SocketAddr};

use crate::{Context, Error};

/// How often a dump is begun again because the table changed while it was read.
const DUMP_ATTEMPTS: usize = 5;

pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

struct Answer {
    payloads: Vec<Vec<u8>>,
    interrupted: bool,
}

impl Netlink {
    /// Opens a socket of a family such as `libc::NETLINK_GENERIC`, in the calling thread's network namespace.
    pub fn open(family: libc::c_int) -> io::Result<Self> {
        let mut socket = Socket::new(family as isize)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self { socket, sequence: 0 })
    }

    pub fn route() -> io::Result<Self> {
        Self::open(libc::NETLINK_ROUTE)
    }

    /// [`Self::route`], with its failure worded for the user.
    pub fn open_route() -> crate::Result<Self> {
        Self::route().cannot("open a netlink socket")
    }

    /// Sends one request, waits for its acknowledgement, and returns the payloads of any replies.
    pub fn request(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, flags | NLM_F_ACK, payload).map(|answer| answer.payloads)
    }

    pub(crate) fn change(&mut self, kind: u16, flags: u16, message: &impl Emitable) -> io::Result<()> {
        self.request(kind, flags, &emit(message)).map(drop)
    }

    /// Returns the payload of every object in a kernel table.
    pub fn dump(&mut self, kind: u16, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        for _ in 0..DUMP_ATTEMPTS {
            let answer = self.exchange(kind, NLM_F_DUMP, payload)?;
            if !answer.interrupted {
                return Ok(answer.payloads);
            }
        }
        Err(io::Error::new(io::ErrorKind::Interrupted, "the table kept changing while it was read"))
    }

    /// The message type of a generic netlink family, or `None` if this kernel lacks the family.
    pub fn generic_family(&mut self, name: &str) -> io::Result<Option<u16>> {
        let request = Payload::generic(libc::CTRL_CMD_GETFAMILY as u8).text(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
        match self.request(libc::GENL_ID_CTRL as u16, 0, &request.0) {
            Ok(replies) => Ok(replies.first().and_then(|reply| {
                Attributes::after(Payload::GENERIC_HEADER, reply).u16(libc::CTRL_ATTR_FAMILY_ID as u16)
            })),
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn exchange(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<Answer> {
        self.sequence = self.sequence.wrapping_add(1);
        self.socket.send(&self.message(kind, flags, payload), 0)?;
        self.answer()
    }

    /// Sends one change to nftables, which takes them only as transactions.
    pub(crate) fn transact(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let bracket = |kind| self.message(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
        let change = self.message(kind, flags | NLM_F_ACK, payload);
        self.socket
            .send(&[bracket(libc::NFNL_MSG_BATCH_BEGIN), change, bracket(libc::NFNL_MSG_BATCH_END)].concat(), 0)?;
        self.answer().map(drop)
    }

    /// The socket itself, for messages that come unasked.
    pub(crate) fn into_socket(self) -> Socket {
        self.socket
    }

    fn message(&self, kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
        let mut header = NetlinkHeader::default();
        header.length = (header.buffer_len() + payload.len()) as u32;
        header.message_type = kind;
        header.flags = flags | NLM_F_REQUEST;
        header.sequence_number = self.sequence;
        [&emit(&header), payload].concat()
    }

    fn answer(&mut self) -> io::Result<Answer> {
        let mut answer = Answer { payloads: Vec::new(), interrupted: false };
        loop {
            let datagram = match self.socket.recv_from_full() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                other => other?.0,
            };
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
                if message.sequence_number() != self.sequence {
                    continue;
                }
                answer.interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                if !matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    answer.payloads.push(message.payload().to_vec());
                    continue;
                }
                return match ErrorBuffer::new_checked(message.payload()).ok().and_then(|status| status.code()) {
                    Some(code) => Err(io::Error::from_raw_os_error(code.get().saturating_abs())),
                    None => Ok(answer),
                };
            }
        }
    }
}

pub(crate) fn emit(message: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

/// A request's fixed header and attributes, for the families that have no typed messages.
#[derive(Default)]
pub struct Payload(pub Vec<u8>);

impl Payload {
    pub const GENERIC_HEADER: usize = 4;

    /// Starts a request to version 1 of a generic netlink family.
    pub fn generic(command: u8) -> Self {
        Self(vec![command, 1, 0, 0])
    }

    pub fn with(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        self.0.extend(emit(&DefaultNla::new(kind, value.as_ref().to_vec())));
        self
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.with(kind, format!("{value}\0"))
    }

    pub fn address(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with(kind, address.octets()),
            IpAddr::V6(address) => self.with(kind, address.octets()),
        }
    }

    pub fn nest(self, kind: u16, inner: Payload) -> Self {
        self.with(kind | NLA_F_NESTED, inner.0)
    }
}

/// The attributes of a reply. Reading only the wanted ones keeps a newer kernel's additions from doing harm.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn after(header_length: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(header_length..).unwrap_or_default())
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found = NlasIterator::new(self.0).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
        let length = usize::from(found.length());
        found.into_inner().get(4..length)
    }

    /// The contents of each attribute of a list.
    pub fn items(self) -> impl Iterator<Item = Self> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|item| {
            let length = usize::from(item.length());
            Self(item.into_inner().get(4..length).unwrap_or_default())
        })
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    pub fn u16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_ne_bytes)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        self.array::<4>(kind).map(IpAddr::from).or_else(|| self.array::<16>(kind).map(IpAddr::from))
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::ffi::CStr::from_bytes_until_nul(self.bytes(kind)?).ok()?.to_str().ok()
    }
}

/// Fails unless this process may configure its network namespace.
pub fn check_privilege() -> crate::Result<()> {
    // The kernel checks privilege before it looks at a request, and this one names no interface.
    let request = [0; size_of::<libc::ifinfomsg>()];
    match Netlink::open_route()?.request(libc::RTM_SETLINK, 0, &request) {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Err(Error::Privilege),
        _ => Ok(()),
    }
}
