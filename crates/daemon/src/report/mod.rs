//! From the data path's snapshots to status.

pub(crate) mod describe;
mod history;

pub(crate) use history::History;
