//! What happens to the links during a run: at set times, or at random.

use std::time::Duration;

use anyhow::{Result, ensure};
use channel::flight::{self, Schedule};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;

use super::Link;
use super::quantity::{Rate, Share, Time};
use crate::stats::exponential;

/// Bounds the memory that the events take, since all are drawn before the run.
const MAX_FAILURES: f64 = 1e6;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    pub at: Time,
    pub link: String,
    pub state: Option<State>,
    pub down: Option<Rate>,
    pub up: Option<Rate>,
    pub rtt: Option<Time>,
    pub loss: Option<Share>,
}

impl Event {
    fn change(at: Duration, link: &Link, state: State) -> Self {
        Self { at: Time(at), link: link.name.clone(), state: Some(state), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Working, with a new device if the old one is gone.
    Up,
    /// Dropping everything, with no sign of it on the router.
    Silent,
    /// Its device is deleted.
    Gone,
}

/// The part of NASA's flight that has the most link losses.
pub fn flight(links: &[Link], duration: Duration, seed: u64) -> Result<Vec<Event>> {
    ensure!(links.len() == flight::LINKS, "flight needs {} links, and there are {}", flight::LINKS, links.len());
    let event = |change: flight::Change| {
        let state = match change.state {
            flight::State::Silent => State::Silent,
            flight::State::Gone => State::Gone,
            flight::State::Up => State::Up,
        };
        Event::change(change.at, &links[change.link], state)
    };
    Ok(Schedule::draw(seed).busiest(duration).changes.into_iter().map(event).collect())
}

/// Each link fails and returns by itself, after exponentially distributed times.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Failures {
    mean_up: Time,
    mean_down: Time,
    /// A failed link's device is deleted after up to this long. Without it, failed links only fall silent.
    gone_within: Option<Time>,
}

impl Failures {
    pub fn draw(&self, links: &[Link], duration: Duration, seed: u64) -> Result<Vec<Event>> {
        ensure!(self.mean_up.0 >= Duration::from_millis(100), "failures: mean_up must be at least 100 ms");
        let expected = links.len() as f64 * duration.div_duration_f64(self.mean_up.0 + self.mean_down.0);
        ensure!(expected <= MAX_FAILURES, "failures: there would be over {MAX_FAILURES}; raise mean_up");
        let mut events = Vec::new();
        for link in links {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(link.seed);
            let mut add = |at, state| events.push(Event::change(at, link, state));
            let mut time = exponential(&mut random, self.mean_up.0);
            while time < duration {
                let down = exponential(&mut random, self.mean_down.0);
                add(time, State::Silent);
                if let Some(silence) = self.gone_within.map(|limit| limit.0.mul_f64(random.random()))
                    && silence < down
                {
                    add(time + silence, State::Gone);
                }
                add(time + down, State::Up);
                time += down + exponential(&mut random, self.mean_up.0);
            }
        }
        Ok(events)
    }
}
