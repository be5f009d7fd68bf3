//! Quantities with units, as people write them: `20GB`, `20 GB`, `5 Mbit/s`, `5mbps`, `1h 30min`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// An amount of data, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// A data rate, in bits a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(pub u64);

/// An allowance of data over time, in bytes a day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Allowance(pub u64);

/// A length of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

const DAY: f64 = 86_400.0;
/// Above this a double no longer counts in ones, and no real setting comes near it.
const LARGEST: f64 = (1u64 << 53) as f64;

/// Splits off a leading decimal number. A comma is refused, since `1,500` reads two ways.
fn number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

fn whole(value: f64) -> Option<u64> {
    (value <= LARGEST).then(|| value.round() as u64)
}

/// Splits `kib` into 1024 and `b`.
fn multiplier(unit: &str) -> (f64, &str) {
    for (power, letter) in (1..).zip(['k', 'm', 'g', 't']) {
        if let Some(rest) = unit.strip_prefix([letter, letter.to_ascii_uppercase()]) {
            return match rest.strip_prefix(['i', 'I']) {
                Some(rest) => (1024f64.powi(power), rest),
                None => (1000f64.powi(power), rest),
            };
        }
    }
    (1.0, unit)
}

/// How many seconds a unit of time such as `ms` is.
pub fn seconds_in(unit: &str) -> Option<f64> {
    Some(match unit.to_lowercase().as_str() {
        "ns" | "nanoseconds" => 1e-9,
        "us" | "µs" | "usec" | "microseconds" => 1e-6,
        "ms" | "msec" | "millis" | "milliseconds" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => DAY,
        "week" | "weeks" => 7.0 * DAY,
        "month" | "months" => 30.0 * DAY,
        _ => return None,
    })
}

fn bytes(text: &str) -> Option<f64> {
    let (value, unit) = number(text)?;
    let (scale, unit) = multiplier(unit);
    let is_bytes = ["b", "byte", "bytes"].iter().any(|name| unit.eq_ignore_ascii_case(name));
    (is_bytes || (unit.is_empty() && (scale > 1.0 || value == 0.0))).then_some(value * scale)
}

/// How many bits a second a unit of rate such as `kB/s` is.
pub fn bits_a_second_in(unit: &str) -> Option<f64> {
    let (scale, unit) = multiplier(unit);
    // Only the case of its B tells MB/s from Mb/s; "mbps" means bits however it is written.
    let bits = match unit.to_ascii_lowercase().as_str() {
        "b/s" | "b/sec" if unit.starts_with('B') => 8.0,
        "byte/s" | "bytes/s" | "bytes/sec" => 8.0,
        "bit" | "bits" | "bit/s" | "bits/s" | "bit/sec" | "bits/sec" | "bps" | "b/s" | "b/sec" => 1.0,
        _ => return None,
    };
    Some(scale * bits)
}

fn seconds(mut text: &str) -> Option<f64> {
    let mut total = 0.0;
    loop {
        let (value, rest) = number(text)?;
        let end = rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len());
        total += value * seconds_in(&rest[..end])?;
        text = rest[end..].trim();
        if text.is_empty() {
            return Some(total);
        }
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        bytes(text).and_then(whole).map(Self).ok_or(r#"a size with its unit, such as "20 GB" or "1.5 MiB""#)
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate =
            number(text).and_then(|(value, unit)| whole(value * bits_a_second_in(unit)?)).filter(|&rate| rate >= 8);
        rate.map(Self).ok_or(r#"a rate above zero with its unit, such as "5 Mbit/s" or "2.4 kbit/s""#)
    }
}

impl FromStr for Allowance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let daily = match text.to_ascii_lowercase().replace(" per ", "/").split_once('/') {
            Some((size, period)) => bytes(size).zip(seconds_in(period.trim())).map(|(size, time)| size * DAY / time),
            None => bytes(text).filter(|&size| size == 0.0),
        };
        daily.and_then(whole).map(Self).ok_or(r#"a size over a time, such as "1 MB/day", or "0""#)
    }
}

impl FromStr for Period {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        seconds(text)
            .filter(|seconds| (0.001..=366.0 * DAY).contains(seconds))
            .map(|seconds| Self(Duration::from_secs_f64(seconds)))
            .ok_or(r#"a time with its unit, above zero and up to a year, such as "30 s" or "15 min""#)
    }
}

/// Writes three significant figures with a decimal prefix.
fn scaled(f: &mut fmt::Formatter<'_>, value: u64, unit: &str) -> fmt::Result {
    let mut value = value as f64;
    let mut prefixes = ["k", "M", "G", "T"].into_iter();
    let mut prefix = "";
    while value >= 999.5
        && let Some(next) = prefixes.next()
    {
        (value, prefix) = (value / 1000.0, next);
    }
    let decimals = if prefix.is_empty() || value >= 99.95 { 0 } else { 1 + usize::from(value < 9.995) };
    f.pad(&format!("{value:.decimals$} {prefix}{unit}"))
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0, "B")
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        scaled(f, self.0, "bit/s")
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0.as_secs() {
            s @ ..120 => format!("{s} s"),
            s @ ..7200 => format!("{} min", s / 60),
            s @ ..172_800 => format!("{} h", s / 3600),
            s => format!("{} days", s / 86_400),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_however_they_are_spelt() {
        for text in ["20GB", "20 GB", "20gb", "20 G", " 20000 MB ", "20\u{a0}GB", "0.02 TB", "20 Gbytes"] {
            assert_eq!(text.parse(), Ok(Size(20_000_000_000)), "{text}");
        }
        assert_eq!("1.5 MiB".parse(), Ok(Size(1_572_864)));
        for text in ["20", "GB", "-1 GB", "1,5 GB", "20 Gbit", "1.2.3 MB", "99999999999 TB", ""] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn rates_tell_bits_from_bytes() {
        for text in ["5 Mbit/s", "5mbps", "5 Mbps", "5MBPS", "5 Mb/s", "5000kbit", "625 kB/s"] {
            assert_eq!(text.parse(), Ok(Rate(5_000_000)), "{text}");
        }
        assert_eq!("2.4kbit".parse(), Ok(Rate(2400)));
        for text in ["5", "5 M", "5 MB", "0 Mbit/s", "fast"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn periods_add_their_parts() {
        for text in ["90 min", "90m", "1h30m", "1 hour 30 Minutes", "1.5 h", "5400s"] {
            assert_eq!(text.parse(), Ok(Period(Duration::from_secs(5400))), "{text}");
        }
        for text in ["90", "0 s", "1h30", "5 fortnights", "9999999 days"] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
    }

    #[test]
    fn allowances_become_bytes_a_day() {
        assert_eq!("1 kB/h".parse(), Ok(Allowance(24_000)));
        assert_eq!("30MB per month".parse(), Ok(Allowance(1_000_000)));
        assert_eq!("0".parse(), Ok(Allowance(0)));
        assert!("1 MB".parse::<Allowance>().is_err());
    }

    #[test]
    fn figures_are_shown_to_three_digits() {
        let shown = [0, 999, 2400, 48_260_000, 999_700_000].map(|rate| Rate(rate).to_string());
        assert_eq!(shown, ["0 bit/s", "999 bit/s", "2.40 kbit/s", "48.3 Mbit/s", "1.00 Gbit/s"]);
    }
}
