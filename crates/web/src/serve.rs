//! A small TCP server with a thread for each connection, for services that few use at once.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

/// Serves for as long as the process runs, and closes at once any connection beyond `most`.
pub fn each_connection(
    name: &'static str,
    listener: TcpListener,
    most: usize,
    converse: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<SocketAddr> {
    let address = listener.local_addr()?;
    let converse = Arc::new(converse);
    let accept = move || {
        for stream in listener.incoming() {
            match stream {
                // Each conversation holds a reference, and this thread holds one more.
                Ok(stream) if Arc::strong_count(&converse) <= most => {
                    let converse = Arc::clone(&converse);
                    // A failed conversation concerns its client alone.
                    let _ = thread::Builder::new().name(name.into()).spawn(move || converse(stream));
                }
                Ok(_) => {}
                // Out of descriptors, most likely; the connection stays queued.
                Err(_) => thread::sleep(Duration::from_millis(200)),
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(accept)?;
    Ok(address)
}
