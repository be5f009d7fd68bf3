//! Policies, and the order that flows have without any, in both directions.

use bond::{CongestionKind, Mode, Policy, Priority, SchedulerKind};
use hawser_sim::link_sets::{lossy, ms, secs};
use hawser_sim::{Setup, Traffic, World};

use crate::support::*;

fn twins() -> World {
    World::settled(Setup::default(), &[even(3.0, 20), even(3.0, 30)])
}

/// The share of the total that each of some endless transfers gets, downwards and then upwards.
fn shares(policies: &[Policy]) -> [Vec<f64>; 2] {
    BOTH_WAYS.map(|way| {
        let mut world = twins();
        let jobs: Vec<_> = policies.iter().map(|&policy| start(&mut world, Traffic::bulk(way), policy)).collect();
        world.run_for(secs(8));
        let rates: Vec<_> = jobs.iter().map(|&job| goodput(&world, job, secs(4))).collect();
        let total: f64 = rates.iter().sum();
        check(("total", way), total, 5.4..);
        rates.iter().map(|rate| rate / total).collect()
    })
}

#[test]
fn a_higher_priority_takes_most_and_starves_nobody() {
    for pair in [[Priority::High, Priority::Normal], [Priority::Normal, Priority::Low]] {
        for shares in shares(&pair.map(|priority| Policy { priority, ..Policy::default() })) {
            check(pair, shares[1], 0.05..0.2);
        }
    }
}

#[test]
fn bulk_flows_share_equally() {
    shares(&[Policy::default(); 5]).concat().into_iter().for_each(|share| check("share", share, 0.18..0.22));
}

#[test]
fn a_device_with_many_flows_gets_no_more_than_a_device_with_one() {
    let policies: Vec<_> = (0..21).map(|flow| Policy { device: flow.min(1), ..Policy::default() }).collect();
    shares(&policies).into_iter().for_each(|shares| check("the single flow", shares[0], 0.45..0.55));
}

#[test]
fn sparse_flows_go_ahead_of_bulk_with_no_rule() {
    for way in BOTH_WAYS {
        let mut world = twins();
        for _ in 0..30 {
            world.start(Traffic::bulk(way));
        }
        world.run_for(secs(6));
        let (chat, call) = (world.start(Traffic::Chat { every: ms(50) }), world.start(call(way)));
        world.run_for(secs(5));
        // A turn among the thirty would take 60 ms more.
        check(("chat", way), world.record(chat).delay(0.95), ..ms(55));
        check(("call", way), world.record(call).delay(0.95), ..ms(40));
    }
}

#[test]
fn a_replicated_call_never_waits_for_a_repair_when_either_link_dies_under_load() {
    for way in BOTH_WAYS {
        for (dying, replicate) in [(0, true), (1, true), (0, false)] {
            // In this mode nothing is duplicated unless a rule says so.
            let mut world = World::settled(mode(Mode::Speed), &[even(3.0, 20), even(3.0, 100)]);
            world.start(Traffic::bulk(way));
            let call = start(&mut world, call(way), Policy { replicate, ..Policy::default() });
            world.run_for(secs(3));
            world.set_up(world.wire(dying), false);
            world.run_for(secs(3));
            let mut heard: Vec<_> = world.record(call).messages.iter().map(|&(number, _)| number).collect();
            heard.sort();
            heard.retain(|number| (50..280).contains(number));
            assert!(heard.into_iter().eq(50..280), "{way:?}, link {dying}");
            let after = world.record(call).messages.iter().filter(|(number, _)| *number >= 140);
            let slowest = after.map(|&(_, delay)| delay).max().unwrap();
            assert_eq!(slowest < ms(110), replicate, "{way:?}, link {dying}: {slowest:?}");
        }
    }
}

#[test]
fn replication_hides_the_loss_of_each_link() {
    for way in BOTH_WAYS {
        let links = [20, 40].map(|rtt| lossy(even(3.0, rtt), 0.05, 0));
        let mut world = World::settled(Setup::default(), &links);
        let call = start(&mut world, call(way), Policy { replicate: true, ..Policy::default() });
        world.run_for(secs(40));
        let record = world.record(call);
        check(way, record.messages.len() as f64 / record.sent as f64, 0.985..=1.0);
    }
}

#[test]
fn a_flow_keeps_to_its_allowed_links_even_when_they_die_whatever_the_scheduler() {
    for &scheduler in SchedulerKind::ALL {
        for way in BOTH_WAYS {
            let setup = using(scheduler, CongestionKind::Taut);
            let mut world = adjusted(setup, &[even(2.0, 60), even(8.0, 20)], |at, link| link.labels = 8 << at);
            let job = start(&mut world, Traffic::bulk(way), Policy { links: Some(3), ..Policy::default() });
            world.run_for(secs(2));
            let [allowed, forbidden] = wire_rates(&mut world, way, secs(2));
            check((scheduler, way), allowed, 1.8..);
            check((scheduler, way), forbidden, ..0.02);
            world.set_up(world.wire(0), false);
            world.run_for(secs(3));
            assert_eq!(goodput(&world, job, ms(2800)), 0.0, "{scheduler:?}, {way:?}");
            world.set_up(world.wire(0), true);
            world.run_for(secs(4));
            check((scheduler, way), goodput(&world, job, secs(1)), 1.5..);
        }
    }
}

#[test]
fn flows_kept_to_one_link_do_not_hold_up_another_flow() {
    for way in BOTH_WAYS {
        let mut world = adjusted(Setup::default(), &[even(3.0, 20), even(3.0, 20)], |at, link| link.labels = 1 << at);
        for _ in 0..12 {
            start(&mut world, Traffic::bulk(way), Policy { links: Some(0), ..Policy::default() });
        }
        let free = world.start(Traffic::bulk(way));
        for up in [true, false] {
            world.set_up(world.wire(0), up);
            world.run_for(secs(4));
            check((way, up), goodput(&world, free, secs(2)), 2.7..);
        }
    }
}
