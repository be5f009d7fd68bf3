//! Quantities with units, read as in a router's config, and with the zeros and shares that only a lab needs.

use std::time::Duration;

use model::units;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub Duration);

/// Bits a second.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Rate(pub f64);

/// Bytes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

/// From 0 to 1, written as a percentage.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Share(pub f64);

fn is_zero(text: &str) -> bool {
    text.trim_end_matches(|c: char| !c.is_ascii_digit()).trim().parse() == Ok(0.0)
}

fn parse<T: std::str::FromStr<Err = &'static str>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|expected| format!("\"{text}\" is not {expected}"))
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self(if is_zero(&text) { Duration::ZERO } else { parse::<units::Period>(&text)?.0 }))
    }
}

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self(if is_zero(&text) { 0.0 } else { parse::<units::Rate>(&text)?.0 as f64 }))
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self(parse::<units::Size>(&text)?.0))
    }
}

impl TryFrom<String> for Share {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(|percent| Self(percent / 100.0)).ok_or(format!("\"{text}\" is not a share such as \"0.5%\""))
    }
}
