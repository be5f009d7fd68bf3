use std::collections::BTreeSet;
use std::process::Stdio;

use testkit::*;

use crate::support::*;

fn iperf3(client: &Namespace, server: &Namespace, address: &str) -> [Process; 2] {
    let listening = run_with_mptcp(server, "iperf3 --server");
    wait_for_listener(server, 5201);
    [run_with_mptcp(client, &format!("iperf3 --client {address} --time 300")), listening]
}

fn endpoints(host: &Namespace) -> Vec<String> {
    let status = mptcp_status(host);
    let described = status["endpoints"].as_array().unwrap().iter().filter(|one| one["flags"][0] != "implicit");
    let mut described: Vec<_> =
        described.map(|one| format!("{} {}", one["address"], one["flags"]).replace('"', "")).collect();
    described.sort();
    described
}

#[test]
fn iperf3_uses_both_links_also_after_each_went_down_and_came_back() {
    for origin in [ORIGIN_V4, ORIGIN_V6] {
        let Some(site) = Site::new(&[SHAPED; 2]).filter(|_| has_programs(&["iperf3", "mptcpize"])) else { return };
        site.router.sysctl("net.ipv4.conf.all.rp_filter", "1").unwrap();
        let _setup = SetUp::new(&site.router, &[]);
        let _running = iperf3(&site.router, &site.origin, &origin.to_string());
        wait_for_load_on(&site, &[0, 1], || {});
        for link in [0, 1] {
            site.set_up(link, false);
            wait_for_load_on(&site, &[1 - link], || {});
            site.set_up(link, true);
            wait_for_load_on(&site, &[0, 1], || {});
        }
    }
}

#[test]
fn two_multihomed_hosts_joined_by_cables_use_both() {
    if !has_namespaces() || !has_programs(&["iperf3", "mptcpize"]) {
        return;
    }
    let (client, server) = hosts_on_two_cables(10);
    let before = [network_state(&client), network_state(&server)];
    let setups = [SetUp::new(&client, &[]), SetUp::new(&server, &["--server"])];
    let running = iperf3(&client, &server, &CABLE_SERVER.to_string());
    wait_for("a megabyte on each cable", || {
        let status = mptcp_status(&server);
        let subflows =
            status["connections"].as_array().unwrap().iter().flat_map(|one| one["subflows"].as_array().unwrap());
        let loaded = subflows.filter(|subflow| subflow["received_bytes"].as_u64().unwrap() > 1_000_000);
        let cables: BTreeSet<_> = loaded.map(|subflow| subflow["interface"].to_string()).collect();
        if cables.len() == 2 { Ok(()) } else { Err(status.to_string()) }
    });
    drop((running, setups));
    assert_network_state(&client, &before[0]);
    assert_network_state(&server, &before[1]);
}

#[test]
fn each_link_is_paired_with_each_address_that_the_server_announces() {
    let Some(site) = Site::new(&[SHAPED; 2]).filter(|_| has_programs(&["iperf3", "mptcpize"])) else { return };
    multihome_origin(&site, 10);
    let _setups = [SetUp::new(&site.router, &[]), SetUp::new(&site.origin, &["--server"])];
    let _running = iperf3(&site.router, &site.origin, &ORIGIN_V4.to_string());
    wait_for("four subflows", || {
        let status = mptcp_status(&site.router);
        let has_four = |one: &serde_json::Value| one["subflows"].as_array().unwrap().len() == 4;
        status["connections"].as_array().unwrap().iter().any(has_four).then_some(()).ok_or(status.to_string())
    });
}

#[test]
fn status_shows_subflows_and_fallbacks() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["iperf3", "mptcpize"])) else { return };
    let _setup = SetUp::new(&site.router, &["--backup", "wan1"]);
    mptcp_echo(&site.hub, ECHO_PORT);
    site.serve();
    let _connections = [HUB_V4, ORIGIN_V4].map(|server| {
        let address = (server, ECHO_PORT).into();
        let socket = site.router.run(|| engine_mptcp::kernel::socket(address)).unwrap().unwrap();
        socket.connect(&address.into()).unwrap();
        Conversation::greeted(socket.into()).unwrap()
    });
    let status = wait_for("a second subflow", || {
        Some(mptcp_status(&site.router)).filter(|status| status["connections"][0]["subflows"][1].is_object()).ok_or(())
    });
    let [multipath, plain] = [0, 1].map(|index| &status["connections"][index]);
    assert_eq!((&multipath["fell_back"], &plain["fell_back"]), (&false.into(), &true.into()), "{status}");
    let subflows = multipath["subflows"].as_array().unwrap().iter();
    let subflows: Vec<_> = subflows.map(|one| (one["interface"].as_str().unwrap(), one["backup"] == true)).collect();
    assert_eq!(subflows, [("wan0", false), ("wan1", true)]);
    assert_eq!(status["fallbacks"]["opened"], 1);
    assert!(mptcp(&site.router, &["status"]).1.contains(&format!("{ORIGIN_V4}:{ECHO_PORT}  FELL BACK")));
}

