//! What an unmodified iperf3 gets from two 50 Mbit/s links, after `hawser mptcp setup` and through the `mptcp` engine.
//! Run as root: `cargo bench -p hawser --bench mptcp`.

mod support;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/mptcp/support.rs"]
mod with_mptcp;

use std::net::IpAddr;
use std::thread::{self, sleep};
use std::time::Duration;

use serde_json::Value;
use testkit::{LinkPlan, Namespace, ORIGIN_V4, ORIGIN_V6, Process, Site};
use with_mptcp::{
    CABLE_SERVER, HAWSER, STRIP_MPTCP, SetUp, hosts_on_two_cables, multihome_origin, run_with_mptcp, start_engine,
    wait_for_listener,
};

const LINK_MBIT: u32 = 50;
const LINK: LinkPlan = LinkPlan::shaped(LINK_MBIT);
const FLAP: Duration = Duration::from_secs(3);

/// The receiver's goodput in each second, as a share of both links' rates.
fn shares(client: &Namespace, server: IpAddr, seconds: u32) -> Vec<f64> {
    let output =
        client.sh(&format!("{HAWSER} mptcp run -- iperf3 --client {server} --reverse --time {seconds} --json"));
    let report: Value = serde_json::from_str(&output.unwrap()).unwrap();
    let intervals = report["intervals"].as_array().unwrap().iter().take(seconds as usize);
    intervals
        .map(|second| second["sum"]["bits_per_second"].as_f64().unwrap() / f64::from(2 * LINK_MBIT) / 1e6)
        .collect()
}

fn print(case: &str, shares: &[f64]) {
    println!("{case:<64} {:.3}", shares.iter().sum::<f64>() / shares.len() as f64);
}

fn serve(host: &Namespace) -> Process {
    let server = run_with_mptcp(host, "iperf3 --server");
    wait_for_listener(host, 5201);
    server
}

/// One connection, during which the link that it began on goes down at 6 s and returns at 9 s.
fn with_a_flap(case: &str, client: &Namespace, server: IpAddr, set_up: impl Fn(bool) + Sync) {
    let shares = thread::scope(|scope| {
        scope.spawn(|| {
            for (wait, up) in [(2 * FLAP, false), (FLAP, true)] {
                sleep(wait);
                set_up(up);
            }
        });
        shares(client, server, 16)
    });
    print(case, &shares[2..6]);
    print(&format!("{case}, 2 s after a link's return"), &shares[11..]);
}

fn over_two_cables() {
    let (client, server) = hosts_on_two_cables(LINK_MBIT);
    let _running = (SetUp::new(&client, &[]), SetUp::new(&server, &["--server"]), serve(&server));
    let set_up = |up| drop(client.ip(if up { "link set eth0 up" } else { "link set eth0 down" }).unwrap());
    with_a_flap("setup, two hosts on two cables", &client, CABLE_SERVER, set_up);
}

fn main() {
    if !support::is_wanted() {
        return;
    }
    let cases = [
        ("setup, IPv4", ORIGIN_V4, false),
        ("setup, IPv6", ORIGIN_V6, false),
        ("setup, routed server with two links", ORIGIN_V4, true),
    ];
    for (case, server, multihomed) in cases {
        let Some(site) = Site::new(&[LINK; 2]) else { return };
        let _server_side = multihomed.then(|| {
            multihome_origin(&site, LINK_MBIT);
            SetUp::new(&site.origin, &["--server"])
        });
        let _running = (SetUp::new(&site.router, &[]), serve(&site.origin));
        with_a_flap(case, &site.router, server, |up| site.set_up(0, up));
    }
    over_two_cables();

    let Some(site) = Site::new(&[LINK; 2]) else { return };
    (0..2).for_each(|link| site.filter(link, STRIP_MPTCP));
    let (setup, _server) = (SetUp::new(&site.router, &[]), serve(&site.origin));
    print("setup, modems strip MPTCP", &shares(&site.router, ORIGIN_V4, 6)[2..]);
    drop(setup);
    let _daemons = start_engine(&site, "");
    with_a_flap("engine, modems strip MPTCP", &site.router, ORIGIN_V4, |up| site.set_up(0, up));
}
