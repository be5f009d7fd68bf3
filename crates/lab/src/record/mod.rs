//! Measures a link's capacity over time with packet trains, as in section II-A of the BOOST paper: a link spreads
//! packets that were sent back to back by the time that it takes to carry each.

mod packet;
mod responder;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use channel::UDP_HEADERS;
use daemon::config::{Config, RouterConfig};
use socket2::SockRef;

pub(crate) use packet::Key;
use packet::{CAR_BYTES, Kind, Packet};
pub(crate) use responder::Responder;

use crate::results::write_file;
use crate::table::figure;
use crate::{interrupt, stats, sys};

const MOST_CARS: u16 = 100;
const MOST_TRAINS: f64 = 5e6;
/// Trains are as long as the rate allows at this spacing.
const USUAL_PERIOD: f64 = 0.2;

pub struct Options {
    /// A hub's config answers recordings; a router's makes one.
    pub config: PathBuf,
    pub port: Option<u16>,
    pub interface: Option<String>,
    pub output: Option<PathBuf>,
    pub probe: Probe,
}

#[derive(Clone, Copy)]
pub struct Probe {
    pub upward: bool,
    /// The most bits a second that the trains take.
    pub rate: f64,
    pub duration: Duration,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(options.probe.rate >= 1000.0, "--rate must be at least 1 kbit/s");
    interrupt::catch()?;
    let port_beside = |port: u16| options.port.unwrap_or(port.wrapping_add(1));
    match Config::load(&options.config)? {
        Config::Hub(hub) => {
            let address = SocketAddr::new(hub.listen.ip(), port_beside(hub.listen.port()));
            let socket =
                bind(address).with_context(|| format!("cannot listen on UDP {address}; try another --port"))?;
            println!("Answering recordings on UDP port {}, until Ctrl-C.", address.port());
            let responder = Responder::new(Key::new(&hub.private_key.gate().0), options.probe.rate);
            Ok(responder.serve(&socket, || !interrupt::happened())?)
        }
        Config::Router(router) => {
            let output = options.output.as_deref().context("on a router, name the trace's file with --output")?;
            record(&router, port_beside, options, output)
        }
    }
}

fn record(router: &RouterConfig, port_beside: impl Fn(u16) -> u16, options: &Options, output: &Path) -> Result<()> {
    crate::results::ensure_writable(output)?;
    let hub = router.hubs.first().context("the config names no hub")?;
    let (host, port) = (hub.endpoint.host.as_str(), port_beside(hub.endpoint.port));
    let addresses = (host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))?;
    let target = addresses.min_by_key(SocketAddr::is_ipv6).with_context(|| format!("{host} has no address"))?;
    let socket =
        bind(if target.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() })?;
    if let Some(interface) = &options.interface {
        SockRef::from(&socket)
            .bind_device(Some(interface.as_bytes()))
            .with_context(|| format!("cannot use {interface}"))?;
    }
    // Keeps the trains out of a running bond. Without the privilege for this, there is rarely one to keep out of.
    let _ = SockRef::from(&socket).set_mark(host::mark::DIRECT);
    let Probe { rate, duration, .. } = options.probe;
    println!(
        "Recording for {} s, which sends up to {} MB.",
        duration.as_secs(),
        figure(rate * duration.as_secs_f64() / 8e6)
    );
    let (period, rates) =
        measure(&socket, target, &Key::new(&hub.invitation_key.0), options.probe, || !interrupt::happened())?;
    ensure!(!rates.is_empty(), "no train had arrived yet");
    let rows = rates.iter().map(|&rate| channel::trace::row(period, rate));
    write_file(output, (channel::trace::heading() + &String::from_iter(rows)).as_bytes())?;
    println!(
        "Wrote {}: {} trains, {} Mbit/s on average.",
        output.display(),
        rates.len(),
        figure(stats::mean(&rates) / 1e6)
    );
    Ok(())
}

pub(crate) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = sys::bind_udp(address, 1 << 20)?;
    SockRef::from(&socket).set_send_buffer_size(1 << 20)?;
    // This first call only turns the stamps on.
    let _ = sys::receive_time(&socket);
    Ok(socket)
}

/// The next packet, if one comes in time and is signed, with its source and the time that the kernel got it.
fn receive(socket: &UdpSocket, key: &Key, timeout: Duration) -> io::Result<Option<(Packet, SocketAddr, Duration)>> {
    sys::wait_readable(&[socket.as_raw_fd()], timeout);
    let mut buffer = [0; CAR_BYTES];
    match socket.recv_from(&mut buffer) {
        Ok((length, source)) => {
            let stamp = sys::receive_time(socket)?;
            Ok(key.open(&buffer[..length]).map(|packet| (packet, source, stamp)))
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns the time between trains, and the bits a second that each found.
pub(crate) fn measure(
    socket: &UdpSocket,
    target: SocketAddr,
    key: &Key,
    probe: Probe,
    go_on: impl Fn() -> bool,
) -> Result<(Duration, Vec<f64>)> {
    let car_bits = (CAR_BYTES + if target.is_ipv4() { UDP_HEADERS } else { UDP_HEADERS + 20 }) as f64 * 8.0;
    let count = ((probe.rate * USUAL_PERIOD / car_bits) as u16).clamp(5, MOST_CARS);
    let period = Duration::from_secs_f64(f64::from(count) * car_bits / probe.rate);
    ensure!(
        probe.duration.div_duration_f64(period) <= MOST_TRAINS,
        "that would be over {MOST_TRAINS} trains; record for less time"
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
