//! The status page in a real browser, and the metrics under Prometheus's own checker.

use std::io::Write;
use std::process::{Command, Stdio};

use testkit::{Namespace, Site, has_programs, wait_until};

use crate::{HAWSER, assert_says, wait_for_reason};

fn curl(from: &Namespace, arguments: &str) -> std::io::Result<String> {
    from.sh(&format!("curl -sS --noproxy '*' --max-time 20 {arguments}"))
}

/// The document after the page's script has run for a few seconds.
fn browse(site: &Site, url: &str) -> String {
    let profile = tempfile::tempdir_in(site.dir.path()).unwrap();
    let mut chromium = site.router.command("chromium");
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--enable-logging=stderr"]);
    chromium.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
    chromium
        .args(["--virtual-time-budget=3500", "--dump-dom", url])
        .arg(format!("--user-data-dir={}", profile.path().display()));
    let output = chromium.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains(":CONSOLE"), "{log}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_page_shows_the_bond_and_refreshes_itself_in_a_browser() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["chromium"])) else { return };
    let links = "[[link]]\ninterface = \"wan0\"\nquota = \"20 GB\"\n[[link]]\ninterface = \"wan1\"";
    let (_hub, router) = site.bond(HAWSER, links);
    let conversation = site.converse();
    conversation.echo(1_000_000).unwrap();
    site.darken(1, true);
    router.wait_for_warning("link-failed");
    let count =
        "table inet count {\nchain in {\ntype filter hook input priority 0\ntcp dport 4480 ct state new counter\n}\n}";
    site.router.nft(count).unwrap();

    let page = browse(&site, "http://127.0.0.1:4480/");
    assert_says(&page, &["Router boat", "<polygon", "link-failed", "of 20.0 GB", "203.0.113.2:7000", "192.168.50.2"]);
    assert_says(&page, &[r#"id="stale" role="alert" hidden"#]);
    let counter = site.router.nft("list table inet count").unwrap();
    let requests: u32 = counter.split_once("packets ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!(requests >= 5, "it asked only {requests} times, the page and its two assets included");
}

#[test]
fn the_page_is_on_loopback_until_configured_and_checks_the_host_header() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["curl"])) else { return };
    let (_hub, mut router) = site.bond(HAWSER, "");
    router.status();
    assert_says(&curl(&site.router, "http://127.0.0.1:4480/status.json").unwrap(), &[r#""name":"boat""#]);
    curl(&site.lan, "http://192.168.50.1:4480/").unwrap_err();

    router.append_config("[web]\nlisten = \"192.168.50.1:8080\"\nhosts = \"router.lan\"");
    crate::restart(&mut router);
    router.status();
    let code =
        |more: &str| curl(&site.lan, &format!("-o /dev/null -w '%{{http_code}}' {more} 192.168.50.1:8080")).unwrap();
    let asked = ["", "-H 'Host: router.lan:8080'", "-H 'Host: other.test'", "-X DELETE"];
    assert_eq!(asked.map(code), ["200", "200", "421", "405"]);

    // Clients that never speak fill every place, and lose it again.
    let connect = |_| site.lan.run(|| std::net::TcpStream::connect("192.168.50.1:8080").unwrap()).unwrap();
    let _silent: Vec<_> = (0..40).map(connect).collect();
    site.wait_for_bond();
    wait_until("the page to be served again", || curl(&site.lan, "-f 192.168.50.1:8080").is_ok());
}

#[test]
fn the_metrics_of_both_roles_pass_promtool() {
    let Some(site) = Site::with_links(2).filter(|_| has_programs(&["curl", "promtool"])) else { return };
    let (_hub, router) = site.bond(HAWSER, "[[link]]\ninterface = \"wan*\"\nquota = \"20 GB\"");
    site.converse().echo(1_000_000).unwrap();
    wait_for_reason(&router, "wan1", "delivering");
    let expected = [
        (&site.router, r#"hawser_link_quota_limit_bytes{link="wan1"} 20000000000"#),
        (&site.hub, r#"hawser_link_state{router="boat",link="wan0",state="healthy"} 1"#),
    ];
    for (machine, series) in expected {
        let fetch = || curl(machine, "-f http://127.0.0.1:4480/metrics").unwrap();
        wait_until(series, || fetch().contains(series));
        let mut promtool = Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
        promtool.stdin.take().unwrap().write_all(fetch().as_bytes()).unwrap();
        assert!(promtool.wait().unwrap().success());
    }
}
