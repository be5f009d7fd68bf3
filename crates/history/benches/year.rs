//! How large 13 months of history are for 500 devices, and how soon `usage` answers from them:
//! `cargo bench -p hawser-history`. It fails above 50 MB and, in an optimised build, above a second.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use hawser_history::{Batch, Clock, Query, Reader, Recorder, Step, Store};
use jiff::Timestamp;
use model::DeviceTraffic;
use model::status::{Link, Reason, State, Status};

const DEVICES: u64 = 500;
const DAY: u64 = 86_400;
const END: u64 = 410 * DAY;

fn clock(seconds: u64) -> Clock {
    Clock {
        uptime: Duration::from_secs(seconds),
        wall: Timestamp::from_second(1_767_225_600 + seconds as i64).unwrap(),
    }
}

fn main() {
    // `cargo test --all-targets` runs a benchmark's program too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.redb");
    let (store, mut recorder) = (Store::open(&path).unwrap(), Recorder::new(1));
    let mut status = Status { state: State::Connected, ..Status::default() };
    status.bond.links = ["starlink", "lte", "geo"].map(|name| Link { name: name.into(), ..Link::default() }).into();
    let (mut now, mut largest) = (0, 0);
    while now < END {
        // Every device is busy in every span that is kept. Older spans are filled in one commit each, to save time.
        let step = match END - now {
            left if left > 10 * DAY => DAY,
            left if left > DAY / 2 => 3600,
            _ => 300,
        };
        // A link changes its state every quarter of an hour, which is more than the store keeps.
        for time in (now..now + step).filter(|time| time % 900 == 0) {
            let link = &mut status.bond.links[1];
            link.set(if time % 1800 == 0 { Reason::Silent } else { Reason::Delivering }, "has delivered nothing");
            recorder.record(clock(time), &status, &[]);
        }
        status.bond.links.iter_mut().for_each(|link| link.down.traffic.bytes += step * 10_000_000);
        let device = |number: u64| DeviceTraffic {
            id: format!("02:00:5e:10:{:02x}:{:02x}", number >> 8, number & 255),
            name: Some(format!("cabin-phone-{number}")),
            lan: Some(format!("guest{}", number % 3)),
            up: step * (1000 + number),
            down: step * (50_000 + number),
        };
        now += step;
        recorder.record(clock(now - 1), &status, &(0..DEVICES).map(device).collect::<Vec<_>>());
        store.commit(&recorder.take(clock(now)), clock(now)).unwrap();
        largest = largest.max(path.metadata().unwrap().len());
    }
    drop(store);
    let file = path.metadata().unwrap();
    let [length, blocks, most] = [file.len(), file.blocks() * 512, largest].map(|bytes| bytes as f64 / 1e6);
    println!("The file is {length:.1} MB long, takes {blocks:.1} MB of the disk, and was {most:.1} MB at most.");
    assert!(most < 50.0);

    for (name, step) in [("usage", None), ("usage --by day", Some(Step::Day))] {
        let start = Instant::now();
        let reader = Reader::open(Some(&path), &Batch::default(), clock(END)).unwrap();
        let usage = reader.usage(&Query { step, ..Query::default() }).unwrap();
        let (text, time) = (usage.csv(), start.elapsed());
        println!("`{name} --csv` gives {} rows ({} kB) in {time:.2?}.", usage.rows.len(), text.len() / 1000);
        assert!(usage.rows.len() >= DEVICES as usize);
        assert!(step.is_some() || cfg!(debug_assertions) || time < Duration::from_secs(1));
    }
}
