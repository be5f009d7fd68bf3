//! One device, or one router, cannot take what the others need.

use testkit::*;

use crate::{HAWSER, bond_with};

#[test]
fn a_guest_that_fills_the_routers_table_gives_way() {
    let Some(site) = Site::with_links(1) else { return };
    let (mut hub, mut router) = site.configure(HAWSER, &[], "[limits]\nflows = 40");
    router.write_config(&router.read_config().replace("\"lan0\"", "\"lan0\", \"guest0\""));
    hub.up();
    router.up();
    site.wait_for_bond();
    site.assert_a_greedy_guest_displaces_nobody(60);
    assert!(has_warning(&router.status(), "router-limit"));
}

#[test]
fn a_guest_that_takes_the_hubs_sockets_or_its_ports_gives_way() {
    for (files, ports) in [(100, "32768 60999"), (4096, "40000 40039")] {
        let Some(site) = Site::with_links(1).filter(|_| has_programs(&["prlimit"])) else { return };
        site.hub.sysctl("net.ipv4.ip_local_port_range", ports).unwrap();
        let (mut hub, mut router) = site.configure(HAWSER, &[], "");
        router.write_config(&router.read_config().replace("\"lan0\"", "\"lan0\", \"guest0\""));
        let mut up = hub.command_under(&["prlimit", &format!("--nofile={files}")], &["up"]);
        hub.process = Some(Process::spawn(up.stderr(std::process::Stdio::null())).unwrap());
        router.up();
        site.wait_for_bond();
        if files == 100 {
            site.assert_a_greedy_guest_displaces_nobody(60);
        } else {
            let guest = site.add_host("guest0", "192.168.51", "fd00:51", 2);
            wait_for("the guest's way through the hub", || udp_seen_as(&guest, ORIGIN_V4));
            let taken = Vec::from_iter((0..60).map(|_| datagram_socket(&guest, ORIGIN_V4).unwrap()));
            wait_until("the hub's ports to run out", || {
                taken.iter().for_each(|socket| _ = socket.send(b"?"));
                has_warning(&hub.status(), "hub-limit")
            });
            let own = Vec::from_iter((0..10).map(|_| datagram_socket(&site.lan, ORIGIN_V4).unwrap()));
            own.iter().for_each(|socket| assert_eq!(ask(socket).unwrap(), HUB_V4));
        }
        assert!(has_warning(&hub.status(), "hub-limit"));
    }
}

#[test]
fn the_memory_limit_bounds_the_kernels_buffers() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = bond_with(&site, "", "[limits]\nmemory = \"2 MB\"");
    site.assert_stalled_uploads_fit(40, 4_000_000);
}

#[test]
fn a_guest_whose_connections_outgrow_a_small_machine_loses_some() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["unshare", "mount"])) else { return };
    let guest = site.add_host("guest0", "192.168.51", "fd00:51", 2);
    let (mut hub, mut router) = site.configure(HAWSER, &[], "");
    router.write_config(&router.read_config().replace("\"lan0\"", "\"lan0\", \"guest0\""));
    hub.up();
    // Three quarters of this holds 146 sockets.
    router.up_with_memory(1_000_000);
    site.wait_for_bond();
    let old = site.converse();
    let held = Vec::from_iter((0..200).filter_map(|_| Conversation::open(&guest, (ORIGIN_V4, ECHO_PORT)).ok()));
    let status = router.wait_for_warning("memory-full");
    assert!((100..=146).contains(&status["flows"]["open"].as_u64().unwrap()), "{}", status["flows"]["open"]);
    assert!(held[0].echo(1).is_err());
    old.echo(1000).unwrap();
    site.converse();
}
