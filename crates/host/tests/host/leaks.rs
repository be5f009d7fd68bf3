//! What a flushed firewall or a hostile network must not let out, or in.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use hawser_host::{Desired, Host, Intercept, Scope};
use testkit::*;

use crate::router::*;

/// Counts the packets that reach a modem from the router for the echo port, or that come from it.
struct Tap<'a>(&'a Namespace);

impl<'a> Tap<'a> {
    fn on(modem: &'a Namespace) -> Self {
        let count = |port| format!("iifname radio meta l4proto {{ tcp, udp }} th {port} {ECHO_PORT} counter name seen");
        let pings = ["icmp", "icmpv6"].map(|icmp| format!("iifname radio {icmp} type echo-request counter name seen"));
        let rules = [[count("dport"), count("sport")], pings].concat().join("\n");
        let chain = format!("chain tap {{\ntype filter hook prerouting priority -500;\n{rules}\n}}");
        modem.nft(&format!("table inet tap {{\ncounter seen {{}}\n{chain}\n}}")).unwrap();
        Self(modem)
    }

    #[track_caller]
    fn assert_silent(&self) {
        let counter = self.0.sh("nft list counter inet tap seen").unwrap();
        assert!(counter.contains("packets 0 "), "{counter}");
    }
}

/// Whether a datagram from `from` arrives at `to` on the `host`. It need not be answered.
fn arrives(from: &Namespace, host: &Namespace, to: IpAddr) -> bool {
    // A child that another test is starting holds a copy of the last call's socket for a moment.
    let listener = testkit::wait_for("the port", || host.run(|| UdpSocket::bind((to, ECHO_PORT))).unwrap());
    listener.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    datagram_socket(from, to).unwrap().send(b"?").unwrap();
    listener.recv(&mut [0; 8]).is_ok()
}

fn route_to_lan(modem: &Namespace, number: usize) {
    let routes =
        format!("route add 192.168.50.0/24 via 192.168.{number}.10\nroute add fd00:50::/64 via fd00:{number}::10");
    modem.ip(&routes).unwrap();
}

/// With the daemon dead nothing restores the table, so this is the moment after a flush, held still.
#[test]
fn nothing_passes_while_the_firewall_is_gone() {
    let Some(site) = Site::new(&[LinkPlan::ROUTED]).filter(|_| has_programs(&["ping"])) else { return };
    let guest = site.add_host("lan1", "192.168.51", "fd00:51", 2);
    route_to_lan(&site.modems[0], 100);
    let router = Router::start(&site, closed());
    let flows = || ORIGINS.into_iter().flat_map(|origin| [(&site.lan, origin), (&site.router, origin)]);
    let calls: Vec<_> = flows().map(|(client, origin)| datagram_socket(client, origin).unwrap()).collect();
    let talks: Vec<_> =
        flows().map(|(client, origin)| Conversation::open(client, (origin, ECHO_PORT)).unwrap()).collect();
    calls.iter().for_each(|call| drop(call.send(b"?")));
    drop(router);
    site.router.sh("nft flush ruleset").unwrap();

    let tap = Tap::on(&site.modems[0]);
    calls.iter().for_each(|call| drop(call.send(b"?")));
    talks.iter().for_each(|talk| drop(std::io::Write::write(&mut &talk.stream, b"?")));
    for (client, origin) in flows() {
        let connect = || std::net::TcpStream::connect_timeout(&(origin, ECHO_PORT).into(), Duration::from_millis(100));
        assert!(client.run(connect).unwrap().is_err());
        let _ = datagram_socket(client, origin).and_then(|socket| socket.send(b"?"));
        assert!(client.sh(&format!("ping -n -c1 -W0.1 {origin}")).is_err());
    }
    for device in [LAN_V4, LAN_V6] {
        assert!(!arrives(&guest, &site.lan, device) && !arrives(&site.modems[0], &site.lan, device));
    }
    tap.assert_silent();

    let _ssh = Echo::start(&site.router, ECHO_PORT);
    for origin in ORIGINS {
        assert_eq!(tcp_seen_as(&site.origin, site.wan_address(0, origin)).unwrap(), origin);
    }
}

