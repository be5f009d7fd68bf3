//! How large each relayed connection's kernel buffers may be, and how much of the machine all flows may take.

use rustc_hash::FxHashMap;

/// The smallest limit on a socket's buffer. With less, TCP has too few segments in flight to avoid timeouts.
pub const BUFFER_FLOOR: u64 = 16 << 10;
/// What a socket takes with empty buffers: about 4 KiB in the kernel, and over 1 KiB in Hawser's own tables.
pub const SOCKET_COST: u64 = 5 << 10;
/// One part in this many of the budget is split equally among the busy devices, whatever the others hold.
const ASSURED_PART: u64 = 8;

/// The most that flows may take of a machine's memory, their floors and sockets included. The rest is for the
/// program and the system.
pub fn ceiling(machine_memory: u64) -> u64 {
    machine_memory / 4 * 3
}

/// The bytes that the kernel holds for one router's connections.
#[derive(Default)]
pub struct SocketMemory {
    total: u64,
    /// How many connections hold any: in all, and of each device that has such.
    connections: u64,
    busy: FxHashMap<u16, u64>,
}

impl SocketMemory {
    /// One of a device's connections held `before`, and now holds `after`.
    pub fn record(&mut self, device: u16, before: u64, after: u64) {
        self.total = self.total - before + after;
        if (before > 0) != (after > 0) {
            let busy = self.busy.entry(device).or_default();
            *busy = if after > 0 { *busy + 1 } else { *busy - 1 };
            self.connections = if after > 0 { self.connections + 1 } else { self.connections - 1 };
            if *busy == 0 {
                self.busy.remove(&device);
            }
        }
    }

    /// The limit on each buffer of a connection that holds `held`: a part of what the others leave of three quarters of
    /// `budget`. The part is a third at most, and less among many, since several may fill theirs before they are counted.
    /// Paused connections keep what they have, so one that comes after them is assured of a share too.
    pub fn limit(&self, budget: u64, device: u16, held: u64) -> u64 {
        let left = (budget / 4 * 3).saturating_sub(self.total - held);
        let devices = self.busy.len() as u64;
        let sharers = self.busy.get(&device).map_or(devices + 1, |connections| devices * connections);
        (left / (2 + self.connections.max(1).isqrt())).max(budget / ASSURED_PART / sharers).max(BUFFER_FLOOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paused_connections_stay_near_the_budget_and_leave_another_device_its_share() {
        const BUDGET: u64 = 64 << 20;
        let mut memory = SocketMemory::default();
        assert_eq!(memory.limit(BUDGET, 1, 0), BUDGET / 4);
        let mut fill = || {
            let limit = memory.limit(BUDGET, 1, 0);
            memory.record(1, 0, limit);
            limit
        };
        let held: Vec<_> = (0..60).map(|_| fill()).collect();
        assert!(memory.total < BUDGET, "{}", memory.total);
        assert_eq!(memory.limit(BUDGET, 2, 0), BUDGET / 16);
        held.into_iter().for_each(|bytes| memory.record(1, bytes, 0));
        assert_eq!((memory.limit(BUDGET, 2, 0), memory.busy.len()), (BUDGET / 4, 0));
    }
}
