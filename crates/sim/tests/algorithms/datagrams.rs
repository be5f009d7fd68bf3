//! Which links a paced datagram flow takes, and where it may spend on repairs.

use std::time::Duration;

use bond::{LinkSettings, Mode, Policy, Tier};
use channel::Link;
use hawser_sim::link_sets::{lossy, ms, secs};
use hawser_sim::{Direction, Setup, Traffic, World, radios};

use crate::support::*;

struct Outcome {
    wires: [f64; 2],
    /// Shares of the offered rate, and of the datagrams that arrived.
    delivered: f64,
    reordered: f64,
    delay: Duration,
}

fn offer(links: [Link; 2], way: Direction, rate: f64) -> Outcome {
    let mut world = World::settled(Setup::default(), &links);
    let job = world.start(video(way, rate));
    world.run_for(secs(6));
    let earlier = world.record(job).messages.len();
    let wires = wire_rates(&mut world, way, secs(4));
    let messages = &world.record(job).messages[earlier..];
    let overtaken = messages.iter().scan(0, |newest, &(number, _)| {
        *newest = number.max(*newest);
        Some(number < *newest)
    });
    Outcome {
        wires,
        delivered: goodput(&world, job, secs(4)) / rate,
        reordered: overtaken.filter(|&late| late).count() as f64 / messages.len() as f64,
        delay: messages.iter().map(|&(_, delay)| delay).max().unwrap_or(Duration::MAX),
    }
}

#[test]
fn a_flow_stays_on_one_link_while_that_is_enough() {
    for way in BOTH_WAYS {
        let Outcome { wires: [first, second], delivered, reordered, .. } =
            offer([even(6.0, 20), even(6.0, 24)], way, 4.0);
        check(("other link", way), first.min(second), ..0.02);
        check(("delivered", way), delivered, 0.995..);
        check(("reordered", way), reordered, ..=0.0);
    }
}

#[test]
fn a_larger_flow_adds_links_of_unlike_delay() {
    for way in BOTH_WAYS {
        let Outcome { delivered, delay, .. } = offer([even(5.0, 20), even(5.0, 150)], way, 8.0);
        check(("delivered", way), delivered, 0.99..);
        check(("delay", way), delay, ..ms(110));
    }
}

#[test]
fn it_does_not_spread_to_a_far_link() {
    for way in BOTH_WAYS {
        let Outcome { delivered, reordered, delay, .. } = offer([even(5.0, 20), even(4.0, 600)], way, 7.0);
        check(("delivered", way), delivered, 0.62..0.72);
        check(("reordered", way), reordered, ..=0.0);
        check(("delay", way), delay, ..ms(190));
    }
}

#[test]
fn it_adds_a_far_link_that_is_much_larger() {
    for way in BOTH_WAYS {
        let Outcome { delivered, delay, .. } = offer([even(2.0, 20), even(10.0, 400)], way, 6.0);
        check(("delivered", way), delivered, 0.99..);
        check(("delay", way), delay, ..ms(250));
    }
}

/// The bytes that repairs cost a call on a weak signal, as a share of its own.
fn spent_on_repair(setup: Setup, adjust: fn(&mut LinkSettings)) -> f64 {
    let mut world = adjusted(setup, &radios::named("weak-signal"), |_, settings| adjust(settings));
    let job = world.start(Traffic::video(Direction::Up, 1e6, false));
    world.run_for(secs(30));
    world.stats(Direction::Up).datagrams.up.repair_bytes as f64 / world.record(job).bytes() as f64
}

#[test]
fn copies_are_sent_only_where_bytes_are_free() {
    check("free", spent_on_repair(Setup::default(), |_| {}), 0.5..);
    check("with a quota", spent_on_repair(Setup::default(), |link| link.metered = true), ..0.25);
    check("with a cost", spent_on_repair(Setup::default(), |link| link.cost = 1), ..0.25);
    check("overflow", spent_on_repair(Setup::default(), |link| link.tier = Tier::Overflow), ..0.25);
    check("economy", spent_on_repair(mode(Mode::Economy), |_| {}), ..0.25);
}

#[test]
fn both_ends_count_what_was_repaired() {
    let mut world = World::settled(Setup::default(), &[lossy(even(5.0, 20), 0.02, 0)]);
    let job = world.start(call(Direction::Down));
    world.run_for(secs(40));
    let (sent, arrived) = (world.record(job).sent, world.record(job).messages.len() as u64);
    world.stop(job);
    world.run_for(secs(15));
    let [router, hub] = [Direction::Up, Direction::Down].map(|end| world.stats(end).datagrams);
    assert_eq!((router, hub.up), (hub, Default::default()));
    check("missing", sent - arrived, ..=2);
    check("repaired, of 2,000", hub.down.repaired, 25..70);
    check("their bytes", hub.down.repair_bytes, 160 * hub.down.repaired..400 * hub.down.repaired);
}

#[test]
fn iridium_repairs_only_what_a_rule_asks_it_to() {
    let delivered = |deadline| {
        let mut world = World::new(Setup::default());
        world.add_link(lossy(channel::Kind::Iridium.link(), 0.1, 0), LinkSettings::iridium("call"));
        world.run_for(secs(60));
        let traffic = Traffic::Datagrams { direction: Direction::Up, size: 60, every: secs(5) };
        let job = start(&mut world, traffic, Policy { deadline, ..Policy::default() });
        world.run_for(secs(499));
        (world.record(job).messages.len(), world.stats(Direction::Up).datagrams.up.repair_bytes)
    };
    let ((plain, spent), (ruled, _)) = (delivered(None), delivered(Some(secs(30))));
    assert!(plain < 96 && spent == 0 && ruled >= 99, "{plain} for {spent} bytes, and {ruled}");
}
