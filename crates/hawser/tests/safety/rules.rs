//! Draws configs, link states and packets, and compares what the router does with what the model says.

use std::io::ErrorKind;
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use testkit::*;

use crate::model::{Conditions, Fate, Host, Hub, LINKS, LinkState, Packet, Protocol, Router, Setting};
use crate::{HAWSER, probe};

const CONFIGS: usize = 16;
const PACKETS: usize = 40;
const PORTS: [u16; 2] = [ECHO_PORT, ECHO_PORT + 1];
const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Icmp];
const EXPEDITED: u8 = 46;
/// How long to listen for an answer that must not come.
const SILENCE: Duration = Duration::from_millis(150);

#[test]
fn the_bond_and_its_firewall_agree_with_the_model() {
    compare("bond", 1);
}

#[test]
fn the_mptcp_engine_and_its_firewall_agree_with_the_model() {
    compare("mptcp", 2);
}

fn compare(engine: &str, seed: u64) {
    let Some(site) = Site::with_links(LINKS) else { return };
    let seed = std::env::var("HAWSER_SEED").map_or(seed, |seed| seed.parse().unwrap());
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let guest = site.add_host("guest0", "192.168.51", "fd00:51", 2);
    let place = |host| match host {
        Host::Owner => &site.lan,
        Host::Guest => &guest,
        Host::Router => &site.router,
        Host::Modem => &site.modems[0],
        Host::Origin => &site.origin,
    };
    let servers = [Host::Owner, Host::Guest, Host::Router, Host::Modem];
    let mut echoes: Vec<_> =
        servers.iter().flat_map(|host| PORTS.map(|port| Echo::start(place(*host), port))).collect();
    echoes.push(Echo::start(&site.origin, PORTS[1]));
    site.router.sh("sysctl -qw net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0").unwrap();

    let (mut hub, mut router) = site.configure(HAWSER, &["--engine", engine], "");
    let invitation = router.read_config().split("\n[lan]").next().unwrap().to_owned();
    hub.up();
    router.up();
    site.wait_for_bond();
    router.wait_for_status("the hub's IPv6", |status| status["hub"]["ipv6"] == true);

    let mut fates = Vec::new();
    let mut links = [LinkState::Working; LINKS];
    for round in 0..CONFIGS {
        let model = draw_router(&mut random, engine, round < CONFIGS / 2);
        if model.hub != Hub::Answers {
            hub.kill();
        }
        router.write_config(&format!("{invitation}\n{}", config(&model)));
        router.run(&["reload"]);
        set_links(&site, &router, &mut links, &model);

        for packet in (0..PACKETS).map(|_| draw_packet(&mut random)) {
            let fate = model.fate(&packet);
            // The first modem's address means nothing beyond the other links.
            if packet.to == Host::Modem && matches!(&fate, Fate::Unbonded(links) if links != &[0]) {
                continue;
            }
            // The router's echo answers a datagram from its nearest address, which the owner did not ask.
            if (packet.from, packet.to, packet.protocol) == (Host::Owner, Host::Router, Protocol::Udp) {
                continue;
            }
            let context =
                format!("seed {seed}, {packet:?} should be {fate:?} with {:?}\n{}", model.links, config(&model));
            check(&site, &packet, &fate, (place(packet.from), place(packet.to)), &context);
            fates.push(std::mem::discriminant(&fate));
        }
    }
    for fate in [Fate::Refused, Fate::Nearby, Fate::Bonded(vec![]), Fate::Unbonded(vec![])] {
        assert!(fates.contains(&std::mem::discriminant(&fate)), "no packet was drawn to be {fate:?}");
    }
}

