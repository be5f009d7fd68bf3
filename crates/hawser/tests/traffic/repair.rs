//! Datagrams keep their class across the bond, and real programs lose none when a link fails.

use std::process::Stdio;

use model::TrafficClass;
use proxy::socket::{self, Envelope};
use testkit::*;

use crate::*;

/// Expedited forwarding, and ECN's "capable" and "congestion experienced".
const CLASSES: [u8; 4] = [46 << 2, 0b10, 46 << 2 | 0b11, 0];

#[test]
fn ecn_and_dscp_cross_both_ways_in_both_families() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = site.bond(HAWSER, "");
    let (client, server) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5000));
    let cross = |from: &UdpSocket, remote, to: &UdpSocket| {
        socket::report_classes(to);
        to.set_read_timeout(Some(PATIENCE)).unwrap();
        for class in CLASSES {
            socket::send_from(from, &[class], &Envelope { remote, local: None, class: TrafficClass(class) }, None)
                .unwrap();
        }
        let mut payload = [0; 16];
        let arrivals = std::iter::repeat_with(|| socket::receive_at(to, &mut payload).unwrap());
        let classes = arrivals.filter(|(length, _)| *length == 1).map(|(_, envelope)| envelope.class.0);
        assert_eq!(Vec::from_iter(classes.take(CLASSES.len())), CLASSES, "to {remote}");
    };
    let flows = [ORIGIN_V4, ORIGIN_V6].map(|origin| (origin, pass(&client, (origin, 5000), &server, b"hello")));
    for (origin, outside) in flows {
        cross(&client, (origin, 5000).into(), &server);
        cross(&server, outside, &client);
    }
}

/// Sends numbered messages while each link goes dark in turn. Returns the numbers that did not arrive exactly once.
fn spoilt_by_failures(
    site: &Site,
    router: &Daemon,
    from: &UdpSocket,
    to: SocketAddr,
    receiver: &UdpSocket,
) -> Vec<u16> {
    const EACH: u16 = 100;
    receiver.set_read_timeout(Some(ATTEMPT)).unwrap();
    wait_for("a first message", || from.send_to(b"hello", to).and_then(|_| receive(receiver)));
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut arrivals = [0; 2 * EACH as usize];
    for dark in 0..2 {
        ["wan0", "wan1"].into_iter().for_each(|name| _ = wait_for_link(router, name, "healthy", "udp"));
        thread::scope(|scope| {
            scope.spawn(|| {
                for number in dark * EACH..(dark + 1) * EACH {
                    if number % EACH == EACH / 4 {
                        scope.spawn(|| site.darken(dark.into(), true));
                    }
                    from.send_to(&number.to_be_bytes().repeat(600), to).unwrap();
                    thread::sleep(Duration::from_millis(10));
                }
            });
            let messages = std::iter::from_fn(|| receive(receiver).ok()).filter(|(bytes, _)| bytes != b"hello");
            for (bytes, _) in messages.take(EACH.into()) {
                arrivals[usize::from(u16::from_be_bytes([bytes[0], bytes[1]]))] += 1;
            }
        });
        wait_for_link(router, &format!("wan{dark}"), "failed", "udp");
        site.darken(dark.into(), false);
    }
    (0..2 * EACH).filter(|&number| arrivals[usize::from(number)] != 1).collect()
}

/// The deadline is long, so that a busy machine cannot make a repair miss it.
const RULE: &str = "[[rule]]\nprotocol = \"udp\"\nport = 9000\ndeadline = \"5 s\"";

fn start(host: &Namespace, program: &str, arguments: &[&str]) -> Process {
    Process::spawn(host.command(program).args(arguments).stdout(Stdio::null()).stderr(Stdio::null())).unwrap()
}

#[test]
fn an_srt_stream_loses_nothing_while_each_link_fails_in_turn() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["srt-live-transmit"])) else { return };
    let (_hub, router) = site.bond(HAWSER, RULE);
    let (camera, viewer) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5000));
    let _listener = start(&site.origin, "srt-live-transmit", &["srt://:9000?latency=2000", "udp://127.0.0.1:5000"]);
    let _caller = start(&site.lan, "srt-live-transmit", &["udp://:5001", &format!("srt://{ORIGIN_V4}:9000")]);
    let encoder = SocketAddr::from(([127, 0, 0, 1], 5001));
    assert_eq!(spoilt_by_failures(&site, &router, &camera, encoder, &viewer), [0; 0]);
}

#[test]
fn a_wireguard_tunnel_loses_nothing_while_each_link_fails_in_turn() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["wireguard-go", "wg"])) else { return };
    let (hub, router) = site.bond(HAWSER, RULE);
    let keys = [(); 2].map(|()| site.lan.sh("wg genkey").unwrap().trim().to_owned());
    let _tunnels = [(0, &site.lan), (1, &site.origin)].map(|(end, host)| {
        // Its control socket is a file, which every namespace shares.
        let name = format!("wg{}-{end}", std::process::id());
        let tunnel = start(host, "wireguard-go", &["--foreground", &name]);
        let (own, theirs) = (&keys[end], &keys[1 - end]);
        let reach = if end == 0 { format!("endpoint {ORIGIN_V4}:9000") } else { String::new() };
        let peer = format!("peer $(echo {theirs} | wg pubkey) allowed-ips 10.9.0.0/24 {reach}");
        wait_for("wireguard-go", || {
            host.sh(&format!("echo {own} | wg set {name} listen-port 9000 private-key /dev/stdin {peer}"))
        });
        host.ip(&format!("link set {name} up\naddr add 10.9.0.{}/24 dev {name}", end + 1)).unwrap();
        tunnel
    });
    let (laptop, server) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5000));
    // Nothing inside the tunnel resends, so it is the bond that must.
    assert_eq!(spoilt_by_failures(&site, &router, &laptop, ([10, 9, 0, 2], 5000).into(), &server), [0; 0]);
    for end in [&router, &hub] {
        end.wait_for_status("the repairs to be counted", |status| {
            let counted = |name: &str| status["counters"][name].as_u64().unwrap();
            counted("datagrams_repaired") > 0
                && counted("datagram_repair_bytes") >= 1200
                && counted("datagrams_lost") == 0
        });
    }
}
