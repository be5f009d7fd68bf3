//! The router's side of a recording: sends trains or asks for them, and turns their arrivals into rates.

use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use channel::UDP_HEADERS;

use super::packet::{CAR_BYTES, Key, Kind, Packet};
use super::{MAX_CARS, receive};

const MAX_TRAINS: f64 = 5e6;
/// Trains are as long as the rate allows at this spacing.
const USUAL_PERIOD: f64 = 0.2;

#[derive(Clone, Copy)]
pub struct Probe {
    pub upward: bool,
    /// The most bits a second that the trains take.
    pub rate: f64,
    pub duration: Duration,
}

/// Returns the time between trains, and the bits a second that each found.
pub fn measure(
    socket: &UdpSocket,
    target: SocketAddr,
    key: &Key,
    probe: Probe,
    go_on: impl Fn() -> bool,
) -> Result<(Duration, Vec<f64>)> {
    let car_bits = (CAR_BYTES + if target.is_ipv4() { UDP_HEADERS } else { UDP_HEADERS + 20 }) as f64 * 8.0;
    let count = ((probe.rate * USUAL_PERIOD / car_bits) as u16).clamp(5, MAX_CARS);
    let period = Duration::from_secs_f64(f64::from(count) * car_bits / probe.rate);
    ensure!(
        probe.duration.div_duration_f64(period) <= MAX_TRAINS,
        "that would be over {MAX_TRAINS} trains; record for less time"
    );
    let (mut cookie, round_trip) = greet(socket, target, key, &go_on)?;
    let (start, mut trains) = (Instant::now(), Vec::<Train>::new());
    let end = probe.duration + 2 * round_trip + period + Duration::from_secs(1);
    while go_on() && start.elapsed() < end {
        let due = Some(period * trains.len() as u32).filter(|&due| due < probe.duration).unwrap_or(end);
        if start.elapsed() >= due && due < end {
            let (kind, copies) = if probe.upward { (Kind::CarUp, count) } else { (Kind::Ask, 1) };
            let bytes = key.seal(Packet { kind, count, train: trains.len() as u32, value: cookie });
            for _ in 0..copies {
                // A link with no route just now is recorded as carrying nothing.
                let _ = socket.send_to(&bytes, target);
            }
            trains.push(Train::default());
        }
        let wait = due.saturating_sub(start.elapsed()).min(Duration::from_millis(100));
        let Some((packet, _, stamp)) = receive(socket, key, wait)? else { continue };
        match (packet.kind, trains.get_mut(packet.train as usize)) {
            (Kind::Cookie, _) => cookie = packet.value,
            (Kind::CarDown, Some(train)) => {
                cookie = packet.value;
                train.add(stamp);
            }
            (Kind::Stamp, Some(train)) => train.add(Duration::from_nanos(packet.value)),
            _ => {}
        }
    }
    if !go_on() {
        // The last trains were still on their way, and are no outage.
        trains.truncate(trains.iter().rposition(|train| train.cars > 0).unwrap_or(0));
    }
    Ok((period, capacities(&trains, car_bits)))
}

/// Returns a cookie, and how long it took to get.
fn greet(socket: &UdpSocket, target: SocketAddr, key: &Key, go_on: impl Fn() -> bool) -> Result<(u64, Duration)> {
    let start = Instant::now();
    while go_on() && start.elapsed() < Duration::from_secs(10) {
        let ask = key.seal(Packet { kind: Kind::Ask, count: 0, train: 0, value: 0 });
        socket.send_to(&ask, target).with_context(|| format!("cannot send to {target}"))?;
        if let Some((Packet { kind: Kind::Cookie, value, .. }, ..)) = receive(socket, key, Duration::from_secs(1))? {
            return Ok((value, start.elapsed()));
        }
    }
    bail!("no answer from {target}; run `hawser lab record` on the hub too, and open that UDP port")
}

#[derive(Clone, Copy, Default)]
struct Train {
    cars: u32,
    first: Duration,
    last: Duration,
}

impl Train {
    fn add(&mut self, arrival: Duration) {
        self.first = if self.cars == 0 { arrival } else { self.first.min(arrival) };
        self.last = self.last.max(arrival);
        self.cars += 1;
    }
}

/// The first car had crossed before the clock started, so it is left out. A train that came all at once repeats the
/// last estimate, and so does a lone missing one, whose request was probably lost. More in a row are an outage.
fn capacities(trains: &[Train], car_bits: f64) -> Vec<f64> {
    let is_missing =
        |index: Option<usize>| index.and_then(|index| trains.get(index)).is_some_and(|train| train.cars == 0);
    let estimate = |train: &Train| {
        let span = (train.last - train.first).as_secs_f64();
        (span > 0.0).then(|| f64::from(train.cars - 1) * car_bits / span)
    };
    let mut latest = trains.iter().find_map(estimate).unwrap_or(0.0);
    let capacity = |(index, train): (usize, &Train)| {
        latest = estimate(train).unwrap_or(latest);
        let is_outage = train.cars == 0 && (is_missing(index.checked_sub(1)) || is_missing(Some(index + 1)));
        if is_outage { 0.0 } else { latest }
    };
    trains.iter().enumerate().map(capacity).collect()
}

#[cfg(test)]
mod tests {
    use channel::{Channel, Rate};

    use super::*;

    #[test]
    fn trains_follow_a_link_through_a_step_and_an_outage() {
        let mut link = Channel::new(channel::Config::new(20e6, Duration::from_millis(30)), 1);
        let mut trains = [Train::default(); 8];
        for number in 0..8 {
            let now = Duration::from_millis(200) * number as u32;
            link.set_rate(now, Rate::Constant(if number < 3 { 20e6 } else { 5e6 }));
            link.set_up(now, ![1, 5, 6].contains(&number));
            (0..40).for_each(|_| link.send(now, number, 1250));
        }
        while let Some((arrival, number)) = link.receive_timed(Duration::from_secs(9)) {
            trains[number].add(arrival);
        }
        let found: Vec<_> = capacities(&trains, 10_000.0).iter().map(|rate| (rate / 1e4).round() / 100.0).collect();
        assert_eq!(found, [20.0, 20.0, 20.0, 5.0, 5.0, 0.0, 0.0, 5.0]);
    }
}
