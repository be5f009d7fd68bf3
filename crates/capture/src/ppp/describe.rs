//! One line about a frame. Passwords and challenges are left out.

use std::net::Ipv4Addr;

use super::frame::{Control, Frame, LCP, MULTILINK, Status};
use super::sequence::SequenceFormat;
use crate::packet::{be16, unwrap_ip};

const IPCP: u16 = 0x8021;
const PAP: u16 = 0xc023;
const CHAP: u16 = 0xc223;

const CONTROL_CODES: [&str; 15] = [
    "Configure-Request",
    "Configure-Ack",
    "Configure-Nak",
    "Configure-Reject",
    "Terminate-Request",
    "Terminate-Ack",
    "Code-Reject",
    "Protocol-Reject",
    "Echo-Request",
    "Echo-Reply",
    "Discard-Request",
    "Identification",
    "Time-Remaining",
    "Reset-Request",
    "Reset-Ack",
];

pub fn protocol_name(protocol: u16) -> String {
    let name = match protocol {
        0x0021 => "IPv4",
        0x002d => "VJ-compressed",
        0x002f => "VJ-uncompressed",
        MULTILINK => "Multilink",
        0x0057 => "IPv6",
        0x00fd => "compressed",
        0x0207 => "CDP",
        IPCP => "IPCP",
        0x8057 => "IPV6CP",
        0x80fd => "CCP",
        0x8207 => "CDPCP",
        LCP => "LCP",
        PAP => "PAP",
        0xc025 => "LQR",
        CHAP => "CHAP",
        0xc227 => "EAP",
        _ => return format!("{protocol:#06x}"),
    };
    name.to_owned()
}

pub fn describe(frame: &Frame<'_>, format: SequenceFormat) -> String {
    let detail = match frame.packet() {
        None => return describe_damage(frame),
        Some((0x0021 | 0x0057, ip)) => unwrap_ip(ip, 0)
            .map(|ip| format!("{} -> {} {}", ip.source, ip.destination, ip.protocol.keyword_str().unwrap_or_default())),
        Some((MULTILINK, information)) => format.read(information).map(|header| {
            let flags =
                [(header.begins, " begin"), (header.ends, " end")].map(|(set, name)| if set { name } else { "" });
            format!("fragment {}{}", header.sequence, flags.concat())
        }),
        Some((protocol @ (0x8000..0xc000 | LCP | PAP | CHAP), information)) => {
            Control::parse(information).map(|control| describe_control(protocol, &control))
        }
        Some(_) => Some(String::new()),
    };
    detail.unwrap_or_else(|| "malformed".to_owned())
}

fn describe_damage(frame: &Frame<'_>) -> String {
    let is_text = frame.data.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    let problem = match frame.status {
        Status::BadFcs if is_text => "bad FCS (text, such as modem chat)",
        Status::BadFcs => "bad FCS",
        Status::TooShort | Status::Good => "too short",
        Status::TooLong => "too long",
        Status::Aborted => "aborted",
    };
    problem.to_owned()
}

fn describe_control(protocol: u16, control: &Control<'_>) -> String {
    let names: &[&str] = match protocol {
        PAP => &["Authenticate-Request", "Authenticate-Ack", "Authenticate-Nak"],
        CHAP => &["Challenge", "Response", "Success", "Failure"],
        _ => &CONTROL_CODES,
    };
    let mut text = match names.get(usize::from(control.code).wrapping_sub(1)) {
        Some(name) => format!("{name} id {}", control.id),
        None => format!("code {} id {}", control.code, control.id),
    };
    if protocol != PAP && protocol != CHAP {
        text.extend(control.options().map(|(kind, value)| format!(", {}", describe_option(protocol, kind, value))));
    }
    text
}

fn describe_option(protocol: u16, kind: u8, value: &[u8]) -> String {
    let address = value.first_chunk::<4>().map(|&octets| Ipv4Addr::from(octets));
    match (protocol, kind, be16(value), address) {
        (LCP, 1, Some(size), _) => format!("MRU {size}"),
        (LCP, 2, _, Some(map)) => format!("ACCM {:#x}", map.to_bits()),
        (LCP, 3, Some(method), _) => format!("auth {}", protocol_name(method)),
        (LCP, 5, ..) => "magic".to_owned(),
        (LCP, 7, ..) => "PFC".to_owned(),
        (LCP, 8, ..) => "ACFC".to_owned(),
        (LCP, 17, Some(size), _) => format!("MRRU {size}"),
        (LCP, 18, ..) => "short sequence numbers".to_owned(),
        (LCP, 19, ..) => "endpoint".to_owned(),
        (IPCP, 2, ..) => "compression".to_owned(),
        (IPCP, 3, _, Some(address)) => format!("address {address}"),
        (IPCP, 129 | 131, _, Some(address)) => format!("DNS {address}"),
        _ => format!("option {kind}"),
    }
}
