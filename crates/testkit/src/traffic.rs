//! An echo server that first says whom it sees, and clients for it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use netns::Namespace;

use crate::PATIENCE;

pub const ECHO_PORT: u16 = 7000;
/// The limit on one try. Wrap a try in [`crate::wait_for`] where success must not depend on speed.
const ATTEMPT: Duration = Duration::from_secs(3);

/// Over TCP it sends the caller's address on a line, and then echoes. Over UDP it answers with that line followed by
/// the datagram, cut to fit. It stops when dropped.
pub struct Echo {
    sockets: [OwnedFd; 2],
    stopped: Arc<AtomicBool>,
}

impl Echo {
    /// Listens on every address of both families.
    pub fn start(namespace: &Namespace, port: u16) -> Self {
        let address = (Ipv6Addr::UNSPECIFIED, port);
        let (tcp, udp) =
            namespace.run(|| (TcpListener::bind(address).unwrap(), UdpSocket::bind(address).unwrap())).unwrap();
        let sockets = [tcp.try_clone().unwrap().into(), udp.try_clone().unwrap().into()];
        let stopped = Arc::new(AtomicBool::new(false));
        echo_connections(tcp, |caller| caller);
        let stop = Arc::clone(&stopped);
        thread::spawn(move || {
            let mut buffer = vec![0; 65536];
            // A shut-down UDP socket reads as an empty datagram from nobody, which std reports as an error.
            while !stop.load(Ordering::SeqCst) {
                if let Ok((length, caller)) = udp.recv_from(&mut buffer) {
                    let mut reply = [greeting(caller).as_bytes(), &buffer[..length]].concat();
                    reply.truncate(65507);
                    let _ = udp.send_to(&reply, caller);
                }
            }
        });
        Self { sockets, stopped }
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        for socket in &self.sockets {
            // SAFETY: shutdown takes no pointers, and the descriptor is open. It wakes the blocked threads.
            unsafe { libc::shutdown(socket.as_raw_fd(), libc::SHUT_RDWR) };
        }
    }
}

/// Serves TCP as an [`Echo`] does, until the listener is shut down. `seen_as` gives the address that a caller is told.
pub fn echo_connections(listener: TcpListener, seen_as: fn(SocketAddr) -> SocketAddr) {
    thread::spawn(move || {
        while let Ok((stream, caller)) = listener.accept() {
            thread::spawn(move || {
                (&stream).write_all(greeting(seen_as(caller)).as_bytes())?;
                io::copy(&mut &stream, &mut &stream)
            });
        }
    });
}

fn greeting(caller: SocketAddr) -> String {
    format!("{}\n", SocketAddr::new(caller.ip().to_canonical(), caller.port()))
}

fn read_greeting(mut reader: impl BufRead) -> io::Result<SocketAddr> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    line.trim().parse().map_err(|_| io::Error::other(format!("the server said {line:?}")))
}

/// An open TCP connection to an [`Echo`].
pub struct Conversation {
    pub stream: TcpStream,
    pub seen_as: SocketAddr,
}

impl Conversation {
    pub fn open(from: &Namespace, to: impl Into<SocketAddr>) -> io::Result<Self> {
        let to = to.into();
        Self::greeted(from.run(|| TcpStream::connect_timeout(&to, ATTEMPT))??)
    }

    /// Reads the greeting on a connection that the caller made.
    pub fn greeted(stream: TcpStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(ATTEMPT))?;
        let seen_as = read_greeting(BufReader::new(&stream))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { stream, seen_as })
    }

    /// Sends this many bytes, and checks that the same ones come back.
    pub fn echo(&self, length: usize) -> io::Result<()> {
        let sent = pattern(length);
        let mut received = vec![0; length];
        thread::scope(|scope| {
            scope.spawn(|| (&self.stream).write_all(&sent));
            (&self.stream).read_exact(&mut received).inspect_err(|_| drop(self.stream.shutdown(Shutdown::Both)))
        })?;
        if received == sent { Ok(()) } else { Err(io::Error::other("the echo differs from what was sent")) }
    }
}

/// Bytes in which any loss, repeat or swap shows.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length.div_ceil(4) as u32).flat_map(u32::to_le_bytes).take(length).collect()
}

/// The address from which the [`Echo`] at `to` sees a new TCP connection.
pub fn tcp_seen_as(from: &Namespace, to: IpAddr) -> io::Result<IpAddr> {
    Conversation::open(from, (to, ECHO_PORT)).map(|conversation| conversation.seen_as.ip())
}

/// A new socket, connected to the [`Echo`] at `to`.
pub fn datagram_socket(from: &Namespace, to: IpAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = from.run(|| UdpSocket::bind((any, 0)))??;
    socket.connect((to, ECHO_PORT))?;
    socket.set_read_timeout(Some(ATTEMPT))?;
    Ok(socket)
}

/// The address from which the [`Echo`] at `to` sees a datagram from a new socket.
pub fn udp_seen_as(from: &Namespace, to: IpAddr) -> io::Result<IpAddr> {
    ask(&datagram_socket(from, to)?)
}

/// The address from which an [`Echo`] sees the next datagram of this socket.
pub fn ask(socket: &UdpSocket) -> io::Result<IpAddr> {
    socket.send(b"?")?;
    let mut reply = [0; 128];
    let length = socket.recv(&mut reply)?;
    read_greeting(&reply[..length]).map(|caller| caller.ip())
}

/// Whether one echo request from the real `ping` is answered.
pub fn pings(from: &Namespace, to: IpAddr) -> bool {
    from.sh(&format!("ping -n -c1 -W{} {to}", ATTEMPT.as_secs())).is_ok()
}
