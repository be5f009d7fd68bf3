//! How the engine meets dead links, restarts and crashes.

use std::io::{ErrorKind, Read};

use testkit::*;

use crate::support::*;

#[test]
fn a_dead_first_link_stops_nothing_and_each_returning_link_rejoins() {
    let Some(site) = Site::new(&[SHAPED; 2]) else { return };
    site.darken(0, true);
    let (mut hub, mut router) = site.configure(HAWSER, &["--engine", "mptcp"], "[[link]]\ninterface = \"wan*\"");
    hub.up();
    router.up();
    site.wait_for_bond();
    let conversation = converse(&site.lan, ORIGIN_V4);
    let transfer = || conversation.echo(300_000).unwrap();
    transfer();

    site.darken(0, false);
    wait_for_load_on(&site, &[0, 1], transfer);

    // This is the link that the connection began on.
    site.darken(1, true);
    transfer();
    assert_eq!(converse(&site.lan, ORIGIN_V4).seen_as.ip(), HUB_V4);
    wait_for_link(&router, 1, "failed");
    site.darken(1, false);
    wait_for_load_on(&site, &[0, 1], transfer);

    site.unplug(0);
    transfer();
    site.plug(0);
    wait_for_load_on(&site, &[0, 1], transfer);
}

#[test]
fn a_connection_outlives_an_outage_of_every_link() {
    let Some(site) = Site::with_links(2) else { return };
    let (_hub, router) = start_engine(&site, "");
    let conversation = converse(&site.lan, ORIGIN_V4);
    (0..2).for_each(|link| site.darken(link, true));
    (0..2).for_each(|link| wait_for_link(&router, link, "failed"));
    site.darken(0, false);
    conversation.echo(100_000).unwrap();
}

#[test]
fn a_restarted_hub_resets_old_connections_and_serves_new_ones() {
    let Some(site) = Site::with_links(2) else { return };
    let (mut hub, _router) = start_engine(&site, "[bond]\nwithout_hub = \"wait\"");
    let mut lost = converse(&site.lan, ORIGIN_V4);
    hub.kill();
    hub.up();
    assert_eq!(lost.stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    site.wait_for_bond();
}

#[test]
fn a_revoked_router_is_cut_off() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, router) = start_engine(&site, "");
    hub.run(&["revoke", "boat"]);
    wait_for_link(&router, 0, "failed");
    assert_eq!(hub.status()["flows"]["open"], 0);
}

#[test]
fn a_connection_never_stays_on_one_link_unnoticed() {
    let Some(site) = Site::with_links(2) else { return };
    let (_hub, router) = start_engine(&site, "");
    let joins = "type filter hook input priority 0; tcp option mptcp subtype 1 reject with tcp reset;";
    site.hub.nft(&format!("table inet joins {{\nchain early {{ {joins} }}\n}}")).unwrap();
    let _on_one_link = converse(&site.lan, ORIGIN_V4);
    router.wait_for_warning("mptcp-single-path");

    let strip = format!("type filter hook prerouting priority 0; {STRIP_MPTCP};");
    site.hub.nft(&format!("table inet strip {{\nchain early {{ {strip} }}\n}}")).unwrap();
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap_err().kind(), ErrorKind::ConnectionReset);
    router.wait_for_warning("mptcp-fallback");
}

#[test]
fn down_restores_both_machines_also_after_sigkill() {
    let Some(site) = Site::with_links(2) else { return };
    let before = [network_state(&site.hub), network_state(&site.router)];
    let (mut hub, mut router) = start_engine(&site, "[mptcp]\ndirect = true");
    for killed in [true, false] {
        converse(&site.lan, ORIGIN_V4).echo(500_000).unwrap();
        for (daemon, host, before) in [(&mut hub, &site.hub, &before[0]), (&mut router, &site.router, &before[1])] {
            if killed {
                daemon.kill();
            }
            daemon.run(&["down"]);
            assert_network_state(host, before);
            daemon.up();
        }
        site.wait_for_bond();
    }
}

#[test]
fn a_hub_of_the_other_engine_is_named() {
    for flags in [&["--engine", "mptcp"][..], &[]] {
        let Some(site) = Site::with_links(1) else { return };
        let (mut hub, mut router) = site.configure(HAWSER, flags, "[bond]\nfailover = \"1 s\"");
        let (config, line) = (std::fs::read_to_string(&router.config).unwrap(), "engine = \"mptcp\"\n");
        router.write_config(&if flags.is_empty() { format!("{line}{config}") } else { config.replace(line, "") });
        hub.up();
        router.up();
        router.wait_for_warning("hub-other-engine");
    }
}

#[test]
fn a_hub_without_privilege_says_that_it_needs_it() {
    let Some(site) = Site::with_links(0).filter(|_| has_programs(&["setpriv"])) else { return };
    let (hub, _) = site.configure(HAWSER, &["--engine", "mptcp"], "");
    let output = hub.command_under(&["setpriv", "--bounding-set=-all", "--inh-caps=-all"], &["up"]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("the hub too; run as root"), "{output:?}");
}

#[test]
fn a_transfer_gets_fresh_subflows_after_a_long_outage() {
    let Some(site) = Site::new(&[SHAPED]) else { return };
    let (hub, _router) = start_engine(&site, "");
    let conversation = converse(&site.lan, ORIGIN_V4);
    let subflows = || mptcp_status(&site.router)["connections"][0]["subflows"].clone();
    let first = wait_for("the subflow", || subflows()[0]["local"].as_str().map(str::to_owned).ok_or(()));
    std::thread::scope(|scope| {
        let transfer = scope.spawn(|| conversation.echo(4_000_000));
        wait_for_load_on(&site, &[0], || {});
        site.darken(0, true);
        hub.wait_for_status("the router to be missed", |status| status["routers"][0]["connected"] == false);
        site.darken(0, false);
        transfer.join().unwrap().unwrap();
    });
    assert!(subflows().as_array().unwrap().iter().any(|subflow| subflow["local"] != first.as_str()));
}
