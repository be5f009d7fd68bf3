//! The event loop's deadlines.

use std::collections::BTreeSet;

use model::Time;
use rustc_hash::FxHashMap;

use super::key::Key;

/// At most one deadline for each key.
#[derive(Default)]
pub struct Timers {
    by_time: BTreeSet<(Time, Key)>,
    by_key: FxHashMap<Key, Time>,
}

impl Timers {
    pub fn set(&mut self, key: Key, time: Time) {
        if self.by_key.get(&key).is_some_and(|&set| set <= time) {
            return;
        }
        if let Some(later) = self.by_key.insert(key, time) {
            self.by_time.remove(&(later, key));
        }
        self.by_time.insert((time, key));
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|&(time, _)| time)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Key> {
        self.next().filter(|&time| time <= now)?;
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(millis: u64) -> Time {
        Time::from_origin(Duration::from_millis(millis))
    }

    #[test]
    fn a_key_keeps_only_its_earliest_deadline() {
        let mut timers = Timers::default();
        for (key, millis) in [(Key::Tun, 30), (Key::Upkeep, 20), (Key::Tun, 10), (Key::Tun, 40)] {
            timers.set(key, at(millis));
        }
        assert_eq!(timers.pop_due(at(9)), None);
        let due: Vec<_> = std::iter::from_fn(|| timers.pop_due(at(100))).collect();
        assert_eq!(due, [Key::Tun, Key::Upkeep]);
    }
}
