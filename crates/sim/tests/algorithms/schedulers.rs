//! The published behaviour of each scheduler.

use bond::CongestionKind::{Cubic, Taut};
use bond::SchedulerKind::{Boost, MinRtt, Otias, Redundant, RoundRobin};
use hawser_sim::Direction::{Down, Up};
use hawser_sim::link_sets::{ms, secs};
use hawser_sim::{Record, Traffic, World, trials};

use crate::support::*;

#[test]
fn all_but_redundant_add_the_links_up() {
    for scheduler in [Boost, MinRtt, RoundRobin, Otias] {
        for congestion in [Taut, Cubic] {
            let share = trials::share(using(scheduler, congestion), &[even(6.0, 20), even(3.0, 80)], Down, secs(9));
            check((scheduler, congestion), share, 0.88..1.0);
        }
    }
}

#[test]
fn minrtt_fills_the_nearest_link_first() {
    for (way, congestion) in [(Down, Taut), (Up, Cubic)] {
        let mut world = World::settled(using(MinRtt, congestion), &[even(8.0, 200), even(4.0, 20)]);
        world.start(video(way, 2.5));
        world.run_for(secs(3));
        let [far, near] = wire_rates(&mut world, way, secs(3));
        check(("light", way), far / near, ..0.01);
        world.start(Traffic::bulk(way));
        world.run_for(secs(5));
        let [far, near] = wire_rates(&mut world, way, secs(3));
        check(("near", way), near, 3.7..);
        check(("far", way), far, 6.0..);
    }
}

#[test]
fn round_robin_alternates_whatever_the_delay() {
    for way in BOTH_WAYS {
        let mut world = World::settled(using(RoundRobin, Cubic), &[even(8.0, 20), even(2.0, 120)]);
        let job = world.start(call(way));
        world.run_for(secs(3));
        let mut messages = world.record(job).messages.clone();
        messages.sort();
        let far: Vec<_> = messages[20..120].iter().map(|&(_, delay)| delay > ms(50)).collect();
        assert!(far.windows(2).all(|pair| pair[0] != pair[1]), "{way:?}: {far:?}");
    }
}

#[test]
fn redundant_sends_everything_on_both_links() {
    for way in BOTH_WAYS {
        let mut world = World::settled(using(Redundant, Taut), &[even(4.0, 20), even(4.0, 20)]);
        let job = world.start(video(way, 2.0));
        world.run_for(secs(2));
        wire_rates::<2>(&mut world, way, secs(2)).into_iter().for_each(|rate| check(way, rate, 2.0..2.3));
        let cut = world.now();
        world.set_up(world.wire(0), false);
        world.run_for(secs(2));
        let record = world.record(job);
        // The survivor also repeats the round trip's worth that the dead link had not had acknowledged.
        check(("stall", way), record.longest_stall(cut..world.now()), ..ms(20));
        assert!(record.messages.windows(2).skip(400).all(|pair| pair[1].0 == pair[0].0 + 1));
    }
}

#[test]
fn redundant_is_as_fast_as_its_best_link() {
    for links in [[even(6.0, 20), even(6.0, 20)], [even(6.0, 60), even(2.0, 20)]] {
        check("Mbit/s", trials::goodput(using(Redundant, Taut), &links, Down, secs(9)) * 1e-6, 5.2..6.0);
    }
}

#[test]
fn otias_cuts_the_data_that_waits_out_of_order() {
    for (way, back) in [(Down, Up), (Up, Down)] {
        let [minrtt, otias] = [MinRtt, Otias].map(|scheduler| {
            let mut world = World::settled(using(scheduler, Taut), &[even(4.0, 20), even(4.0, 300)]);
            let job = world.start(Traffic::bulk(way));
            world.run_for(secs(6));
            let waiting = mean(&mut world, secs(4), |world| world.stats(back).out_of_order as f64);
            check((scheduler, way), goodput(&world, job, secs(4)), 7.0..);
            waiting
        });
        // The near link delivers 70 kB in the 140 ms that it is ahead.
        check((MinRtt, way), minrtt, 50e3..90e3);
        check((Otias, way), otias, ..minrtt / 4.0);
    }
}

#[test]
fn otias_keeps_order_over_three_links() {
    let mut world = World::settled(using(Otias, Taut), &[even(3.0, 20), even(2.0, 160), even(3.0, 400)]);
    let job = world.start(Traffic::bulk(Down));
    world.run_for(secs(8));
    // In order of sending, 100 kB would wait.
    check("waiting", mean(&mut world, secs(4), |world| world.stats(Up).out_of_order as f64), ..20e3);
    check("Mbit/s", goodput(&world, job, secs(4)), 7.0..);
}

#[test]
fn boost_keeps_flows_on_one_link_each_and_so_in_order() {
    let [minrtt, boost] = [MinRtt, Boost].map(|scheduler| {
        let mut world = World::settled(using(scheduler, Taut), &[even(5.9, 20), even(2.1, 160)]);
        let jobs = [(); 4].map(|()| world.start(Traffic::bulk(Down)));
        world.run_for(secs(5));
        let waiting = mean(&mut world, secs(4), |world| world.stats(Up).out_of_order as f64);
        jobs.into_iter().for_each(|job| check(scheduler, goodput(&world, job, secs(4)), 1.5..2.3));
        waiting
    });
    check(MinRtt, minrtt, 15e3..);
    check(Boost, boost, ..minrtt / 4.0);
}

#[test]
fn boost_serves_a_new_flow_before_old_ones() {
    let loaded = trials::loaded(using(Boost, Taut), &[even(4.0, 20), even(4.0, 20)], Down, 8);
    // A ninth of the links would take 180 ms to carry 20 kB.
    check("fetch", loaded.p95, ..ms(110));
}

#[test]
fn boost_puts_some_short_flows_on_a_far_link_where_the_default_puts_none() {
    let slowest = |scheduler| {
        // The near link is the faster, so that it is not a tie that gives it the download.
        let mut world = World::settled(using(scheduler, Taut), &[even(5.0, 20), even(4.0, 600)]);
        world.start(Traffic::bulk(Down));
        world.run_for(secs(8));
        let chats = [(); 4].map(|()| world.start(Traffic::Chat { every: ms(200) }));
        world.run_for(secs(3));
        Record::quantile(chats.map(|job| world.record(job).delay(0.5)), 1.0)
    };
    check(Boost, slowest(Boost), ms(300)..);
    check("default", slowest(Default::default()), ..ms(60));
}
