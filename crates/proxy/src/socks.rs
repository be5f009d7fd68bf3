//! SOCKS5 messages (RFC 1928).

use std::net::{IpAddr, SocketAddr};

use model::Destination;

pub(crate) const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const NO_METHOD: u8 = 0xff;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Granted = 0,
    Failed = 1,
    NotAllowed = 2,
    NetworkUnreachable = 3,
    HostUnreachable = 4,
    Refused = 5,
    UnknownCommand = 7,
    UnknownAddressType = 8,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unparsed {
    Incomplete,
    Invalid(Status),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Command {
    Connect(Destination),
    Associate,
}

/// Reads the client's offer of methods; returns whether one will do, and what follows the offer.
pub(crate) fn parse_offer(bytes: &[u8]) -> Option<(bool, &[u8])> {
    let [_, count, rest @ ..] = bytes else { return None };
    let (methods, rest) = rest.split_at_checked(usize::from(*count))?;
    Some((methods.contains(&NO_AUTHENTICATION), rest))
}

pub(crate) fn choice(acceptable: bool) -> Vec<u8> {
    vec![VERSION, if acceptable { NO_AUTHENTICATION } else { NO_METHOD }]
}

pub(crate) fn parse_request(bytes: &[u8]) -> Result<(Command, &[u8]), Unparsed> {
    let [version, command, _, rest @ ..] = bytes else { return Err(Unparsed::Incomplete) };
    if *version != VERSION {
        return Err(Unparsed::Invalid(Status::Failed));
    }
    let (destination, rest) = parse_address(rest)?;
    match command {
        1 => Ok((Command::Connect(destination), rest)),
        3 => Ok((Command::Associate, rest)),
        _ => Err(Unparsed::Invalid(Status::UnknownCommand)),
    }
}

pub(crate) fn reply(status: Status, bound: SocketAddr) -> Vec<u8> {
    let mut out = vec![VERSION, status as u8, 0];
    write_address(&bound.into(), &mut out);
    out
}

fn parse_address(bytes: &[u8]) -> Result<(Destination, &[u8]), Unparsed> {
    let (kind, length, rest) = match bytes {
        [IPV4, rest @ ..] => (IPV4, 4, rest),
        [IPV6, rest @ ..] => (IPV6, 16, rest),
        [NAME, length, rest @ ..] => (NAME, usize::from(*length), rest),
        [] | [NAME] => return Err(Unparsed::Incomplete),
        _ => return Err(Unparsed::Invalid(Status::UnknownAddressType)),
    };
    let (host, rest) = rest.split_at_checked(length).ok_or(Unparsed::Incomplete)?;
    let (port, rest) = rest.split_first_chunk().ok_or(Unparsed::Incomplete)?;
    let port = u16::from_be_bytes(*port);
    let destination = match kind {
        IPV4 => <[u8; 4]>::try_from(host).ok().map(|ip| SocketAddr::from((ip, port)).into()),
        IPV6 => <[u8; 16]>::try_from(host).ok().map(|ip| SocketAddr::from((ip, port)).into()),
        _ => Destination::from_host(host, port),
    };
    Ok((destination.ok_or(Unparsed::Invalid(Status::Failed))?, rest))
}

fn write_address(address: &Destination, out: &mut Vec<u8>) {
    match address {
        Destination::Address(address) => match address.ip() {
            IpAddr::V4(ip) => out.extend([IPV4].into_iter().chain(ip.octets())),
            IpAddr::V6(ip) => out.extend([IPV6].into_iter().chain(ip.octets())),
        },
        Destination::Name(name, _) => out.extend([NAME, name.len() as u8].into_iter().chain(name.bytes())),
    }
    out.extend(address.port().to_be_bytes());
}

/// Splits a datagram from a client into its destination and payload. Fragments are not supported.
pub fn parse_datagram(bytes: &[u8]) -> Option<(Destination, &[u8])> {
    let [_, _, 0, rest @ ..] = bytes else { return None };
    parse_address(rest).ok()
}

/// What goes before the payload of a datagram from `remote` to a client.
pub fn datagram_header(remote: &Destination) -> Vec<u8> {
    let mut out = vec![0; 3];
    write_address(remote, &mut out);
    out
}
