//! The config of the manual's boat, as it is printed.

use std::net::UdpSocket;

use testkit::{Conversation, ECHO_PORT, Echo, HUB_V4, LAN_V4, Namespace, ORIGIN_V4, PATIENCE, Site, tcp_seen_as};

use crate::howto::block;
use crate::{HAWSER, bytes_during, edit_config, wait_for_reason};

const STARLINK: usize = 0;
const MARINA: usize = 1;
const LTE: usize = 2;
const SATELLITE: usize = 3;
const IPSEC: u16 = 4500;
const DATAGRAMS: u64 = 200;
const LENGTH: u64 = 500;

fn speak_ipsec(from: &Namespace, address: &str) {
    let socket = from.run(|| UdpSocket::bind((address, 0))).unwrap().unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..DATAGRAMS {
        socket.send_to(&[0; LENGTH as usize], (ORIGIN_V4, IPSEC)).unwrap();
        socket.recv(&mut [0; 1500]).unwrap();
    }
}

#[test]
fn guests_reach_only_the_internet_and_spend_neither_the_sim_nor_the_satellite() {
    let Some(site) = Site::with_links(4) else { return };
    let guest = Namespace::new().unwrap();
    site.router.veth("guest0", &guest, "eth0").unwrap();
    site.router.ip("addr add 192.168.51.1/24 dev guest0").unwrap();
    guest.ip("addr add 192.168.51.2/24 dev eth0\nroute add default via 192.168.51.1").unwrap();
    site.lan.ip("addr add 192.168.50.10/24 dev eth0").unwrap();
    let _services =
        [Echo::start(&site.origin, IPSEC), Echo::start(&site.lan, ECHO_PORT), Echo::start(&site.modems[STARLINK], 80)];

    let interfaces = ["eth1", "wlan0", "wwan0", "eth2"].into_iter().enumerate();
    let config =
        interfaces.fold(block("boat.md", "#", "toml"), |text, (link, name)| text.replace(name, &format!("wan{link}")));
    let (mut hub, mut router) = site.configure(HAWSER, &[], "");
    edit_config(&router, "[lan]\ninterfaces = [\"lan0\"]", &config);
    hub.up();
    router.up();
    site.wait_for_bond();
    wait_for_reason(&router, "lte", "tier");

    assert_eq!(tcp_seen_as(&guest, ORIGIN_V4).unwrap(), HUB_V4);
    tcp_seen_as(&guest, LAN_V4).unwrap_err();
    let dish = ([192, 168, 100, 1], 80);
    assert!(Conversation::open(&site.lan, dish).is_ok() && Conversation::open(&guest, dish).is_err());

    let call = DATAGRAMS * LENGTH;
    assert!(bytes_during(&site, LTE, || speak_ipsec(&guest, "192.168.51.2")) < call / 5, "a guest's VPN");
    assert!(bytes_during(&site, LTE, || speak_ipsec(&site.lan, "192.168.50.2")) < call / 5, "a laptop's VPN");
    assert!(bytes_during(&site, LTE, || speak_ipsec(&site.lan, "192.168.50.10")) > call, "the owner's phone");

    let conversation = site.converse();
    [STARLINK, MARINA].into_iter().for_each(|link| site.darken(link, true));
    conversation.echo(1000).unwrap();
    assert!(bytes_during(&site, SATELLITE, || conversation.echo(2_000_000).unwrap()) < 20_000);
    site.darken(LTE, true);
    conversation.echo(1000).unwrap();
    tcp_seen_as(&guest, ORIGIN_V4).unwrap_err();
}
