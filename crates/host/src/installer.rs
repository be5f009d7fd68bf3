//! Brings the machine into line with an [`Intercept`], changing only what differs.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;

use crate::ledger::{ROUTER_RECORD, router_changes};
use crate::netlink::Netlink;
use crate::routing::{Family, Owner};
use crate::site::Site;
use crate::snapshot::Snapshot;
use crate::{Context, Intercept, Ledger, Link, MAX_LINKS, Result, conntrack, firewall, mark, nft, sysctl, tun};

pub(crate) struct Installer {
    ledger: Ledger,
    pub tun: Arc<OwnedFd>,
    /// A link's slot is its place here. It keeps it while absent, so that its flows' marks stay true.
    slots: Vec<String>,
    pub table: nft::Table,
    /// What the flows now tracked were classified by.
    classified_by: Option<Intercept>,
}

impl Installer {
    pub fn new(state_dir: &Path) -> Result<Self> {
        let mut ledger = Ledger::resume(state_dir.join(ROUTER_RECORD), &router_changes())?;
        // The device goes with this process, so it needs no record yet. Being unique, it is also the namespace's lock.
        let tun = Arc::new(tun::create(tun::NAME)?);
        router_changes().into_iter().for_each(|change| ledger.record(change));
        Ok(Self { ledger, tun, slots: Vec::new(), table: nft::Table::new(firewall::TABLE), classified_by: None })
    }

    /// Gives each link its mark, and installs what they all need.
    pub fn reconcile(
        &mut self,
        netlink: &mut Netlink,
        snapshot: &Snapshot,
        intercept: &Intercept,
        links: &mut [Link],
    ) -> Result<()> {
        let slots = self.assign_slots(links);
        let has_ipv6 = sysctl::is(&sysctl::ipv6("lo", "disable_ipv6"), "0");
        let families = if has_ipv6 { Family::BOTH.as_slice() } else { &[Family::V4] };
        let site = Site { snapshot, intercept, links: slots.into_iter().zip(&*links).collect(), families };

        // Each part is tried even if another fails: a firewall that lags behind could leak.
        let routed = self.route(netlink, &site);
        let loaded = self.load_firewall(&site);
        let tuned = self.set_sysctls(&site);
        routed.and(loaded).and(tuned)
    }

    pub fn undo(mut self) -> Result<()> {
        self.ledger.undo().map(drop)
    }

    fn assign_slots(&mut self, links: &mut [Link]) -> Vec<usize> {
        let present: Vec<String> = links.iter().map(|link| link.name.clone()).collect();
        let assign = |link: &mut Link| {
            let slot = self.slots.iter().position(|name| *name == link.name).unwrap_or_else(|| {
                let spare = self.slots.iter().position(|name| !present.contains(name));
                let slot = spare.filter(|_| self.slots.len() == MAX_LINKS).unwrap_or(self.slots.len());
                self.slots.resize(self.slots.len().max(slot + 1), String::new());
                self.slots[slot].clone_from(&link.name);
                slot
            });
            link.mark = Some(mark::link(slot));
            slot
        };
        links.iter_mut().map(assign).collect()
    }

    fn route(&mut self, netlink: &mut Netlink, site: &Site) -> Result<()> {
        let device =
            site.snapshot.named(tun::NAME).ok_or_else(|| std::io::Error::other("it was deleted; restart Hawser"));
        let device = device.cannot(format!("use the interface {}", tun::NAME))?;
        // What is written to the device comes from any address, this machine's own among them.
        for setting in ["src_valid_mark", "accept_local", "forwarding"] {
            self.ledger.set_sysctl(&sysctl::ipv4(tun::NAME, setting), "1")?;
        }
        if site.families.contains(&Family::V6) {
            self.ledger.set_sysctl(&sysctl::ipv6(tun::NAME, "disable_ipv6"), "0")?;
        }
        let addresses: Vec<IpNet> = site.families.iter().map(|family| tun::address(*family).into()).collect();
        tun::configure(netlink, device, tun::MTU, &addresses)?;
        site.routing(device.index).reconcile(netlink, Owner::Router)
    }

    fn load_firewall(&mut self, site: &Site) -> Result<()> {
        let switches =
            [(Family::V4, sysctl::ipv4("all", "forwarding")), (Family::V6, sysctl::ipv6("all", "forwarding"))];
        let was_on = switches.into_iter().filter(|(_, key)| self.ledger.original_sysctl(key).as_deref() == Some("1"));
        let text = firewall::render(site, &was_on.map(|(family, _)| family).collect::<Vec<_>>());
        self.table.load(text)?;
        if self.classified_by.as_ref() != Some(site.intercept) {
            // A call or a ping never ends by itself, so it would otherwise stay on a path that is no longer meant.
            for mark in [mark::BONDED_DATAGRAMS, mark::FALLBACK_DATAGRAMS] {
                if let Err(error) = conntrack::forget_marked(mark) {
                    tracing::warn!("UDP flows keep their old path ({error}); run `modprobe nf_conntrack_netlink`");
                }
            }
            self.classified_by = Some(site.intercept.clone());
        }
        Ok(())
    }

    fn set_sysctls(&mut self, site: &Site) -> Result<()> {
        self.ledger.forget_vanished_sysctls();
        for (_, link) in &site.links {
            // On `all`, this would also judge the LAN's packets by their marks.
            self.ledger.set_sysctl(&sysctl::ipv4(&link.name, "src_valid_mark"), "1")?;
            // ARP carries no mark, so a strict check would ignore every modem on a shared subnet but one.
            if site.snapshot.shares_a_subnet(link.index) && sysctl::filters_strictly(&link.name) {
                self.ledger.set_sysctl(&sysctl::ipv4(&link.name, "rp_filter"), "2")?;
            }
        }
        // Forwarding waits for the firewall that guards it.
        if site.intercept.lan.is_empty() || !self.table.is_loaded() {
            return Ok(());
        }
        for name in site.lan().into_iter().chain(site.uplinks()) {
            self.ledger.set_sysctl(&sysctl::ipv4(name, "forwarding"), "1")?;
        }
        if site.families.contains(&Family::V6) { self.forward_ipv6(site.snapshot) } else { Ok(()) }
    }

    /// IPv6 has one switch for all interfaces. It overwrites their own, and makes them ignore router advertisements.
    fn forward_ipv6(&mut self, snapshot: &Snapshot) -> Result<()> {
        let switch = sysctl::ipv6("all", "forwarding");
        if self.ledger.original_sysctl(&switch).as_deref() != Some("0") {
            return Ok(());
        }
        let still_off = sysctl::is(&switch, "0");
        let listening = snapshot.interfaces.iter().filter(|interface| !interface.subordinate && !interface.loopback);
        for name in listening.map(|interface| &*interface.name).filter(|name| *name != tun::NAME) {
            let (forwarding, accept_ra) = (sysctl::ipv6(name, "forwarding"), sysctl::ipv6(name, "accept_ra"));
            if still_off && sysctl::is(&forwarding, "1") {
                self.ledger.remember_sysctl(&forwarding);
            }
            if sysctl::is(&accept_ra, "1") {
                self.ledger.set_sysctl(&accept_ra, "2")?;
            }
        }
        self.ledger.set_sysctl(&switch, "1")
    }
}
