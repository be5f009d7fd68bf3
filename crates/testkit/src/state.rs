use std::collections::BTreeSet;

use netns::Namespace;

/// Interfaces, addresses, routes, rules, firewall, MPTCP and sysctls, one fact an entry, for comparing with later.
pub fn network_state(namespace: &Namespace) -> BTreeSet<String> {
    // Link-local addresses and their routes appear by themselves, a moment after an interface comes up.
    let script = "ip -o link | cut -d: -f2; ip -o addr show scope global; ip rule; ip -6 rule; nft list ruleset
        ip route show table all | grep -v -e fe80 -e ff00; ip mptcp endpoint; ip mptcp limits
        cd /proc/sys/net; grep -rs '' ipv4/conf ipv6/conf mptcp ipv4/tcp_?mem ipv4/tcp_congestion_control || true";
    namespace.sh(script).unwrap().lines().map(str::to_owned).collect()
}

/// Fails with only the facts that differ from an earlier [`network_state`].
#[track_caller]
pub fn assert_network_state(namespace: &Namespace, expected: &BTreeSet<String>) {
    let state = network_state(namespace);
    let differences: Vec<_> = state.symmetric_difference(expected).collect();
    assert!(differences.is_empty(), "the network differs in {differences:#?}");
}
