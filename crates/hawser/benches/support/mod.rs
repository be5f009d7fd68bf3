//! What the benchmarks share.

#![allow(dead_code, reason = "each benchmark uses a part")]

use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use testkit::{ORIGIN_V4, Site};

/// `cargo test --all-targets` runs a benchmark's program too, without this flag.
pub fn is_wanted() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

/// This build, or the one that `HAWSER` names.
pub fn program() -> OsString {
    std::env::var_os("HAWSER").unwrap_or(env!("CARGO_BIN_EXE_hawser").into())
}

/// An endless download from the origin to the LAN.
pub struct Download(TcpStream);

impl Download {
    pub fn start(site: &Site) -> Self {
        let listener = site.origin.run(|| TcpListener::bind((ORIGIN_V4, 0))).unwrap().unwrap();
        let client = site.lan.run(|| TcpStream::connect(listener.local_addr().unwrap())).unwrap().unwrap();
        let mut server = listener.accept().unwrap().0;
        thread::spawn(move || while server.write_all(&[0; 65_536]).is_ok() {});
        Self(client)
    }

    /// Returns Mbit/s.
    pub fn read_for(&mut self, span: Duration) -> f64 {
        let (start, mut buffer, mut bytes) = (Instant::now(), vec![0; 1 << 18], 0);
        while start.elapsed() < span {
            bytes += self.0.read(&mut buffer).unwrap();
        }
        bytes as f64 * 8e-6 / start.elapsed().as_secs_f64()
    }
}
