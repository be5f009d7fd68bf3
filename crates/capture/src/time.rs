use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize, Serializer};

const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A moment, in nanoseconds of Unix time. JSON gives it in seconds, and only the binary form is read back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Time(i64);

impl Time {
    /// Clamps to the years 1970 to 2116, so that no difference overflows whatever a file claims.
    pub fn from_nanos(nanos: i128) -> Self {
        Self(nanos.clamp(0, 1 << 62) as i64)
    }

    pub fn from_seconds(seconds: u32) -> Self {
        Self(i64::from(seconds) * NANOS_PER_SECOND)
    }

    pub fn now() -> Self {
        Self::from_nanos(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i128)
    }

    /// Seconds from `earlier` to this moment; negative if `earlier` is later.
    pub fn since(self, earlier: Self) -> f64 {
        (self.0 - earlier.0) as f64 / 1e9
    }

    pub fn plus(self, seconds: f64) -> Self {
        Self::from_nanos(i128::from(self.0) + i128::from((seconds * 1e9).round() as i64))
    }

    pub fn whole_seconds(self) -> i64 {
        self.0 / NANOS_PER_SECOND
    }

    /// Unix seconds with six decimals.
    pub fn unix(self) -> String {
        format!("{}.{:06}", self.whole_seconds(), self.0 % NANOS_PER_SECOND / 1000)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(self.0 as u64)).fmt(f)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_f64((self.0 / 1000) as f64 / 1e6)
        } else {
            serializer.serialize_i64(self.0)
        }
    }
}

/// The first and last time that something happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: Time,
    pub last: Time,
}

impl Span {
    pub fn at(time: Time) -> Self {
        Self { first: time, last: time }
    }

    pub fn union(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    pub fn extend(span: &mut Option<Self>, time: Time) {
        *span = Some(span.map_or(Self::at(time), |span| span.union(Self::at(time))));
    }

    pub fn seconds(self) -> f64 {
        self.last.since(self.first)
    }
}
