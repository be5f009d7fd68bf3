//! Measurements that tests and benchmarks share.

use std::time::Duration;

use bond::{CongestionKind, LinkSettings, Options, Policy};
use channel::Link;

use crate::link_sets::{ceiling, ms, secs};
use crate::{Direction, Record, Sender, Setup, Traffic, World};

/// One flow's goodput in bits a second, over the last two thirds of `length`.
pub fn goodput(setup: Setup, links: &[Link], direction: Direction, length: Duration) -> f64 {
    let mut world = World::settled(setup, links);
    let (start, job) = (world.now(), world.start(Traffic::bulk(direction)));
    world.run_for(length);
    world.record(job).goodput(start + length / 3..start + length)
}

/// The same, as a share of what the links can carry.
pub fn share(setup: Setup, links: &[Link], direction: Direction, length: Duration) -> f64 {
    goodput(setup, links, direction, length) / ceiling(links, direction)
}

/// How long a download takes on links that have carried nothing yet.
pub fn fetch_time(setup: Setup, links: &[Link], bytes: u64) -> Duration {
    let mut world = World::settled(setup, links);
    let job = world.start(Traffic::download(bytes));
    world.finish(job, secs(600)).expect("the download did not finish")
}

/// How long each of a series of 20 kB downloads took; [`Duration::MAX`] for one still open `patience` after the series.
pub fn fetch_times(world: &mut World, count: usize, every: Duration, patience: Duration) -> Vec<Duration> {
    let fetch = |_| {
        let job = world.start(Traffic::download(20_000));
        world.run_for(every);
        job
    };
    let jobs: Vec<_> = (0..count).map(fetch).collect();
    world.run_for(patience);
    jobs.iter().map(|&job| world.record(job).took().unwrap_or(Duration::MAX)).collect()
}

#[derive(Debug)]
pub struct Loaded {
    /// Of 20 kB fetches, ten a second.
    pub p95: Duration,
    /// The bulk flows' share of the links, and the least of them as a share of all.
    pub used: f64,
    pub least: f64,
}

pub fn loaded(setup: Setup, links: &[Link], direction: Direction, flows: usize) -> Loaded {
    let mut world = World::settled(setup, links);
    let loads: Vec<_> = (0..flows).map(|_| world.start(Traffic::bulk(direction))).collect();
    world.run_for(secs(8));
    let start = world.now();
    let fetches = fetch_times(&mut world, 120, ms(100), secs(4));
    let rates: Vec<_> = loads.iter().map(|&job| world.record(job).goodput(start..world.now())).collect();
    let sum: f64 = rates.iter().sum();
    Loaded {
        p95: Record::quantile(fetches, 0.95),
        used: sum / ceiling(links, direction),
        least: rates.into_iter().fold(f64::INFINITY, f64::min) / sum,
    }
}

/// The longest that a download or a chat waits when the first link silently dies.
pub fn stall_on_cut(setup: Setup, links: &[Link]) -> Duration {
    let mut world = World::settled(setup, links);
    let (load, chat) = (world.start(Traffic::bulk(Direction::Down)), world.start(Traffic::Chat { every: ms(50) }));
    world.run_for(ms(7500));
    let cut = world.now();
    world.set_up(world.wire(0), false);
    world.run_for(secs(7));
    world.record(load).longest_stall(cut..world.now()).max(world.record(chat).delay(1.0))
}

/// How long the first link takes, after five seconds out, to deliver 90% of its rate over a tenth of a second.
pub fn recovery_time(setup: Setup, links: &[Link]) -> Duration {
    let mut world = World::settled(setup, links);
    let wire = world.wire(0);
    world.start(Traffic::bulk(Direction::Down));
    for up in [false, true] {
        world.run_for(secs(if up { 5 } else { 8 }));
        world.set_up(wire, up);
    }
    let back = world.now();
    while world.now() < back + secs(30) {
        let before = world.channel(wire, Direction::Down).counters().delivered_bytes;
        world.run_for(ms(100));
        let bytes = world.channel(wire, Direction::Down).counters().delivered_bytes - before;
        if bytes as f64 * 80.0 >= 0.9 * ceiling(&links[..1], Direction::Down) {
            break;
        }
    }
    world.now() - back
}

#[derive(Debug)]
pub struct Rivalry {
    /// The bond's part of what the two got.
    pub share: f64,
    /// Chat delay (p95) and the link's use, from ten seconds after the rival left.
    pub delay_after: Duration,
    pub used_after: f64,
}

