//! Finds other firewalls that would drop Hawser's traffic. No accept of Hawser's can override their drop.

use std::process::Command;

use model::Interface;
use serde_json::Value;

use super::{Report, Verdict};

pub(super) enum Needs<'a> {
    /// With its LAN.
    Router(&'a [Interface]),
    /// With its port.
    Hub(u16),
}

/// A chain that drops whatever it does not accept.
struct Barrier {
    /// As nft names it: `ip filter FORWARD`.
    name: String,
    hook: String,
    /// The rules of its whole table that accept or lead elsewhere, as JSON text.
    openings: Vec<String>,
    is_dockers: bool,
}

/// Traffic that must pass a hook, and how to let it.
struct Passage {
    hook: &'static str,
    loss: String,
    /// What a rule that lets it through would hold, as JSON text.
    signs: Vec<String>,
    nft: Vec<String>,
    iptables: Vec<String>,
}

fn passages(needs: &Needs) -> Vec<Passage> {
    let (mask, mark) = (host::mark::MASK, host::mark::PROXY);
    match *needs {
        Needs::Hub(port) => vec![Passage {
            hook: "input",
            loss: format!("routers' packets to port {port}"),
            signs: [",", "}", "]"].map(|end| format!("{port}{end}")).into(),
            nft: vec![format!("meta l4proto {{ tcp, udp }} th dport {port} accept")],
            iptables: ["udp", "tcp"].map(|protocol| format!("-p {protocol} --dport {port} -j ACCEPT")).into(),
        }],
        Needs::Router(lan) => {
            let intercepted = Passage {
                hook: "input",
                loss: "the TCP and UDP that Hawser intercepts".into(),
                signs: vec![mark.to_string()],
                nft: vec![format!("meta mark & {mask:#010x} == {mark:#010x} accept")],
                iptables: vec![format!("-m mark --mark {mark:#010x}/{mask:#010x} -j ACCEPT")],
            };
            let forwarded = lan.iter().map(|Interface(name)| Passage {
                hook: "forward",
                loss: format!("pings, bypasses and direct traffic from {name}"),
                signs: vec![format!("\"{name}\"")],
                nft: vec![
                    format!("iifname \"{name}\" accept"),
                    format!("oifname \"{name}\" ct state established,related accept"),
                ],
                iptables: vec![
                    format!("-i {} -j ACCEPT", name.replace('*', "+")),
                    format!("-o {} -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT", name.replace('*', "+")),
                ],
            });
            [intercepted].into_iter().chain(forwarded).collect()
        }
    }
}

fn barriers(ruleset: &Value) -> Vec<Barrier> {
    let objects =
        |kind: &'static str| ruleset["nftables"].as_array().into_iter().flatten().filter_map(move |one| one.get(kind));
    let barrier = |chain: &Value| {
        let in_table = |other: &&Value| other["family"] == chain["family"] && other["table"] == chain["table"];
        let last_rule = objects("rule").filter(in_table).rfind(|rule| rule["chain"] == chain["name"]);
        let ends_in_drop = last_rule.and_then(|rule| rule["expr"].as_array()).is_some_and(|steps| {
            let has = |step: &Value, kinds: &[&str]| kinds.iter().any(|kind| step.get(kind).is_some());
            steps.iter().any(|step| has(step, &["drop", "reject"]))
                && !steps.iter().any(|step| has(step, &["match", "xt"]))
        });
        if chain["table"] == "hawser" || !(chain["policy"] == "drop" || ends_in_drop) {
            return None;
        }
        let rules = objects("rule").filter(in_table).map(|rule| rule["expr"].to_string());
        Some(Barrier {
            name: format!("{} {} {}", chain["family"].as_str()?, chain["table"].as_str()?, chain["name"].as_str()?),
            hook: chain["hook"].as_str()?.to_owned(),
            openings: rules.filter(|rule| ["accept", "jump", "goto"].iter().any(|verb| rule.contains(verb))).collect(),
            is_dockers: objects("chain").filter(in_table).any(|other| other["name"] == "DOCKER-USER"),
        })
    };
    objects("chain").filter_map(barrier).collect()
}

impl Barrier {
    fn remedy(&self, passage: &Passage) -> String {
        let program = if self.name.starts_with("ip6 ") { "ip6tables" } else { "iptables" };
        let commands: Vec<_> = match self.name.rsplit_once(" filter ") {
            // A table that iptables keeps must be changed through iptables, and Docker rewrites all but one chain.
            Some(("ip" | "ip6", chain @ ("INPUT" | "FORWARD"))) => {
                let chain = if self.is_dockers && chain == "FORWARD" { "DOCKER-USER" } else { chain };
                passage.iptables.iter().map(|rule| format!("{program} -I {chain} {rule}")).collect()
            }
            _ => passage.nft.iter().map(|rule| format!("nft 'insert rule {} {rule}'", self.name)).collect(),
        };
        format!("Run this, and add the same to that firewall's own config:\n{}", commands.join("\n"))
    }
}

pub(super) fn check(report: &mut Report, needs: &Needs) {
    let before = report.findings.len();
    let ruleset = match host::nft::run(&["--json", "list", "ruleset"], "") {
        Ok(text) => serde_json::from_str(&text).unwrap_or_default(),
        Err(error) => {
            let message = format!("other firewalls cannot be listed: {error}");
            return report.found(Verdict::Warning, "firewall", message, "Check them by hand.");
        }
    };
    let (barriers, legacy) = (barriers(&ruleset), legacy_rules());
    for passage in passages(needs) {
        let is_open = |barrier: &Barrier| {
            barrier.openings.iter().any(|rule| passage.signs.iter().any(|sign| rule.contains(sign)))
        };
        for barrier in barriers.iter().filter(|barrier| barrier.hook == passage.hook && !is_open(barrier)) {
            let whose = if barrier.is_dockers { "Docker's chain" } else { "the chain" };
            let message = format!("{whose} {} drops by default, and may drop {}", barrier.name, passage.loss);
            report.found(Verdict::Warning, "firewall", message, barrier.remedy(&passage));
        }
        let chain = passage.hook.to_uppercase();
        if legacy.contains(&format!("-P {chain} DROP")) {
            let commands: Vec<_> =
                passage.iptables.iter().map(|rule| format!("iptables-legacy -I {chain} {rule}")).collect();
            let message = format!("legacy iptables drops {chain} by default, and may drop {}", passage.loss);
            report.found(
                Verdict::Warning,
                "firewall",
                message,
                format!("Unless a rule allows it, run:\n{}", commands.join("\n")),
            );
        }
    }
    if report.findings.len() == before {
        report.ok("firewall", "no other firewall is in the way");
    }
}

/// Asked only if its table exists, since asking would make it.
fn legacy_rules() -> String {
    let exists = std::fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|names| names.contains("filter"));
    let output = exists.then(|| Command::new("iptables-legacy").arg("-S").output().ok()).flatten();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}
