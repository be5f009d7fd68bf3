//! UDP at a constant rate: a camera, a call, or an instrument. Both ends share one clock.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::exchange::corrupt;
use super::meter::Meter;
use super::{Client, Environment, Job, UDP_BUFFER};
use crate::network::ORIGIN;
use crate::payload::payload;
use crate::scenario::workload::{Direction, Stream};
use crate::sys::bind_udp;

/// A datagram's number and the time that it was sent.
const STAMP: usize = 12;
/// Bounds the memory that the delays take.
const MAX_DATAGRAMS: f64 = 50e6;

pub fn prepare(stream: &Stream, client: Client, environment: &Environment) -> Result<Job> {
    let size = stream.size() as usize;
    ensure!((STAMP..=65_507).contains(&size), "size must be from {STAMP} to 65,507 bytes");
    let spacing = match (stream.rate, stream.every) {
        (Some(rate), None) if rate.0 > 0.0 => Duration::from_secs_f64(size as f64 * 8.0 / rate.0),
        (None, Some(every)) if !every.0.is_zero() => every.0,
        _ => bail!("it needs either rate or every, above zero"),
    };
    let end = environment.case.duration;
    ensure!(end.div_duration_f64(spacing) <= MAX_DATAGRAMS, "it would send more than {MAX_DATAGRAMS} datagrams");
    let target = SocketAddrV4::new(ORIGIN, stream.port.map_or(7000 + client.index, u16::from));
    let far = environment
        .network
        .origin
        .run(|| bind_udp(target, UDP_BUFFER))?
        .with_context(|| format!("cannot listen on {target}"))?;
    let near = environment.running.client.run(|| bind_udp((Ipv4Addr::UNSPECIFIED, 0), UDP_BUFFER))??;
    let (direction, meter) = (stream.direction, client.meter.clone());
    let run = async move {
        let (near, far) = (Arc::new(UdpSocket::from_std(near)?), Arc::new(UdpSocket::from_std(far)?));
        let mut tasks = JoinSet::new();
        let (sender, receiver, target) = match direction {
            Direction::Up => (near, far, target.into()),
            Direction::Down => {
                tasks.spawn(keep_open(Arc::clone(&near), target, meter.clone()));
                let viewer = far.recv_from(&mut [0; 1]).await?.1;
                (far, near, viewer)
            }
        };
        tasks.spawn(receive(receiver, meter.clone(), size));
        let start = Instant::now();
        for number in (0..).take_while(|_| meter.now() < end) {
            let stamp = (meter.now().as_nanos() as u64).to_be_bytes();
            let datagram = [&u32::to_be_bytes(number)[..], &stamp, payload(number, 0, (size - STAMP) as u64)].concat();
            meter.readings().started += 1;
            // With no route just now, the datagram is lost like any other.
            let _ = sender.send_to(&datagram, target).await;
            sleep_until(start + spacing * (number + 1)).await;
        }
        while Some(meter.readings()).is_some_and(|readings| readings.completed < readings.started) {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    Ok(client.reporting(run))
}

/// Tells the origin where to send, and keeps the mappings on the way alive.
async fn keep_open(socket: Arc<UdpSocket>, target: SocketAddrV4, meter: Meter) -> io::Result<()> {
    loop {
        let _ = socket.send_to(&[0], target).await;
        let is_flowing = meter.readings().started > 0;
        sleep(if is_flowing { Duration::from_secs(20) } else { Duration::from_millis(500) }).await;
    }
}

async fn receive(socket: Arc<UdpSocket>, meter: Meter, size: usize) -> io::Result<()> {
    let mut buffer = vec![0; size + 1];
    let mut next = 0;
    loop {
        let length = socket.recv(&mut buffer).await?;
        let now = meter.now();
        let Some((number, sent)) = unpack(&buffer[..length]).filter(|_| length == size) else {
            meter.fail(&corrupt());
            continue;
        };
        let mut readings = meter.readings();
        readings.completed += 1;
        readings.reordered += u64::from(number < next);
        next = next.max(number.saturating_add(1));
        readings.times.push(now.saturating_sub(sent).as_secs_f64() * 1e3);
        if let Some(last) = readings.last_arrival {
            readings.spacings.push(now.saturating_sub(last).as_secs_f64() * 1e3);
        }
        drop(readings);
        meter.arrived(length);
    }
}

fn unpack(datagram: &[u8]) -> Option<(u32, Duration)> {
    let (number, rest) = datagram.split_first_chunk()?;
    let (sent, rest) = rest.split_first_chunk()?;
    let number = u32::from_be_bytes(*number);
    (rest == payload(number, 0, rest.len() as u64)).then(|| (number, Duration::from_nanos(u64::from_be_bytes(*sent))))
}
