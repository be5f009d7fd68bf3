//! Measures a link's capacity over time with packet trains, as in section II-A of the BOOST paper: a link spreads
//! packets that were sent back to back by the time that it takes to carry each.

mod packet;
mod prober;
mod responder;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use config::{Config, RouterConfig};
use socket2::SockRef;

pub(crate) use packet::Key;
use packet::{CAR_BYTES, Packet};
pub use prober::Probe;
pub(crate) use prober::measure;
pub(crate) use responder::Responder;

use crate::files::{ensure_writable, write_file};
use crate::text::figure;
use crate::{interrupt, stats, sys};

/// The longest train. A car is one of its packets.
const MAX_CARS: u16 = 100;

pub struct Options {
    /// A hub's config answers recordings; a router's makes one.
    pub config: PathBuf,
    pub port: Option<u16>,
    pub interface: Option<String>,
    pub output: Option<PathBuf>,
    pub probe: Probe,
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
    ensure_writable(output)?;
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
    // Keeps the trains out of a running bond. It fails without root, and then a bond is unlikely to be running.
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
