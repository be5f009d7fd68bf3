use std::time::Duration;

use hawser_channel::flight::{LINKS, LONGEST_SILENCE, Schedule, State};

#[test]
fn every_schedule_has_the_flights_statistics() {
    for seed in 0..50 {
        let schedule = Schedule::draw(seed);
        let mut time_with = [Duration::ZERO; LINKS + 1];
        schedule.stays().into_iter().for_each(|(span, working)| time_with[working] += span.end - span.start);
        assert_eq!(time_with, [624, 235, 1969, 8269, 35_643].map(Duration::from_secs));
        assert_eq!(schedule.losses(), 163);
        assert_eq!(
            schedule.outages().into_iter().map(|span| span.end - span.start).max(),
            Some(Duration::from_secs(468))
        );
        for link in 0..LINKS {
            let changes: Vec<_> = schedule.changes.iter().filter(|change| change.link == link).collect();
            for loss in changes.chunks(3) {
                let states: Vec<_> = loss.iter().map(|change| change.state).collect();
                assert_eq!(states, [State::Silent, State::Gone, State::Up]);
                assert!(loss[1].at - loss[0].at <= LONGEST_SILENCE);
            }
        }
    }
    assert_eq!(Schedule::draw(1), Schedule::draw(1));
    assert_ne!(Schedule::draw(1), Schedule::draw(2));
}

#[test]
fn the_busiest_ten_minutes_start_whole_and_have_several_losses() {
    for seed in 0..50 {
        let part = Schedule::draw(seed).busiest(Duration::from_secs(600));
        assert!(part.losses() >= 6, "seed {seed}: {part:?}");
        for link in 0..LINKS {
            let first = part.changes.iter().find(|change| change.link == link);
            assert!(first.is_none_or(|change| change.state == State::Silent), "seed {seed}: {part:?}");
        }
    }
}
