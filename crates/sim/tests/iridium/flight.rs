//! The 13-hour flight, and Multilink PPP beside it.

use std::time::Duration;

use channel::flight::{LINKS, LONGEST_SILENCE, State};
use hawser_sim::flight::{Bonded, JITTER, Multilink, System, call, fly, lose_one_link};
use hawser_sim::link_sets::secs;
use hawser_sim::{Direction, Traffic};

#[test]
fn the_bond_beats_the_flight() {
    for seed in 1..=8 {
        let flown = fly::<Bonded>(&call(if seed % 4 == 0 { Duration::ZERO } else { JITTER }, 0.0), seed);
        assert_eq!((flown.chat_breaks, flown.images_failed), (0, 0), "seed {seed}: {flown:?}");
        assert!(flown.image_mean.unwrap() <= secs(150), "seed {seed}: {flown:?}");
        assert!(flown.spacing_p99 <= secs(8), "seed {seed}: {flown:?}");
        assert!(flown.stall() <= secs(15), "seed {seed}: {flown:?}");
    }
}

#[test]
fn calls_that_lose_packets_break_nothing() {
    let flown = fly::<Bonded>(&call(JITTER, 0.03), 1);
    assert_eq!((flown.chat_breaks, flown.images_failed), (0, 0), "{flown:?}");
    assert!(flown.image_mean.unwrap() <= secs(170), "{flown:?}");
}

#[test]
fn multilink_ppp_spends_hours_of_the_flight_dark() {
    let flown = fly::<Multilink>(&call(JITTER, 0.0), 1);
    // The report reckons a minute for each loss, which is 21% of the flight if none overlap or hit a failed master.
    assert!((0.12..0.25).contains(&flown.instrument_loss), "{flown:?}");
    assert!(flown.spacing_p99 > secs(60) && flown.image_mean.unwrap() > secs(215), "{flown:?}");
}

#[test]
fn one_dead_call_stops_multilink_ppp_and_not_the_bond() {
    let link = call(JITTER, 0.0);
    let [bond, multilink] = [lose_one_link::<Bonded>(&link, 1), lose_one_link::<Multilink>(&link, 1)]
        .map(|file| (file.longest_stall(file.started..file.finished.unwrap()), file.took().unwrap()));
    assert!(bond.0 <= secs(15), "{bond:?}");
    assert!(multilink.0 > LONGEST_SILENCE, "TCP's backoff adds to the blackout: {multilink:?}");
    assert!(bond.1 + secs(30) < multilink.1, "{bond:?} {multilink:?}");
}

#[test]
fn a_master_link_returns_only_with_a_new_bundle() {
    let calls_after_losing = |lost: &[usize]| {
        let mut bundle = Multilink::new(&call(Duration::ZERO, 0.0), LINKS, 1);
        for state in [State::Silent, State::Up] {
            lost.iter().for_each(|&link| bundle.change(link, state));
            bundle.run_until(bundle.now() + secs(100), &[]);
        }
        let job = bundle.start(Traffic::bulk(Direction::Down));
        bundle.run_until(secs(1000), &[]);
        (bundle.record(job).goodput(secs(400)..secs(1000)) / 2400.0).round()
    };
    assert_eq!([&[1][..], &[0], &[0, 1, 2, 3]].map(calls_after_losing), [4.0, 3.0, 4.0]);
}
