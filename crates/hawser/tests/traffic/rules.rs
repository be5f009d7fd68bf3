//! `[[rule]]`: blocking, choice of links, priority and replication.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use testkit::*;

use crate::*;

const EXPEDITED: u32 = 46 << 2;

fn dial_expedited(site: &Site, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = site.lan.run(|| Socket::new(Domain::for_address(to), Type::STREAM, None))??;
    if to.is_ipv4() { socket.set_tos_v4(EXPEDITED) } else { socket.set_tclass_v6(EXPEDITED) }?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(&to.into())?;
    Ok(socket.into())
}

#[test]
fn a_rule_matches_by_lan_interface_and_dscp() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = site.bond(HAWSER, "[[rule]]\nlan_interface = \"lan0\"\ndscp = 46\nblock = true");
    for origin in [ORIGIN_V4, ORIGIN_V6] {
        let to = SocketAddr::new(origin, ECHO_PORT);
        wait_for("an ordinary connection", || tcp_seen_as(&site.lan, origin));
        assert!(is_reset(dial_expedited(&site, to)), "{origin}");

        let [from_lan, from_router] = [&site.lan, &site.router].map(|namespace| {
            let socket = udp_socket(namespace, 0);
            SockRef::from(&socket).set_tos_v4(EXPEDITED).unwrap();
            SockRef::from(&socket).set_tclass_v6(EXPEDITED).unwrap();
            socket.connect(to).unwrap();
            socket
        });
        let ask = |socket: &UdpSocket| socket.send(b"?").and_then(|_| receive(socket));
        wait_for("an answer to the router itself", || ask(&from_router));
        wait_until("an ICMP error", || ask(&from_lan).unwrap_err().kind() != io::ErrorKind::WouldBlock);
    }
}

#[test]
fn a_new_rule_applies_to_open_connections_and_spares_the_others() {
    let Some(site) = Site::with_links(1) else { return };
    let (_hub, router) = site.bond(HAWSER, "");
    let _other_server = Echo::start(&site.origin, 25);
    let (spared, blocked) =
        (site.converse(), wait_for("a connection", || Conversation::open(&site.lan, (ORIGIN_V4, 25))));
    router.append_config("[[rule]]\nprotocol = \"tcp\"\nport = \"20-25\"\nblock = true");
    router.run(&["reload"]);
    assert!(is_reset(Ok(blocked.stream)));
    spared.echo(1000).unwrap();
}

#[test]
fn a_flow_keeps_to_the_links_that_its_rule_names_both_ways() {
    let plans = [Some(20), None].map(|mbit| LinkPlan { mbit, ..LinkPlan::default() });
    let Some(site) = Site::new(&plans) else { return };
    let (_hub, router) = site.bond(HAWSER, &format!("[[rule]]\nport = {ECHO_PORT}\nlinks = [\"wan0\"]"));
    wait_for_link(&router, "wan1", "healthy", "udp");
    site.converse().echo(2_000_000).unwrap();
    let (sent, received) = site.link_bytes(1);
    assert!(sent < 100_000 && received < 100_000, "the faster link sent {sent} bytes and received {received}");
}

#[test]
fn dns_overtakes_other_traffic_with_no_rule() {
    const EACH: usize = 12;
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = site.bond(HAWSER, "[[link]]\ninterface = \"wan0\"\ncap_up = \"2 Mbit/s\"");
    // One socket hears both ports, so that the order of arrival can be read.
    site.origin
        .nft("table ip t {\nchain c { type nat hook prerouting priority 0; udp dport 53 redirect to 54; }\n}")
        .unwrap();
    let server = udp_socket(&site.origin, 54);
    wait_for("a burst in which DNS came first", || {
        let (other, resolver) = (udp_socket(&site.lan, 0), udp_socket(&site.lan, 0));
        for _ in 0..EACH {
            other.send_to(&[b'o'; 1000], (ORIGIN_V4, 54)).unwrap();
            resolver.send_to(&[b'D'; 1000], (ORIGIN_V4, 53)).unwrap();
        }
        let order: String =
            std::iter::from_fn(|| receive(&server).ok()).map(|(bytes, _)| char::from(bytes[0])).collect();
        let ahead = order.trim_end_matches('o');
        (ahead.matches('D').count() == EACH && ahead.matches('o').count() <= EACH / 3).then_some(()).ok_or(order)
    });
}

#[test]
fn a_replicated_call_loses_and_repeats_nothing_while_each_link_fails_in_turn() {
    let Some(site) = Site::with_links(2) else { return };
    let (_hub, router) = site.bond(HAWSER, "[[rule]]\nprotocol = \"udp\"\nport = 5060\nreplicate = true");
    let (phone, far_end) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5060));
    let outside = pass(&phone, (ORIGIN_V4, 5060), &far_end, b"invite");
    for socket in [&phone, &far_end] {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
    }
    for dark in 0..2 {
        router.wait_for_status("both links", |status| {
            ["wan0", "wan1"].iter().all(|name| link(status, name)["state"] == "healthy")
        });
        for number in 0..60u8 {
            if number == 20 {
                site.darken(dark, true);
            }
            phone.send_to(&[number], (ORIGIN_V4, 5060)).unwrap();
            let heard = std::iter::repeat_with(|| receive(&far_end).unwrap()).find(|(bytes, _)| bytes != b"invite");
            assert_eq!(heard, Some((vec![number], outside)));
            far_end.send_to(&[number], outside).unwrap();
            assert_eq!(receive(&phone).unwrap().0, [number]);
            thread::sleep(Duration::from_millis(10));
        }
        wait_for_link(&router, &format!("wan{dark}"), "failed", "udp");
        site.darken(dark, false);
    }
}
