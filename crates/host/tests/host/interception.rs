use std::net::{IpAddr, SocketAddr};
use std::thread;

use hawser_host::{Intercept, Traffic, mark};
use socket2::Type;
use testkit::*;

use crate::router::*;

#[test]
fn tcp_udp_and_ping_are_diverted_from_the_lan_and_the_router() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["ping"])) else { return };
    let router = Router::start(&site, closed());
    for origin in ORIGINS {
        for client in [&site.lan, &site.router] {
            let conversation = Conversation::open(client, (origin, ECHO_PORT)).unwrap();
            assert_eq!(conversation.seen_as.ip(), PROXIED);
            conversation.echo(300_000).unwrap();

            datagram_socket(client, origin).unwrap().send(b"?").unwrap();
            assert!(router.receives_datagram(origin), "UDP to {origin}");

            thread::scope(|scope| {
                scope.spawn(|| router.answer_ping());
                assert!(pings(client, origin), "ping to {origin}");
            });
        }
    }
}

#[test]
fn the_routers_own_connections_outlive_every_link() {
    let Some(site) = Site::with_links(1) else { return };
    let router = Router::start(&site, bonding());
    let conversations = ORIGINS.map(|origin| Conversation::open(&site.router, (origin, ECHO_PORT)).unwrap());
    site.unplug(0);
    wait_until("the link to go", || router.host.links().is_empty());
    for (conversation, origin) in conversations.iter().zip(ORIGINS) {
        conversation.echo(1000).unwrap();
        assert_eq!(tcp_seen_as(&site.router, origin).unwrap(), PROXIED);
        assert_eq!(tcp_seen_as(&site.lan, origin).unwrap(), PROXIED);
        datagram_socket(&site.router, origin).unwrap().send(b"?").unwrap();
        assert!(router.receives_datagram(origin));
    }
}

#[test]
fn local_subnets_stay_out_but_routes_pushed_by_a_link_do_not() {
    let Some(site) = Site::with_links(2) else { return };
    site.router.ip("route add 203.0.113.0/24 via 192.168.101.1 proto dhcp").unwrap();
    let _router = Router::start(&site, closed());
    let _servers = [&site.lan, &site.router, &site.modems[1]].map(|namespace| Echo::start(namespace, ECHO_PORT));
    for (lan, gateway, modem) in [(LAN_V4, "192.168.50.1", "192.168.101.1"), (LAN_V6, "fd00:50::1", "fd00:101::1")] {
        let (gateway, modem): (IpAddr, IpAddr) = (gateway.parse().unwrap(), modem.parse().unwrap());
        assert_eq!(tcp_seen_as(&site.lan, gateway).unwrap(), lan);
        assert_eq!(tcp_seen_as(&site.router, lan).unwrap(), gateway);
        assert_eq!(tcp_seen_as(&site.lan, modem).unwrap(), site.wan_address(1, lan));
        assert_eq!(udp_seen_as(&site.router, modem).unwrap(), site.wan_address(1, lan));
    }
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), PROXIED);
}

#[test]
fn connections_that_came_in_on_a_link_are_answered_on_it() {
    let Some(site) = Site::new(&[LinkPlan::ROUTED; 2]) else { return };
    let _ssh = Echo::start(&site.router, ECHO_PORT);
    let earlier =
        ORIGINS.map(|origin| Conversation::open(&site.origin, (site.wan_address(0, origin), ECHO_PORT)).unwrap());
    let _router = Router::start(&site, closed());
    for (conversation, origin) in earlier.iter().zip(ORIGINS) {
        conversation.echo(100_000).unwrap();
        assert_eq!(udp_seen_as(&site.origin, site.wan_address(0, origin)).unwrap(), origin);
    }
    site.darken(0, true);
    for origin in ORIGINS {
        assert_eq!(tcp_seen_as(&site.origin, site.wan_address(1, origin)).unwrap(), origin);
    }
}

