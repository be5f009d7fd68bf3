use std::io::ErrorKind;

use hawser_host::{Exit, Intercept, Mode, Traffic};
use testkit::*;

use crate::router::*;

fn bypassing(traffic: Traffic, link: &str) -> Intercept {
    Intercept { bypasses: vec![(traffic, Some(vec![link.into()]))], ..closed() }
}

fn blocking(blocks: impl Into<Vec<(Traffic, bool)>>) -> Intercept {
    Intercept { blocks: blocks.into(), ..closed() }
}

fn direct(links: &[&str]) -> Intercept {
    Intercept { mode: Mode::Direct, exits: exits(links), ..bonding() }
}

#[test]
fn a_bypass_leaves_by_its_link_also_after_a_flap() {
    let Some(site) = Site::with_links(2) else { return };
    let traffic = Traffic { ports: vec![6999..=7000, 7000..=7005], ..Traffic::default() };
    let router = Router::start(&site, bypassing(traffic, "wan1"));
    let assert_bypassed = || {
        for origin in ORIGINS {
            for client in [&site.lan, &site.router] {
                assert_eq!(tcp_seen_as(client, origin).unwrap(), site.public_address(1, origin));
                assert_eq!(udp_seen_as(client, origin).unwrap(), site.public_address(1, origin));
                assert_eq!(Conversation::open(client, (origin, 80)).unwrap().seen_as.ip(), PROXIED);
            }
        }
    };
    assert_bypassed();
    Conversation::open(&site.router, (ORIGIN_V4, ECHO_PORT)).unwrap().echo(500_000).unwrap();

    site.unplug(1);
    wait_until("the link to go", || router.host.links().len() == 1);
    assert_refused(tcp_seen_as(&site.lan, ORIGIN_V4));

    site.plug(1);
    router.wait_for_link("wan1", |link| link.usable() && link.v6.is_some_and(|v6| v6.gateway.is_some()));
    assert_bypassed();
}

#[test]
fn a_bypass_reaches_one_of_two_modems_with_the_same_address() {
    let Some(site) = Site::new(&[LinkPlan::SAME_SUBNET; 2]) else { return };
    let _page = Echo::start(&site.modems[1], ECHO_PORT);
    let traffic = Traffic { destinations: vec!["192.168.8.1/32".parse().unwrap()], ..Traffic::default() };
    let _router = Router::start(&site, bypassing(traffic, "wan1"));
    assert_eq!(tcp_seen_as(&site.lan, "192.168.8.1".parse().unwrap()).unwrap(), site.wan_address(1, LAN_V4));
}

#[test]
fn the_first_rule_whose_conditions_all_hold_decides() {
    let Some(site) = Site::with_links(1) else { return };
    site.lan.ip("link set eth0 address 02:00:00:00:00:07").unwrap();
    let router = Router::start(&site, bonding());
    let subnets = |text: &[&str]| text.iter().map(|subnet| subnet.parse().unwrap()).collect::<Vec<_>>();
    let cases = [
        (Traffic { macs: vec![[2, 0, 0, 0, 0, 7]], ..Traffic::default() }, [true, true, false]),
        (Traffic { macs: vec![[2, 0, 0, 0, 0, 8]], ..Traffic::default() }, [false, false, false]),
        (Traffic { interfaces: vec!["l?n0".into()], ..Traffic::default() }, [true, true, false]),
        (Traffic { interfaces: vec!["absent".into()], ..Traffic::default() }, [false, false, false]),
        (
            Traffic { sources: subnets(&["192.168.50.2/24", "192.168.50.2/32"]), ..Traffic::default() },
            [true, false, false],
        ),
        (Traffic { destinations: subnets(&["2001:db8::/32"]), ..Traffic::default() }, [false, true, false]),
        (Traffic { protocols: vec![17], ports: vec![7000..=7000], ..Traffic::default() }, [false, false, false]),
        (Traffic { protocols: vec![1, 6], ports: vec![7000..=7000], ..Traffic::default() }, [true, true, true]),
        (Traffic { dscp: vec![0], ..Traffic::default() }, [true, true, true]),
        (Traffic { dscp: vec![46], ..Traffic::default() }, [false, false, false]),
    ];
    let refused = || {
        let flows = [(&site.lan, ORIGIN_V4), (&site.lan, ORIGIN_V6), (&site.router, ORIGIN_V4)];
        flows.map(|(client, origin)| {
            tcp_seen_as(client, origin).map_err(|error| assert_refused::<()>(Err(error))).is_err()
        })
    };
    for (rule, expected) in cases {
        router.apply(&site, blocking([(rule.clone(), true)]));
        assert_eq!(refused(), expected, "{rule:?}");
    }
    router.apply(
        &site,
        blocking([(Traffic { sources: vec![LAN_V4.into()], ..Traffic::default() }, false), (Traffic::default(), true)]),
    );
    assert_eq!(refused(), [false, true, true]);
}

