//! `hawser lab flight`: NASA's 13-hour Iridium flight in the simulator, by the bond and by Multilink PPP.

use std::time::Duration;

use anyhow::{Result, ensure};
use channel::flight::Schedule;
use serde::Serialize;
use sim::flight::{Bonded, FILE_BYTES, IMAGE_BYTES, LOSS_AT, Multilink, System, call, fly, lose_one_link};

use crate::text::{align, figure};

const VERSION: u32 = 1;
const MAX_JITTER: Duration = Duration::from_secs(10);
const MAX_LOSS: f64 = 0.5;

#[derive(Serialize)]
pub struct Flight {
    version: u32,
    seed: u64,
    jitter_s: f64,
    loss_percent: f64,
    duration_s: f64,
    link_losses: usize,
    outages_s: Vec<f64>,
    systems: [Outcome; 2],
}

/// A figure is `None` where nothing arrived to take it from.
#[derive(Serialize)]
struct Outcome {
    system: &'static str,
    chat_breaks: usize,
    chat_p50_s: Option<f64>,
    chat_p95_s: Option<f64>,
    images: usize,
    images_failed: usize,
    image_mean_s: Option<f64>,
    image_max_s: Option<f64>,
    instrument_spacing_p99_s: Option<f64>,
    instrument_loss_percent: f64,
    stall_s: f64,
    file_s: Option<f64>,
    file_stall_s: Option<f64>,
}

/// A label, how to get its figure, and what the report gives for it.
type Row = (&'static str, fn(&Outcome) -> Option<f64>, &'static str);

const FLIGHT_ROWS: [Row; 10] = [
    ("chat connections broken", |flown| Some(flown.chat_breaks as f64), "3"),
    ("chat answered, median, s", |flown| flown.chat_p50_s, "-"),
    ("chat answered, 95%, s", |flown| flown.chat_p95_s, "-"),
    ("images fetched", |flown| Some(flown.images as f64), "33"),
    ("images failed", |flown| Some(flown.images_failed as f64), "0"),
    ("image, mean, s", |flown| flown.image_mean_s, "215"),
    ("image, longest, s", |flown| flown.image_max_s, "425"),
    ("instrument spacing, 99%, s", |flown| flown.instrument_spacing_p99_s, "11"),
    ("instrument packets lost, %", |flown| Some(flown.instrument_loss_percent), "-"),
    ("longest stall while a link works, s", |flown| Some(flown.stall_s), "-"),
];
const FILE_ROWS: [Row; 2] =
    [("time to send, s", |flown| flown.file_s, ""), ("longest stall, s", |flown| flown.file_stall_s, "")];

fn seconds(span: impl Into<Option<Duration>>) -> Option<f64> {
    span.into().filter(|&span| span != Duration::MAX).map(|span| span.as_secs_f64())
}

impl Outcome {
    fn of<S: System>(system: &'static str, link: &channel::Link, seed: u64) -> Self {
        let (flown, file) = (fly::<S>(link, seed), lose_one_link::<S>(link, seed));
        Self {
            system,
            chat_breaks: flown.chat_breaks,
            chat_p50_s: seconds(flown.chat_median),
            chat_p95_s: seconds(flown.chat_p95),
            images: flown.images,
            images_failed: flown.images_failed,
            image_mean_s: seconds(flown.image_mean),
            image_max_s: seconds(flown.image_longest),
            instrument_spacing_p99_s: seconds(flown.spacing_p99),
            instrument_loss_percent: 100.0 * flown.instrument_loss,
            stall_s: flown.stall().as_secs_f64(),
            file_s: seconds(file.took()),
            file_stall_s: seconds(file.finished.map(|end| file.longest_stall(file.started..end))),
        }
    }
}

impl Flight {
    pub fn simulate(seed: u64, jitter: Option<Duration>, loss: f64) -> Result<Self> {
        let jitter = jitter.unwrap_or(sim::flight::JITTER);
        ensure!(jitter <= MAX_JITTER, "--jitter can be at most {} s", MAX_JITTER.as_secs());
        ensure!(loss <= MAX_LOSS, "--loss can be at most {}%", 100.0 * MAX_LOSS);
        let (link, schedule) = (call(jitter, loss), Schedule::draw(seed));
        Ok(Self {
            version: VERSION,
            seed,
            jitter_s: jitter.as_secs_f64(),
            loss_percent: 100.0 * loss,
            duration_s: schedule.length.as_secs_f64(),
            link_losses: schedule.losses(),
            outages_s: schedule.outages().iter().map(|outage| (outage.end - outage.start).as_secs_f64()).collect(),
            systems: [Outcome::of::<Bonded>("bond", &link, seed), Outcome::of::<Multilink>("mlppp", &link, seed)],
        })
    }

    pub fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)?)
    }

    pub fn text(&self) -> String {
        let table = |rows: &[Row], paper: &str| {
            let heading = [""].into_iter().chain(self.systems.iter().map(|flown| flown.system)).chain([paper]);
            let mut cells = vec![heading.map(String::from).collect()];
            for &(label, value, reported) in rows {
                let values = self.systems.iter().map(|flown| value(flown).map_or("-".into(), figure));
                cells.push([label.into()].into_iter().chain(values).chain([reported.into()]).collect());
            }
            align(&cells)
        };
        format!(
            "A simulated flight of {:.0} hours on four Iridium links, with chat, {} kB images and an instrument\n  \
             {} link losses and total outages of {} s, drawn from seed {} to fit NASA/TM-2018-219777\n  \
             jitter up to {} s each way, {}% loss\n{}\n\
             A {} kB file sent while one link dies after {} s\n{}",
            self.duration_s / 3600.0,
            IMAGE_BYTES / 1000,
            self.link_losses,
            Vec::from_iter(self.outages_s.iter().map(|outage| format!("{outage:.0}"))).join(" + "),
            self.seed,
            self.jitter_s,
            figure(self.loss_percent),
            table(&FLIGHT_ROWS, "NASA's flight"),
            FILE_BYTES / 1000,
            LOSS_AT.as_secs(),
            table(&FILE_ROWS, ""),
        )
    }
}
