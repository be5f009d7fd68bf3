//! The recorder's datagrams. Each is signed with a key that only a hub and its routers have.

use ring::hmac;

use crate::payload::payload;

const VERSION: u8 = 1;
const FIELDS: usize = 16;
/// The length of every datagram but a car, so that no answer to a stranger's replay is larger than the replay.
const SHORT: usize = FIELDS + 32;
pub const CAR_BYTES: usize = 1200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Asks for a train of `count` cars; `value` is the cookie.
    Ask,
    /// Answers an ask whose cookie is missing or old; `value` is the new one.
    Cookie,
    CarDown,
    CarUp,
    /// Answers a car that went up; `value` is when it arrived, in nanoseconds.
    Stamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packet {
    pub kind: Kind,
    pub count: u16,
    pub train: u32,
    pub value: u64,
}

#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    /// Derives the key, so that the secret itself signs nothing here.
    pub fn new(secret: &[u8]) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"hawser lab record");
        Self(hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()))
    }

    pub fn seal(&self, packet: Packet) -> Vec<u8> {
        let head = [VERSION, packet.kind as u8];
        let mut bytes =
            [&head[..], &packet.count.to_be_bytes(), &packet.train.to_be_bytes(), &packet.value.to_be_bytes()].concat();
        bytes.extend_from_slice(hmac::sign(&self.0, &bytes).as_ref());
        if matches!(packet.kind, Kind::CarDown | Kind::CarUp) {
            // Noise, because some modems compress.
            bytes.extend_from_slice(payload(packet.train, 0, (CAR_BYTES - SHORT) as u64));
        }
        bytes
    }

    pub fn open(&self, bytes: &[u8]) -> Option<Packet> {
        let (fields, tag) = bytes.get(..SHORT)?.split_first_chunk::<FIELDS>()?;
        hmac::verify(&self.0, fields, tag).ok()?;
        let [VERSION, kind, c0, c1, t0, t1, t2, t3, value @ ..] = *fields else { return None };
        let kind = *[Kind::Ask, Kind::Cookie, Kind::CarDown, Kind::CarUp, Kind::Stamp].get(usize::from(kind))?;
        let (count, train) = (u16::from_be_bytes([c0, c1]), u32::from_be_bytes([t0, t1, t2, t3]));
        Some(Packet { kind, count, train, value: u64::from_be_bytes(value) })
    }
}
