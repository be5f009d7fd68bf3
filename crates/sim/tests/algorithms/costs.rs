//! Links of one tier that differ in cost.

use std::time::Duration;

use bond::{LinkSettings, Mode, Options, Policy, SchedulerKind, Tier};
use hawser_sim::link_sets::{ms, secs};
use hawser_sim::{Direction, Setup, Traffic, World};

use crate::support::*;

/// Mbit/s: a probe or two, and no more.
const IDLE: f64 = 0.001;

/// An ordinary link, and then links of `tier` with these costs. The last is the nearest, and so the most tempting.
fn priced(setup: Setup, tier: Tier, costs: [u8; 2]) -> World {
    adjusted(setup, &[even(2.0, 40), even(2.0, 40), even(2.0, 10)], |at, link| {
        (link.tier, link.cost) = [(Tier::Always, 0), (tier, costs[0]), (tier, costs[1])][at];
    })
}

/// Which wires carry more than probes, once they have had time to adapt.
fn used(world: &mut World, way: Direction) -> [bool; 3] {
    world.run_for(secs(6));
    wire_rates(world, way, secs(2)).map(|rate| rate > IDLE)
}

#[test]
fn a_dear_backup_carries_nothing_while_a_cheap_one_works() {
    let modes = Mode::ALL.iter().map(|&mode| Options { mode, ..Options::default() });
    let schedulers = SchedulerKind::ALL.iter().map(|&scheduler| Options { scheduler, ..Options::default() });
    for (options, way) in modes.chain(schedulers).flat_map(|options| BOTH_WAYS.map(|way| (options, way))) {
        let mut world = priced(Setup { options, ..Setup::batched(0) }, Tier::Backup, [1, 2]);
        let (began, job) = (world.now(), world.start(Traffic::bulk(way)));
        world.start(Traffic::Chat { every: ms(100) });
        start(&mut world, call(way), Policy { replicate: true, ..Policy::default() });
        world.run_for(secs(1));
        world.set_up(world.wire(0), false);
        let [_, cheap, dear] = wire_rates(&mut world, way, secs(8));
        assert!(cheap > 1.3 && dear < IDLE, "{options:?} {way:?}: {cheap}, {dear}");
        for (up, expected) in [(false, [false, false, true]), (true, [false, true, false])] {
            world.set_up(world.wire(1), up);
            assert_eq!(used(&mut world, way), expected, "{options:?} {way:?}");
        }
        check((options, way), world.record(job).longest_stall(began..world.now()), ..secs(2));
    }
}

#[test]
fn backups_of_equal_cost_share_until_the_first_link_returns() {
    for (&name, way) in Mode::ALL.iter().flat_map(|name| BOTH_WAYS.map(|way| (name, way))) {
        let mut world = priced(mode(name), Tier::Backup, [7, 7]);
        world.start(Traffic::bulk(way));
        for (up, expected) in [(false, [false, true, true]), (true, [true, false, false])] {
            world.set_up(world.wire(0), up);
            assert_eq!(used(&mut world, way), expected, "{name:?} {way:?}");
        }
    }
}

#[test]
fn overflow_links_are_called_in_cheapest_first_and_let_go_dearest_first() {
    for &name in Mode::ALL {
        let mut world = priced(Setup { tick: ms(1), ..mode(name) }, Tier::Overflow, [1, 2]);
        for (mbit, expected) in [(1.0, 1), (2.6, 2), (5.0, 3), (2.6, 2), (1.0, 1)] {
            // A stream of that rate in each direction.
            let job = world.start(Traffic::Chat { every: Duration::from_secs_f64(60.0 * 8e-6 / mbit) });
            for way in BOTH_WAYS {
                assert_eq!(used(&mut world, way), [0, 1, 2].map(|at| at < expected), "{name:?} {way:?} {mbit}");
            }
            world.stop(job);
        }
    }
}

#[test]
fn a_backup_does_not_take_the_place_of_an_overflow_link_that_is_removed() {
    let mut world = adjusted(mode(Mode::Economy), &[even(2.0, 40), even(2.0, 40), even(2.0, 10)], |at, link| {
        link.tier = Tier::ALL[at];
    });
    world.start(Traffic::bulk(Direction::Down));
    assert_eq!(used(&mut world, Direction::Down), [true, true, false]);
    world.detach(world.wire(1));
    assert_eq!(used(&mut world, Direction::Down), [true, false, false]);
}

#[test]
fn a_dear_link_that_joins_first_waits_for_a_cheap_one_but_not_for_long() {
    for (cheap, way) in [Tier::Always, Tier::Backup].into_iter().flat_map(|tier| BOTH_WAYS.map(|way| (tier, way))) {
        for works in [true, false] {
            let mut world = World::new(Setup::default());
            let far = world.add_link(even(2.0, 600), LinkSettings { tier: cheap, ..LinkSettings::new("far") });
            world.add_link(even(2.0, 10), LinkSettings { tier: Tier::Backup, cost: 9, ..LinkSettings::new("near") });
            world.set_up(far, works);
            world.start(Traffic::bulk(way));
            let [_, dear] = wire_rates(&mut world, way, secs(8));
            check((cheap, way, works), dear, if works { 0.0..2.0 * IDLE } else { 0.8..2.0 });
        }
    }
}

#[test]
fn a_link_that_is_a_backup_one_way_carries_the_other_way_and_both_when_it_is_alone() {
    for held_back in BOTH_WAYS {
        for way in BOTH_WAYS {
            let mut world = adjusted(Setup::batched(0), &[even(2.0, 40), even(2.0, 10)], |at, link| {
                let tier = |way| if at == 1 && way == held_back { Tier::Backup } else { Tier::Always };
                (link.tier, link.tier_down) = (tier(Direction::Up), Some(tier(Direction::Down)));
            });
            let job = world.start(Traffic::bulk(way));
            world.run_for(secs(3));
            let [_, second] = wire_rates(&mut world, way, secs(2));
            check((held_back, way), second, if way == held_back { 0.0..0.04 } else { 1.8..2.1 });
            assert!(BOTH_WAYS.iter().all(|&end| !world.link_stats(world.wire(1), end).standby));
            world.set_up(world.wire(0), false);
            world.run_for(secs(5));
            check((held_back, way), goodput(&world, job, secs(2)), 1.7..);
        }
    }
}