/// A download shares `link` for a minute with a second router's CUBIC download, which starts first or second.
pub fn rivalry(setup: Setup, link: &Link, rival_first: bool) -> Rivalry {
    let links = std::slice::from_ref(link);
    let mut world = World::settled(setup, links);
    let neighbour = world.add_site(Options { congestion: CongestionKind::Cubic, ..Options::default() });
    world.attach(neighbour, world.wire(0), LinkSettings::new("shared"));
    let mut jobs = [neighbour, crate::Site::MAIN];
    jobs.rotate_left(usize::from(!rival_first));
    let mut jobs = jobs.map(|site| {
        let job = world.start_at(site, Traffic::bulk(Direction::Down), Policy::default());
        world.run_for(secs(5));
        job
    });
    jobs.rotate_left(usize::from(!rival_first));
    world.run_for(secs(55));
    let [theirs, ours] = jobs.map(|job| world.record(job).goodput(world.now() - secs(50)..world.now()));
    world.stop(jobs[0]);
    world.run_for(secs(10));
    let chat = world.start(Traffic::Chat { every: ms(50) });
    world.run_for(secs(5));
    Rivalry {
        share: ours / (ours + theirs),
        delay_after: world.record(chat).delay(0.95),
        used_after: world.record(jobs[1]).goodput(world.now() - secs(5)..world.now()) / ceiling(links, Direction::Down),
    }
}

/// A download's share of all that links with changing rates could carry, and the delay (p95) of a chat beside it.
pub fn varying(setup: Setup, links: &[Link], length: Duration) -> (f64, Duration) {
    let mut world = World::settled(setup, links);
    let (load, chat) = (world.start(Traffic::bulk(Direction::Down)), world.start(Traffic::Chat { every: ms(50) }));
    let start = world.now();
    world.run_for(length);
    let offered: f64 = links.iter().map(|link| link.down.rate.bits_in(start..start + length)).sum();
    (world.record(load).bytes() as f64 * 8.0 / offered, world.record(chat).delay(0.95))
}

#[derive(Debug)]
pub struct AgainstBest {
    /// The bond's goodput over the links' summed rates, and over its goodput on the best link alone.
    pub share: f64,
    pub gain: f64,
}

/// Links too slow to be the best are not tried alone.
pub fn against_best(setup: Setup, links: &[Link], length: Duration) -> AgainstBest {
    let mut by_rate: Vec<_> = links.chunks(1).collect();
    by_rate.sort_by(|a, b| ceiling(b, Direction::Down).total_cmp(&ceiling(a, Direction::Down)));
    let best = by_rate.into_iter().fold(0.0, |best: f64, alone| match ceiling(alone, Direction::Down) > best {
        true => best.max(goodput(setup, alone, Direction::Down, length)),
        false => best,
    });
    let bond = goodput(setup, links, Direction::Down, length);
    AgainstBest { share: bond / ceiling(links, Direction::Down), gain: bond / best }
}

#[derive(Debug)]
pub struct Elastic {
    /// Bits a second, over the last two thirds of the time.
    pub goodput: f64,
    /// The median of what the sender measures.
    pub round_trip: Duration,
    pub slowdowns: u64,
}

/// A download of 30 s inside a datagram flow.
pub fn elastic(setup: Setup, links: &[Link], sender: Sender) -> Elastic {
    let mut world = World::settled(setup, links);
    let (start, job) = (world.now(), world.start(Traffic::Elastic { direction: Direction::Down, sender }));
    world.run_for(secs(30));
    let record = world.record(job);
    Elastic {
        goodput: record.goodput(start + secs(10)..world.now()),
        round_trip: record.delay(0.5),
        slowdowns: record.slowdowns,
    }
}

#[derive(Debug)]
pub struct Video {
    /// The share of frames that were not whole in time.
    pub missed: f64,
    /// Of the frames that became whole.
    pub p95: Duration,
    /// All that crossed the links, as a multiple of the video's own IP bytes.
    pub billed: f64,
}

/// Sends `video` for 32 s, and judges each frame against `deadline`.
pub fn video(world: &mut World, video: Traffic, policy: Policy, deadline: Duration) -> Video {
    let Traffic::Video { parts, call, .. } = video else { panic!("{video:?} is no video") };
    let carried = |world: &mut World| -> u64 {
        let links = world.stats(Direction::Up).links;
        links.iter().map(|link| link.counters.sent_bytes + link.counters.received_bytes).sum()
    };
    let (before, job) = (carried(world), world.start_at(crate::Site::MAIN, video, policy));
    world.run_for(secs(32));
    let mut frames = vec![(0, Duration::ZERO); (world.record(job).sent / parts) as usize];
    world.run_for(secs(1));
    let bytes = carried(world) - before;
    let record = world.record(job);
    for &(number, delay) in &record.messages {
        if let Some((arrived, slowest)) = frames.get_mut((number / parts) as usize) {
            (*arrived, *slowest) = (*arrived + 1, delay.max(*slowest));
        }
    }
    assert!(frames.iter().all(|&(arrived, _)| arrived <= parts), "a datagram arrived twice");
    let whole = || frames.iter().filter(|&&(arrived, _)| arrived == parts).map(|&(_, delay)| delay);
    let own = record.sent * (1 + u64::from(call)) * (crate::traffic::VIDEO_DATAGRAM + channel::UDP_HEADERS) as u64;
    Video {
        missed: 1.0 - whole().filter(|&delay| delay <= deadline).count() as f64 / frames.len() as f64,
        p95: Record::quantile(whole(), 0.95),
        billed: bytes as f64 / own as f64,
    }
}
