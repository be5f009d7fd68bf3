//! Streams and datagrams at their edges.

use bond::{Event, FLOW_FLOOR, FlowKind, Limits, LinkSettings, MAX_DATAGRAM, ResetCode, RouterConfig, UpDown};
use hawser_sim::Direction::{Down, Up};
use hawser_sim::link_sets::{link, ms, secs};
use hawser_sim::{Setup, Traffic, World};
use rand::{RngCore, SeedableRng};

use crate::pair::{Pair, router_config};

fn fast_pair(limits: Limits) -> Pair {
    let known_rate = UpDown { up: Some(10_000_000_000), down: Some(10_000_000_000) };
    Pair::new(RouterConfig { limits, ..router_config(9) }, LinkSettings { known_rate, ..LinkSettings::new("wan") })
        .connected()
}

#[test]
fn datagrams_of_every_size_cross() {
    let mut pair = fast_pair(Limits::default());
    let flow = pair.open(Up, FlowKind::Datagram);
    pair.run_for(ms(50));
    let (mut noise, mut buffer) = (vec![0; 2 * MAX_DATAGRAM], vec![0; MAX_DATAGRAM]);
    rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut noise);
    let sizes: Vec<_> = (0..=MAX_DATAGRAM).collect();
    for (batch, (from, to)) in sizes.chunks(16).zip([(Up, Down), (Down, Up)].into_iter().cycle()) {
        batch.iter().for_each(|&size| pair.send_datagram(from, flow, &noise[size..2 * size]));
        pair.run_for(ms(35));
        for &size in batch {
            assert_eq!(pair.session(to).receive_datagram(flow, &mut buffer), Some(size));
            assert!(buffer[..size] == noise[size..2 * size], "the datagram of {size} bytes is damaged");
        }
        pair.log.clear();
    }
    pair.send_datagram(Up, flow, &noise[..=MAX_DATAGRAM]);
    assert_eq!([Up, Down].map(|end| pair.stats(end).dropped_datagrams), [1, 0]);
}

#[test]
fn datagrams_that_lost_a_fragment_do_not_block_later_ones() {
    let mut pair = fast_pair(Limits { flows: 100, memory: 1 << 20 });
    let (flow, mut buffer) = (pair.open(Up, FlowKind::Datagram), vec![0; MAX_DATAGRAM]);
    // Too short for any repair.
    pair.session(Up).set_policy(flow, bond::Policy { deadline: Some(ms(1)), ..Default::default() });
    let mut count = 0..;
    pair.lose(move |sent| sent.bytes.len() > 1000 && count.next().is_some_and(|count| count % 40 == 20));
    for _ in 0..10 {
        pair.send_datagram(Up, flow, &[1; MAX_DATAGRAM]);
        pair.run_for(ms(100));
    }
    pair.lose(|_| false);
    pair.send_datagram(Up, flow, &[2; MAX_DATAGRAM]);
    pair.run_for(ms(100));
    assert_eq!(pair.session(Down).receive_datagram(flow, &mut buffer), Some(MAX_DATAGRAM));
    assert!(buffer == [2; MAX_DATAGRAM]);
    pair.run_for(secs(40));
    assert_eq!(pair.stats(Down).receive_buffered, 0);
}

#[test]
fn a_datagram_flow_that_closes_before_its_opening_has_arrived_is_freed() {
    let mut pair = Pair::plain().connected();
    let flow = pair.open(Up, FlowKind::Datagram);
    pair.lose(|_| true);
    pair.run_for(ms(1));
    pair.lose(|_| false);
    pair.send_datagram(Up, flow, b"query");
    pair.run_for(ms(1));
    pair.session(Up).reset(flow, ResetCode::RESET);
    pair.run_for(secs(10));
    assert_eq!([Up, Down].map(|end| pair.stats(end).flows), [0, 0]);
}

#[test]
fn what_was_written_before_a_reset_is_read_before_it() {
    for (from, to) in [(Up, Down), (Down, Up)] {
        let mut pair = Pair::plain().connected();
        let (flow, mut count) = (pair.open(from, FlowKind::Stream), 0..);
        pair.lose(move |_| count.next().is_some_and(|count| count % 7 == 0));
        pair.write(from, flow, &[3; 40_000]);
        pair.session(from).reset(flow, ResetCode(77));
        pair.run_for(secs(600));
        let reset = Event::Reset { flow, code: ResetCode(77) };
        assert!(!pair.events[to as usize].contains(&reset));
        assert!(pair.read(to, flow) == [3; 40_000]);
        pair.run_for(secs(1));
        assert!(pair.events[to as usize].contains(&reset));
        assert_eq!([Up, Down].map(|end| pair.stats(end).flows), [0, 0]);
    }
}

