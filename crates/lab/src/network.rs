//! The test network. Its namespaces have no names, so the kernel removes them however the lab ends.
//!
//! ```text
//! lan -- router == emulated links == hub -- origin
//!     neighbour --/
//! ```

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use netns::Namespace;

use crate::emulator::{Emulator, End, Port};
use crate::procfs;
use crate::scenario::Link;
use crate::scenario::events::{Event, State};

pub const LAN_DEVICE: &str = "lan0";
pub const LAN_SUBNET: &str = "192.168.50.0/24";
pub const HUB: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
pub const ORIGIN: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 2);

/// Room in each device for what arrives while the emulator sleeps.
const DEVICE_QUEUE: usize = 20_000;

/// How the system under test needs the network to be routed.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    /// The origin can be reached without passing through a proxy on the hub.
    pub direct: bool,
    /// Each link gets a routing table and an MPTCP endpoint, as the kernel's path manager needs.
    pub multipath: bool,
    /// The link that holds the preferred default route.
    pub first: usize,
    /// TCP's congestion control across the links.
    pub congestion: Option<String>,
}

pub struct Network {
    pub lan: Namespace,
    pub router: Namespace,
    pub hub: Namespace,
    pub origin: Namespace,
    pub emulator: Emulator,
    pub links: Vec<Link>,
    routing: Routing,
    has_device: Vec<bool>,
}

pub fn router_address(link: usize) -> Ipv4Addr {
    Ipv4Addr::new(100, 64, link as u8, 2)
}

pub fn namespace() -> Result<Namespace> {
    let namespace = Namespace::new().context(
        "cannot make a network namespace; the lab needs root and Debian's iproute2 (`hawser demo` needs neither)",
    )?;
    // Neighbour discovery would take seconds of a slow link. The key is missing where the kernel has no IPv6.
    let _ = namespace.sysctl("net.ipv6.conf.default.disable_ipv6", "1");
    namespace.sysctl("net.ipv4.conf.all.rp_filter", "0")?;
    namespace.sysctl("net.ipv4.conf.default.rp_filter", "0")?;
    namespace.sysctl("net.core.somaxconn", "16384")?;
    Ok(namespace)
}

impl Network {
    pub fn build(links: &[Link], routing: Routing, seed: u64) -> Result<Self> {
        let mut network = Self {
            lan: namespace()?,
            router: namespace()?,
            hub: namespace()?,
            origin: namespace()?,
            emulator: Emulator::start(links, seed)?,
            links: links.to_vec(),
            has_device: vec![false; links.len()],
            routing,
        };
        network.connect_ends()?;
        for index in 0..links.len() {
            let (device, address, control) = (format!("link{index}"), router_address(index), network.control());
            network.plug(index, End::Internet, &network.hub, &device)?;
            network.hub.ip(&format!(
                "address add 100.64.{index}.1/32 dev {device}\nroute add {address} dev {device} {control}"
            ))?;
            network.add_device(index)?;
        }
        Ok(network)
    }

    pub fn namespaces(&self) -> [&Namespace; 4] {
        [&self.lan, &self.router, &self.hub, &self.origin]
    }

    /// The words that set a route's congestion control. Unlike the sysctl, they work for any loaded algorithm.
    pub fn control(&self) -> String {
        self.routing.congestion.as_ref().map_or(String::new(), |name| format!("congctl {name}"))
    }

    fn connect_ends(&self) -> Result<()> {
        let mtu = self.links.iter().map(|link| link.down.mtu).fold(1500, usize::max);
        let control = self.control();
        self.lan.veth("eth0", &self.router, LAN_DEVICE)?;
        self.origin.veth("eth0", &self.hub, "eth0")?;
        self.router.sysctl("net.ipv4.ip_forward", "1")?;
        self.hub.sysctl("net.ipv4.ip_forward", "1")?;
        self.hub.sysctl("net.ipv4.ping_group_range", "0 2147483647")?;
        self.router.ip(&format!("address add 192.168.50.1/24 dev {LAN_DEVICE}"))?;
        self.lan
            .ip(&format!("address add 192.168.50.2/24 dev eth0\nroute add default via 192.168.50.1 {control}"))
            .context("cannot set up the LAN; does this kernel have the congestion control that the system names?")?;
        self.hub.ip(&format!(
            "link set eth0 mtu {mtu}\naddress add {HUB}/32 dev lo\naddress add 203.0.113.1/24 dev eth0"
        ))?;
        self.origin.ip(&format!(
            "link set eth0 mtu {mtu}\naddress add {ORIGIN}/24 dev eth0\n\
             route add {HUB} via 203.0.113.1\nroute add 100.65.0.0/16 via 203.0.113.1 congctl cubic"
        ))?;
        if self.routing.direct {
            self.origin.ip(&format!("route add default via 203.0.113.1 {control}"))?;
        }
        Ok(())
    }

