//! Choosing the data path's core, and noticing that it is too weak for the links.

use std::fs;
use std::path::Path;

use testkit::*;

use crate::*;

fn allowed_cores(thread: &Path) -> String {
    let status = fs::read_to_string(thread.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().into()
}

fn last_core() -> String {
    allowed_cores(Path::new("/proc/self")).rsplit([',', '-']).next().unwrap().into()
}

/// Leaves `weak` a small share of a core, on which `sender` floods it, until the router's status names the limit.
fn wait_for_blame(site: &Site, weak: &Daemon, router: &Daemon, sender: &UdpSocket, to: SocketAddr, cause: &str) {
    router.wait_for_status("an idle router", |status| status["limit"]["code"] == "demand");
    let core = last_core();
    let id = weak.pid();
    site.router.sh(&format!("taskset -acp {core} {id}; renice -n 10 -p $(ls /proc/{id}/task)")).unwrap();
    let mut pinned = false;
    let load = || {
        if !std::mem::replace(&mut pinned, true) {
            let thread = fs::read_link("/proc/thread-self").unwrap();
            site.router.sh(&format!("taskset -cp {core} {}", thread.file_name().unwrap().display())).unwrap();
        }
        let _ = sender.send_to(&[0; 1200], to);
    };
    let is_blamed =
        |limit: &Value| limit["code"] == "processor" && limit["message"].as_str().unwrap().starts_with(cause);
    beside(load, || router.wait_for_status(cause, |status| is_blamed(&status["limit"])));
}

#[test]
fn status_says_so_when_the_routers_processor_is_the_limit() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["taskset", "renice"])) else { return };
    let (_hub, router) = site.bond(HAWSER, "");
    wait_for_blame(&site, &router, &router, &udp_socket(&site.lan, 0), (ORIGIN_V4, 9).into(), "the processor");
}

#[test]
fn the_routers_status_says_so_when_the_hubs_processor_is_the_limit() {
    let Some(site) = Site::with_links(1).filter(|_| has_programs(&["taskset", "renice"])) else { return };
    let (hub, router) = site.bond(HAWSER, "");
    let (client, server) = (udp_socket(&site.lan, 0), udp_socket(&site.origin, 5000));
    let outside = pass(&client, (ORIGIN_V4, 5000), &server, b"stream to me");
    wait_for_blame(&site, &hub, &router, &server, outside, "the hub's processor");
}

#[test]
fn the_data_path_can_be_pinned_to_a_core() {
    let Some(site) = Site::with_links(1) else { return };
    let (_hub, router) = site.bond(HAWSER, &format!("[system]\ncore = {}", last_core()));
    let threads = fs::read_dir(format!("/proc/{}/task", router.pid())).unwrap();
    let is_data_path = |thread: &Path| fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "data-path\n");
    let data_path = threads.map(|thread| thread.unwrap().path()).find(|thread| is_data_path(thread)).unwrap();
    assert_eq!(allowed_cores(&data_path), last_core());
}
