use hawser_host::{Action, Intercept, Mode, Rule};
use testkit::*;

use crate::router::*;

fn bypass(link: &str) -> Action {
    Action::Bypass { link: Some(link.into()) }
}

fn with_rules(rules: impl Into<Vec<Rule>>) -> Intercept {
    Intercept { rules: rules.into(), fail_closed: true, ..bonding() }
}

#[test]
fn a_bypass_leaves_by_its_link_also_after_a_flap() {
    let Some(site) = Site::with_links(2) else { return };
    let rule = Rule { ports: vec![6999..=7000, 7000..=7005], action: bypass("wan1"), ..Rule::default() };
    let router = Router::start(&site, with_rules([rule]));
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
    let rule =
        Rule { destinations: vec!["192.168.8.1/32".parse().unwrap()], action: bypass("wan1"), ..Rule::default() };
    let _router = Router::start(&site, with_rules([rule]));
    assert_eq!(tcp_seen_as(&site.lan, "192.168.8.1".parse().unwrap()).unwrap(), site.wan_address(1, LAN_V4));
}

#[test]
fn the_first_rule_whose_conditions_all_hold_decides() {
    let Some(site) = Site::with_links(1) else { return };
    site.lan.ip("link set eth0 address 02:00:00:00:00:07").unwrap();
    let router = Router::start(&site, bonding());
    let block = Rule { action: Action::Block, ..Rule::default() };
    let subnets = |text: &[&str]| text.iter().map(|subnet| subnet.parse().unwrap()).collect::<Vec<_>>();
    let cases = [
        (Rule { macs: vec![[2, 0, 0, 0, 0, 7]], ..block.clone() }, [true, true, false]),
        (Rule { macs: vec![[2, 0, 0, 0, 0, 8]], ..block.clone() }, [false, false, false]),
        (Rule { interfaces: vec!["l?n0".into()], ..block.clone() }, [true, true, false]),
        (Rule { interfaces: vec!["absent".into()], ..block.clone() }, [false, false, false]),
        (Rule { sources: subnets(&["192.168.50.2/24", "192.168.50.2/32"]), ..block.clone() }, [true, false, false]),
        (Rule { destinations: subnets(&["2001:db8::/32"]), ..block.clone() }, [false, true, false]),
        (Rule { protocols: vec![17], ports: vec![7000..=7000], ..block.clone() }, [false, false, false]),
        (Rule { protocols: vec![6], source_ports: vec![1024..=65535], ..block.clone() }, [true, true, true]),
        (Rule { dscp: vec![0], ..block.clone() }, [true, true, true]),
        (Rule { dscp: vec![46], ..block.clone() }, [false, false, false]),
    ];
    let refused = || {
        let flows = [(&site.lan, ORIGIN_V4), (&site.lan, ORIGIN_V6), (&site.router, ORIGIN_V4)];
        flows.map(|(client, origin)| {
            tcp_seen_as(client, origin).map_err(|error| assert_refused::<()>(Err(error))).is_err()
        })
    };
    for (rule, expected) in cases {
        router.apply(&site, with_rules([rule.clone()]));
        assert_eq!(refused(), expected, "{rule:?}");
    }
    router.apply(&site, with_rules([Rule { sources: vec![LAN_V4.into()], ..Rule::default() }, block]));
    assert_eq!(refused(), [false, true, true]);
}

#[test]
fn without_a_hub_new_flows_go_direct_or_are_refused_and_old_ones_stay() {
    let Some(site) = Site::with_links(2) else { return };
    let router = Router::start(&site, bonding());
    let bonded = Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).unwrap();
    let flows = ORIGINS.into_iter().flat_map(|origin| [(&site.lan, origin), (&site.router, origin)]);

    for (link, number) in [(None, 0), (Some("wan1".into()), 1)] {
        router.apply(&site, Intercept { mode: Mode::Direct { link }, ..bonding() });
        for (client, origin) in flows.clone() {
            assert_eq!(tcp_seen_as(client, origin).unwrap(), site.public_address(number, origin));
            assert_eq!(udp_seen_as(client, origin).unwrap(), site.public_address(number, origin));
        }
    }
    let direct = Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).unwrap();
    bonded.echo(1000).unwrap();

    router.apply(&site, Intercept { mode: Mode::Block, ..bonding() });
    flows.for_each(|(client, origin)| assert_refused(tcp_seen_as(client, origin)));
    bonded.echo(1000).unwrap();

    router.apply(&site, bonding());
    direct.echo(1000).unwrap();
}

#[test]
fn a_udp_flow_moves_out_of_the_bond_and_back() {
    let Some(site) = Site::with_links(1) else { return };
    let router = Router::start(&site, bonding());
    let call = datagram_socket(&site.lan, ORIGIN_V4).unwrap();
    call.send(b"?").unwrap();
    assert!(router.receives_datagram(ORIGIN_V4));

    router.apply(&site, Intercept { mode: Mode::Direct { link: None }, ..bonding() });
    call.send(b"?").unwrap();
    call.recv(&mut [0; 64]).unwrap();

    router.apply(&site, bonding());
    call.send(b"?").unwrap();
    assert!(router.receives_datagram(ORIGIN_V4));
}

#[test]
fn a_crash_fails_open_by_default() {
    let Some(site) = Site::with_links(1) else { return };
    crash(&site, bonding());
    for origin in ORIGINS {
        for client in [&site.lan, &site.router] {
            assert_eq!(tcp_seen_as(client, origin).unwrap(), site.public_address(0, origin));
        }
    }
}

#[test]
fn a_crash_can_fail_closed_until_undone() {
    let Some(site) = Site::with_links(1) else { return };
    crash(&site, Intercept { fail_closed: true, ..bonding() });
    for origin in ORIGINS {
        assert_refused(tcp_seen_as(&site.lan, origin));
        assert_eq!(udp_seen_as(&site.router, origin).unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
    }
    assert!(undo(&site).unwrap());
    assert_eq!(tcp_seen_as(&site.router, ORIGIN_V4).unwrap(), site.public_address(0, ORIGIN_V4));
}
