//! Devices: one identity each, what they moved, and their caps and quotas.

use std::time::{Duration, Instant};

use serde_json::Value;
use testkit::{Conversation, ECHO_PORT, HUB_V4, LAN_V4, ORIGIN_V4, ORIGIN_V6, Site, datagram_socket, pings};
use testkit::{tcp_seen_as, udp_seen_as, wait_for, wait_until};

use crate::{ENGINES, HAWSER, bond_with};

const MAC: &str = "02:00:5e:10:00:01";

fn site() -> Option<Site> {
    let site = Site::with_links(2)?;
    site.lan.ip(&format!("link set eth0 address {MAC}")).unwrap();
    Some(site)
}

fn device(status: &Value) -> &Value {
    status["devices"].as_array().unwrap().iter().find(|device| device["mac"] == MAC).unwrap_or(&Value::Null)
}

#[test]
fn a_device_is_one_in_both_families_with_its_leases_name_and_all_that_it_moved() {
    for engine in ENGINES {
        let Some(site) = site() else { return };
        let leases = site.dir.path().join("leases");
        std::fs::write(&leases, format!("0 {MAC} {LAN_V4} phone *\n")).unwrap();
        let config = format!("leases = {leases:?}\n[[bypass]]\ndestination = \"{ORIGIN_V6}\"");
        let (_hub, router) = bond_with(&site, engine, &config);
        for origin in [ORIGIN_V4, ORIGIN_V6] {
            wait_for("a connection", || Conversation::open(&site.lan, (origin, ECHO_PORT))).echo(1_000_000).unwrap();
        }
        let moved = |status: &Value| ["up_bytes", "down_bytes"].map(|way| device(status)[way].as_u64().unwrap_or(0));
        let status = router
            .wait_for_status("the bytes, bonded and bypassed, of a device that is idle again", |status| {
                moved(status).iter().all(|bytes| *bytes >= 2_000_000) && device(status)["rate_bps"] == 0
            });
        assert!(moved(&status).iter().all(|bytes| *bytes < 2_400_000), "{status}");
        assert_eq!((&device(&status)["name"], &device(&status)["lan"]), (&"phone".into(), &"lan0".into()));
        assert_eq!(device(&status)["addresses"].as_array().unwrap().len(), 2, "{status}");
    }
}

#[test]
fn no_byte_goes_uncounted_while_the_firewall_is_reloaded() {
    let Some(site) = site() else { return };
    let (_hub, router) = site.bond(HAWSER, "");
    let (conversation, mut sent) = (site.converse(), 0);
    let send = || {
        conversation.echo(50_000).unwrap();
        sent += 50_000;
    };
    testkit::beside(send, || {
        for port in 1..6 {
            router.append_config(&format!("[[rule]]\nport = {port}\nblock = true"));
            router.run(&["reload"]);
        }
    });
    router.wait_for_status("every byte", |status| device(status)["up_bytes"].as_u64() >= Some(sent));
}

#[test]
fn a_lans_default_quota_refuses_a_spent_guest_on_every_path_even_after_a_crash() {
    let Some(site) = site() else { return };
    let other = site.add_host("lan1", "192.168.51", "fd00:51", 2);
    let extra = format!(
        "[[device]]\nlan_interface = \"lan0\"\nquota = \"500 kB/day\"\n[[bypass]]\ndestination = \"{ORIGIN_V6}\""
    );
    let (mut hub, mut router) = site.configure(HAWSER, &[], &extra);
    router.write_config(&router.read_config().replace("[\"lan0\"]", "[\"lan0\", \"lan1\"]"));
    hub.up();
    router.up();
    site.wait_for_bond();
    let open = site.converse();
    wait_until("the open connection to be reset", || open.echo(100_000).is_err());
    for _ in 0..2 {
        let status = router.wait_for_warning("device-quota-spent");
        assert!(device(&status)["quota"]["used_bytes"].as_u64() >= Some(500_000), "{status}");
        wait_for("another device's traffic", || tcp_seen_as(&other, ORIGIN_V4));
        for origin in [ORIGIN_V4, ORIGIN_V6] {
            assert_eq!(tcp_seen_as(&site.lan, origin).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
            assert!(udp_seen_as(&site.lan, origin).is_err() && !pings(&site.lan, origin));
        }
        assert!(pings(&site.lan, [192, 168, 50, 1].into()), "the router itself stays within reach");
        router.kill();
        router.up();
    }
    router.wait_for_state("connected");
    router.write_config(&router.read_config().replace("500 kB", "5 GB"));
    router.run(&["reload"]);
    site.wait_for_bond();
}

#[test]
fn a_cap_holds_for_all_of_a_devices_addresses_together() {
    const CAP: f64 = 100_000.0;
    let Some(site) = site() else { return };
    let (_hub, router) = site.bond(HAWSER, &format!("[[device]]\nmac = \"{MAC}\"\ncap_down = \"100 kB/s\""));
    wait_for("IPv6", || udp_seen_as(&site.lan, ORIGIN_V6));
    router.wait_for_status("both addresses", |status| device(status)["addresses"][1].is_string());
    let sockets = [ORIGIN_V4, ORIGIN_V6].map(|origin| datagram_socket(&site.lan, origin).unwrap());
    sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let (start, mut received) = (Instant::now(), 0);
    // The bound is on bytes for the time that passed, so a slow machine cannot break it.
    while received < 500_000 {
        assert!(start.elapsed() < Duration::from_secs(60), "only {received} bytes came");
        for socket in &sockets {
            socket.send(&[0; 1000]).unwrap();
            received += std::iter::from_fn(|| socket.recv(&mut [0; 2000]).ok()).sum::<usize>();
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    // The bucket starts with a second's worth, and one packet of the largest size.
    let allowed = CAP * (start.elapsed().as_secs_f64() + 1.0) + 65_536.0;
    assert!(received as f64 <= allowed, "{received} bytes, of {allowed} allowed");
}

#[test]
fn a_rule_knows_a_device_by_its_mac_under_any_address_and_status_shows_its_name() {
    let Some(site) = site() else { return };
    let rules = format!(
        "[[rule]]\nmac = \"{MAC}\"\nprotocol = \"udp\"\nblock = true\n\
         [[rule]]\nname = \"not the first\"\nmac = \"{MAC}\"\nlinks = \"!wan0\""
    );
    let (_hub, router) = site.bond(HAWSER, &rules);
    let before = [0, 1].map(|link| site.link_bytes(link).0);
    let conversation = site.converse();
    conversation.echo(1_000_000).unwrap();
    let sent = [0, 1].map(|link| site.link_bytes(link).0 - before[link]);
    assert!(sent[0] < 200_000 && sent[1] > 1_000_000, "{sent:?}");
    assert_eq!(router.status()["flows"]["busiest"][0]["rule"], "not the first");

    // The router has never heard of this address when its first datagram comes.
    wait_for("IPv6", || tcp_seen_as(&site.lan, ORIGIN_V6));
    site.lan
        .ip("addr add fd00:50::77/64 dev eth0\nroute replace default via fd00:50::1 src fd00:50::77 metric 1")
        .unwrap();
    for origin in [ORIGIN_V6, ORIGIN_V4] {
        assert!(udp_seen_as(&site.lan, origin).is_err(), "{origin}");
    }
    assert_eq!(udp_seen_as(&site.router, ORIGIN_V4).unwrap(), HUB_V4);
}
