//! The text of the router's nftables table.
//!
//! A flow is classified at its first packet, and the decision is kept in its connection mark. Later packets only
//! turn that into a packet mark, which selects a routing table.

mod conditions;
mod syntax;

use ipnet::IpNet;

use crate::mark::{self, MASK};
use crate::routing::Family;
use crate::site::Site;
use crate::{Action, Mode, TPROXY_PORT, glob_matches, tun};
use conditions::conditions;
use syntax::{braces, header, hex, nfproto, of_family, quoted, set_flow_mark, set_packet_mark};

pub(crate) const TABLE: &str = "hawser";

const LINK_LOCAL: [&str; 2] = ["169.254.0.0/16", "fe80::/10"];
const FOR_THIS_MACHINE: &str = "fib daddr type { local, broadcast, anycast, multicast }";
const NOT_AN_OPENING: &str = "tcp flags & (syn | ack) != syn";

/// Where a flow comes from. TPROXY works only before routing, so the router's own flows need chains of their own.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Lan,
    Router,
}

impl Origin {
    fn chain(self, purpose: &str) -> String {
        format!("{}_{purpose}", if self == Self::Lan { "lan" } else { "own" })
    }
}

struct Table<'a> {
    site: &'a Site<'a>,
    text: String,
}

/// `was_forwarding` lists the families that the machine routed before Hawser came.
pub(crate) fn render(site: &Site, was_forwarding: &[Family]) -> String {
    let mut table = Table { site, text: String::new() };
    table.sets();
    table.paths();
    table.classifier(Origin::Lan);
    table.classifier(Origin::Router);
    table.prerouting();
    table.output();
    table.forward(was_forwarding);
    table.postrouting();
    table.text
}

/// Makes the rules of a chain from format strings.
macro_rules! rules {
    ($($rule:literal),* $(,)?) => { vec![$(format!($rule)),*] };
}

