use std::sync::mpsc;

use hawser_host::{Desired, Host};
use testkit::*;

use crate::router::*;

fn assert_each_link_reaches_the_origin(site: &Site, router: &Router) {
    for (number, link) in router.host.links().iter().enumerate() {
        for origin in ORIGINS {
            assert_eq!(seen_by_link(site, link, origin).unwrap(), site.public_address(number, origin));
        }
    }
}

#[test]
fn modems_that_hand_out_one_address_are_told_apart() {
    let Some(site) = Site::new(&[LinkPlan::SAME_SUBNET; 3]) else { return };
    let router = Router::start(&site, bonding());
    assert_eq!(router.host.links().len(), 3);
    assert_each_link_reaches_the_origin(&site, &router);
    // The modem now has to ask for the router's address.
    site.modems[2].ip("neigh flush all").unwrap();
    assert_each_link_reaches_the_origin(&site, &router);
}

#[test]
fn a_link_is_followed_as_it_goes_returns_and_changes() {
    let Some(site) = Site::with_links(2) else { return };
    let router = Router::start(&site, bonding());
    assert_each_link_reaches_the_origin(&site, &router);
    let first = router.wait_for_link("wan1", |link| link.usable());

    site.set_up(1, false);
    let down = router.wait_for_link("wan1", |link| !link.usable());
    assert!(seen_by_link(&site, &down, ORIGIN_V4).is_err());

    site.unplug(1);
    site.plug(1);
    let again =
        router.wait_for_link("wan1", |link| link.index != first.index && (link.v4, link.v6) == (first.v4, first.v6));
    assert_eq!(again.mark, first.mark);
    assert_each_link_reaches_the_origin(&site, &router);

    site.modems[1].ip("addr add 10.7.0.1/24 dev radio").unwrap();
    let lease =
        "addr del 192.168.101.10/24 dev wan1\naddr add 10.7.0.9/24 dev wan1\nroute add default via 10.7.0.1 metric 101";
    site.router.ip(&format!("{lease}\nlink set wan1 mtu 1400")).unwrap();
    let moved = router.wait_for_link("wan1", |link| link.mtu == 1400 && link.v4.is_some_and(|v4| v4.gateway.is_some()));
    assert_eq!(moved.v4.unwrap().gateway, "10.7.0.1".parse().ok());
    assert_each_link_reaches_the_origin(&site, &router);
}

#[test]
fn a_link_may_have_only_ipv6() {
    let Some(site) = Site::with_links(2) else { return };
    site.router.sh("ip -4 addr flush dev wan1").unwrap();
    let router = Router::start(&site, bonding());
    let link = router.wait_for_link("wan1", |link| link.usable());
    assert_eq!(link.v4, None);
    assert_eq!(seen_by_link(&site, &link, ORIGIN_V6).unwrap(), site.public_address(1, ORIGIN_V6));
}

#[test]
fn a_point_to_point_link_needs_no_gateway_and_no_default_route() {
    let Some(site) = Site::with_links(1) else { return };
    let router = Router::start(&site, bonding());
    let _modem = site.router.run(|| hawser_host::tun::create("wan.ppp")).unwrap().unwrap();
    site.router.ip("addr add 10.64.0.5 peer 10.64.64.64 dev wan.ppp\nlink set wan.ppp up").unwrap();
    let link = router.wait_for_link("wan.ppp", |link| link.usable());
    assert_eq!(link.v4.unwrap().gateway, None);
    let route = site.router.ip(&format!("route get {HUB_V4} mark {}", link.mark.unwrap())).unwrap();
    assert!(route.contains("dev wan.ppp") && route.contains("src 10.64.0.5"), "{route}");
}

#[test]
fn watching_finds_default_routes_and_changes_nothing() {
    let Some(site) = Site::with_links(2) else { return };
    let before = network_state(&site.router);
    let (report, reports) = mpsc::channel();
    let names = move |links: &[hawser_host::Link]| {
        drop(report.send(links.iter().map(|link| link.name.clone()).collect::<Vec<_>>()))
    };
    let host = site.router.run(|| Host::start(site.dir.path(), Desired::default(), names)).unwrap().unwrap();
    assert_eq!(reports.try_recv().unwrap(), ["wan0", "wan1"]);
    assert!(host.links().iter().all(|link| link.mark.is_none()));
    assert_eq!(network_state(&site.router), before);

    site.unplug(0);
    while reports.recv_timeout(PATIENCE).unwrap() != ["wan1"] {}
}
