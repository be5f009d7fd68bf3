//! Operating the real program: its commands, its links and hubs as they come and go, and what it reports.

mod aircraft;
mod commands;
mod cost;
mod docs;
mod howto;
mod hubs;
mod links;
mod reload;
mod routing;
mod status;
mod tools;
mod web;

use serde_json::Value;
use testkit::{Daemon, Site, link};

const HAWSER: &str = env!("CARGO_BIN_EXE_hawser");

#[track_caller]
fn wait_for_reason(router: &Daemon, name: &str, reason: &str) -> Value {
    router.wait_for_status(&format!("link {name} to be {reason}"), |status| link(status, name)["reason"] == reason)
}

/// The bytes, both ways together, that cross a link while `work` runs.
fn bytes_during(site: &Site, link: usize, work: impl FnOnce()) -> u64 {
    let total = |(sent, received)| sent + received;
    let before = total(site.link_bytes(link));
    work();
    total(site.link_bytes(link)) - before
}

fn edit_config(daemon: &Daemon, from: &str, to: &str) {
    let text = daemon.read_config();
    assert!(text.contains(from), "the config has no {from}");
    daemon.write_config(&text.replace(from, to));
}

/// Stops a daemon as a service manager does, and starts it again.
fn restart(daemon: &mut Daemon) {
    daemon.signal(libc::SIGTERM);
    assert!(daemon.wait().success());
    daemon.up();
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "no {part:?} in: {message}");
    }
}
