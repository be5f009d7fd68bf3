//! How applications reach the origin under each system.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

#[derive(Clone, Debug, Default)]
pub struct Dialer {
    pub mptcp: bool,
    /// Addresses to connect from, in turn.
    pub sources: Vec<Ipv4Addr>,
    /// SOCKS5 proxies to connect through, in turn.
    pub proxies: Vec<SocketAddr>,
}

impl Dialer {
    /// How many different paths connections take.
    pub fn path_count(&self) -> u32 {
        self.sources.len().max(self.proxies.len()).max(1) as u32
    }

    /// Opens a workload's `turn`th connection.
    pub async fn connect(&self, turn: u32, target: SocketAddrV4) -> io::Result<TcpStream> {
        let path = (turn % self.path_count()) as usize;
        let socket = socket(self.mptcp)?;
        if let Some(&source) = self.sources.get(path) {
            socket.bind(&SocketAddr::from((source, 0)).into())?;
        }
        let proxy = self.proxies.get(path).copied();
        let mut stream = TcpSocket::from_std_stream(socket.into()).connect(proxy.unwrap_or(target.into())).await?;
        if proxy.is_some() {
            ask_proxy(&mut stream, target).await?;
        }
        Ok(stream)
    }
}

pub fn socket(mptcp: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, mptcp.then_some(Protocol::MPTCP))?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

async fn ask_proxy(stream: &mut TcpStream, target: SocketAddrV4) -> io::Result<()> {
    let mut reply = [0; 22];
    stream.write_all(&[5, 1, 0]).await?;
    stream.read_exact(&mut reply[..2]).await?;
    stream.write_all(&[&[5, 1, 0, 1][..], &target.ip().octets(), &target.port().to_be_bytes()].concat()).await?;
    stream.read_exact(&mut reply[..4]).await?;
    match reply[..4] {
        [5, 0, _, 1] => stream.read_exact(&mut reply[4..10]).await.map(drop),
        [5, 0, _, 4] => stream.read_exact(&mut reply[4..]).await.map(drop),
        _ => Err(io::Error::other(format!("the proxy refused with code {}", reply[1]))),
    }
}