impl Table<'_> {
    fn chain(&mut self, name: &str, rules: Vec<String>) {
        self.text += &format!("chain {name} {{\n{}\n}}\n", rules.join("\n"));
    }

    fn set(&mut self, name: &str, declaration: &str, elements: Vec<String>) {
        let elements = if elements.is_empty() { String::new() } else { format!("elements = {}", braces(elements)) };
        self.text += &format!("set {name} {{\n{declaration}\n{elements}\n}}\n");
    }

    fn sets(&mut self) {
        for (name, interfaces) in
            [("lan", self.site.lan()), ("uplinks", self.site.uplinks()), ("vpns", self.site.vpns())]
        {
            self.set(name, "type ifname", interfaces.into_iter().map(quoted).collect());
        }
        let mut inner = self.site.inner_subnets();
        inner.extend(LINK_LOCAL.iter().filter_map(|subnet| subnet.parse::<IpNet>().ok()));
        for (name, subnets) in [("inner", inner), ("modems", self.site.link_subnets())] {
            for (family, version) in [(Family::V4, 4), (Family::V6, 6)] {
                let declaration = format!("type ipv{version}_addr; flags interval");
                self.set(&format!("{name}{version}"), &declaration, of_family(&subnets, family));
            }
        }
    }

    /// One chain for each way that a flow can go.
    fn paths(&mut self) {
        let (packet, flow) = (set_packet_mark(mark::DIRECT), set_flow_mark(mark::DIRECT));
        self.chain("direct", rules!["{packet} {flow} accept"]);
        self.chain("refuse", rules!["meta l4proto tcp reject with tcp reset", "reject with icmpx admin-prohibited"]);

        let overridable = braces([0, mark::BONDED_STREAM, mark::BONDED_DATAGRAMS].map(hex));
        for (slot, _) in self.site.links.clone() {
            let (packet, flow) = (set_packet_mark(mark::link(slot)), set_flow_mark(mark::link(slot)));
            self.chain(&format!("link{slot}"), rules!["{packet} {flow} accept"]);
            // The packet mark satisfies a strict reverse-path check, and the flow mark sends replies back this way.
            let arrival = rules!["ct mark & {MASK:#x} {overridable} {flow}", "{packet} accept"];
            self.chain(&format!("from_link{slot}"), arrival);
        }

        let fallback = match &self.site.intercept.mode {
            Mode::Direct { link: Some(pattern) } => self.slot_of(pattern).map_or(mark::DIRECT, mark::link),
            _ => mark::DIRECT,
        };
        let (packet, stream) = (set_packet_mark(fallback), set_flow_mark(fallback));
        let datagrams = set_flow_mark(mark::FALLBACK_DATAGRAMS);
        self.chain("unbonded", rules!["{packet}", "meta l4proto tcp {stream} accept", "{datagrams} accept"]);

        let (to_proxy, to_tun) = (set_packet_mark(mark::PROXY), set_packet_mark(mark::TUN));
        let mut divert = Vec::new();
        for family in self.site.families {
            let (ip, loopback) = (header(*family), if *family == Family::V4 { "127.0.0.1" } else { "[::1]" });
            divert
                .push(format!("meta l4proto {{ tcp, udp }} tproxy {ip} to {loopback}:{TPROXY_PORT} {to_proxy} accept"));
        }
        // With nothing listening, TPROXY does not match, and the forward chain decides.
        self.chain("divert", [divert, rules!["accept"]].concat());

        let (stream, datagrams) = (set_flow_mark(mark::BONDED_STREAM), set_flow_mark(mark::BONDED_DATAGRAMS));
        for (origin, deliver) in [(Origin::Lan, "goto divert".into()), (Origin::Router, format!("{to_proxy} accept"))] {
            let bond = rules![
                "meta l4proto tcp {stream} {deliver}",
                // An ICMP error shares the connection that it is about, and must not change its mark.
                "ct state != related {datagrams}",
                "meta l4proto udp {deliver}",
                "{to_tun} accept",
            ];
            self.chain(&origin.chain("bond"), bond);
        }
    }

    fn slot_of(&self, pattern: &str) -> Option<usize> {
        let mut links = self.site.links.iter();
        links.find(|(_, link)| link.usable() && glob_matches(pattern, &link.name)).map(|(slot, _)| *slot)
    }

    /// A rule that sends flows back down the path in their mark.
    fn follow_mark(&self, bond: Option<&str>) -> String {
        let mut paths = vec![(mark::DIRECT, "direct".into()), (mark::FALLBACK_DATAGRAMS, "unbonded".into())];
        paths.extend(self.site.links.iter().map(|(slot, _)| (mark::link(*slot), format!("link{slot}"))));
        for mark in [mark::BONDED_STREAM, mark::BONDED_DATAGRAMS] {
            paths.extend(bond.map(|chain| (mark, chain.to_owned())));
        }
        let entries = paths.into_iter().map(|(mark, chain)| format!("{mark:#x} : goto {chain}"));
        format!("ct mark & {MASK:#x} vmap {}", braces(entries))
    }

    fn classifier(&mut self, origin: Origin) {
        let intercept = self.site.intercept;
        let (bond, unruled) = (origin.chain("bond"), origin.chain("unruled"));
        let mut last = rules!["ip daddr @modems4 accept", "ip6 daddr @modems6 accept"];
        last.extend(match intercept.mode {
            Mode::Bond if intercept.ipv6 && self.site.families.contains(&Family::V6) => rules!["goto {bond}"],
            Mode::Bond => rules!["meta nfproto ipv6 goto refuse", "goto {bond}"],
            Mode::Direct { .. } => rules!["goto unbonded"],
            Mode::Block => rules!["goto refuse"],
        });
        self.chain(&unruled, last);

        let mut rules = vec![self.follow_mark(Some(&bond))];
        // Connections older than this table keep their path. The one to fear for is the administrator's SSH.
        let (own_v4, own_v6) = (tun::ADDRESS_V4, tun::ADDRESS_V6);
        rules.extend(match origin {
            Origin::Lan => {
                rules!["{NOT_AN_OPENING} ct state established accept", "{NOT_AN_OPENING} ct state invalid goto divert"]
            }
            Origin::Router => {
                rules!["{NOT_AN_OPENING} ip saddr != {own_v4} accept", "{NOT_AN_OPENING} ip6 saddr != {own_v6} accept"]
            }
        });
        for rule in &intercept.rules {
            let chain = match &rule.action {
                Action::Bond => unruled.clone(),
                Action::Bypass { link: None } => "direct".into(),
                Action::Bypass { link: Some(link) } => {
                    self.slot_of(link).map_or("refuse".into(), |slot| format!("link{slot}"))
                }
                Action::Block => "refuse".into(),
            };
            let matches = Family::BOTH.into_iter().filter_map(|family| conditions(self.site, rule, origin, family));
            rules.extend(matches.map(|conditions| format!("{conditions} goto {chain}")));
        }
        rules.push(format!("goto {unruled}"));
        self.chain(&origin.chain("classify"), rules);
    }

    fn prerouting(&mut self) {
        let (forward, proxy, name) = (mark::FORWARD, mark::PROXY, tun::NAME);
        let (to_proxy, to_tun) = (set_packet_mark(mark::PROXY), set_packet_mark(mark::TUN));
        self.chain(
            "from_lan",
            rules![
                "{FOR_THIS_MACHINE} return",
                "ip daddr @inner4 return",
                "ip6 daddr @inner6 return",
                "goto lan_classify"
            ],
        );
        let mut rules = rules![
            "type filter hook prerouting priority mangle;",
            "ct mark & {MASK:#x} == {forward:#x} {to_proxy} accept",
            "iif lo meta mark & {MASK:#x} == {proxy:#x} goto divert",
            "iif lo accept",
            "iifname \"{name}\" {to_tun} accept",
            "iifname @lan jump from_lan",
        ];
        let arrivals = self.site.links.iter();
        rules.extend(arrivals.map(|(slot, link)| format!("iifname {} goto from_link{slot}", quoted(&link.name))));
        rules.push("iifname @uplinks goto direct".into());
        // What is left is from containers and the like, which may be answering a caller on a link.
        rules.push(format!("iifname != @lan ct direction reply {}", self.follow_mark(None)));
        self.chain("prerouting", rules);
    }

    fn output(&mut self) {
        let (forward, to_proxy, remember) = (mark::FORWARD, set_packet_mark(mark::PROXY), set_flow_mark(mark::FORWARD));
        let rules = rules![
            "type route hook output priority mangle;",
            "meta mark & {MASK:#x} == {forward:#x} {remember} accept",
            "meta mark & {MASK:#x} != 0 accept",
            "ct mark & {MASK:#x} == {forward:#x} ct direction reply {to_proxy} accept",
            "oif lo accept",
            "oifname @vpns accept",
            "ip daddr @inner4 accept",
            "ip6 daddr @inner6 accept",
            "{FOR_THIS_MACHINE} accept",
            // What keeps the links themselves alive: DHCP and neighbour discovery.
            "udp sport . udp dport {{ 68 . 67, 546 . 547 }} accept",
            "icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept",
            "goto own_classify",
        ];
        self.chain("output", rules);
    }

    fn forward(&mut self, was_forwarding: &[Family]) {
        let (name, direct) = (tun::NAME, mark::DIRECT);
        let mut rules = rules!["type filter hook forward priority filter;"];
        // Forwarding that Hawser turned on is for the LAN's way out, and must not become a way in.
        for family in Family::BOTH {
            if !was_forwarding.contains(&family) {
                let unasked = "ct state != { established, related } ct status & dnat == 0";
                rules.push(format!("{} iifname @uplinks iifname != @lan {unasked} drop", nfproto(family)));
            }
        }
        if self.site.intercept.fail_closed {
            let link_bit = mark::ANY_LINK;
            rules.extend(rules![
                "iifname != @lan accept",
                "oifname \"{name}\" accept",
                "ip daddr @inner4 accept",
                "ip daddr @modems4 accept",
                "ip6 daddr @inner6 accept",
                "ip6 daddr @modems6 accept",
                "meta mark & {MASK:#x} == {direct:#x} accept",
                "meta mark & {link_bit:#x} != 0 accept",
                "goto refuse",
            ]);
        }
        self.chain("forward", rules);
    }

    fn postrouting(&mut self) {
        let (own_v4, own_v6, name) = (tun::ADDRESS_V4, tun::ADDRESS_V6, tun::NAME);
        let (link_bit, fallback) = (mark::ANY_LINK, mark::FALLBACK_DATAGRAMS);
        let nat = rules![
            "type nat hook postrouting priority srcnat;",
            "oifname != @uplinks accept",
            "iifname @lan masquerade",
            "ip saddr {own_v4} masquerade",
            "ip6 saddr {own_v6} masquerade",
            "ct mark & {link_bit:#x} != 0 masquerade",
            "ct mark & {MASK:#x} == {fallback:#x} masquerade",
        ];
        self.chain("source_nat", nat);

        let mut rules = rules![
            "type filter hook postrouting priority mangle;",
            "oifname @uplinks tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu",
        ];
        if self.site.intercept.fail_closed {
            // Once this process is gone, so are the routes that these marks select.
            let diverted = braces([mark::PROXY, mark::TUN].map(hex));
            rules.push(format!(
                "meta mark & {MASK:#x} {diverted} oifname != {{ \"lo\", \"{name}\" }} oifname != @lan drop"
            ));
        }
        self.chain("postrouting", rules);
    }
}
