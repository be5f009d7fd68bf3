//! Prints a digest of every packet's time, link and length in a varied set of seeded worlds.
//!
//! A change that is meant to keep the bond's behaviour must leave the output as it was.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use bond::{CongestionKind, LinkSettings, Mode, Options, Policy, Priority, SchedulerKind, Tier};
use channel::{Config, Delay, Kind, Link, Policer, Rate};
use hawser_sim::link_sets::{link, lossy, ms, queued, secs};
use hawser_sim::{Direction, Setup, Site, Traffic, World};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WORLDS: u64 = 96;
const MISHAPS: usize = 10;

fn pick<T: Copy>(rng: &mut ChaCha8Rng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there are choices")
}

fn draw_link(rng: &mut ChaCha8Rng, iridium: bool) -> (Link, LinkSettings) {
    let (tier, cost) = (if rng.random_bool(0.3) { pick(rng, Tier::ALL) } else { Tier::Always }, pick(rng, &[0, 0, 1]));
    let labels = rng.random_range(0..2);
    if iridium {
        let mut settings = LinkSettings { tier, cost, labels, ..LinkSettings::iridium("iridium") };
        settings.idle_budget = pick(rng, &[None, None, Some(100_000)]);
        settings.known_rate = pick(rng, &[settings.known_rate, settings.known_rate, Default::default()]);
        return (Kind::Iridium.link(), settings);
    }
    let plain = link(pick(rng, &[1.0, 5.0, 20.0]), pick(rng, &[1.0, 5.0]), pick(rng, &[5, 40, 80, 600]));
    let rough = lossy(plain, pick(rng, &[0.0, 0.0, 0.01, 0.05]), pick(rng, &[0, 0, 5]));
    let policer = rng.random_bool(0.1).then_some(Policer { rate: 2e6, burst_bytes: 30_000 });
    let link = queued(rough, pick(rng, &[10, 100, 1000])).map(|way| Config { policer, ..way });
    (link, LinkSettings { tier, cost, labels, ..LinkSettings::new("wan") })
}

fn start_traffic(rng: &mut ChaCha8Rng, world: &mut World, site: Site) {
    let direction = pick(rng, &[Direction::Up, Direction::Down]);
    let (size, every) = pick(rng, &[(160, ms(20)), (1200, ms(4)), (4000, ms(500))]);
    let traffic = [
        Traffic::bulk(direction),
        Traffic::download(rng.random_range(1..300_000)),
        Traffic::Chat { every: ms(200) },
        Traffic::Datagrams { direction, size, every },
    ];
    let (priority, links) = (pick(rng, Priority::ALL), rng.random_bool(0.1).then_some(0));
    let policy =
        Policy { priority, replicate: rng.random_bool(0.1), links, device: rng.random_range(0..3), deadline: None };
    let job = world.start_at(site, pick(rng, &traffic), policy);
    world.run_for(ms(rng.random_range(0..500)));
    if rng.random_bool(0.2) {
        world.stop(job);
    }
}

/// The count and digest of one world's packets.
fn run(seed: u64) -> (u64, u64) {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let mut options = Options { mode: pick(rng, Mode::ALL), rekey: secs(20), ..Options::default() };
    if seed.is_multiple_of(3) {
        (options.scheduler, options.congestion) = (pick(rng, SchedulerKind::ALL), pick(rng, CongestionKind::ALL));
    }
    let mut world = World::new(Setup { options, stalls: pick(rng, &[ms(0), ms(0), ms(20)]), ..Setup::batched(seed) });
    let seen = Rc::new(RefCell::new((0, DefaultHasher::new())));
    let tapped = Rc::clone(&seen);
    world.tap(move |now, direction, packet| {
        let (count, digest) = &mut *tapped.borrow_mut();
        *count += 1;
        // A data packet's first byte names its link.
        (now, direction as u8, packet[0], packet.len()).hash(digest);
    });
    let only_iridium = seed % 8 == 1;
    let mut wires = Vec::new();
    for _ in 0..rng.random_range(1..=4) {
        let iridium = only_iridium || rng.random_bool(0.15);
        let (link, settings) = draw_link(rng, iridium);
        wires.push(world.add_link(link, settings));
    }
    if seed % 8 == 2 {
        let neighbour = world.add_site(Options { congestion: CongestionKind::Cubic, ..Options::default() });
        world.attach(neighbour, wires[0], LinkSettings::new("shared"));
        world.start_at(neighbour, Traffic::bulk(Direction::Down), Policy::default());
    }
    for _ in 0..MISHAPS {
        let (wire, way, now) = (pick(rng, &wires), pick(rng, &[Direction::Up, Direction::Down]), world.now());
        match rng.random_range(0..20) {
            0..4 => world.set_up(wire, false),
            4..10 => wires.iter().for_each(|&wire| world.set_up(wire, true)),
            10..13 => world.channel(wire, way).set_delay(now, Delay::Constant(ms(pick(rng, &[10, 70, 400, 4000])))),
            13..16 if !only_iridium => world.channel(wire, way).set_rate(now, Rate::Constant(pick(rng, &[3e5, 8e6]))),
            16..18 => world.rebind(wire),
            18 => world.restart_hub(),
            _ => {}
        }
        start_traffic(rng, &mut world, Site::MAIN);
        world.run_for(secs(if only_iridium { 20 } else { 3 }));
    }
    let (count, digest) = &*seen.borrow();
    (*count, digest.finish())
}

fn main() {
    for seed in 0..WORLDS {
        let (packets, digest) = run(seed);
        println!("world {seed}: {packets} packets, {digest:016x}");
    }
}
