//! The numbers by which the hub knows which UDP flows share an outside port.

use std::collections::HashMap;
use std::net::SocketAddr;

use slab::Slab;

/// Gives each inside address and port a small number, which it keeps while it has a flow.
#[derive(Default)]
pub struct Associations {
    flow_counts: Slab<usize>,
    numbers: HashMap<SocketAddr, usize>,
}

impl Associations {
    /// The number that `inside` has, or will get if it joins next.
    pub fn number(&self, inside: SocketAddr) -> u32 {
        self.numbers.get(&inside).copied().unwrap_or(self.flow_counts.vacant_key()) as u32
    }

    pub fn join(&mut self, inside: SocketAddr) {
        let number = *self.numbers.entry(inside).or_insert_with(|| self.flow_counts.insert(0));
        self.flow_counts[number] += 1;
    }

    pub fn leave(&mut self, inside: SocketAddr) {
        let Some(&number) = self.numbers.get(&inside) else { return };
        self.flow_counts[number] -= 1;
        if self.flow_counts[number] == 0 {
            self.flow_counts.remove(number);
            self.numbers.remove(&inside);
        }
    }
}