#[test]
fn without_a_hub_new_flows_go_direct_or_are_refused_and_old_ones_stay() {
    let Some(site) = Site::with_links(2) else { return };
    let router = Router::start(&site, bonding());
    let bonded = Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).unwrap();
    let flows = ORIGINS.into_iter().flat_map(|origin| [(&site.lan, origin), (&site.router, origin)]);

    for (link, number) in [("wan0", 0), ("wan1", 1)] {
        router.apply(&site, direct(&[link]));
        for (client, origin) in flows.clone() {
            assert_eq!(tcp_seen_as(client, origin).unwrap(), site.public_address(number, origin));
            assert_eq!(udp_seen_as(client, origin).unwrap(), site.public_address(number, origin));
        }
    }
    let unbonded = Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).unwrap();
    bonded.echo(1000).unwrap();

    router.apply(&site, Intercept { exits: exits(&["wan0", "wan1"]), ..bonding() });
    unbonded.echo(1000).unwrap();

    router.apply(&site, Intercept { mode: Mode::Block, ..closed() });
    flows.for_each(|(client, origin)| assert_refused(tcp_seen_as(client, origin)));
    bonded.echo(1000).unwrap();
    assert_eq!(unbonded.echo(1000).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn open_flows_leave_a_link_that_is_no_longer_meant_for_them() {
    let Some(site) = Site::with_links(2) else { return };
    let router = Router::start(&site, bonding());
    let dear = Exit { interface: "wan1".into(), keeps_connections: false };
    let anything = Traffic::default();
    let changes = [
        Intercept { exits: [exits(&["wan0"]), vec![dear]].concat(), ..direct(&[]) },
        Intercept { confinements: vec![(anything.clone(), vec!["wan0".into()])], ..direct(&["wan1", "wan0"]) },
        direct(&["wan0"]),
    ];
    for change in changes {
        for (client, origin) in [(&site.lan, ORIGIN_V4), (&site.lan, ORIGIN_V6), (&site.router, ORIGIN_V4)] {
            router.apply(&site, direct(&["wan1"]));
            let (download, call) =
                (Conversation::open(client, (origin, ECHO_PORT)).unwrap(), datagram_socket(client, origin).unwrap());
            assert_eq!(ask(&call).unwrap(), site.public_address(1, origin));
            router.apply(&site, change.clone());
            assert!(download.echo(1000).is_err(), "{change:?}");
            // The first datagram makes the kernel forget the old address.
            let _ = call.send(b"?");
            assert_eq!(ask(&call).unwrap(), site.public_address(0, origin), "{change:?}");
        }
    }
    let download = Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).unwrap();
    router.apply(&site, Intercept { blocks: vec![(anything, true)], ..direct(&["wan0"]) });
    assert_eq!(download.echo(1000).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_udp_flow_moves_out_of_the_bond_and_back() {
    let Some(site) = Site::with_links(1) else { return };
    let router = Router::start(&site, bonding());
    let call = datagram_socket(&site.lan, ORIGIN_V4).unwrap();
    call.send(b"?").unwrap();
    assert!(router.receives_datagram(ORIGIN_V4));

    router.apply(&site, direct(&["wan0"]));
    call.send(b"?").unwrap();
    call.recv(&mut [0; 64]).unwrap();

    router.apply(&site, bonding());
    call.send(b"?").unwrap();
    assert!(router.receives_datagram(ORIGIN_V4));
}

#[test]
fn a_crash_can_fail_open_and_the_rules_still_hold() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["ping"])) else { return };
    let udp = Traffic { protocols: vec![17], ..Traffic::default() };
    let blocks = vec![(Traffic { ports: vec![80..=80], ..Traffic::default() }, true)];
    let (exits, confinements) = (exits(&["wan0", "wan1"]), vec![(udp, vec!["wan1".into()])]);
    crash(&site, Intercept { blocks, engine_blocks: true, exits, confinements, ..bonding() });
    let _web = Echo::start(&site.origin, 80);
    for origin in ORIGINS {
        assert_eq!(udp_seen_as(&site.lan, origin).unwrap(), site.public_address(1, origin));
        assert_refused(Conversation::open(&site.lan, (origin, 80)).map(drop));
        assert!(pings(&site.lan, origin));
    }
    for origin in ORIGINS {
        for client in [&site.lan, &site.router] {
            assert_eq!(tcp_seen_as(client, origin).unwrap(), site.public_address(0, origin));
        }
    }
}

#[test]
fn a_crash_fails_closed_until_undone() {
    let Some(site) = Site::with_links(1) else { return };
    crash(&site, closed());
    for origin in ORIGINS {
        assert_refused(tcp_seen_as(&site.lan, origin));
        assert_refused(tcp_seen_as(&site.router, origin));
        assert!(udp_seen_as(&site.router, origin).is_err());
    }
    assert!(undo(&site).unwrap());
    assert_eq!(tcp_seen_as(&site.router, ORIGIN_V4).unwrap(), site.public_address(0, ORIGIN_V4));
}
