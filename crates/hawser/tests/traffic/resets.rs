//! What was received before a reset is delivered, and then the reset.

use std::io::ErrorKind;

use socket2::SockRef;
use testkit::*;

use crate::*;

/// Writes until nothing more is taken, which fills every buffer on the way. Returns how much was.
fn fill(mut stream: &TcpStream, block: &[u8]) -> usize {
    stream.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let mut written = 0;
    while let Ok(length) = stream.write(&block[written % block.len()..]) {
        written += length;
    }
    written
}

fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

#[test]
fn a_slow_reader_gets_all_that_was_acknowledged_and_then_the_reset() {
    let Some(site) = Site::with_links(2) else { return };
    let config = format!("[proxy]\nlisten = \"127.0.0.1:1080\"\n[[forward]]\nport = 8080\nto = \"[{LAN_V6}]:80\"");
    let (hub, router) = bond_with(&site, "forwards = [8080]", &config);
    wait_for("IPv6", || tcp_seen_as(&site.lan, ORIGIN_V6));
    let (origin, camera, block) = (listen(&site.origin, 80), listen(&site.lan, 80), pattern(1 << 16));
    let intercepted = |to| (dial(&site.lan, (to, 80)).unwrap(), origin.accept().unwrap().0);
    let proxied = || (proxy_port::socks(&site, 1, &ORIGIN_V4.to_string(), 80).0, origin.accept().unwrap().0);
    let forwarded = || (wait_for("the forward", || dial(&site.origin, (HUB_V6, 8080))), camera.accept().unwrap().0);
    let ways: [&dyn Fn() -> _; 4] = [&|| intercepted(ORIGIN_V4), &|| intercepted(ORIGIN_V6), &proxied, &forwarded];
    let swapped = |(client, server): (TcpStream, TcpStream)| (server, client);
    let pairs: Vec<_> = ways.iter().flat_map(|open| [open(), swapped(open())]).collect();
    thread::scope(|scope| {
        for (case, (leaver, mut reader)) in pairs.into_iter().enumerate() {
            let block = &block;
            scope.spawn(move || {
                let acknowledged = fill(&leaver, block) - proxy::socket::unacknowledged(&leaver) as usize;
                reset(leaver);
                // A reader that also speaks, into a connection that is gone.
                for _ in 0..30 {
                    reader.write_all(b"are you there?").unwrap();
                    thread::sleep(Duration::from_millis(100));
                }
                reader.set_read_timeout(Some(PATIENCE)).unwrap();
                let (bytes, end) = read_to_end(&reader);
                assert!(bytes.len() >= acknowledged, "case {case}: {} of {acknowledged} bytes", bytes.len());
                assert!(bytes.chunks(block.len()).all(|chunk| block.starts_with(chunk)), "case {case}");
                assert_eq!(end, Some(ErrorKind::ConnectionReset), "case {case}");
            });
        }
    });
    for daemon in [&hub, &router] {
        daemon.wait_for_status("all but the forward's own flow to end", |status| status["flows"]["open"] == 1);
    }
}

#[test]
fn what_the_router_had_received_outlives_the_hub() {
    let Some(site) = Site::with_links(1) else { return };
    let (mut hub, router) = site.bond(HAWSER, "");
    let (listener, block) = (listen(&site.origin, 80), pattern(1 << 16));
    let (client, server) = (dial(&site.lan, (ORIGIN_V4, 80)).unwrap(), listener.accept().unwrap().0);
    fill(&server, &block);
    let in_session = router.status()["session"]["buffered_bytes"].as_u64().unwrap() as usize;
    let sockets = site.router.sh("ss -Htn sport = :80").unwrap();
    let in_kernel: usize = sockets.split_whitespace().nth(2).unwrap().parse().unwrap();
    let at_client = client.peek(&mut vec![0; 64 << 20]).unwrap();
    assert!(in_session > 0 && in_kernel > 0, "{in_session} {sockets}");
    hub.kill();
    hub.up();
    site.wait_for_bond();
    let (bytes, end) = read_to_end(&client);
    assert!(
        bytes.len() >= in_session + in_kernel + at_client,
        "{} of {in_session} + {in_kernel} + {at_client}",
        bytes.len()
    );
    assert!(bytes.chunks(block.len()).all(|chunk| block.starts_with(chunk)));
    assert_eq!(end, Some(ErrorKind::ConnectionReset));
}

#[test]
fn last_words_that_the_lan_loses_are_sent_again_before_the_reset() {
    let Some(site) = Site::with_links(1) else { return };
    let (_hub, router) = site.bond(HAWSER, "");
    let listener = listen(&site.origin, 80);
    let (client, mut server) = (dial(&site.lan, (ORIGIN_V4, 80)).unwrap(), listener.accept().unwrap().0);
    site.lan.nft("table inet t {\nchain c { type filter hook input priority 0; tcp flags psh drop; }\n}").unwrap();
    server.write_all(b"last words").unwrap();
    reset(server);
    router.wait_for_status("the flow to end", |status| status["flows"]["open"] == 0);
    site.lan.nft("delete table inet t").unwrap();
    assert_eq!(read_to_end(&client), (b"last words".to_vec(), Some(ErrorKind::ConnectionReset)));
}

#[test]
fn an_aborted_download_stops_even_if_the_server_never_reads() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = site.bond(HAWSER, "");
    let (listener, block) = (listen(&site.origin, 80), pattern(1 << 16));
    for leaves_unread_data in [false, true] {
        let (client, mut server) = (dial(&site.lan, (ORIGIN_V4, 80)).unwrap(), listener.accept().unwrap().0);
        fill(&server, &block);
        if leaves_unread_data {
            fill(&client, &block);
        }
        let before = site.link_bytes(0).1;
        reset(client);
        server.set_write_timeout(Some(PATIENCE)).unwrap();
        let error = (0..1000).find_map(|_| server.write_all(&block).err()).expect("the server is never stopped");
        assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
        let carried = site.link_bytes(0).1 - before;
        assert!(carried < 500_000, "the link carried {carried} more bytes");
    }
}
