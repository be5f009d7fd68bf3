//! The hub's side of a recording: sends trains on request, and stamps those that it receives.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use ring::hmac;

use super::packet::{CAR_BYTES, Key, Kind, Packet};
use super::{MAX_CARS, receive};

/// A cookie is good for one or two of these.
const COOKIE_PERIOD: u64 = 60;

pub struct Responder {
    key: Key,
    cookie_key: hmac::Key,
    /// Bits a second that trains may take, for all routers together.
    rate: f64,
    /// When the trains sent so far will have been paid for.
    paid_at: Duration,
}

impl Responder {
    pub fn new(key: Key, rate: f64) -> Self {
        Self {
            key,
            cookie_key: hmac::Key::new(hmac::HMAC_SHA256, &rand::random::<[u8; 32]>()),
            rate,
            paid_at: Duration::ZERO,
        }
    }

    pub fn serve(mut self, socket: &UdpSocket, go_on: impl Fn() -> bool) -> io::Result<()> {
        let start = Instant::now();
        while go_on() {
            let Some((packet, source, stamp)) = receive(socket, &self.key, Duration::from_millis(100))? else {
                continue;
            };
            let Some((answer, copies)) = self.answer(start.elapsed(), packet, source, stamp) else { continue };
            let bytes = self.key.seal(answer);
            for _ in 0..copies {
                let _ = socket.send_to(&bytes, source);
            }
        }
        Ok(())
    }

    /// What to send back, and how many times. Trains go only to an address that has shown that it receives.
    fn answer(&mut self, now: Duration, packet: Packet, source: SocketAddr, stamp: Duration) -> Option<(Packet, u16)> {
        let period = now.as_secs() / COOKIE_PERIOD;
        let cookies = [period, period.wrapping_sub(1)].map(|period| self.cookie(source, period));
        match packet.kind {
            Kind::CarUp => Some((Packet { kind: Kind::Stamp, value: stamp.as_nanos() as u64, ..packet }, 1)),
            Kind::Ask if cookies.contains(&packet.value) && packet.count > 0 => {
                let cars = packet.count.min(MAX_CARS);
                let cost = Duration::from_secs_f64(f64::from(cars) * CAR_BYTES as f64 * 8.0 / self.rate);
                (self.paid_at <= now + Duration::from_secs(1)).then(|| {
                    self.paid_at = self.paid_at.max(now) + cost;
                    (Packet { kind: Kind::CarDown, value: cookies[0], ..packet }, cars)
                })
            }
            Kind::Ask => Some((Packet { kind: Kind::Cookie, value: cookies[0], ..packet }, 1)),
            Kind::Cookie | Kind::CarDown | Kind::Stamp => None,
        }
    }

    fn cookie(&self, source: SocketAddr, period: u64) -> u64 {
        let tag = hmac::sign(&self.cookie_key, format!("{source} {period}").as_bytes());
        tag.as_ref()[..8].iter().fold(0, |cookie, &byte| cookie << 8 | u64::from(byte))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trains_need_the_key_and_a_fresh_cookie_and_keep_to_the_rate() {
        let key = Key::new(b"right");
        let ask = Packet { kind: Kind::Ask, count: 10, train: 3, value: 0 };
        assert_eq!(key.open(&key.seal(ask)), Some(ask));
        assert_eq!(key.open(&Key::new(b"wrong").seal(ask)), None);
        assert_eq!(key.open(&key.seal(ask)[..47]), None);

        let mut responder = Responder::new(key.clone(), 960e3);
        let mut answer = |seconds, packet, source: &str| {
            responder.answer(Duration::from_secs(seconds), packet, source.parse().unwrap(), Duration::ZERO)
        };
        let (cookie, _) = answer(0, ask, "192.0.2.1:9").unwrap();
        assert_eq!((cookie.kind, key.seal(cookie).len()), (Kind::Cookie, key.seal(ask).len()));
        let ask = Packet { value: cookie.value, ..ask };
        assert_eq!(answer(0, ask, "192.0.2.2:9").unwrap().0.kind, Kind::Cookie);
        let cars: u16 = (0..100).filter_map(|_| answer(0, ask, "192.0.2.1:9")).map(|answer| answer.1).sum();
        assert_eq!(cars, 110);
        assert_eq!(answer(120, ask, "192.0.2.1:9").unwrap().0.kind, Kind::Cookie);
    }
}
