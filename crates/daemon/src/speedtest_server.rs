//! The hub's end of a speed test. It listens on loopback, where the data path brings routers' test flows.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, cannot};

/// The port of test flows, by which the router's rules know them. Nothing real has used it for decades.
pub(crate) const PORT: u16 = 1;
/// The longest that one direction may be tested for.
pub const LONGEST: Duration = Duration::from_secs(60);
pub(crate) const CHUNK: usize = 64 << 10;
pub(crate) const DOWNLOAD: u8 = b'D';
pub(crate) const UPLOAD: u8 = b'U';
pub(crate) const ECHO: u8 = b'E';
const MOST_CLIENTS: usize = 32;
/// Accepting fails when descriptors have run out, and would fail again at once.
const ACCEPT_RETRY: Duration = Duration::from_millis(200);
const REPORT_EVERY: Duration = Duration::from_millis(100);

pub(crate) fn start() -> Result<SocketAddr, Error> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(cannot("listen for speed tests"))?;
    let address = listener.local_addr().map_err(cannot("listen for speed tests"))?;
    let new_thread = || thread::Builder::new().name("speedtest".into());
    let accept = move || {
        let mut clients: Vec<thread::JoinHandle<_>> = Vec::new();
        for stream in listener.incoming() {
            clients.retain(|client| !client.is_finished());
            match stream {
                Ok(_) if clients.len() >= MOST_CLIENTS => {}
                Ok(stream) => clients.extend(new_thread().spawn(move || converse(stream))),
                Err(_) => thread::sleep(ACCEPT_RETRY),
            }
        }
    };
    new_thread().spawn(accept).map(|_| address).map_err(cannot("serve speed tests"))
}

/// The first byte names the service. An upload is answered with reports: microseconds and bytes so far, 64 bits each.
fn converse(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(LONGEST))?;
    stream.set_write_timeout(Some(LONGEST))?;
    let (mut service, mut chunk) = ([0], vec![0; CHUNK]);
    stream.read_exact(&mut service)?;
    let (start, mut reported, mut received) = (Instant::now(), Duration::ZERO, 0);
    while start.elapsed() < 3 * LONGEST {
        let length = if service == [DOWNLOAD] { CHUNK } else { stream.read(&mut chunk)? };
        received += length as u64;
        match service {
            _ if length == 0 => break,
            [DOWNLOAD | ECHO] => stream.write_all(&chunk[..length])?,
            [UPLOAD] if start.elapsed() < reported + REPORT_EVERY => {}
            [UPLOAD] => {
                reported = start.elapsed();
                stream.write_all([reported.as_micros() as u64, received].map(u64::to_be_bytes).as_flattened())?;
            }
            _ => break,
        }
    }
    Ok(())
}
