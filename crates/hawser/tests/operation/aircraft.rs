//! The setup of docs/iridium.md: the ground station is the far end of every call, and the aircraft has no default route.

use testkit::{ORIGIN_V4, Site, tcp_seen_as, udp_seen_as, wait_for};

use crate::{HAWSER, wait_for_reason};

const PROFILE: &str = "interface = \"ppp*\"\nprofile = \"iridium\"\nrate_up = \"100kbit\"\nrate_down = \"100kbit\"";

/// Stands in for a PPP call: a device with no link addresses to resolve, and one peer.
fn dial(site: &Site, call: u8) {
    let (device, air, ground) = (format!("ppp{call}"), format!("10.77.0.{}", 10 + call), "10.77.0.1");
    site.router.veth(&device, &site.hub, &device).unwrap();
    for (end, own, peer) in [(&site.hub, ground, air.as_str()), (&site.router, &air, ground)] {
        let settings = format!("link set {device} address 02:00:00:00:00:01 arp off mtu 550");
        end.ip(&format!("{settings}\naddr add {own} peer {peer} dev {device}")).unwrap();
    }
}

#[test]
fn a_connection_outlives_every_call_to_the_ground_station() {
    let Some(site) = Site::with_links(0) else { return };
    // The invitation names the hub's public address, which no call leads to.
    site.hub.nft("table inet f { chain i { type filter hook input priority 0; iifname \"ppp*\" ip daddr != 10.77.0.1 drop; }; }")
        .unwrap();
    let (mut hub, mut router) = site.configure(HAWSER, &[], &format!("[[link]]\n{PROFILE}\nhub = \"10.77.0.1:4433\""));
    hub.up();
    hub.status();
    router.up();
    (0..2).for_each(|call| dial(&site, call));
    site.wait_for_bond();
    wait_for_reason(&router, "ppp0", "delivering");
    wait_for_reason(&router, "ppp1", "delivering");
    let conversation = site.converse();
    conversation.echo(2000).unwrap();

    site.router.ip("link del ppp0\nlink del ppp1").unwrap();
    wait_for_reason(&router, "ppp*", "absent");
    dial(&site, 2);
    conversation.echo(2000).unwrap();
    wait_for("a connection from the router itself", || tcp_seen_as(&site.router, ORIGIN_V4));
    wait_for("an instrument's packet", || udp_seen_as(&site.lan, ORIGIN_V4));
}
