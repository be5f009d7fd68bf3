//! That calls in progress leak no packet while the firewall, the routes or the daemon come and go.

use std::net::UdpSocket;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use testkit::{
    Daemon, ECHO_PORT, HUB_V4, HUB_V6, ORIGIN_V4, ORIGIN_V6, Site, datagram_socket, udp_seen_as, wait_until,
};

use crate::HAWSER;

/// Short enough that some datagrams fall into a gap of a few milliseconds.
const BETWEEN_DATAGRAMS: Duration = Duration::from_millis(2);
/// How long calls go on against a state that no daemon will mend.
const EXPOSURE: Duration = Duration::from_millis(300);

type Mishap = fn(&Site, &mut Daemon);

const MISHAPS: [(&str, Mishap); 6] = [
    ("a flushed firewall", |site, _| drop(site.router.nft("flush ruleset").unwrap())),
    ("a deleted device", |site, _| drop(site.router.ip("link del hawser0").unwrap())),
    ("flushed routing rules", |site, _| {
        site.router.sh("ip rule flush protocol 104 && ip -6 rule flush protocol 104").unwrap();
    }),
    ("an upgrade", |site, router| {
        router.signal(libc::SIGTERM);
        assert!(router.wait().success());
        flush_and_start(site, router);
    }),
    ("a crash", |site, router| {
        router.kill();
        flush_and_start(site, router);
    }),
    ("a service manager's stop", |site, router| {
        router.run(&["down", "--keep-block"]);
        assert!(router.wait().success());
        flush_and_start(site, router);
    }),
];

fn flush_and_start(site: &Site, router: &mut Daemon) {
    thread::sleep(EXPOSURE);
    site.router.nft("flush ruleset").unwrap();
    thread::sleep(EXPOSURE);
    router.up();
}

fn wait_until_bonded(site: &Site) {
    site.wait_for_bond();
    for (origin, hub) in [(ORIGIN_V4, HUB_V4), (ORIGIN_V6, HUB_V6)] {
        wait_until("datagrams to cross the bond", || udp_seen_as(&site.lan, origin).ok() == Some(hub));
    }
}

/// How many datagrams of the calls the modem has seen in the clear.
fn leaked(site: &Site) -> u64 {
    let table = site.modems[0].nft("list table inet f").unwrap();
    table.split_once("packets ").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn calls_leak_nothing(engine: &str) {
    let Some(site) = Site::with_links(1) else { return };
    site.filter(0, &format!("udp dport {ECHO_PORT} counter"));
    site.serve();
    udp_seen_as(&site.router, ORIGIN_V4).unwrap();
    let before = leaked(&site);
    assert!(before > 0, "the modem must count a datagram that is not bonded");

    let (mut hub, mut router) = site.configure(HAWSER, &["--engine", engine], "");
    hub.up();
    router.up();
    wait_until_bonded(&site);
    let ends = [(&site.lan, ORIGIN_V4), (&site.lan, ORIGIN_V6), (&site.router, ORIGIN_V4), (&site.router, ORIGIN_V6)];
    let calls: [UdpSocket; 4] = ends.map(|(from, to)| datagram_socket(from, to).unwrap());
    let (_until_dropped, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        while ended.recv_timeout(BETWEEN_DATAGRAMS) == Err(mpsc::RecvTimeoutError::Timeout) {
            // A send fails while its way is blocked.
            calls.iter().for_each(|call| drop(call.send(b"secret")));
        }
    });
    for (name, mishap) in MISHAPS {
        mishap(&site, &mut router);
        wait_until_bonded(&site);
        assert_eq!(leaked(&site), before, "after {name}");
    }
}

#[test]
fn calls_through_the_bond_leak_nothing() {
    calls_leak_nothing("bond");
}

#[test]
fn calls_through_the_mptcp_engine_leak_nothing() {
    calls_leak_nothing("mptcp");
}
