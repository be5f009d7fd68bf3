//! A hub that restarts, guards its surroundings, and stands up to strangers and greedy routers.

use std::net::Ipv4Addr;

use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use testkit::*;

use crate::proxy_port::{bond_by_proxy, socks};
use crate::*;

const SOCKS_NOT_ALLOWED: u8 = 2;

fn counter(status: &Value, name: &str) -> u64 {
    status["counters"][name].as_u64().unwrap()
}

#[test]
fn after_a_hub_crash_the_router_reconnects_resets_lost_flows_and_forwards_again() {
    let Some(site) = Site::with_links(2) else { return };
    let forward = format!("[[forward]]\nprotocol = \"tcp\"\nport = 8080\nto = \"{LAN_V4}:{ECHO_PORT}\"");
    let (mut hub, _router) = bond_with(&site, "forwards = [8080]", &forward);
    let (_camera, listener) = (Echo::start(&site.lan, ECHO_PORT), listen(&site.origin, 80));
    let (client, server) = (dial(&site.lan, (ORIGIN_V4, 80)), listener.accept().unwrap().0);
    let (phone, far_end) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5060));
    pass(&phone, (ORIGIN_V4, 5060), &far_end, b"before");

    hub.kill();
    assert!(is_reset(Ok(server)), "a cut must not look like the end of an upload");
    hub.up();
    assert!(is_reset(client));
    site.wait_for_bond();
    pass(&phone, (ORIGIN_V4, 5060), &far_end, b"after");
    wait_for("the forward", || Conversation::open(&site.origin, (HUB_V4, 8080)));
}

#[test]
fn after_a_router_crash_the_hub_resets_its_old_connections() {
    let Some(site) = Site::with_links(1) else { return };
    let (_hub, mut router) = site.bond(HAWSER, "");
    let listener = listen(&site.origin, 80);
    let (client, server) = (dial(&site.lan, (ORIGIN_V4, 80)), listener.accept().unwrap().0);
    router.kill();
    assert!(is_reset(client));
    router.up();
    assert!(is_reset(Ok(server)));
    site.wait_for_bond();
}

#[test]
fn a_router_that_wakes_in_1970_connects_to_a_hub_that_knew_it_today() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["faketime"])) else { return };
    let (_hub, mut router) = site.bond(HAWSER, "");
    router.kill();
    let library = site.router.sh("faketime -f +0 printenv LD_PRELOAD").unwrap();
    let clock =
        [("LD_PRELOAD", library.trim()), ("FAKETIME", "@1970-01-02 00:00:00"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")];
    assert_eq!(site.router.command("date").arg("+%Y").envs(clock).output().unwrap().stdout, b"1970\n");
    let mut up = router.command(&["up"]);
    router.process = Some(Process::spawn(up.envs(clock).stderr(std::process::Stdio::null())).unwrap());
    router.wait_for_state("connected");
    site.wait_for_bond();
}

#[test]
fn the_guard_keeps_routers_from_the_hub_and_its_private_networks_however_they_are_named() {
    let Some(site) = Site::with_links(1) else { return };
    site.origin.ip("addr add 10.9.9.9/32 dev eth0").unwrap();
    site.net.ip(&format!("route add 10.9.9.9 via {ORIGIN_V4}")).unwrap();
    site.serve();
    let _private_service = Echo::start(&site.hub, ECHO_PORT);
    let (hub, _router) = bond_by_proxy(&site, "", "");
    let ask = |host: &str| socks(&site, 1, host, ECHO_PORT).1;
    let (own_v4, own_v6) = (HUB_V4.to_string(), HUB_V6.to_string());
    // The last is 127.0.0.1 to the system's resolver, but a name to anything that reads only dotted quads.
    let refused =
        [&own_v4, &own_v6, "10.9.9.9", "127.0.0.1", "0.0.0.0", "::1", "::ffff:127.0.0.1", "localhost", "2130706433"];
    for host in refused {
        assert_eq!(ask(host), SOCKS_NOT_ALLOWED, "{host}");
    }
    assert_eq!(counter(&hub.status(), "flows_refused_by_guard"), refused.len() as u64);
    assert_eq!(ask(&ORIGIN_V4.to_string()), 0);

    hub.append_config("[destinations]\nallow = [\"10.9.0.0/16\"]");
    hub.run(&["reload"]);
    assert_eq!([ask("10.9.9.9"), ask("127.0.0.1")], [0, SOCKS_NOT_ALLOWED]);
}

#[test]
fn the_guard_holds_for_udp_and_ping() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["ping"])) else { return };
    site.hub.ip("addr add 198.51.100.3/24 dev eth0").unwrap();
    let _daemons = site.bond(HAWSER, "");
    let own = Ipv4Addr::new(198, 51, 100, 3);
    let (service, client) = (udp_socket(&site.hub, 5000), udp_socket(&site.lan, 0));
    client.connect((own, 5000)).unwrap();
    wait_until("an ICMP error", || {
        client
            .send(b"?")
            .and_then(|_| receive(&client))
            .is_err_and(|error| error.kind() == io::ErrorKind::HostUnreachable)
    });
    assert!(receive(&service).is_err());
    assert!(!pings(&site.lan, own.into()));
}

