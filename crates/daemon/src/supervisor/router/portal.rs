//! Looks for a captive portal over one link.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Instant;

use policy::site::Link;
use policy::site::portal::{Check, PATH, Portal, Reply};

use super::probe::Probe;
use super::resolve;

const HTTP_PORT: u16 = 80;
const LONGEST_HEAD: usize = 8192;
const MOST_HEADERS: usize = 64;

/// `servers` are the config's name servers.
pub(super) fn find(check: &Check, servers: &[SocketAddr], intercepting: bool) -> Option<Portal> {
    let (link, endpoint, mut named) = (&check.link, &check.hub, Vec::new());
    match endpoint.address() {
        Some(address) => named.push(address.ip()),
        // With no answer, the trusted addresses are left.
        None => {
            drop(resolve::look_up(&endpoint.host, std::slice::from_ref(link), servers, intercepting, |over, found| {
                // A local address in this machine's own files is no lie of the link's.
                named.extend(found.into_iter().filter(|address| over.is_some() || model::is_public(*address)));
            }))
        }
    }
    let host = if endpoint.host.contains(':') { format!("[{}]", endpoint.host) } else { endpoint.host.clone() };
    let address = check.run(&named, |link, address| get(link, address, &host).ok())?;
    let gateways = link.gateways().map(|gateway| SocketAddr::new(gateway, resolve::PORT));
    let mut servers = gateways.chain(resolve::shared_servers(servers)).filter(|server| server.is_ipv4());
    let name_server = servers.find(|server| resolve::is_answering(link, *server).unwrap_or(false));
    Some(Portal { address, name_server })
}

fn get(link: &Link, address: IpAddr, host: &str) -> io::Result<Reply> {
    let mut stream = TcpStream::from(link.tcp(SocketAddr::new(address, HTTP_PORT))?);
    stream.write_all(format!("GET {PATH} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").as_bytes())?;
    // Portals are often slow machines.
    let deadline = Instant::now() + 2 * link.probe_timeout();
    let (mut head, mut length) = ([0; LONGEST_HEAD], 0);
    loop {
        // A timeout of zero is an error, which ends the wait.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut head[length..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            more => length += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        if response.parse(&head[..length]).map_err(io::Error::other)?.is_complete() {
            let location = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("location"));
            return Ok(Reply {
                status: response.code.unwrap_or(0),
                location: location.map(|header| header.value.into()),
            });
        }
    }
}
