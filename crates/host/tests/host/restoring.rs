use std::collections::BTreeSet;
use std::fs;

use hawser_host::{Error, Host};
use testkit::*;

use crate::router::*;

/// A router with settings of its owner's, which must come through untouched.
fn lived_in_site() -> Option<(Site, BTreeSet<String>)> {
    let site = Site::new(&[LinkPlan::SAME_SUBNET; 2])?;
    site.router.sysctl("net.ipv4.conf.all.rp_filter", "1").unwrap();
    site.router.sysctl("net.ipv6.conf.lan0.forwarding", "1").unwrap();
    site.router.ip("rule add priority 900 fwmark 7 table 9\nroute add 10.9.0.0/16 dev lan0 table 9").unwrap();
    site.router.nft("table inet mine {}").unwrap();
    let before = network_state(&site.router);
    Some((site, before))
}

#[test]
fn stopping_restores_everything() {
    let Some((site, before)) = lived_in_site() else { return };
    let router = Router::start(&site, bonding());
    let _held_by_the_engine = router.host.tun();
    assert_ne!(network_state(&site.router), before);
    site.router.run(|| router.host.stop()).unwrap().unwrap();
    assert_network_state(&site.router, &before);
    assert!(!undo(&site).unwrap());
}

#[test]
fn undo_restores_everything_after_two_crashes() {
    let Some((site, before)) = lived_in_site() else { return };
    crash(&site, bonding());
    crash(&site, closed());
    assert!(matches!(site.lan.run(|| hawser_host::undo(site.dir.path())).unwrap(), Err(Error::OtherNamespace(_))));
    assert!(undo(&site).unwrap());
    assert_network_state(&site.router, &before);
}

#[test]
fn a_damaged_record_still_removes_rules_and_a_newer_one_is_refused() {
    let Some((site, before)) = lived_in_site() else { return };
    crash(&site, bonding());
    let record = site.dir.path().join("undo.json");
    fs::write(&record, r#"{"version": 2}"#).unwrap();
    assert!(matches!(undo(&site), Err(Error::NewerRecord { version: 2, .. })));

    fs::write(&record, "{\"vers").unwrap();
    assert!(undo(&site).unwrap());
    // Only the sysctls are lost, and the anycast routes that come with IPv6 forwarding.
    let from_sysctls = |line: &String| line.contains("/conf/") || line.starts_with("anycast");
    assert!(network_state(&site.router).symmetric_difference(&before).all(from_sysctls));
}

#[test]
fn a_record_that_cannot_be_written_is_no_outage() {
    let Some((site, before)) = lived_in_site() else { return };
    std::os::unix::fs::symlink("/dev/full", site.dir.path().join("undo.new")).unwrap();
    let router = Router::start(&site, bonding());
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), PROXIED);
    site.router.run(|| router.host.stop()).unwrap().unwrap();
    assert_network_state(&site.router, &before);
}

#[test]
fn what_another_program_deletes_comes_back() {
    let Some(site) = Site::with_links(2) else { return };
    let _router = Router::start(&site, bonding());
    let installed = (network_state(&site.router), site.router.sh("ip -6 rule").unwrap());
    let deletions = [
        "ip rule flush protocol 104",
        "ip -6 rule del priority 32765",
        "ip route flush table 44311",
        "nft flush ruleset",
        "nft flush chain inet hawser output",
        "ip link set hawser0 down",
        "echo 0 > /proc/sys/net/ipv4/conf/lan0/forwarding",
    ];
    for deletion in deletions {
        site.router.sh(deletion).unwrap();
        wait_until(deletion, || (network_state(&site.router), site.router.sh("ip -6 rule").unwrap()) == installed);
    }
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), PROXIED);
}

#[test]
fn a_deleted_device_comes_back() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["ping"])) else { return };
    let router = Router::start(&site, closed());
    site.router.ip("link del hawser0").unwrap();
    wait_for("the device to return", || site.router.ip("link show hawser0"));
    // This waits for the rest of the repair.
    router.host.links();
    for origin in ORIGINS {
        assert_eq!(tcp_seen_as(&site.lan, origin).unwrap(), PROXIED);
        std::thread::scope(|scope| {
            scope.spawn(|| router.answer_ping());
            assert!(pings(&site.lan, origin), "ping to {origin}");
        });
    }
}

#[test]
fn a_settled_host_changes_nothing_more() {
    let Some(site) = Site::with_links(2) else { return };
    let router = Router::start(&site, bonding());
    let handles = || site.router.sh("nft --handle list ruleset").unwrap();
    let before = handles();
    let groups = [libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE];
    let mut events = site.router.run(|| netlink_sys::Socket::new(libc::NETLINK_ROUTE as isize)).unwrap().unwrap();
    events.bind_auto().unwrap();
    events.set_non_blocking(true).unwrap();
    groups.into_iter().for_each(|group| events.add_membership(group).unwrap());
    router.apply(&site, bonding());
    assert!(events.recv_from_full().is_err());
    assert_eq!(handles(), before);
}

#[test]
fn a_second_router_in_one_namespace_is_refused_and_harms_nothing() {
    let Some(site) = Site::with_links(1) else { return };
    let _router = Router::start(&site, bonding());
    let other = tempfile::tempdir().unwrap();
    let second = site.router.run(|| Host::start(other.path(), desired(bonding()), |_| {})).unwrap();
    assert!(matches!(second, Err(Error::InterfaceTaken(_))));
    assert!(!site.router.run(|| hawser_host::undo(other.path())).unwrap().unwrap());
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), PROXIED);
}

#[test]
fn missing_privilege_is_named() {
    let Some(site) = Site::with_links(0) else { return };
    let outcome = site.router.run(|| {
        // SAFETY: the call takes no pointers. Unlike libc's wrapper, it changes only this short-lived thread.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, 65534, 65534, 65534) }, 0);
        hawser_host::preflight(&desired(bonding()))
    });
    assert!(matches!(outcome.unwrap(), Err(Error::Privilege)));
}
