//! Why a flow was turned away: which code an error gets, and how each code is told to a client.

use std::io;

use bond::ResetCode;
pub use bond::refusal::*;
use proxy::negotiate::Denial;
use proxy::packet::Unreachable;

pub fn code_for(error: &io::Error) -> ResetCode {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => REFUSED,
        _ if proxy::socket::is_out_of_descriptors(error) => HUB_LIMIT,
        _ => UNREACHABLE,
    }
}

pub fn denial(code: ResetCode) -> Denial {
    match code {
        REFUSED | ResetCode::RESET => Denial::Refused,
        NOT_ALLOWED => Denial::Guarded,
        NO_SUCH_NAME => Denial::NoSuchName,
        HUB_LIMIT | ResetCode::TOO_MANY_FLOWS => Denial::Limit,
        BLOCKED => Denial::Blocked,
        ResetCode::SESSION_LOST => Denial::NoHub,
        _ => Denial::Unreachable,
    }
}

/// The ICMP error for a datagram flow that ended with `code`; none if its next datagram may simply try again.
pub fn icmp(code: ResetCode) -> Option<Unreachable> {
    match code {
        ResetCode::RESET | ResetCode::SESSION_LOST => None,
        REFUSED => Some(Unreachable::Port),
        NOT_ALLOWED | PING_DENIED | BLOCKED => Some(Unreachable::Prohibited),
        _ => Some(Unreachable::Host),
    }
}
