//! Restarts, outages and idleness.

use bond::{Event, FlowKind, Limits, LinkSettings, LinkState, Options, ResetCode, Tier};
use hawser_sim::Direction::{Down, Up};
use hawser_sim::link_sets::{link, lossy, ms, secs};
use hawser_sim::{Setup, Traffic, Wire, World};

use crate::pair::{Pair, new_hub, router_config};

fn wire_bytes(world: &mut World, wire: Wire) -> u64 {
    [Up, Down].map(|direction| world.channel(wire, direction).counters().sent_bytes).iter().sum()
}

#[test]
fn after_a_hub_restart_old_flows_are_reset_and_new_ones_work() {
    let mut world = World::settled(Setup::default(), &[link(10.0, 10.0, 30), link(10.0, 10.0, 600)]);
    let old = [world.start(Traffic::bulk(Down)), world.start(Traffic::Chat { every: secs(60) })];
    world.run_for(secs(3));
    world.restart_hub();
    world.run_for(secs(4));
    assert_eq!(old.map(|job| world.record(job).reset), [Some(ResetCode::SESSION_LOST); 2]);
    let new = world.start(Traffic::download(1_000_000));
    assert!(world.finish(new, secs(3)).is_some());
    assert!(world.stats(Down).links.iter().map(|link| link.state).eq([LinkState::Healthy; 2]));
}

#[test]
fn an_idle_router_finds_a_restarted_hub() {
    let mut pair = Pair::plain().connected();
    pair.hub = new_hub(Limits::default(), 1);
    pair.run_for(secs(8));
    assert!(pair.stats(Down).reachable);
    assert!(pair.echoes_within(ms(50)));
}

#[test]
fn after_a_router_restart_the_hub_resets_the_old_flows_first() {
    let mut pair = Pair::plain().connected();
    let old = pair.open(Up, FlowKind::Stream);
    pair.write(Up, old, b"old");
    pair.run_for(ms(100));
    pair.events[Down as usize].clear();
    pair.reboot_router(10);
    let new = pair.open(Up, FlowKind::Stream);
    pair.write(Up, new, b"new");
    pair.run_for(ms(100));
    let unread = Event::Unread { flow: old, bytes: b"old".into() };
    assert_eq!(pair.events[Down as usize][..2], [unread, Event::Reset { flow: old, code: ResetCode::SESSION_LOST }]);
    assert_eq!(pair.read(Down, new), b"new");
}

#[test]
fn flows_outlive_an_outage_until_the_outage_time() {
    for (outage, survives) in [(55, true), (75, false)] {
        let options = Options { outage: secs(60), ..Options::default() };
        let mut world = World::settled(Setup { options, ..Setup::default() }, &[link(10.0, 10.0, 30)]);
        let (job, wire) = (world.start(Traffic::download(3_000_000)), world.wire(0));
        world.run_for(secs(1));
        world.set_up(wire, false);
        world.run_for(secs(outage));
        assert_eq!([Up, Down].map(|end| world.stats(end).flows), [usize::from(survives); 2]);
        world.rebind(wire);
        world.set_up(wire, true);
        assert_eq!(world.finish(job, secs(6)).is_some(), survives);
        assert_eq!(world.record(job).reset, (!survives).then_some(ResetCode::SESSION_LOST));
        let next = world.start(Traffic::download(1000));
        assert!(world.finish(next, secs(1)).is_some());
    }
}

#[test]
fn the_first_flows_of_a_router_that_was_long_away_are_not_blamed_for_the_outage() {
    let mut pair = Pair::plain().connected();
    pair.lose(|_| true);
    pair.run_for(Options::default().outage + secs(60));
    pair.lose(|_| false);
    pair.reboot_router(10);
    assert!(pair.echoes_within(secs(1)), "{:?}", pair.events[Up as usize]);
}

#[test]
fn a_link_whose_introduction_was_lost_is_introduced_again_under_steady_traffic() {
    // At this size no search for the MTU sends probes of its own.
    let mut pair = Pair::new(router_config(9), LinkSettings { max_packet: 1200, ..LinkSettings::new("wan") });
    let mut first = true;
    pair.lose(move |sent| sent.is_data() && std::mem::take(&mut first));
    let flow = pair.open(Up, FlowKind::Datagram);
    for _ in 0..100 {
        pair.send_datagram(Up, flow, &[0; 160]);
        pair.run_for(ms(10));
    }
    assert_eq!(pair.stats(Down).links.len(), 1);
}

#[test]
fn old_losses_fade_from_an_idle_link() {
    let mut world = World::settled(Setup::default(), &[lossy(link(10.0, 10.0, 30), 0.1, 0)]);
    let (job, wire) = (world.start(Traffic::download(1_000_000)), world.wire(0));
    world.finish(job, secs(30)).unwrap();
    assert!(world.link_stats(wire, Up).receive_loss > 0.05);
    let now = world.now();
    [Up, Down].into_iter().for_each(|direction| world.channel(wire, direction).set_loss(now, 0.0));
    world.run_for(secs(180));
    assert!(world.link_stats(wire, Up).receive_loss < 0.01);
}

#[test]
fn an_idle_link_keeps_to_its_budget_down_to_zero() {
    for budget in [0, 10_000, 200_000] {
        let mut world = World::new(Setup::default());
        let wire =
            world.add_link(link(1.0, 1.0, 600), LinkSettings { idle_budget: Some(budget), ..LinkSettings::new("sat") });
        world.run_for(secs(60));
        let before = wire_bytes(&mut world, wire);
        world.run_for(secs(86_400));
        let spent = wire_bytes(&mut world, wire) - before;
        assert!((budget / 2..=budget).contains(&spent), "{spent} of {budget} bytes");
        let job = world.start(Traffic::download(1000));
        assert!(world.finish(job, secs(2)).is_some());
    }
}

#[test]
fn a_backup_link_with_no_budget_is_silent_until_it_is_needed() {
    let mut world = World::settled(Setup::default(), &[link(5.0, 5.0, 30)]);
    let settings = LinkSettings { tier: Tier::Backup, idle_budget: Some(0), ..LinkSettings::new("sat") };
    let backup = world.add_link(link(1.0, 1.0, 600), settings);
    let chat = world.start(Traffic::Chat { every: ms(500) });
    world.run_for(secs(10));
    let before = wire_bytes(&mut world, backup);
    world.run_for(secs(2 * 3600));
    assert_eq!(wire_bytes(&mut world, backup), before);
    world.rebind(backup);
    world.set_up(world.wire(0), false);
    world.run_for(secs(10));
    assert!(world.record(chat).sent - world.record(chat).messages.len() as u64 <= 3);
}

#[test]
fn a_link_with_no_budget_falls_silent_once_the_hub_is_gone_and_the_flows_are_lost() {
    let mut pair =
        Pair::new(router_config(9), LinkSettings { idle_budget: Some(0), ..LinkSettings::new("sat") }).connected();
    pair.lose(|_| true);
    pair.open(Up, FlowKind::Stream);
    pair.run_for(Options::default().outage + secs(60));
    assert_eq!(pair.stats(Up).flows, 0);
    let since = pair.now;
    pair.run_for(secs(3600));
    assert_eq!(pair.sent_since(since).count(), 0);
    pair.lose(|_| false);
    assert!(pair.echoes_within(secs(1)));
}
