//! Ports of the hub that lead to the LAN.

use testkit::*;

use crate::*;

fn forward(protocol: &str, port: u16, to: IpAddr) -> String {
    format!("[[forward]]\nprotocol = \"{protocol}\"\nport = {port}\nto = \"{}\"\n", SocketAddr::new(to, ECHO_PORT))
}

#[test]
fn a_camera_is_reached_over_tcp_and_sees_the_callers_address() {
    let Some(site) = Site::with_links(2) else { return };
    let forwards = forward("tcp", 8080, LAN_V4) + &forward("tcp", 8081, LAN_V6);
    let _daemons = bond_with(&site, "forwards = [\"8080-8081\"]", &forwards);
    let _camera = Echo::start(&site.lan, ECHO_PORT);
    for to in [(HUB_V4, 8080), (HUB_V6, 8081)] {
        let call = wait_for("the camera", || Conversation::open(&site.origin, to));
        assert_eq!(call.seen_as, call.stream.local_addr().unwrap());
        call.echo(1_000_000).unwrap();
    }
    // An address of the other family cannot be kept, but the call goes through.
    wait_for("the camera", || Conversation::open(&site.origin, (HUB_V6, 8080))).echo(1000).unwrap();
}

#[test]
fn a_camera_is_reached_over_udp_and_answers_from_the_address_that_was_called() {
    let Some(site) = Site::with_links(2) else { return };
    site.hub.ip("addr add 198.51.100.3/24 dev eth0").unwrap();
    let forwards = forward("udp", 8080, LAN_V4) + &forward("udp", 8081, LAN_V6);
    let _daemons = bond_with(&site, "forwards = [8080, 8081]", &forwards);
    let (camera, caller) = (udp_socket(&site.lan, ECHO_PORT), udp_socket(&site.origin, 5000));
    for (called, origin) in [("198.51.100.3:8080", ORIGIN_V4), ("[2001:db8:b::2]:8081", ORIGIN_V6)] {
        let called: SocketAddr = called.parse().unwrap();
        let seen_as = pass(&caller, called, &camera, &pattern(3000));
        assert_eq!(seen_as, SocketAddr::new(origin, 5000));
        assert_eq!(pass(&camera, seen_as, &caller, &pattern(3001)), called);
    }
}

#[test]
fn a_port_is_forwarded_only_while_the_hub_grants_it() {
    let Some(site) = Site::with_links(1) else { return };
    let (hub, router) = site.bond(HAWSER, &forward("tcp", 8080, LAN_V4));
    let _camera = Echo::start(&site.lan, ECHO_PORT);
    let call = || Conversation::open(&site.origin, (HUB_V4, 8080));
    let assert_refused = || {
        router.wait_for_warning("forward-refused");
        assert_eq!(call().err().map(|error| error.kind()), Some(io::ErrorKind::ConnectionRefused));
    };
    assert_refused();

    let without_grant = hub.read_config();
    hub.append_config("forwards = [8080]");
    hub.run(&["reload"]);
    wait_for("the camera", call);
    router.wait_for_status("the warning to go", |status| !has_warning(status, "forward-refused"));

    hub.write_config(&without_grant);
    hub.run(&["reload"]);
    assert_refused();
}