#[test]
fn a_dry_run_changes_nothing_and_its_commands_install_the_same() {
    let flags = ["--exclude", "wan2", "--backup", "wan1", "--rate", "800 Mbit/s", "--rtt", "600ms", "--no-follow"];
    let [Some(scripted), Some(direct)] = [(); 2].map(|()| Site::with_links(3)) else { return };
    let before = network_state(&scripted.router);
    let (succeeded, commands) = mptcp(&scripted.router, &[&["setup", "--dry-run"], &flags[..]].concat());
    assert!(succeeded, "{commands}");
    assert_network_state(&scripted.router, &before);

    scripted.router.sh(&commands).unwrap();
    let _setup = SetUp::new(&direct.router, &flags);
    let added = |site: &Site| {
        network_state(&site.router).into_iter().filter(|line| !line.contains("@if") && !line.contains("secret"))
    };
    assert_eq!(added(&scripted).collect::<Vec<_>>(), added(&direct).collect::<Vec<_>>());
    let expected = ["192.168.100.10 [subflow,fullmesh]", "192.168.101.10 [subflow,backup,fullmesh]"];
    assert_eq!(endpoints(&direct.router)[..2], expected);
    assert!(direct.router.sh("cat /proc/sys/net/ipv4/tcp_rmem").unwrap().ends_with("\t120000000\n"));
}

#[test]
fn teardown_restores_the_host_after_a_second_setup_and_after_sigkill() {
    let Some(site) = Site::with_links(2) else { return };
    let before = network_state(&site.router);
    let setup = SetUp::new(&site.router, &["--rate", "10gbit"]);
    assert_eq!(endpoints(&site.router).len(), 4);

    let mut command = site.router.command(HAWSER);
    command.args(["mptcp", "setup", "--foreground", "--interface", "wan1", "--state-dir"]).arg(&setup.state_dir);
    let follower = Process::spawn(command.stdout(Stdio::null())).unwrap();
    wait_until("the second set-up to replace the first", || endpoints(&site.router).len() == 2);
    drop(follower);

    assert_eq!(setup.run("teardown", &[]), (true, "The host is as it was.\n".into()));
    assert_network_state(&site.router, &before);
    assert_eq!(setup.run("teardown", &[]), (true, "Nothing is set up.\n".into()));
}

#[test]
fn what_stands_in_the_way_is_named_and_nothing_is_installed() {
    let cases = [
        ("echo 0 > /proc/sys/net/mptcp/enabled", "net.mptcp.enabled=1"),
        ("echo 1 > /proc/sys/net/mptcp/pm_type", "managed by another program"),
        ("ip mptcp endpoint add 192.168.100.10 subflow", "192.168.100.10 belongs to another path manager"),
    ];
    for (obstacle, message) in cases {
        let Some(site) = Site::with_links(1) else { return };
        site.router.sh(obstacle).unwrap();
        let before = network_state(&site.router);
        let (succeeded, output) = SetUp::prepare(&site.router).run("setup", &[]);
        assert!(!succeeded && output.contains(message), "{output}");

        let (_hub, router) = site.configure(HAWSER, &["--engine", "mptcp"], "");
        let output = router.try_run(&["up"]).unwrap_err();
        assert!(output.contains(message), "{output}");
        assert_network_state(&site.router, &before);
    }
    let Some(site) = Site::with_links(1) else { return };
    let (succeeded, output) = SetUp::prepare(&site.router).run("setup", &["--interface", "wlan*"]);
    assert!(!succeeded && output.contains("this host has [lan0, wan0]"), "{output}");
}
