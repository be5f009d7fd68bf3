//! Finds a device's LAN by the route to it, for flows that do not tell where they came in: pings, the proxy port's,
//! and forwards.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use host::netlink::{Attributes, Netlink, Payload};

/// How long answers are kept, so that a burst of flows asks the kernel once, and a changed route is soon followed.
const LIFE: Duration = Duration::from_secs(2);
/// All are forgotten beyond this many, which costs only the asking again.
const MAX_KNOWN: usize = 4096;
/// The size of a `struct rtmsg`.
const ROUTE_HEADER: usize = 12;

#[derive(Default)]
pub struct Lans {
    /// Opened when first needed, and kept, so that rules hold when descriptors run out.
    netlink: Option<Netlink>,
    known: HashMap<IpAddr, Option<u32>>,
    known_since: Option<Instant>,
}

impl Lans {
    /// The index of the interface behind which `device` is.
    pub fn interface_of(&mut self, device: SocketAddr) -> Option<u32> {
        if let SocketAddr::V6(device) = device
            && device.scope_id() != 0
        {
            return Some(device.scope_id());
        }
        if self.known.len() >= MAX_KNOWN || self.known_since.is_none_or(|since| since.elapsed() >= LIFE) {
            self.forget();
        }
        if let Some(&interface) = self.known.get(&device.ip()) {
            return interface;
        }
        let interface = self.ask_kernel(device.ip()).ok()?;
        self.known.insert(device.ip(), interface);
        interface
    }

    pub fn forget(&mut self) {
        self.known.clear();
        self.known_since = Some(Instant::now());
    }

    fn ask_kernel(&mut self, device: IpAddr) -> io::Result<Option<u32>> {
        let netlink = match &mut self.netlink {
            Some(netlink) => netlink,
            none => none.insert(Netlink::route()?),
        };
        let (family, prefix) = if device.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let mut header = vec![0; ROUTE_HEADER];
        header[..2].copy_from_slice(&[family as u8, prefix]);
        let routes = netlink.request(libc::RTM_GETROUTE, 0, &Payload(header).address(libc::RTA_DST, device).0)?;
        Ok(routes.first().and_then(|route| Attributes::after(ROUTE_HEADER, route).u32(libc::RTA_OIF)))
    }
}
