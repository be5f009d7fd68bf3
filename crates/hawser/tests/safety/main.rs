//! That nothing leaks and every rule holds, with the real daemons.

mod model;
mod probe;
mod restarts;
mod rules;

const HAWSER: &str = env!("CARGO_BIN_EXE_hawser");
