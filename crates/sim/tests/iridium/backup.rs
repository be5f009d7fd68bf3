//! Iridium behind Starlink.

use std::time::Duration;

use bond::{LinkSettings, Tier};
use channel::Kind;
use hawser_sim::flight::{JITTER, call};
use hawser_sim::link_sets::{link, ms, secs};
use hawser_sim::{Direction, Record, Setup, Traffic, World, trials};

use crate::{calls_worth, wire_bytes};

const TIERS: [Tier; 2] = [Tier::Always, Tier::Backup];

/// The fast link is wire 0.
fn vessel(fast: channel::Link, calls: usize, tier: Tier) -> World {
    let mut world = World::new(Setup::default());
    world.add_link(fast, LinkSettings::new("starlink"));
    for number in 0..calls {
        world.add_link(call(JITTER, 0.0), LinkSettings { tier, ..LinkSettings::iridium(format!("ppp{number}")) });
    }
    world.run_for(secs(15));
    world
}

/// A download's goodput and longest stall, and the slowest of the fetches and chat lines beside it.
fn busy(mut world: World) -> (f64, [Duration; 3]) {
    let (load, chat) = (world.start(Traffic::bulk(Direction::Down)), world.start(Traffic::Chat { every: ms(100) }));
    let start = world.now();
    let slowest = Record::quantile(trials::fetch_times(&mut world, 75, ms(200), secs(1)), 1.0);
    let (load, span) = (world.record(load), start..world.now());
    (load.goodput(span.clone()), [load.longest_stall(span), slowest, world.record(chat).delay(1.0)])
}

#[test]
fn calls_do_a_fast_link_no_harm() {
    for fast in [Kind::Leo.link(), link(5.0, 1.0, 40)] {
        let alone = busy(vessel(fast.clone(), 0, Tier::Always));
        for tier in TIERS {
            let beside = busy(vessel(fast.clone(), 4, tier));
            let as_quick = beside.1.iter().zip(alone.1).all(|(&beside, alone)| beside <= alone + ms(100));
            assert!(beside.0 > 0.97 * alone.0 && as_quick, "{tier:?}: {beside:?} against {alone:?}");
        }
    }
}

#[test]
fn a_short_gap_in_the_fast_link_is_not_made_longer() {
    for tier in TIERS {
        for gap in [ms(200), ms(800), ms(2000)] {
            let mut world = vessel(link(20.0, 5.0, 40), 4, tier);
            let jobs = [Traffic::bulk(Direction::Down), Traffic::Chat { every: ms(100) }].map(|job| world.start(job));
            world.run_for(secs(3));
            let start = world.now();
            for (up, span) in [(false, gap), (true, secs(5))] {
                world.set_up(world.wire(0), up);
                world.run_for(span);
            }
            let stalls = jobs.map(|job| world.record(job).longest_stall(start..world.now()));
            assert!(stalls.iter().all(|&stall| stall < gap + ms(600)), "{tier:?}, {gap:?}: {stalls:?}");
        }
    }
}

#[test]
fn calls_take_over_when_the_fast_link_dies_and_hand_back() {
    for tier in TIERS {
        let mut world = vessel(link(20.0, 5.0, 40), 4, tier);
        let (load, chat) =
            (world.start(Traffic::bulk(Direction::Down)), world.start(Traffic::Chat { every: secs(10) }));
        world.run_for(secs(5));
        world.set_up(world.wire(0), false);
        let cut = world.now();
        world.run_for(secs(20));
        let [got] = calls_worth(&mut world, [load], secs(200));
        let (stall, answer) = (world.record(load).longest_stall(cut..world.now()), world.record(chat).delay(1.0));
        assert!(got > 3.2 && stall < secs(15) && answer < secs(8), "{tier:?}: {got} calls, {stall:?}, {answer:?}");
        assert!(world.record(chat).messages.len() >= 22);

        world.set_up(world.wire(0), true);
        world.run_for(secs(5));
        let (back, before) = (world.now(), wire_bytes(&mut world, 1..5, Direction::Down));
        world.run_for(secs(10));
        assert!(world.record(load).goodput(back..world.now()) > 16e6, "{tier:?}");
        let spent = wire_bytes(&mut world, 1..5, Direction::Down) - before;
        assert!(tier == Tier::Always || spent < 600, "a backup carried {spent} bytes");
    }
}