#[test]
fn a_router_at_its_limit_is_refused_clearly_and_another_is_not() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, router) = bond_with(&site, "[limits]\nflows = 20", "");
    let mut held: Vec<_> = (0..20).map(|_| site.converse()).collect();
    assert!(is_reset(dial(&site.lan, (ORIGIN_V4, ECHO_PORT))));
    assert!(has_warning(&router.status(), "router-limit"));

    let mut neighbour = Daemon::new(HAWSER, &site.modems[0], site.dir.path(), "neighbour");
    neighbour.write_config(&hub.run(&["invite", "neighbour"]));
    neighbour.up();
    neighbour.wait_for_state("connected");
    wait_until("the other router's connection", || {
        tcp_seen_as(&site.modems[0], ORIGIN_V4).is_ok_and(|ip| ip == HUB_V4)
    });

    held.pop().unwrap().echo(1000).unwrap();
    site.converse();
}

#[test]
fn a_router_cannot_take_all_of_the_hubs_descriptors() {
    const DESCRIPTORS: usize = 100;
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["prlimit"])) else { return };
    let (mut hub, mut router) = site.configure(HAWSER, &[], "");
    let mut up = hub.command_under(&["prlimit", &format!("--nofile={DESCRIPTORS}")], &["up"]);
    hub.process = Some(Process::spawn(up.stderr(std::process::Stdio::null())).unwrap());
    router.up();
    site.wait_for_bond();

    let attempts = (0..DESCRIPTORS).filter_map(|_| Conversation::open(&site.lan, (ORIGIN_V4, ECHO_PORT)).ok());
    let held: Vec<_> = attempts.collect();
    assert!(held.len() <= DESCRIPTORS / 2, "{} connections were made", held.len());
    assert!(has_warning(&router.status(), "hub-limit") && has_warning(&hub.status(), "hub-limit"));
    held[0].echo(1000).unwrap();
    drop(held);
    site.converse();
}

#[test]
fn junk_and_replays_get_no_larger_answer_and_disturb_nobody() {
    let Some(site) = Site::with_links(2) else { return };
    // The second link leads to an eavesdropper, who so collects a real handshake.
    let eavesdropper = udp_socket(&site.origin, HUB_PORT);
    let links =
        format!("[[link]]\ninterface = \"wan0\"\n[[link]]\ninterface = \"wan1\"\nhub = \"{ORIGIN_V4}:{HUB_PORT}\"");
    let (mut hub, mut router) = site.configure(HAWSER, &[], &links);
    router.up();
    let (handshake, _) = wait_for("a handshake", || receive(&eavesdropper));
    hub.up();
    site.wait_for_bond();
    let (conversation, attacker) = (site.converse(), udp_socket(&site.origin, 0));
    attacker.connect((HUB_V4, HUB_PORT)).unwrap();

    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut junk = || {
        let mut bytes = vec![0; rng.random_range(1..1400)];
        rng.fill_bytes(&mut bytes);
        bytes
    };
    for _ in 0..2000 {
        attacker.send(&junk()).unwrap();
    }
    assert!(receive(&attacker).is_err(), "a stranger was answered");

    let idlers: Vec<_> = (0..400).map(|_| dial(&site.origin, (HUB_V4, HUB_PORT)).unwrap()).collect();
    let flood = || {
        for _ in 0..20 {
            let _ = (attacker.send(&junk()), attacker.send(&handshake));
        }
        thread::sleep(Duration::from_millis(1));
    };
    beside(flood, || {
        conversation.echo(3_000_000).unwrap();
        hub.wait_for_status("replays to be counted", |status| counter(status, "packets_replayed") > 100);
    });
    assert!(std::iter::from_fn(|| receive(&attacker).ok()).all(|(answer, _)| answer.len() <= handshake.len()));
    let status = hub.status();
    assert!(counter(&status, "packets_malformed") + counter(&status, "packets_unauthenticated") > 100);
    assert!(is_reset(Ok(idlers.into_iter().next().unwrap())), "silent connections are kept without limit");
    conversation.echo(1000).unwrap();
}
