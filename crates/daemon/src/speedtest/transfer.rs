//! The router's end of a speed test: flows to the hub through the router's own proxy port.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use model::engine::SPEEDTEST_HOST;
use socket2::SockRef;

use super::{Loaded, Measurement};
use crate::speedtest_server::{CHUNK, DOWNLOAD, ECHO, PORT, UPLOAD};

const PATIENCE: Duration = Duration::from_secs(30);
const PING_EVERY: Duration = Duration::from_millis(100);
const IDLE_PINGS: usize = 5;

/// Time and bytes so far, as the receiver saw them.
type Progress = Vec<(Duration, u64)>;

fn open(proxy: SocketAddr, service: u8) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(proxy)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    // Closing resets the flow, so that what is queued does not weigh on the next measurement.
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
    write!(stream, "CONNECT {SPEEDTEST_HOST}:{PORT} HTTP/1.1\r\n\r\n")?;
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    if !head.starts_with(b"HTTP/1.1 200") {
        return Err(io::Error::other("the hub refused the test; it may be an older Hawser"));
    }
    stream.write_all(&[service])?;
    Ok(stream)
}

fn ping(mut echo: &TcpStream) -> io::Result<f64> {
    let sent = Instant::now();
    echo.write_all(b"?")?;
    echo.read_exact(&mut [0])?;
    Ok(sent.elapsed().as_secs_f64() * 1e3)
}

fn download(mut stream: &TcpStream, duration: Duration) -> io::Result<Progress> {
    let mut chunk = vec![0; CHUNK];
    stream.read_exact(&mut chunk[..1])?;
    let (start, mut progress, mut total) = (Instant::now(), vec![(Duration::ZERO, 0)], 0);
    while progress[progress.len() - 1].0 < duration {
        match stream.read(&mut chunk)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => total += length as u64,
        }
        if start.elapsed() >= progress[progress.len() - 1].0 + PING_EVERY {
            progress.push((start.elapsed(), total));
        }
    }
    Ok(progress)
}

fn upload(mut stream: &TcpStream, duration: Duration) -> io::Result<Progress> {
    let mut reports = move || {
        let mut progress = vec![(Duration::ZERO, 0)];
        while progress[progress.len() - 1].0 < duration {
            let mut report = [[0; 8]; 2];
            stream.read_exact(report.as_flattened_mut())?;
            let [micros, total] = report.map(u64::from_be_bytes);
            progress.push((Duration::from_micros(micros), total));
        }
        Ok(progress)
    };
    thread::scope(|scope| {
        scope.spawn(move || while stream.write_all(&[0; CHUNK]).is_ok() {});
        let progress = reports();
        // This ends the writer. If it fails, the connection is gone and the writer has ended already.
        let _ = stream.shutdown(Shutdown::Both);
        progress
    })
}

/// The rate over the last two thirds of the time, which leaves the start-up out.
fn steady_rate(progress: &[(Duration, u64)]) -> u64 {
    let [.., (end, total)] = *progress else { return 0 };
    let (start, before) = progress.iter().copied().rfind(|&(time, _)| time <= end / 3).unwrap_or_default();
    (total.saturating_sub(before) as f64 * 8.0 / end.saturating_sub(start).as_secs_f64()) as u64
}

fn under_load(
    load: TcpStream,
    echo: &TcpStream,
    transfer: impl FnOnce(&TcpStream) -> io::Result<Progress> + Send,
) -> io::Result<Loaded> {
    thread::scope(|scope| {
        let transfer = scope.spawn(move || transfer(&load));
        let mut delays = Vec::new();
        while delays.is_empty() || !transfer.is_finished() {
            thread::sleep(PING_EVERY);
            delays.push(ping(echo)?);
        }
        delays.sort_by(f64::total_cmp);
        let progress = transfer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(Loaded { rate_bps: steady_rate(&progress), rtt_p95_ms: delays[(delays.len() - 1) * 95 / 100] })
    })
}

pub(super) fn measure(proxy: SocketAddr, duration: Duration) -> io::Result<Measurement> {
    let echo = open(proxy, ECHO)?;
    let idle: Vec<_> = (0..IDLE_PINGS).map(|_| ping(&echo)).collect::<io::Result<_>>()?;
    Ok(Measurement {
        idle_rtt_ms: idle.into_iter().fold(f64::INFINITY, f64::min),
        down: under_load(open(proxy, DOWNLOAD)?, &echo, |stream| download(stream, duration))?,
        up: under_load(open(proxy, UPLOAD)?, &echo, |stream| upload(stream, duration))?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_start_does_not_count() {
        let progress = [(0, 0), (1, 10), (2, 1010), (3, 2010)].map(|(time, total)| (Duration::from_secs(time), total));
        assert_eq!(steady_rate(&progress), 8000);
    }
}