fn check(site: &Site, packet: &Packet, fate: &Fate, (from, to): (&Namespace, &Namespace), context: &str) {
    let waits = *fate == Fate::Bonded(vec![]);
    let sent = || (0..LINKS).map(|link| site.link_bytes(link)).map(|(up, down)| up + down).collect::<Vec<_>>();
    let before = sent();
    let seen = probe::seen_as(from, to, packet, if waits { SILENCE } else { PATIENCE });
    let like = packet.to.address(packet.ipv6);
    let is_silence = |error: &std::io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
    let holds = match (fate, &seen) {
        (Fate::Refused, Err(error)) => !is_silence(error),
        (_, Err(_)) => waits,
        (Fate::Refused, Ok(_)) => false,
        (_, Ok(seen)) if packet.to == Host::Modem => *seen == site.wan_address(0, like),
        (Fate::Nearby, Ok(seen)) => packet.from == Host::Router || *seen == packet.from.address(packet.ipv6),
        (Fate::Unbonded(links), Ok(seen)) => links.iter().any(|link| *seen == site.public_address(*link, like)),
        (Fate::Bonded(links), Ok(seen)) => {
            let after = sent();
            let is_spared = |link: usize| after[link] - before[link] < probe::LOAD as u64 / 4;
            [HUB_V4, HUB_V6].contains(seen) && !waits && (0..LINKS).all(|link| links.contains(&link) || is_spared(link))
        }
    };
    assert!(holds, "{seen:?}: {context}");
}

fn set_links(site: &Site, router: &Daemon, links: &mut [LinkState; LINKS], model: &Router) {
    for (link, (was, is)) in std::mem::replace(links, model.links).into_iter().zip(model.links).enumerate() {
        if (was == LinkState::Down) != (is == LinkState::Down) {
            site.set_up(link, is != LinkState::Down);
        }
        if (was == LinkState::TurnedOff) != (is == LinkState::TurnedOff) {
            router.run(&["link", &format!("wan{link}"), if is == LinkState::TurnedOff { "off" } else { "on" }]);
        }
    }
    let state = match model.hub {
        Hub::Answers => "connected",
        Hub::SilentSoDirect => "direct",
        Hub::SilentSoBlocked => "blocked",
    };
    router.wait_for_status("the links to settle", |status| {
        let is_settled = |(number, wanted): (usize, &LinkState)| {
            let link = link(status, &format!("wan{number}"));
            let is_unready = ["down", "no-route", "absent"].iter().any(|reason| link["reason"] == *reason);
            match wanted {
                LinkState::Down => is_unready,
                LinkState::TurnedOff => link["reason"] == "off",
                LinkState::Working if model.hub == Hub::Answers => link["state"] == "healthy",
                LinkState::Working => !is_unready,
            }
        };
        status["state"] == state && model.links.iter().enumerate().all(is_settled)
    });
    // A link that has just come up is settled once both of its routes are installed.
    for (number, _) in model.links.iter().enumerate().filter(|(_, state)| **state != LinkState::Down) {
        let has_route = |family| {
            site.router.sh(&format!("ip {family} route show table all proto 104 dev wan{number} | grep default"))
        };
        wait_for("a link's routes", || has_route("-4").and(has_route("-6")));
    }
    // This is answered only after the firewall has been loaded.
    router.run(&["reload"]);
}

fn some_of<T: Clone>(random: &mut ChaCha8Rng, chance: f64, values: &[T]) -> Vec<T> {
    let count = if random.random_bool(chance) { random.random_range(1..values.len().max(2)) } else { 0 };
    values.choose_multiple(random, count).cloned().collect()
}

fn draw_conditions(random: &mut ChaCha8Rng) -> Conditions {
    let mut subnets = |hosts: &[Host]| {
        let families = [&[false, true][..], &[false], &[true]].choose(random).unwrap().to_vec();
        let hosts = some_of(random, 0.35, hosts);
        let subnet =
            |host: Host, ipv6| ipnet::IpNet::new(host.address(ipv6), if ipv6 { 64 } else { 24 }).unwrap().trunc();
        hosts.into_iter().flat_map(|host| families.iter().map(move |ipv6| subnet(host, *ipv6))).collect::<Vec<_>>()
    };
    let (sources, destinations) =
        (subnets(&[Host::Owner, Host::Guest]), subnets(&[Host::Owner, Host::Guest, Host::Modem, Host::Origin]));
    let conditions = Conditions {
        sources,
        destinations,
        protocols: some_of(random, 0.35, &PROTOCOLS),
        ports: some_of(random, 0.25, &PORTS),
        interfaces: some_of(random, 0.35, &["lan0", "guest0"]),
        dscp: some_of(random, 0.15, &[0, EXPEDITED]),
    };
    let has =
        |subnets: &[ipnet::IpNet], ipv6| subnets.is_empty() || subnets.iter().any(|net| net.addr().is_ipv6() == ipv6);
    let shares_a_family =
        [false, true].into_iter().any(|ipv6| has(&conditions.sources, ipv6) && has(&conditions.destinations, ipv6));
    let can_match = shares_a_family && (conditions.protocols != [Protocol::Icmp] || conditions.ports.is_empty());
    if can_match { conditions } else { draw_conditions(random) }
}

