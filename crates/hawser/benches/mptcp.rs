//! What an unmodified iperf3 gets from two 50 Mbit/s links, after `hawser mptcp setup` and through the `mptcp` engine.
//! Run as root: `cargo bench -p hawser --bench mptcp`.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/mptcp/support.rs"]
mod support;

use std::net::IpAddr;
use std::thread::{self, sleep};
use std::time::Duration;

use serde_json::Value;
use support::{HAWSER, STRIP_MPTCP, SetUp, run_with_mptcp, start_engine, wait_for_listener};
use testkit::{LinkPlan, Namespace, ORIGIN_V4, ORIGIN_V6, Process, Site};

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
    println!("{case:<56} {:.3}", shares.iter().sum::<f64>() / shares.len() as f64);
}

fn serve(site: &Site) -> Process {
    let server = run_with_mptcp(&site.origin, "iperf3 --server");
    wait_for_listener(&site.origin, 5201);
    server
}

/// One connection, during which the link that it began on goes down at 6 s and returns at 9 s.
fn with_a_flap(site: &Site, case: &str, server: IpAddr) {
    let shares = thread::scope(|scope| {
        scope.spawn(|| {
            for (wait, up) in [(2 * FLAP, false), (FLAP, true)] {
                sleep(wait);
                site.set_up(0, up);
            }
        });
        shares(&site.router, server, 16)
    });
    print(case, &shares[2..6]);
    print(&format!("{case}, 2 s after a link's return"), &shares[11..]);
}

/// Gives the origin a second interface, and limits each of the two to a link's rate.
fn multihome_origin(site: &Site) {
    site.net.veth("toorigin2", &site.origin, "eth1").unwrap();
    site.net.ip("addr add 192.0.2.1/24 dev toorigin2").unwrap();
    site.origin.ip("addr add 192.0.2.2/24 dev eth1\nroute add default via 192.0.2.1 metric 200").unwrap();
    for device in ["eth0", "eth1"] {
        site.origin
            .sh(&format!("tc qdisc add dev {device} root tbf rate {LINK_MBIT}mbit burst 32k latency 50ms"))
            .unwrap();
    }
}

fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let cases = [
        ("setup, IPv4", ORIGIN_V4, false),
        ("setup, IPv6", ORIGIN_V6, false),
        ("setup, both multihomed", ORIGIN_V4, true),
    ];
    for (case, server, multihomed) in cases {
        let Some(site) = Site::new(&[LINK; 2]) else { return };
        let _server_side = multihomed.then(|| {
            multihome_origin(&site);
            SetUp::new(&site.origin, &["--server"])
        });
        let _running = (SetUp::new(&site.router, &[]), serve(&site));
        with_a_flap(&site, case, server);
    }

    let Some(site) = Site::new(&[LINK; 2]) else { return };
    (0..2).for_each(|link| site.filter(link, STRIP_MPTCP));
    let (setup, _server) = (SetUp::new(&site.router, &[]), serve(&site));
    print("setup, modems strip MPTCP", &shares(&site.router, ORIGIN_V4, 6)[2..]);
    drop(setup);
    let _daemons = start_engine(&site, "");
    with_a_flap(&site, "engine, modems strip MPTCP", ORIGIN_V4);
}
