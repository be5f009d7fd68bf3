//! NASA's test flight over four Iridium links (NASA/TM-2018-219777), flown by the bond and by Multilink PPP.

mod bonded;
mod bundle;
mod figures;
mod multilink;
mod tcp;

use std::time::Duration;

use channel::flight::{LINKS, Schedule, State};
use channel::{Config, Kind, Link};

pub use bonded::Bonded;
pub use figures::Figures;
pub use multilink::Multilink;

use crate::link_sets::secs;
use crate::{Direction, Record, Traffic};

pub const IMAGE_BYTES: u64 = 110_000;
const CHAT: Traffic = Traffic::Chat { every: Duration::from_secs(10) };
const INSTRUMENT_EVERY: Duration = Duration::from_secs(5);
const INSTRUMENT: Traffic = Traffic::Datagrams { direction: Direction::Up, size: 100, every: INSTRUMENT_EVERY };
/// The report does not say when its two hours of images were. Here they are the two with the most losses.
const IMAGES_FOR: Duration = Duration::from_secs(2 * 3600);
/// The most that each way's delay varies. The report shows a wide spread, and gives no figure for it.
pub const JITTER: Duration = Duration::from_millis(500);

/// A way of joining an aircraft's calls into one connection.
pub trait System {
    type Job: Copy;

    /// Starts with `links` calls, all working.
    fn new(link: &Link, links: usize, seed: u64) -> Self;

    fn now(&self) -> Duration;

    fn change(&mut self, link: usize, state: State);

    fn start(&mut self, traffic: Traffic) -> Self::Job;

    fn record(&self, job: Self::Job) -> &Record;

    /// Runs until `end`, or until one of `watched` has finished or broken.
    fn run_until(&mut self, end: Duration, watched: &[Self::Job]);
}

/// An Iridium call.
pub fn call(jitter: Duration, loss: f64) -> Link {
    Kind::Iridium.link().map(|config| Config { jitter, loss, ..config })
}

/// Chat and instrument data throughout, and images back to back for two hours. A broken chat connects again.
pub fn fly<S: System>(link: &Link, seed: u64) -> Figures {
    let schedule = Schedule::draw(seed);
    let mut system = S::new(link, LINKS, seed);
    let first_image = busiest_start(&schedule, IMAGES_FOR);
    let (mut chats, mut images) = (vec![system.start(CHAT)], Vec::new());
    let instrument = system.start(INSTRUMENT);
    let mut changes = schedule.changes.iter().peekable();
    while system.now() < schedule.length {
        let now = system.now();
        while let Some(change) = changes.next_if(|change| change.at <= now) {
            system.change(change.link, change.state);
        }
        let running = |jobs: &[S::Job], system: &S| jobs.last().copied().filter(|&job| !system.record(job).is_over());
        if running(&chats, &system).is_none() {
            chats.push(system.start(CHAT));
        }
        if running(&images, &system).is_none() && (first_image..first_image + IMAGES_FOR).contains(&now) {
            images.push(system.start(Traffic::download(IMAGE_BYTES)));
        }
        let watched: Vec<_> = running(&chats, &system).into_iter().chain(running(&images, &system)).collect();
        system.run_until(changes.peek().map_or(schedule.length, |change| change.at), &watched);
    }
    let records = |jobs: &[S::Job]| jobs.iter().map(|&job| system.record(job)).collect::<Vec<_>>();
    Figures::new(&schedule, &records(&chats), &records(&images), system.record(instrument))
}

/// The loss that starts the `span` with the most losses.
fn busiest_start(schedule: &Schedule, span: Duration) -> Duration {
    let losses = || schedule.changes.iter().filter(|change| change.state == State::Silent).map(|change| change.at);
    let starts = losses().filter(|&start| start + span <= schedule.length);
    starts.max_by_key(|&start| losses().filter(|at| (start..start + span).contains(at)).count()).unwrap_or_default()
}

pub const FILE_BYTES: u64 = 300_000;
pub const LOSS_AT: Duration = Duration::from_secs(65);

/// The report's Figure 10: the aircraft sends a file, and after about a minute one of four calls dies for good.
pub fn lose_one_link<S: System>(link: &Link, seed: u64) -> Record {
    let mut system = S::new(link, LINKS, seed);
    let file = system.start(Traffic::upload(FILE_BYTES));
    let gone_at = LOSS_AT + channel::flight::LONGEST_SILENCE;
    for (at, state) in [(LOSS_AT, State::Silent), (gone_at, State::Gone)] {
        system.run_until(at, &[]);
        system.change(1, state);
    }
    system.run_until(secs(3600), &[file]);
    system.record(file).clone()
}
