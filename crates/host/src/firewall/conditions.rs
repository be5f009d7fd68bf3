//! A [`Rule`] as an nftables match.

use std::ops::RangeInclusive;

use super::Origin;
use super::syntax::{braces, header, nfproto, of_family, quoted};
use crate::Rule;
use crate::routing::Family;
use crate::site::Site;

/// The rule's conditions for one family, or `None` if no such flow can meet them.
pub(super) fn conditions(site: &Site, rule: &Rule, origin: Origin, family: Family) -> Option<String> {
    let ip = header(family);
    let has_ports = !rule.ports.is_empty() || !rule.source_ports.is_empty();
    let protocols = if has_ports && rule.protocols.is_empty() { &[6, 17] } else { rule.protocols.as_slice() };
    let from_lan = |values: Vec<String>| if origin == Origin::Lan { values } else { Vec::new() };
    let macs = rule.macs.iter().map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")).collect();
    let interfaces = site.matching(&rule.interfaces).into_iter().map(quoted).collect();
    let clauses = [
        ("iifname".into(), rule.interfaces.len(), from_lan(interfaces)),
        ("ether saddr".into(), rule.macs.len(), from_lan(macs)),
        (format!("{ip} saddr"), rule.sources.len(), of_family(&rule.sources, family)),
        (format!("{ip} daddr"), rule.destinations.len(), of_family(&rule.destinations, family)),
        (format!("{ip} dscp"), rule.dscp.len(), rule.dscp.iter().map(u8::to_string).collect()),
        ("meta l4proto".into(), protocols.len(), protocols.iter().map(u8::to_string).collect()),
        ("th sport".into(), rule.source_ports.len(), port_ranges(&rule.source_ports)),
        ("th dport".into(), rule.ports.len(), port_ranges(&rule.ports)),
    ];
    let mut text = nfproto(family).to_owned();
    for (field, _, values) in clauses.into_iter().filter(|(_, asked, _)| *asked > 0) {
        if values.is_empty() {
            return None;
        }
        text += &format!(" {field} {}", braces(values));
    }
    Some(text)
}

fn port_ranges(ranges: &[RangeInclusive<u16>]) -> Vec<String> {
    let text = |range: &RangeInclusive<u16>| match range.clone().into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    ranges.iter().map(text).collect()
}
