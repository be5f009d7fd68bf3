//! What a pass over a capture tells the plots.

use std::ops::Range;

use super::Side;
use crate::Time;

/// A point for a plot of the data that `sender` sends.
pub struct Sample {
    pub time: Time,
    pub subflow: usize,
    pub sender: Side,
    pub mark: Mark,
}

pub enum Mark {
    Data { range: Range<i64>, kind: DataKind, new_bytes: u64 },
    DataAck(i64),
    DataFin(i64),
    Window(u64),
    InFlight(u64),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataKind {
    First,
    Retransmitted,
    Reinjected,
}
