//! What was received before a reset is delivered, and then the reset is.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use socket2::SockRef;
use testkit::*;

use crate::support::*;

/// More than the reader's socket holds, so that the rest waits inside the engine.
const TAIL: usize = 500_000;

/// The client's and the server's end of a new connection.
fn pair(site: &Site, origin: IpAddr) -> [TcpStream; 2] {
    let listener = site.origin.run(|| TcpListener::bind((origin, 0))).unwrap().unwrap();
    let client = site.lan.run(|| TcpStream::connect(listener.local_addr()?)).unwrap().unwrap();
    [client, listener.accept().unwrap().0].map(patient)
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn abort(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

fn send_until_acknowledged(mut stream: &TcpStream, length: usize) {
    stream.write_all(&pattern(length)).unwrap();
    wait_until("every byte to be acknowledged", || {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one `int` through the pointer, which outlives the call.
        unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) == 0 && unacknowledged == 0 }
    });
}

#[track_caller]
fn assert_data_and_then_a_reset(mut reader: TcpStream, length: usize) {
    let mut received = Vec::new();
    let end = reader.read_to_end(&mut received).map_err(|error| error.kind());
    assert_eq!((received.len(), end), (length, Err(ErrorKind::ConnectionReset)));
    assert!(received == pattern(length));
}

#[test]
fn a_late_reader_gets_every_byte_and_then_the_reset() {
    let Some(site) = Site::with_links(2) else { return };
    let (hub, router) = start_dual_stack_engine(&site, "");
    for origin in [ORIGIN_V4, ORIGIN_V6] {
        for (upload, reader_writes) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut ends = pair(&site, origin);
            ends.rotate_left(upload.into());
            let [mut reader, writer] = ends;
            send_until_acknowledged(&writer, TAIL);
            abort(writer);
            if reader_writes {
                reader.write_all(&pattern(1_000_000)).unwrap();
            }
            // A later connection has crossed, so the reset has had its chance to.
            converse(&site.lan, origin).echo(1000).unwrap();
            assert_data_and_then_a_reset(reader, TAIL);
        }
    }
    for daemon in [&hub, &router] {
        daemon.wait_for_status("every flow to be released", |status| status["flows"]["open"] == 0);
    }
}

#[test]
fn what_a_client_sent_and_reset_before_the_hub_answered_is_delivered() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = start_engine(&site, "");
    let listener = site.origin.run(|| TcpListener::bind((ORIGIN_V4, 80))).unwrap().unwrap();
    listener.set_nonblocking(true).unwrap();
    let silence = "table inet silence {\nchain early { type filter hook input priority 0; tcp dport 61434 drop; }\n}";
    site.hub.nft(silence).unwrap();
    let client = site.lan.run(|| TcpStream::connect((ORIGIN_V4, 80))).unwrap().unwrap();
    send_until_acknowledged(&client, 5000);
    abort(client);
    site.hub.nft("delete table inet silence").unwrap();
    assert_data_and_then_a_reset(patient(wait_for("the connection", || listener.accept()).0), 5000);
}

#[test]
fn an_aborted_download_ends_even_if_the_server_never_reads() {
    let Some(site) = Site::with_links(2) else { return };
    let _daemons = start_engine(&site, "");
    for unread in [0, TAIL] {
        let [mut client, mut server] = pair(&site, ORIGIN_V4);
        send_until_acknowledged(&client, unread);
        let server = thread::spawn(move || std::io::copy(&mut std::io::repeat(1).take(200_000_000), &mut server));
        client.read_exact(&mut [0; 100_000]).unwrap();
        abort(client);
        let error = server.join().unwrap().unwrap_err().kind();
        assert!(matches!(error, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
    }
}
