//! Rules and bypasses by domain, which follow the DNS answers that the LAN gets.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use testkit::{HUB_V4, Namespace, ORIGIN_V4, ORIGIN_V6, Process, Site, tcp_seen_as, udp_seen_as, wait_for};

use crate::{ENGINES, HAWSER, bond_with};

const RULES: &str = "[[bypass]]\ndomain = \"bank.test\"\n[[rule]]\ndomain = \"ads.test\"\nblock = true";
const A: u8 = 1;
const AAAA: u8 = 28;

fn serve_names(host: &Namespace) -> Process {
    let mut dnsmasq = host.command("dnsmasq");
    dnsmasq.args(["-kRh", "-C/dev/null", "--pid-file", "-uroot", "--local-ttl=60"]);
    dnsmasq
        .args([format!("--address=/bank.test/notbank.test/{ORIGIN_V4}"), format!("--address=/ads.test/{ORIGIN_V6}")]);
    Process::spawn(&mut dnsmasq).unwrap()
}

fn look_up(from: &Namespace, server: IpAddr, name: &str, kind: u8) {
    let labels = name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
    let query = [vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], labels.collect(), vec![0, 0, kind, 0, 1]].concat();
    let socket = from.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
    wait_for("an answer", || socket.send_to(&query, (server, 53)).and_then(|_| socket.recv(&mut [0; 512])));
}

fn site() -> Option<Site> {
    Site::with_links(1).filter(|_| testkit::has_programs(&["dnsmasq"]))
}

#[test]
fn a_domain_is_bypassed_or_blocked_from_its_first_connection_and_across_a_reload() {
    for engine in ENGINES {
        let Some(site) = site() else { return };
        let (_server, (_hub, router)) = (serve_names(&site.origin), bond_with(&site, engine, RULES));
        wait_for("IPv6", || tcp_seen_as(&site.lan, ORIGIN_V6));
        look_up(&site.lan, ORIGIN_V4, "notbank.test", A);
        assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), HUB_V4);
        look_up(&site.lan, ORIGIN_V4, "cdn.ads.test", AAAA);
        look_up(&site.lan, ORIGIN_V4, "www.bank.test", A);
        for _ in 0..2 {
            for from in [&site.lan, &site.router] {
                assert_eq!(tcp_seen_as(from, ORIGIN_V4).unwrap(), site.public_address(0, ORIGIN_V4), "{engine}");
                assert!(tcp_seen_as(from, ORIGIN_V6).is_err() && udp_seen_as(from, ORIGIN_V6).is_err(), "{engine}");
            }
            // The lists change places, and the firewall is loaded afresh.
            router.append_config("[[rule]]\ndomain = \"other.test\"\nblock = true");
            router.run(&["reload"]);
        }
        assert!(!router.log().contains("another program"), "{}", router.log());
    }
}

#[test]
fn answers_from_a_modem_or_from_the_router_itself_count_too() {
    for on_modem in [true, false] {
        let Some(site) = site() else { return };
        let (host, server) =
            if on_modem { (&site.modems[0], [192, 168, 100, 1]) } else { (&site.router, [192, 168, 50, 1]) };
        let (_server, _daemons) = (serve_names(host), site.bond(HAWSER, RULES));
        wait_for("IPv6", || tcp_seen_as(&site.lan, ORIGIN_V6));
        look_up(&site.lan, server.into(), "bank.test", A);
        look_up(&site.lan, server.into(), "ads.test", AAAA);
        assert!(tcp_seen_as(&site.lan, ORIGIN_V6).is_err());
        assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), site.public_address(0, ORIGIN_V4));
    }
}

#[test]
fn what_an_isolated_guest_is_told_steers_nobody_elses_traffic() {
    let Some(site) = site() else { return };
    let (guest, _server) = (site.add_host("guest0", "192.168.51", "fd00:51", 2), serve_names(&site.origin));
    let (mut hub, mut router) = site.configure(HAWSER, &[], &format!("isolated = \"guest0\"\n{RULES}"));
    router.write_config(&router.read_config().replace("[\"lan0\"]", "[\"lan0\", \"guest0\"]"));
    hub.up();
    router.up();
    site.wait_for_bond();
    look_up(&guest, ORIGIN_V4, "bank.test", A);
    assert_eq!(tcp_seen_as(&guest, ORIGIN_V4).unwrap(), site.public_address(0, ORIGIN_V4));
    assert_eq!(tcp_seen_as(&site.lan, ORIGIN_V4).unwrap(), HUB_V4);
}
