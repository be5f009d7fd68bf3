//! What another program removes is put back, and nothing gets through meanwhile.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};
use testkit::*;

use crate::support::*;

const HUB_INSIDE: &str = "fd68:6177:7365:1::1";

fn wire_bytes(hub: &Daemon) -> u64 {
    let status = hub.status();
    let links = status["routers"][0]["links"].as_array().unwrap().iter();
    links.map(|link| link["up"]["bytes"].as_u64().unwrap()).sum()
}

#[test]
fn open_connections_use_both_links_again_after_each_kind_of_removal() {
    let Some(site) = Site::new(&[SHAPED; 2]) else { return };
    let (hub, _router) = start_dual_stack_engine(&site, "");
    let conversations = [ORIGIN_V4, ORIGIN_V6].map(|origin| converse(&site.lan, origin));
    let mishaps = [
        (&site.router, "ip mptcp endpoint flush; ip mptcp limits set subflows 0"),
        (&site.router, "ip link del hawser-wg0"),
        (&site.router, "ip -6 rule del priority 880; ip -6 route flush table 44401"),
        (&site.hub, "ip mptcp limits set subflows 0; ip -6 rule del priority 880; ip link del hawser-hub"),
    ];
    for (host, mishap) in mishaps {
        eprintln!("after `{mishap}`");
        let counted = wire_bytes(&hub);
        host.sh(mishap).unwrap();
        wait_until("the limit", || host.sh("ip mptcp limits").unwrap().contains("subflows 8"));
        wait_for_load_on(&site, &[0, 1], || conversations.iter().for_each(|one| one.echo(200_000).unwrap()));
        assert_eq!(wait_for("UDP", || udp_seen_as(&site.lan, ORIGIN_V6)), HUB_V6);
        assert!(wire_bytes(&hub) > counted + 500_000);
    }
    for host in [&site.router, &site.hub] {
        host.nft("delete table inet hawser_mptcp").unwrap();
        wait_for("the table", || host.sh("nft list table inet hawser_mptcp"));
    }
}

#[test]
fn a_tunnel_leads_only_to_the_engine_while_the_hubs_table_is_gone() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = start_engine(&site, "");
    // The hub cannot put back a table whose name is held by another program.
    let mut holder = site.hub.command("nft");
    holder.arg("--interactive").stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::null());
    let mut holder = holder.spawn().unwrap();
    let seize = b"delete table inet hawser_mptcp; add table inet hawser_mptcp { flags owner; }\n";
    std::io::Write::write_all(holder.stdin.as_mut().unwrap(), seize).unwrap();
    wait_until("the table to be empty", || !site.hub.sh("nft list ruleset").unwrap().contains("chain"));

    let inside: IpAddr = HUB_INSIDE.parse().unwrap();
    site.router.ip(&format!("route add {inside} dev hawser-wg0")).unwrap();
    let service = site.hub.run(|| UdpSocket::bind("[::]:7100")).unwrap().unwrap();
    let in_tunnel = |kind, port| {
        let socket = site.router.run(|| Socket::new(Domain::IPV6, kind, None)).unwrap().unwrap();
        socket.set_mark(NOT_INTERCEPTED).unwrap();
        socket.connect(&SocketAddr::new(inside, port).into()).unwrap();
        socket
    };
    in_tunnel(Type::DGRAM, 7100).send(b"?").unwrap();
    // The engine's own port answers, so the datagram ahead of this connection has arrived too.
    in_tunnel(Type::STREAM, 61434);
    service.set_nonblocking(true).unwrap();
    assert_eq!(service.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);

    site.hub.sysctl("net.ipv6.conf.all.forwarding", "1").unwrap();
    let forwarded = |source| site.hub.sh(&format!("ip route get {ORIGIN_V6} from {source} iif hawser-hub")).is_ok();
    assert_eq!(["fd68:6177:7365:1::100", "fd00:9::1"].map(forwarded), [false, true]);

    drop(holder.stdin.take());
    holder.wait().unwrap();
    wait_until("the table", || site.hub.sh("nft list ruleset").unwrap().contains("chain"));
}

#[test]
fn what_is_meant_for_a_deleted_tunnel_has_no_way_out() {
    let Some(site) = Site::with_links(1) else { return };
    let (mut hub, mut router) = start_engine(&site, "");
    for (daemon, host, tunnel) in [(&mut router, &site.router, "hawser-wg0"), (&mut hub, &site.hub, "hawser-hub")] {
        daemon.signal(libc::SIGSTOP);
        host.ip(&format!("link del {tunnel}")).unwrap();
        let way = |to: &str| host.sh(&format!("ip route get {to} mark {NOT_INTERCEPTED}"));
        assert!(way(&ORIGIN_V6.to_string()).is_ok());
        assert!(way(HUB_INSIDE).is_err(), "{:?}", way(HUB_INSIDE));
    }
}

#[test]
fn the_follower_puts_back_endpoints_limits_and_routes() {
    let Some(site) = Site::with_links(2) else { return };
    let _setup = SetUp::new(&site.router, &[]);
    let state = || {
        let listing = "ip mptcp limits; ip mptcp endpoint | sed 's/id [0-9]*//' | sort; ip rule; ip -6 rule";
        site.router.sh(&format!("{listing}; ip route show table all proto 105")).unwrap()
    };
    let whole = state();
    for mishap in ["mptcp endpoint flush", "mptcp limits set subflows 0", "route flush table all proto 105"] {
        site.router.ip(mishap).unwrap();
        wait_until(mishap, || state() == whole);
    }
}

#[test]
fn ping_and_udp_return_after_the_tun_device_was_deleted() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["ping"])) else { return };
    let _daemons = start_dual_stack_engine(&site, "");
    site.router.ip("link del hawser0").unwrap();
    for (origin, outside) in [(ORIGIN_V4, HUB_V4), (ORIGIN_V6, HUB_V6)] {
        assert_eq!(wait_for("UDP", || udp_seen_as(&site.lan, origin)), outside);
        wait_until("ping", || pings(&site.lan, origin));
    }
}
