//! Links that move, lie, or carry only some packets.

use testkit::*;

use crate::*;

const UDP_ONLY: &str = "[[link]]\ninterface = \"wan*\"\ncarrier = \"udp\"";

fn public_address(hub: &Daemon) -> SocketAddr {
    let remote = |status: &Value| link(&status["routers"][0], "wan0")["remote"].as_str()?.parse().ok();
    remote(&hub.wait_for_status("the link's address", |status| remote(status).is_some())).unwrap()
}

#[test]
fn a_link_follows_its_modem_to_a_new_public_address() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, _router) = site.bond(HAWSER, UDP_ONLY);
    let conversation = site.converse();
    let renumber =
        "addr del 198.18.0.2/24 dev eth0\naddr add 198.18.0.77/24 dev eth0\nroute replace default via 198.18.0.1";
    site.modems[0].ip(renumber).unwrap();
    conversation.echo(500_000).unwrap();
    assert_eq!(public_address(&hub).ip().to_string(), "198.18.0.77");
}

#[test]
fn a_link_whose_port_has_gone_bad_tries_a_fresh_one() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, _router) = site.bond(HAWSER, UDP_ONLY);
    let (conversation, port) = (site.converse(), public_address(&hub).port());
    site.filter(0, &format!("udp sport {port} drop"));
    conversation.echo(100_000).unwrap();
    assert_ne!(public_address(&hub).port(), port);
}

#[test]
fn two_modems_with_the_same_address_and_gateway_both_carry() {
    let Some(site) = Site::new(&[LinkPlan { same_subnet: true, ..LinkPlan::shaped(20) }; 2]) else { return };
    let (_hub, router) = site.bond(HAWSER, "");
    for name in ["wan0", "wan1"] {
        wait_for_link(&router, name, "healthy", "udp");
    }
    site.converse().echo(5_000_000).unwrap();
    for link in 0..2 {
        let (sent, received) = site.link_bytes(link);
        assert!(sent > 500_000 && received > 500_000, "link {link} sent {sent} bytes and received {received}");
    }
}

#[test]
fn the_hub_answers_from_whichever_address_a_link_uses() {
    let Some(site) = Site::with_links(2) else { return };
    site.hub.ip("addr add 198.51.100.3/24 dev eth0\naddr add 2001:db8:b::3/64 dev eth0").unwrap();
    let link = |name, hub| format!("[[link]]\ninterface = \"{name}\"\ncarrier = \"udp\"\nhub = \"{hub}:{HUB_PORT}\"\n");
    let links = link("wan0", "198.51.100.3") + &link("wan1", "[2001:db8:b::2]");
    let (_hub, router) = site.bond(HAWSER, &links);
    for name in ["wan0", "wan1"] {
        wait_for_link(&router, name, "healthy", "udp");
    }
}

#[test]
fn large_packets_that_vanish_are_noticed_at_the_start_and_later() {
    // With a rate, the modem sees packets one by one rather than in offloaded bundles.
    let Some(site) = Site::new(&[LinkPlan::shaped(50)]) else { return };
    for (end, device) in [(&site.router, "wan0"), (&site.hub, "eth0")] {
        end.ip(&format!("link set {device} gso_max_segs 1")).unwrap();
    }
    site.filter(0, "meta length > 1400 drop");
    let (_hub, router) = site.bond(HAWSER, UDP_ONLY);
    let conversation = site.converse();
    for limit in [1400, 1000] {
        site.filter(0, &format!("meta length > {limit} drop"));
        conversation.echo(1_000_000).unwrap();
        router.wait_for_status(&format!("an MTU just under {limit}"), |status| {
            conversation.echo(50_000).unwrap();
            link(status, "wan0")["mtu"].as_u64().is_some_and(|mtu| (limit - 150..=limit).contains(&mtu))
        });
    }
}

#[test]
fn a_link_whose_udp_is_blocked_moves_to_tcp_and_back() {
    let Some(site) = Site::new(&[LinkPlan::shaped(50)]) else { return };
    site.filter(0, "meta l4proto udp drop");
    let (hub, router) = site.bond(HAWSER, "");
    let conversation = site.converse();
    for (rule, carrier) in [("meta l4proto udp drop", "tcp"), ("", "udp"), ("meta l4proto udp drop", "tcp")] {
        site.filter(0, rule);
        conversation.echo(2_000_000).unwrap();
        wait_for_link(&router, "wan0", "healthy", carrier);
        hub.wait_for_status("the hub to agree", |status| link(&status["routers"][0], "wan0")["carrier"] == carrier);
        wait_for("UDP inside", || udp_seen_as(&site.lan, ORIGIN_V4));
    }
}

#[test]
fn a_link_whose_udp_is_throttled_gets_tcp_until_the_throttle_is_lifted() {
    let Some(site) = Site::new(&[LinkPlan::shaped(30)]) else { return };
    site.filter(0, "meta l4proto udp limit rate over 50 kbytes/second drop");
    let (_hub, router) = site.bond(HAWSER, "");
    let conversation = site.converse();
    beside(
        || conversation.echo(1_000_000).unwrap(),
        || {
            router.wait_for_status("TCP", |status| link(status, "wan0")["carrier"] == "tcp");
            site.filter(0, "");
            wait_for_link(&router, "wan0", "healthy", "udp");
        },
    );
}

#[test]
fn a_link_that_is_set_to_tcp_sends_no_udp_and_reconnects() {
    let Some(site) = Site::with_links(1) else { return };
    site.filter(0, "meta l4proto udp counter");
    let (_hub, router) = site.bond(HAWSER, "[[link]]\ninterface = \"wan0\"\ncarrier = \"tcp\"");
    let conversation = site.converse();
    conversation.echo(5_000_000).unwrap();
    assert!(site.modems[0].sh("nft list table inet f").unwrap().contains("counter packets 0 "));

    site.filter(0, "meta l4proto tcp reject with tcp reset");
    thread::scope(|scope| {
        scope.spawn(|| conversation.echo(1_000_000).unwrap());
        wait_for_link(&router, "wan0", "failed", "tcp");
        site.filter(0, "");
    });
}

#[test]
fn a_link_that_answers_pings_and_carries_nothing_is_not_called_healthy() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["ping"])) else { return };
    let (_hub, router) = site.bond(HAWSER, "");
    wait_for_link(&router, "wan0", "healthy", "udp");
    let conversation = site.converse();
    site.filter(0, "meta l4proto != icmp drop");
    router.wait_for_status("the link to fail", |status| {
        conversation.echo(200_000).unwrap();
        link(status, "wan0")["state"] == "failed"
    });
    wait_until("a ping through the modem", || pings(&site.modems[0], HUB_V4));
}

#[test]
fn a_call_keeps_its_public_address_and_port_when_its_link_fails() {
    let Some(site) = Site::with_links(2) else { return };
    let _daemons = site.bond(HAWSER, "");
    let (phone, far_end) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5060));
    let outside = pass(&phone, (ORIGIN_V4, 5060), &far_end, b"invite");
    for dark in 0..2 {
        site.darken(1 - dark, false);
        site.darken(dark, true);
        assert_eq!(pass(&phone, (ORIGIN_V4, 5060), &far_end, &[dark as u8]), outside);
        pass(&far_end, outside, &phone, &[dark as u8]);
    }
}
