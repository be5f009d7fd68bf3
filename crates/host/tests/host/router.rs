//! A running `Host`, and listeners that answer intercepted traffic as an echo server would, naming `PROXIED`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, UdpSocket};
use std::time::Duration;

use hawser_host::{Desired, Exit, Host, Intercept, Link, LinkRouting, Scope, TPROXY_PORT};
use socket2::{Domain, Socket, Type};
use testkit::{Conversation, ECHO_PORT, ORIGIN_V4, ORIGIN_V6, Site, echo_connections, wait_for, wait_until};

pub const PROXIED: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 99));
pub const ORIGINS: [IpAddr; 2] = [ORIGIN_V4, ORIGIN_V6];

pub struct Router {
    pub host: Host,
    proxy: Proxy,
}

struct Proxy {
    tcp: [Socket; 2],
    udp: [UdpSocket; 2],
}

pub fn bonding() -> Intercept {
    Intercept { lan: vec!["lan*".into()], ipv6: true, exits: exits(&["wan0"]), ..Intercept::default() }
}

/// As by default, nothing goes direct after a crash.
pub fn closed() -> Intercept {
    Intercept { fail_closed: true, ..bonding() }
}

pub fn exits(interfaces: &[&str]) -> Vec<Exit> {
    interfaces.iter().map(|name| Exit { interface: name.to_string(), keeps_connections: true }).collect()
}

pub fn desired(intercept: Intercept) -> Desired {
    Desired { links: vec!["wan*".into()], scope: Scope::Intercept(intercept) }
}

pub fn transparent(address: SocketAddr, kind: Type) -> Socket {
    let socket = Socket::new(Domain::for_address(address), kind, None).unwrap();
    if address.is_ipv4() { socket.set_ip_transparent_v4(true) } else { socket.set_ip_transparent_v6(true) }.unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

impl Router {
    pub fn start(site: &Site, intercept: Intercept) -> Self {
        site.serve();
        site.router.sysctl("net.ipv4.conf.all.rp_filter", "1").unwrap();
        let loopbacks: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let start = || {
            let tcp = loopbacks.map(|address| transparent((address, TPROXY_PORT).into(), Type::STREAM));
            let udp = loopbacks.map(|address| transparent((address, TPROXY_PORT).into(), Type::DGRAM).into());
            tcp.iter().for_each(answer_connections);
            Self { proxy: Proxy { tcp, udp }, host: Host::start(site.dir.path(), desired(intercept), |_| {}).unwrap() }
        };
        site.router.run(start).unwrap()
    }

    pub fn apply(&self, site: &Site, intercept: Intercept) {
        site.router.run(|| self.host.apply(desired(intercept))).unwrap().unwrap();
    }

    #[track_caller]
    pub fn wait_for_link(&self, name: &str, holds: impl Fn(&Link) -> bool) -> Link {
        wait_for(name, || {
            let links = self.host.links();
            links.iter().find(|link| link.name == name && holds(link)).cloned().ok_or(links)
        })
    }

    /// Whether a datagram that was sent to this family reached the proxy.
    pub fn receives_datagram(&self, family_of: IpAddr) -> bool {
        let socket = &self.proxy.udp[usize::from(family_of.is_ipv6())];
        socket.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
        socket.recv(&mut [0; 64]).is_ok()
    }

    /// Turns the next echo request in the TUN device into its reply.
    pub fn answer_ping(&self) {
        let mut tun = File::from(self.host.tun().unwrap().try_clone().unwrap());
        let mut buffer = [0; 2048];
        let reply = wait_for("an echo request", || {
            let length = tun.read(&mut buffer)?;
            echo_reply(buffer[..length].to_vec()).ok_or(io::Error::other("another packet"))
        });
        tun.write_all(&reply).unwrap();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        for listener in &self.tcp {
            let _ = listener.shutdown(Shutdown::Both);
        }
    }
}

fn answer_connections(socket: &Socket) {
    socket.listen(16).unwrap();
    echo_connections(socket.try_clone().unwrap().into(), |_| (PROXIED, 1).into());
}

fn echo_reply(mut packet: Vec<u8>) -> Option<Vec<u8>> {
    let (addresses, icmp, request, reply) =
        if packet[0] >> 4 == 4 { (12..20, 20, 8, 0) } else { (8..40, 40, 128, 129) };
    if packet[icmp] != request {
        return None;
    }
    let half = addresses.len() / 2;
    packet[addresses].rotate_left(half);
    packet[icmp] = reply;
    let old = u16::from_be_bytes([packet[icmp + 2], packet[icmp + 3]]);
    let checksum = (i32::from(old) + 256 * (i32::from(request) - i32::from(reply))).rem_euclid(0xffff) as u16;
    packet[icmp + 2..icmp + 4].copy_from_slice(&checksum.to_be_bytes());
    Some(packet)
}

/// Starts a router, and leaves the machine as its crash would.
pub fn crash(site: &Site, intercept: Intercept) {
    drop(Router::start(site, intercept));
    let is_held = || site.router.ip("link show hawser0").is_ok_and(|device| device.contains("LOWER_UP"));
    wait_until("the TUN device to be let go", || !is_held());
}

pub fn undo(site: &Site) -> hawser_host::Result<bool> {
    site.router.run(|| hawser_host::undo(site.dir.path())).unwrap()
}

/// The address from which the origin sees a connection that is bound to `link`.
pub fn seen_by_link(site: &Site, link: &Link, to: IpAddr) -> io::Result<IpAddr> {
    let to = SocketAddr::new(to, ECHO_PORT);
    let socket = site.router.run(|| Socket::new(Domain::for_address(to), Type::STREAM, None))??;
    link.bind(&socket)?;
    socket.connect_timeout(&to.into(), Duration::from_secs(3))?;
    Conversation::greeted(socket.into()).map(|conversation| conversation.seen_as.ip())
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: io::Result<T>) {
    assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
}