#[test]
fn a_port_published_by_another_table_is_still_answered() {
    let Some(site) = Site::new(&[LinkPlan::ROUTED; 2]) else { return };
    let publish = "type nat hook prerouting priority dstnat; iifname wan1 tcp dport 7000 dnat to 192.168.50.2;";
    site.router.nft(&format!("table ip docker {{\nchain publish {{ {publish} }}\n}}")).unwrap();
    let _container = Echo::start(&site.lan, ECHO_PORT);
    site.darken(0, true);
    let router = Router::start(&site, bonding());
    assert_eq!(tcp_seen_as(&site.origin, site.wan_address(1, ORIGIN_V4)).unwrap(), ORIGIN_V4);

    router.apply(&site, Intercept { lan: Vec::new(), ..bonding() });
    assert_eq!(tcp_seen_as(&site.origin, site.wan_address(1, ORIGIN_V4)).unwrap(), ORIGIN_V4);
}

#[test]
fn ipv6_is_refused_at_once_when_the_hub_has_none() {
    let Some(site) = Site::with_links(1) else { return };
    let _router = Router::start(&site, Intercept { ipv6: false, ..bonding() });
    for client in [&site.lan, &site.router] {
        assert_refused(tcp_seen_as(client, ORIGIN_V6));
        assert_eq!(tcp_seen_as(client, ORIGIN_V4).unwrap(), PROXIED);
    }
}

#[test]
fn a_port_forward_keeps_the_callers_address() {
    let Some(site) = Site::with_links(1) else { return };
    let _router = Router::start(&site, closed());
    let _servers = [&site.lan, &site.router].map(|namespace| Echo::start(namespace, ECHO_PORT));
    let on_router = "192.168.50.1".parse().unwrap();
    for (caller, target) in [(ORIGIN_V4, LAN_V4), (ORIGIN_V6, LAN_V6), (ORIGIN_V4, on_router)] {
        let socket = site.router.run(|| transparent((caller, 0).into(), Type::STREAM)).unwrap();
        socket.set_mark(mark::FORWARD).unwrap();
        socket.connect_timeout(&SocketAddr::new(target, ECHO_PORT).into(), PATIENCE).unwrap();
        let conversation = Conversation::greeted(socket.into()).unwrap();
        assert_eq!(conversation.seen_as.ip(), caller);
        conversation.echo(100_000).unwrap();
    }
}

#[test]
fn a_machine_without_ipv6_is_served() {
    let Some(site) = Site::with_links(1) else { return };
    let router = Router::start(&site, bonding());
    site.router.sysctl("net.ipv6.conf.all.disable_ipv6", "1").unwrap();
    router.apply(&site, bonding());
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), PROXIED);
}

#[test]
fn a_lan_that_is_a_bridge_is_served_while_its_frames_are_filtered() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["ping"])) else { return };
    let neighbour = site.add_host("port1", "192.168.50", "fd00:50", 3);
    let bridge = "link add lanbr type bridge\naddr flush dev lan0\naddr flush dev port1\nlink set lan0 name port0
        link set port0 master lanbr up\nlink set port1 master lanbr\nlink set lanbr up
        addr add 192.168.50.1/24 dev lanbr\naddr add fd00:50::1/64 dev lanbr";
    site.router.ip(&format!("link set lan0 down\n{bridge}")).unwrap();
    for filter in ["iptables", "ip6tables"] {
        if site.router.sysctl(&format!("net.bridge.bridge-nf-call-{filter}"), "1").is_err() {
            return skip("br_netfilter is not loaded");
        }
    }
    let blocks = vec![(Traffic { sources: vec!["192.168.50.3/32".parse().unwrap()], ..Traffic::default() }, true)];
    let router = Router::start(&site, Intercept { blocks, ..closed() });
    for origin in ORIGINS {
        let conversation = wait_for("the bridge to forward", || Conversation::open(&site.lan, (origin, ECHO_PORT)));
        assert_eq!(conversation.seen_as.ip(), PROXIED);
        conversation.echo(300_000).unwrap();
        datagram_socket(&site.lan, origin).unwrap().send(b"?").unwrap();
        assert!(router.receives_datagram(origin), "UDP to {origin}");
    }
    let _recorder = Echo::start(&site.lan, ECHO_PORT);
    assert_refused(tcp_seen_as(&neighbour, ORIGIN_V4));
    assert!(tcp_seen_as(&neighbour, LAN_V4).is_ok(), "a block is not for what the bridge only switches");
}