    fn plug(&self, link: usize, end: End, namespace: &Namespace, device: &str) -> Result<()> {
        let tun = namespace.run(|| host::tun::create(device))??;
        self.emulator.attach(link, end, Some(Port::Tun(tun.into())));
        let mtu = self.links[link].down.mtu;
        namespace.ip(&format!("link set dev {device} mtu {mtu} txqueuelen {DEVICE_QUEUE} up"))?;
        Ok(())
    }

    fn add_device(&mut self, index: usize) -> Result<()> {
        let (device, address, control) = (&self.links[index].name, router_address(index), self.control());
        self.plug(index, End::Router, &self.router, device)?;
        let route = format!("route add default via 100.64.{index}.1 dev {device} {control}");
        let (number, id) = (100 + index, index + 1);
        let metric = if index == self.routing.first { 1 } else { number };
        let mut script = format!("address add {address} peer 100.64.{index}.1 dev {device}\n{route} metric {metric}\n");
        if self.routing.multipath {
            script += &format!(
                "{route} table {number}\nrule add from {address} table {number} priority {number}\n\
                 mptcp endpoint add {address} dev {device} id {id} subflow"
            );
        }
        self.router.ip(&script)?;
        self.has_device[index] = true;
        Ok(())
    }

    fn remove_device(&mut self, index: usize) -> Result<()> {
        if self.routing.multipath {
            self.router.ip(&format!("mptcp endpoint delete id {}\nrule delete priority {}", index + 1, 100 + index))?;
        }
        self.router.ip(&format!("link delete dev {}", self.links[index].name))?;
        self.emulator.attach(index, End::Router, None);
        self.has_device[index] = false;
        Ok(())
    }

    /// Adds a host that shares a link's queue with the router, and reaches the origin directly with CUBIC.
    pub fn add_neighbour(&self, link: usize) -> Result<Namespace> {
        let (neighbour, address) = (namespace()?, Ipv4Addr::new(100, 65, link as u8, 2));
        self.plug(link, End::Neighbour, &neighbour, "wan0")?;
        self.emulator.set_neighbour(link, address);
        neighbour.ip(&format!("address add {address}/32 dev wan0\nroute add default dev wan0 congctl cubic"))?;
        self.hub.ip(&format!("route add {address} dev link{link}"))?;
        Ok(neighbour)
    }

    pub fn link_named(&self, name: &str) -> Option<usize> {
        self.links.iter().position(|link| link.name == name)
    }

    /// Events for links that this run leaves out are passed over.
    pub fn apply(&mut self, event: &Event) -> Result<()> {
        let Some(index) = self.link_named(&event.link) else { return Ok(()) };
        self.emulator.apply(index, event);
        match event.state {
            Some(State::Gone) if self.has_device[index] => self.remove_device(index),
            Some(State::Up) if !self.has_device[index] => self.add_device(index),
            _ => Ok(()),
        }
    }

    /// Packets that the kernel dropped because the emulator had not read them in time.
    pub fn overruns(&self) -> u64 {
        let dropped = |namespace: &Namespace, is_link: &dyn Fn(&str) -> bool| -> u64 {
            let table = procfs::net(namespace, "dev");
            let rows = table.lines().filter_map(|line| line.split_once(':')).filter(|row| is_link(row.0.trim()));
            rows.filter_map(|row| row.1.split_whitespace().nth(11)?.parse::<u64>().ok()).sum()
        };
        dropped(&self.hub, &|name| name.starts_with("link"))
            + dropped(&self.router, &|name| self.link_named(name).is_some())
    }
}
