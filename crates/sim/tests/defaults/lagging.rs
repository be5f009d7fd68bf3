//! A link that loses nothing, but takes ever longer.

use std::time::Duration;

use bond::LinkState;
use channel::{Delay, Link, Rate};
use hawser_sim::Direction::{self, Down, Up};
use hawser_sim::link_sets::{link, ms, queued, secs};
use hawser_sim::{Setup, Traffic, World};

const RATE: f64 = 4e6;
const ONE_WAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
enum Cause {
    /// The path grows longer, up to this round trip.
    Delay(Duration),
    /// The rate falls to a thousandth, behind a deep queue.
    Queue,
}

/// The nearer link, so that it is the first choice until it lags.
fn ailing() -> Link {
    queued(link(4.0, 4.0, 20), 10_000)
}

/// Brings the first wire `share` of the way to its worst.
fn afflict(world: &mut World, cause: Cause, ways: &[Direction], share: f64) {
    let (wire, now) = (world.wire(0), world.now());
    for &way in ways {
        let channel = world.channel(wire, way);
        match cause {
            Cause::Delay(most) => {
                channel.set_delay(now, Delay::Constant(ONE_WAY + most.mul_f64(share / ways.len() as f64)));
            }
            Cause::Queue => channel.set_rate(now, Rate::Constant(RATE * 0.001f64.powf(share))),
        }
    }
}

fn ramp(world: &mut World, cause: Cause, ways: &[Direction], span: Duration) {
    let steps = (span.as_millis() / 20).max(1);
    for step in 1..=steps {
        afflict(world, cause, ways, step as f64 / steps as f64);
        world.run_for(ms(20));
    }
}

fn shows_healthy(world: &mut World) -> [bool; 2] {
    [Up, Down].map(|end| world.link_stats(world.wire(0), end).state == LinkState::Healthy)
}

#[test]
fn a_link_that_lags_holds_nothing_up_and_is_used_again_when_it_recovers() {
    let (long, short) = (Cause::Delay(secs(10)), Cause::Delay(ms(1500)));
    let shapes = [(long, 10), (long, 0), (long, 3), (long, 60), (short, 2), (Cause::Queue, 5), (Cause::Queue, 0)];
    let mut faults = Vec::new();
    for (cause, seconds) in shapes {
        for (ways, load) in [(&[Down][..], Down), (&[Up], Down), (&[Up, Down], Down), (&[Up, Down], Up)] {
            let mut world = World::settled(Setup::batched(0), &[ailing(), link(4.0, 4.0, 40)]);
            let (bulk, chat) = (world.start(Traffic::bulk(load)), world.start(Traffic::Chat { every: ms(100) }));
            world.run_for(secs(4));
            let began = world.now();
            ramp(&mut world, cause, ways, secs(seconds));
            let mut healthy = false;
            for tick in 0..200 {
                world.run_for(ms(250));
                healthy |= tick > 8 && shows_healthy(&mut world) != [false; 2];
            }
            let stall = world.record(bulk).longest_stall(began..world.now());
            let meanwhile = world.record(bulk).goodput(began..world.now()) / RATE;
            afflict(&mut world, cause, ways, 0.0);
            world.run_for(secs(20));
            let after = world.record(bulk).goodput(world.now() - secs(3)..world.now()) / RATE;
            let slowest = world.record(chat).delay(1.0);
            let figures = format!(
                "{cause:?} in {seconds} s {ways:?}, load {load:?}: stall {stall:.2?}, chat {slowest:.2?}, \
                 {meanwhile:.2} then {after:.2} links' worth, shown healthy: {healthy}"
            );
            println!("{figures}");
            let misjudged = healthy && matches!(cause, Cause::Delay(most) if most == secs(10));
            let recovered = after > 1.7 && shows_healthy(&mut world) == [true; 2];
            if stall > ms(800) || slowest > ms(500) || meanwhile < 0.85 || misjudged || !recovered {
                faults.push(figures);
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_link_that_lags_still_carries_when_it_is_the_only_one() {
    for seconds in [0, 10] {
        let mut world = World::settled(Setup::batched(0), &[ailing()]);
        ramp(&mut world, Cause::Delay(secs(10)), &[Up, Down], secs(seconds));
        world.run_for(secs(30));
        let job = world.start(Traffic::download(200_000));
        assert!(world.finish(job, secs(90)).is_some(), "{} bytes came", world.record(job).bytes());
        assert_eq!(shows_healthy(&mut world), [false; 2]);
    }
}
