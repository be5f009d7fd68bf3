//! `hawser demo --web`: keeps a bond busy while its links fail in turn, so that its status page has something to show.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::Demo;
use crate::dialer::Dialer;
use crate::interrupt;
use crate::scenario::Link;
use crate::scenario::events::{Event, State};
use crate::traffic::exchange::Request;

/// In each round, one link is silent from the first of these seconds to the second.
const ROUND_S: u64 = 40;
const SILENT_S: std::ops::Range<u64> = 20..32;
/// Bytes up, bytes down and the seconds between transfers: a large download, a backup, and some browsing.
const TRANSFERS: [(u64, u64, u64); 3] = [(0, 250_000_000, 6), (12_000_000, 0, 9), (0, 2_000_000, 2)];

pub(super) fn run(demo: &Demo, links: &[Link]) -> Result<()> {
    let bond = demo.connect(0, links, |name| if name == "lte" { "quota = \"20 GB\"" } else { "" })?;
    let status = bond.router.status();
    let address = status["web"].as_str().context("the router serves no status page")?;
    println!("The router's status page is at http://{address}/ until you press Ctrl-C.\n");
    for (upload, download, pause) in TRANSFERS {
        let (dialer, origin) = (Dialer { proxies: vec![bond.proxy], ..Dialer::default() }, demo.origin);
        demo.runtime.spawn(async move {
            while let Ok(mut stream) = dialer.connect(0, origin).await {
                // A transfer that failed shows on the page, and the next one starts afresh.
                let _ = Request { upload, download, ..Request::default() }.exchange(&mut stream, |_| ()).await;
                drop(stream);
                sleep(Duration::from_secs(pause)).await;
            }
        });
    }
    let (start, mut silent) = (Instant::now(), None);
    while !interrupt::happened() {
        let second = start.elapsed().as_secs();
        let due = SILENT_S.contains(&(second % ROUND_S)).then_some((second / ROUND_S) as usize % links.len());
        if due != silent {
            for (link, state, news) in [(silent, State::Up, "returns"), (due, State::Silent, "falls silent")] {
                if let Some(link) = link {
                    bond.emulator.apply(link, &Event { state: Some(state), ..Event::default() });
                    println!("  {} {news}", links[link].name);
                }
            }
            silent = due;
        }
        // The transfers run only while this thread waits in their runtime.
        demo.runtime.block_on(async { sleep(Duration::from_millis(100)).await });
    }
    Ok(())
}
