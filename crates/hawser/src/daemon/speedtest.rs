//! The person at the terminal during `hawser speedtest`.

use std::time::Duration;

use daemon::speedtest::Operator;
use model::status::Link;
use model::units::{Period, Size};

pub struct Terminal {
    /// Metered links were allowed in advance.
    pub metered: bool,
    pub duration: Duration,
}

impl Operator for Terminal {
    fn allows_metered(&mut self, link: &Link) -> bool {
        if self.metered || !super::is_interactive() {
            return self.metered;
        }
        // Each direction is filled twice: alone, and in the bond.
        let cost = match link.down.capacity_bps.map(|down| down + link.up.capacity_bps.unwrap_or(down)) {
            Some(bits) => format!("about {}", Size((bits as f64 / 4.0 * self.duration.as_secs_f64()) as u64)),
            None => format!("all it can carry for {}", Period(4 * self.duration)),
        };
        super::agrees(&format!("Link {} is metered, and the test would use {cost}. Test it?", link.name))
    }

    fn starting(&mut self, name: &str) {
        eprintln!("Testing {name}...");
    }
}
