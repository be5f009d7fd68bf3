//! Totals never fall, and count what was lost.

use testkit::*;

use crate::*;

#[test]
fn a_hub_keeps_a_links_bytes_across_a_new_carrier_and_a_new_session() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, mut router) = site.bond(HAWSER, "");
    let assert_carried = |at_least: u64| {
        let status = hub.status();
        let bytes = ["up", "down"].map(|way| link(&status["routers"][0], "wan0")[way]["bytes"].as_u64().unwrap());
        assert!(bytes.iter().all(|bytes| (at_least..at_least + 1_000_000).contains(bytes)), "{bytes:?}");
    };
    site.converse().echo(1_000_000).unwrap();
    assert_carried(1_000_000);

    router.kill();
    router.append_config("[[link]]\ninterface = \"wan0\"\ncarrier = \"tcp\"");
    router.up();
    site.wait_for_bond();
    site.converse().echo(100_000).unwrap();
    assert_carried(1_100_000);

    router.write_config(&router.read_config().replace("\"tcp\"", "\"udp\""));
    router.run(&["reload"]);
    hub.wait_for_status("the change of carrier", |status| link(&status["routers"][0], "wan0")["carrier"] == "udp");
    assert_carried(1_100_000);
}

#[test]
fn a_hub_counts_the_datagrams_that_its_queues_drop_and_the_sends_that_fail() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, _router) = site.bond(HAWSER, "[[link]]\ninterface = \"wan0\"\ncap_down = \"1 Mbit/s\"");
    let (device, server) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5000));
    let outside = pass(&device, (ORIGIN_V4, 5000), &server, b"start");
    let counted = |status: &Value, name: &str| status["counters"][name].as_u64().unwrap();
    assert_eq!(["datagrams_dropped", "sends_failed"].map(|name| counted(&hub.status(), name)), [0, 0]);
    for _ in 0..500 {
        server.send_to(&[0; 1000], outside).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    hub.wait_for_status("the drops", |status| (100..500).contains(&counted(status, "datagrams_dropped")));

    let refuse = format!("chain c {{ type filter hook output priority 0; udp sport {HUB_PORT} drop; }}");
    site.hub.nft(&format!("table inet t {{\n{refuse}\n}}")).unwrap();
    server.send_to(b"more", outside).unwrap();
    hub.wait_for_status("a failed send", |status| counted(status, "sends_failed") > 0);
}