#[test]
fn a_reset_that_has_begun_stops_the_peer_and_still_delivers_what_follows() {
    for (from, to) in [(Up, Down), (Down, Up)] {
        let mut pair = Pair::plain().connected();
        let flow = pair.open(from, FlowKind::Stream);
        pair.write(from, flow, b"first ");
        pair.run_for(secs(1));
        pair.write(to, flow, &[1; 40_000]);
        pair.session(from).begin_reset(flow, ResetCode::RESET);
        pair.run_for(secs(60));
        assert!(pair.session(to).is_reset_by_peer(flow) && pair.session(to).room(flow) == 0);
        assert_eq!([pair.stats(to).send_buffered, pair.stats(from).receive_buffered], [0, 0]);
        assert_eq!(pair.read(to, flow), b"first ");

        pair.write(from, flow, b"last");
        pair.session(from).reset(flow, ResetCode::RESET);
        pair.run_for(secs(60));
        assert_eq!(pair.read(to, flow), b"last");
        pair.run_for(secs(1));
        assert!(pair.events[to as usize].contains(&Event::Reset { flow, code: ResetCode::RESET }));
        assert_eq!([Up, Down].map(|end| pair.stats(end).flows), [0, 0]);
    }
}

#[test]
fn resets_that_begin_at_both_ends_end_the_flow() {
    let mut pair = Pair::plain().connected();
    let flow = pair.open(Up, FlowKind::Stream);
    pair.run_for(secs(1));
    for end in [Up, Down] {
        pair.write(end, flow, &[1; 40_000]);
        pair.session(end).begin_reset(flow, ResetCode::RESET);
    }
    pair.run_for(secs(1));
    for end in [Up, Down] {
        assert!(pair.events[end as usize].contains(&Event::Reset { flow, code: ResetCode::RESET }));
        assert_eq!(pair.stats(end).flows, 0);
    }
}

#[test]
fn a_stalled_reader_holds_up_nobody() {
    let mut world = World::settled(Setup::default(), &[link(20.0, 20.0, 30), link(20.0, 20.0, 60)]);
    let stalled = [(); 10].map(|()| world.start(Traffic::download(3_000_000)));
    stalled.iter().for_each(|&job| world.pause(job, true));
    world.run_for(secs(10));
    let (start, load) = (world.now(), world.start(Traffic::bulk(Down)));
    let chat = world.start(Traffic::Chat { every: ms(50) });
    world.run_for(secs(5));
    assert!(world.record(load).goodput(start + secs(1)..world.now()) > 34e6);
    assert!(world.record(chat).delay(0.95) < ms(100));
    world.stop(load);
    stalled.iter().for_each(|&job| world.pause(job, false));
    assert!(stalled.iter().all(|&job| world.finish(job, secs(20)).is_some()));
}

#[test]
fn readers_that_stall_on_the_whole_budget_give_way_to_a_stream_that_starves_for_a_second() {
    let limits = Limits { flows: 100, memory: 1 << 20 };
    let mut world = World::settled(Setup { limits, ..Setup::default() }, &[link(20.0, 20.0, 30)]);
    for _ in 0..50 {
        let job = world.start(Traffic::bulk(Down));
        world.run_for(ms(300));
        world.pause(job, true);
    }
    world.run_for(ms(200));
    let held = world.stats(Up).receive_buffered;
    assert!((limits.memory..=limits.memory + 50 * FLOW_FLOOR).contains(&held), "{held}");
    let job = world.start(Traffic::download(1_000_000));
    world.run_for(ms(900));
    assert!(world.stats(Down).memory_limited);
    assert!(world.record(job).bytes() > 10 * FLOW_FLOOR, "{}", world.record(job).bytes());
    assert_eq!(world.stats(Up).flows, 51);
    assert!(world.finish(job, secs(1)).is_some());
    assert!((45..50).contains(&world.stats(Up).flows), "only those that hold much are reset");
    assert_eq!(world.stats(Up).dropped.overloaded, 0);
}
