//! Where a router's config and the machine's interfaces disagree.

use config::RouterConfig;
use host::snapshot::Interface;
use ipnet::IpNet;
use model::status::{Code, Warning};

/// What is wrong on this machine now, given the interfaces that are links.
pub(crate) fn examine(config: &RouterConfig, links: &[host::Link]) -> Vec<Warning> {
    let snapshot =
        host::netlink::Netlink::open_route().and_then(|mut netlink| host::snapshot::Snapshot::take(&mut netlink));
    // Whoever installs the routes reports a netlink that fails.
    let Ok(snapshot) = snapshot else { return Vec::new() };
    let mut warnings = missing(config, &snapshot.interfaces);
    warnings.extend(clashes(config, &snapshot.interfaces, links));
    warnings
}

fn missing(config: &RouterConfig, interfaces: &[Interface]) -> Vec<Warning> {
    let rules = config.rules.iter().flat_map(|rule| &rule.traffic.interfaces);
    let bypasses = config.bypasses.iter().flat_map(|bypass| &bypass.traffic.interfaces);
    let named = (config.lan.iter().chain(&config.isolated).map(|name| (name, "[lan]")))
        .chain(rules.map(|name| (name, "a [[rule]]")))
        .chain(bypasses.map(|name| (name, "a [[bypass]]")));
    let mut reported = std::collections::HashSet::new();
    let absent =
        named.filter(|(name, _)| !interfaces.iter().any(|one| name.matches(&one.name)) && reported.insert(&name.0));
    let warn = |(name, place): (&model::Interface, &str)| {
        Code::InterfaceMissing.about(&name.0, format!("there is no interface {}, which {place} names", name.0))
    };
    absent.map(warn).collect()
}

fn clashes(config: &RouterConfig, interfaces: &[Interface], links: &[host::Link]) -> Vec<Warning> {
    let (lans, others): (Vec<_>, Vec<_>) =
        interfaces.iter().partition(|one| config.lan.iter().any(|lan| lan.matches(&one.name)));
    let clash = |link: &Interface| {
        let mut inside = lans.iter().flat_map(|lan| subnets(lan).map(move |subnet| (&lan.name, subnet)));
        inside.find_map(|(lan, ours)| {
            let theirs = subnets(link).find(|theirs| theirs.contains(&ours) || ours.contains(theirs))?;
            let message = format!("the link on {} was given {theirs}, which overlaps {ours} on {lan}", link.name);
            Some(Code::SubnetClash.about(&link.name, message))
        })
    };
    others.into_iter().filter(|one| links.iter().any(|link| link.index == one.index)).filter_map(clash).collect()
}

/// A public IPv6 prefix is left out, since a mobile link's is shared with the LAN on purpose (RFC 7278).
fn subnets(interface: &Interface) -> impl Iterator<Item = IpNet> {
    let subnets = interface.addresses.iter().map(|address| address.subnet);
    subnets.filter(|subnet| !matches!(subnet, IpNet::V6(subnet) if !subnet.addr().is_unique_local()))
}