fn draw_router(random: &mut ChaCha8Rng, engine: &str, hub_answers: bool) -> Router {
    let mut rules = Vec::new();
    for _ in 0..random.random_range(0..6) {
        let setting = match engine == "bond" && random.random() {
            true => Setting::Links(some_of(random, 1.0, &[0, 1, 2])),
            false => Setting::Block(random.random_bool(0.6)),
        };
        rules.push((draw_conditions(random), setting));
    }
    let mut bypasses = Vec::new();
    for _ in 0..random.random_range(0..3) {
        let conditions = Conditions { dscp: Vec::new(), ..draw_conditions(random) };
        if !condition_lines(&conditions).is_empty() {
            bypasses.push((conditions, some_of(random, 0.5, &[0, 1, 2]).pop()));
        }
    }
    let states = [LinkState::Working, LinkState::Working, LinkState::TurnedOff, LinkState::Down];
    let silent = if random.random_bool(0.75) { Hub::SilentSoDirect } else { Hub::SilentSoBlocked };
    Router {
        rules,
        bypasses,
        guests_are_isolated: random.random_bool(0.3),
        hub: if hub_answers { Hub::Answers } else { silent },
        links: [LinkState::Working, *states.choose(random).unwrap(), *states.choose(random).unwrap()],
    }
}

fn draw_packet(random: &mut ChaCha8Rng) -> Packet {
    let from = *[Host::Owner, Host::Guest, Host::Guest, Host::Router].choose(random).unwrap();
    let places =
        [Host::Origin, Host::Origin, Host::Origin, Host::Origin, Host::Modem, Host::Owner, Host::Guest, Host::Router];
    let to = *places.into_iter().filter(|to| *to != from).collect::<Vec<_>>().choose(random).unwrap();
    Packet {
        from,
        to,
        ipv6: random.random(),
        protocol: *PROTOCOLS.choose(random).unwrap(),
        port: *PORTS.choose(random).unwrap(),
        dscp: *[0, EXPEDITED].choose(random).unwrap(),
    }
}

fn condition_lines(conditions: &Conditions) -> String {
    let texts = |subnets: &[ipnet::IpNet]| subnets.iter().map(ToString::to_string).collect::<Vec<_>>();
    let protocols: Vec<_> =
        conditions.protocols.iter().map(|protocol| format!("{protocol:?}").to_lowercase()).collect();
    let lines = [
        format!("protocol = {protocols:?}\n"),
        format!("port = {:?}\n", conditions.ports),
        format!("source = {:?}\n", texts(&conditions.sources)),
        format!("destination = {:?}\n", texts(&conditions.destinations)),
        format!("lan_interface = {:?}\n", conditions.interfaces),
        format!("dscp = {:?}\n", conditions.dscp),
    ];
    lines.into_iter().filter(|line| !line.ends_with("[]\n")).collect()
}

fn config(model: &Router) -> String {
    let isolated = if model.guests_are_isolated { "isolated = [\"guest0\"]" } else { "" };
    let without_hub = match model.hub {
        Hub::Answers => "",
        Hub::SilentSoDirect => "failover = \"1 s\"\nwithout_hub = \"direct\"",
        Hub::SilentSoBlocked => "failover = \"1 s\"\nwithout_hub = \"block\"",
    };
    let mut text = format!("[lan]\ninterfaces = [\"lan0\", \"guest*\"]\n{isolated}\n[bond]\n{without_hub}\n");
    text.extend((0..LINKS).map(|link| format!("[[link]]\ninterface = \"wan{link}\"\n")));
    for (conditions, setting) in &model.rules {
        let setting = match setting {
            Setting::Block(block) => format!("block = {block}"),
            Setting::Links(links) => {
                format!("links = {:?}", Vec::from_iter(links.iter().map(|link| format!("wan{link}"))))
            }
        };
        text += &format!("[[rule]]\n{}{setting}\n", condition_lines(conditions));
    }
    for (conditions, link) in &model.bypasses {
        let link = link.map(|link| format!("link = \"wan{link}\"\n")).unwrap_or_default();
        text += &format!("[[bypass]]\n{}{link}", condition_lines(conditions));
    }
    text
}
