//! What one workload saw, gathered while it runs.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crate::lock;

pub const BIN: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct Readings {
    /// When the run began.
    pub epoch: Option<Instant>,
    /// Bytes that arrived in each [`BIN`] since the run began.
    pub bins: Vec<u64>,
    pub last_arrival: Option<Duration>,
    pub longest_stall: Duration,
    /// Milliseconds that each transfer, or each datagram, took.
    pub times: Vec<f64>,
    /// Each transfer's Mbit/s while it was active.
    pub rates: Vec<f64>,
    /// Milliseconds between datagrams.
    pub spacings: Vec<f64>,
    pub started: u64,
    pub completed: u64,
    completed_time: Duration,
    pub failed: u64,
    pub corrupt: u64,
    pub reordered: u64,
    pub first_error: Option<String>,
    /// When the workload ended, if that was before the run did.
    pub ended: Option<Duration>,
}

impl Readings {
    fn now(&self) -> Duration {
        self.epoch.map_or(Duration::ZERO, |epoch| epoch.elapsed())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Readings>>);

impl Meter {
    pub fn now(&self) -> Duration {
        self.readings().now()
    }

    pub fn readings(&self) -> MutexGuard<'_, Readings> {
        lock(&self.0)
    }

    pub fn arrived(&self, bytes: usize) {
        let mut readings = self.readings();
        let now = readings.now();
        let bin = now.div_duration_f64(BIN) as usize;
        if readings.bins.len() <= bin {
            readings.bins.resize(bin + 1, 0);
        }
        readings.bins[bin] += bytes as u64;
        let stall = now - readings.last_arrival.replace(now).unwrap_or(now);
        readings.longest_stall = readings.longest_stall.max(stall);
    }

    pub fn fail(&self, error: &io::Error) {
        let mut readings = self.readings();
        readings.failed += 1;
        readings.corrupt += u64::from(error.kind() == io::ErrorKind::InvalidData);
        let seconds = readings.now().as_secs_f64();
        readings.first_error.get_or_insert_with(|| format!("{error}, at {seconds:.1} s"));
    }

    pub fn begin(&self) -> Transfer {
        self.readings().started += 1;
        Transfer { meter: self.clone(), began: Some(Instant::now()), earlier: Duration::ZERO, bytes: 0, is_over: false }
    }
}

/// One timed transfer. If the run ends first, it is recorded only if already slower than the mean, so that stalls show.
pub struct Transfer {
    meter: Meter,
    /// When its present burst began, and how long those before it took.
    began: Option<Instant>,
    earlier: Duration,
    bytes: u64,
    is_over: bool,
}

impl Transfer {
    pub fn arrived(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.meter.arrived(bytes.len());
    }

    /// Waits, without counting the time.
    pub async fn rest(&mut self, pause: Duration) {
        self.earlier = self.active();
        self.began = None;
        tokio::time::sleep(pause).await;
        self.began = Some(Instant::now());
    }

    pub fn end(mut self, outcome: &io::Result<()>) {
        self.is_over = true;
        match outcome {
            Ok(()) => {
                self.record();
                let mut readings = self.meter.readings();
                readings.completed += 1;
                readings.completed_time += self.active();
            }
            Err(error) => self.meter.fail(error),
        }
    }

    fn active(&self) -> Duration {
        self.earlier + self.began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    fn record(&self) {
        let (mut readings, seconds) = (self.meter.readings(), self.active().as_secs_f64().max(1e-6));
        readings.times.push(seconds * 1e3);
        readings.rates.push(self.bytes as f64 * 8.0 / seconds / 1e6);
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.is_over {
            return;
        }
        let readings = self.meter.readings();
        let is_slow = self.active().as_secs_f64() * readings.completed as f64 >= readings.completed_time.as_secs_f64();
        drop(readings);
        if is_slow {
            self.record();
        }
    }
}
