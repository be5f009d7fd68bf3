//! What stays out of the bond, and what is left when it stops.

use std::net::IpAddr;

use testkit::{Conversation, ECHO_PORT, Echo, HUB_V4, LAN_V4, LinkPlan, ORIGIN_V4, ORIGIN_V6, Site};
use testkit::{assert_network_state, network_state, tcp_seen_as, udp_seen_as, wait_until};

use crate::{HAWSER, edit_config, wait_for_reason};

fn seen_on_port(site: &Site, to: IpAddr, port: u16) -> Option<IpAddr> {
    Conversation::open(&site.lan, (to, port)).ok().map(|conversation| conversation.seen_as.ip())
}

#[test]
fn a_bypass_by_port_keeps_to_its_link_and_survives_flaps() {
    let Some(site) = Site::with_links(2) else { return };
    let _service = Echo::start(&site.origin, 7001);
    let links = "[[link]]\ninterface = \"wan0\"\n[[link]]\nname = \"lte\"\ninterface = \"wan1\"";
    let (_hub, router) = site.bond(HAWSER, &format!("{links}\n[[bypass]]\nport = 7001\nlink = \"lte\""));
    let bypasses =
        || [ORIGIN_V4, ORIGIN_V6].map(|to| seen_on_port(&site, to, 7001) == Some(site.public_address(1, to)));
    wait_until("the bypass", || bypasses() == [true; 2]);

    site.set_up(1, false);
    wait_for_reason(&router, "lte", "down");
    assert_eq!(seen_on_port(&site, ORIGIN_V4, 7001), None, "it must not leak onto another link");
    site.set_up(1, true);
    wait_until("the bypass after a flap", || bypasses() == [true; 2]);

    site.unplug(1);
    site.plug(1);
    wait_until("the bypass on the new interface", || bypasses() == [true; 2]);
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), HUB_V4);
}

#[test]
fn a_bypass_by_prefix_or_device_moves_off_a_dead_link() {
    let Some(site) = Site::with_links(2) else { return };
    let (_hub, router) = site.bond(HAWSER, "[[bypass]]\ndestination = \"192.0.2.0/24\"");
    let mac = site.lan.sh("ip -br link show eth0").unwrap().split_whitespace().nth(2).unwrap().to_uppercase();
    let mut old = "destination = \"192.0.2.0/24\"".to_owned();
    for new in ["destination = \"203.0.113.0/24\"".into(), format!("source = \"{LAN_V4}\""), format!("mac = \"{mac}\"")]
    {
        edit_config(&router, &old, &new);
        router.run(&["reload"]);
        let direct = Some(site.public_address(0, ORIGIN_V4));
        wait_until(&new, || tcp_seen_as(&site.lan, ORIGIN_V4).ok() == direct);
        assert_eq!(udp_seen_as(&site.lan, ORIGIN_V4).ok(), direct, "{new}");
        old = new;
    }
    assert_eq!(tcp_seen_as(&site.router, ORIGIN_V4).unwrap(), HUB_V4, "other devices are still bonded");
    site.darken(0, true);
    wait_until("the bypass to move", || {
        tcp_seen_as(&site.lan, ORIGIN_V4).ok() == Some(site.public_address(1, ORIGIN_V4))
    });
}

#[test]
fn a_bypass_reaches_the_page_of_one_of_two_modems_with_the_same_address() {
    let Some(site) = Site::new(&[LinkPlan::SAME_SUBNET; 2]) else { return };
    let _page = Echo::start(&site.modems[1], 80);
    let _daemons = site.bond(HAWSER, "[[bypass]]\ndestination = \"192.168.8.1\"\nlink = \"wan1\"");
    let modem = "192.168.8.1".parse().unwrap();
    wait_until("the second modem's page", || seen_on_port(&site, modem, 80) == Some(site.wan_address(1, modem)));
}

#[test]
fn other_firewall_tables_and_inbound_connections_are_undisturbed_and_down_restores_all() {
    let Some(site) = Site::new(&[LinkPlan::ROUTED; 2]) else { return };
    let docker = "table ip docker {\nchain out {\ntype nat hook postrouting priority 100\nip saddr 172.17.0.0/16 masquerade\n}\n}";
    site.router.nft(docker).unwrap();
    let _ssh = Echo::start(&site.router, 22);
    let log_in = |link| Conversation::open(&site.origin, (site.wan_address(link, ORIGIN_V4), 22)).unwrap();
    let (earlier_login, before) = (log_in(0), network_state(&site.router));

    let (_hub, mut router) = site.bond(HAWSER, "");
    assert_eq!(site.router.nft("list tables").unwrap(), "table ip docker\ntable inet hawser\n");
    for login in [&earlier_login, &log_in(0), &log_in(1)] {
        login.echo(10_000).unwrap();
    }

    router.run(&["down"]);
    assert!(router.wait().success());
    assert_network_state(&site.router, &before);
    earlier_login.echo(10_000).unwrap();
}

#[test]
fn down_restores_all_after_sigkill_a_restart_or_a_hang() {
    let Some(site) = Site::with_links(2) else { return };
    let before = network_state(&site.router);
    let (_hub, mut router) = site.bond(HAWSER, "");
    router.kill();
    assert_ne!(network_state(&site.router), before);
    std::fs::rename(&router.config, site.dir.path().join("away")).unwrap();
    router.run(&["down"]);
    assert_eq!(network_state(&site.router), before, "`down` needs no config");

    std::fs::rename(site.dir.path().join("away"), &router.config).unwrap();
    for _ in 0..2 {
        router.kill();
        router.up();
        site.wait_for_bond();
    }
    router.signal(libc::SIGSTOP);
    router.run(&["down"]);
    assert_network_state(&site.router, &before);
}

#[test]
fn stopping_resets_open_connections_rather_than_leave_them_hanging() {
    let Some(site) = Site::with_links(1) else { return };
    let (_hub, mut router) = site.bond(HAWSER, "");
    let mut conversation = Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).unwrap();
    router.signal(libc::SIGINT);
    assert!(router.wait().success());
    let error = std::io::Read::read(&mut conversation.stream, &mut [0]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}
