//! Where a packet from a tunnel may lead, which holds even while another program has flushed the firewall.

use std::net::Ipv6Addr;

const IPV6_HEADER: usize = 40;
const FRAGMENT_HEADER: usize = 8;
const TCP: u8 = 6;
const UDP: u8 = 17;
const FRAGMENT: u8 = 44;

/// Admits TCP and UDP for one address and, if given, one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub address: Ipv6Addr,
    pub port: Option<u16>,
}

impl Filter {
    pub(super) fn admits(&self, packet: &[u8]) -> bool {
        let Some((header, body)) = packet.split_first_chunk::<IPV6_HEADER>() else { return false };
        let (protocol, body, has_ports) = match (header[6], body.split_first_chunk::<FRAGMENT_HEADER>()) {
            // A later fragment is of no use without the first.
            (FRAGMENT, Some((&[protocol, _, high, low, ..], body))) => (protocol, body, high == 0 && low >> 3 == 0),
            (protocol, _) => (protocol, body, true),
        };
        let is_for = |port: u16| body.get(2..4) == Some(&port.to_be_bytes());
        header[24..] == self.address.octets()
            && matches!(protocol, TCP | UDP)
            && (!has_ports || self.port.is_none_or(is_for))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_one_service_is_admitted_whole_or_in_fragments() {
        let filter = Filter { address: Ipv6Addr::LOCALHOST, port: Some(80) };
        let admits = |to: Ipv6Addr, protocol, body: &[u8]| {
            filter.admits(&[&[0x60, 0, 0, 0, 0, 0, protocol, 64][..], &[0; 16], &to.octets(), body].concat())
        };
        let cases: [(u8, &[u8], bool); 8] = [
            (TCP, &[0, 1, 0, 80], true),
            (UDP, &[0, 80, 0, 22], false),
            (UDP, &[0, 1, 0], false),
            (58, &[0, 1, 0, 80], false),
            (FRAGMENT, &[UDP, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 80], true),
            (FRAGMENT, &[UDP, 0, 0, 1, 0, 0, 0, 0, 0, 1, 0, 22], false),
            (FRAGMENT, &[UDP, 0, 0, 8, 0, 0, 0, 0, 9, 9, 9, 9], true),
            (FRAGMENT, &[UDP], false),
        ];
        for (protocol, body, admitted) in cases {
            assert_eq!(admits(filter.address, protocol, body), admitted, "{protocol} {body:?}");
            assert!(!admits(Ipv6Addr::UNSPECIFIED, protocol, body));
        }
    }
}