#[test]
fn a_links_netmask_and_routes_draw_nothing_out_of_the_bond() {
    let leases = [
        "route del default dev wan1\nroute add 0.0.0.0/1 via 192.168.101.1\nroute add 128.0.0.0/1 via 192.168.101.1
         route del ::/0 dev wan1\nroute add 2000::/3 via fd00:101::1",
        "addr add 192.168.101.11/1 dev wan1\naddr add 2001:db8::10/16 dev wan1",
        "addr add 203.0.113.77/24 dev wan1\naddr add 2001:db8:c::77/64 dev wan1",
        "addr add 10.9.9.9 peer 203.0.113.2 dev wan1\nroute add 2001:db8:c::2 via fd00:101::1",
        "addr add 192.168.50.3/30 dev wan1\nroute add fd00:50::2 via fd00:101::1",
        "route add 192.168.50.2 via 192.168.101.1\naddr add fd00:50::3/126 dev wan1",
    ];
    // As a link that was found, as one that is listed, and as a modem that is not used at all.
    for patterns in [vec![], vec!["wan*".to_owned()], vec!["wan0".to_owned()]] {
        for lease in leases {
            let Some(site) = Site::with_links(2) else { return };
            let router = Router::start(&site, closed());
            let desired = Desired { links: patterns.clone(), scope: Scope::Intercept(closed()) };
            let apply = || site.router.run(|| router.host.apply(desired.clone())).unwrap().unwrap();
            apply();
            let tap = Tap::on(&site.modems[1]);
            site.router.ip(lease).unwrap();
            apply();
            for origin in ORIGINS {
                for client in [&site.lan, &site.router] {
                    assert_eq!(tcp_seen_as(client, origin).expect(lease), PROXIED, "{patterns:?} {lease}");
                    datagram_socket(client, origin).unwrap().send(b"?").unwrap();
                    assert!(router.receives_datagram(origin), "{patterns:?} {lease}");
                }
            }
            tap.assert_silent();
        }
    }
}

#[test]
fn two_halves_from_dhcp_make_a_link_and_a_wide_private_netmask_reaches_only_the_modem() {
    let Some(site) = Site::with_links(1) else { return };
    site.modems[0].ip("addr add 10.200.0.1/8 dev radio").unwrap();
    let halves =
        ["0.0.0.0/1", "128.0.0.0/1"].map(|half| format!("route add {half} via 10.200.0.1 proto dhcp")).join("\n");
    site.router.sh("ip addr flush dev wan0; ip -6 route flush dev wan0").unwrap();
    site.router.ip(&format!("addr add 10.1.2.3/8 dev wan0\n{halves}")).unwrap();
    let _page = Echo::start(&site.modems[0], ECHO_PORT);
    let router = Router::start(&site, closed());
    site.router
        .run(|| router.host.apply(Desired { links: vec![], scope: Scope::Intercept(closed()) }))
        .unwrap()
        .unwrap();

    let link = router.wait_for_link("wan0", |link| link.usable());
    assert_eq!(seen_by_link(&site, &link, ORIGIN_V4).unwrap(), site.public_address(0, ORIGIN_V4));
    let seen = |address: &str| tcp_seen_as(&site.lan, address.parse().unwrap()).unwrap().to_string();
    assert_eq!(seen("10.200.0.1"), "10.1.2.3");
    assert_eq!(seen("10.20.0.1"), PROXIED.to_string(), "an office behind the hub");
}

#[test]
fn no_link_is_a_way_into_the_lan_nor_is_one_that_was_a_link() {
    for routes_by_choice in [false, true] {
        let Some(site) = Site::with_links(2) else { return };
        if routes_by_choice {
            site.router.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1").unwrap();
        }
        let office = site.add_host("vpn0", "10.8.0", "fd00:8", 2);
        route_to_lan(&site.modems[1], 101);
        let router = Router::start(&site, closed());
        let assert_shut = || {
            for device in [LAN_V4, LAN_V6] {
                assert!(!arrives(&site.modems[1], &site.lan, device), "{device}");
            }
        };
        assert_shut();
        site.router.ip("route del default dev wan1\nroute del ::/0 dev wan1").unwrap();
        let only_wan0 = Desired { links: vec!["wan0".into()], scope: Scope::Intercept(closed()) };
        site.router.run(|| router.host.apply(only_wan0)).unwrap().unwrap();
        assert_shut();

        let _camera = routes_by_choice.then(|| Echo::start(&site.lan, ECHO_PORT));
        for device in [LAN_V4, LAN_V6] {
            match routes_by_choice {
                true => assert!(tcp_seen_as(&office, device).is_ok()),
                false => assert!(!arrives(&office, &site.lan, device)),
            }
        }
    }
}

#[test]
fn a_start_that_fails_leaves_an_earlier_block_in_place() {
    let Some(site) = Site::with_links(1) else { return };
    crash(&site, closed());
    let refused_by_nft = Intercept { lan: vec!["a name that no interface could have".into()], ..closed() };
    let started = site.router.run(|| Host::start(site.dir.path(), desired(refused_by_nft), |_| {})).unwrap();
    assert!(started.is_err());
    assert_refused(tcp_seen_as(&site.lan, ORIGIN_V4));
}
