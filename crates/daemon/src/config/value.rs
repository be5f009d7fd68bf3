//! The kinds of value that a config holds, each with words for what a right one looks like.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use ipnet::IpNet;
use toml_edit::Value;

use super::quantity::{Allowance, Period, Rate, Size};

pub(super) trait FromValue: Sized {
    /// The error completes "must be ...".
    fn from_value(value: &Value) -> Result<Self, String>;
}

/// The candidate that `word` is most likely a misspelling of.
pub(crate) fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = candidates.into_iter().map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// A string or a number as text, so that `port = 53` and `port = "53"` mean the same.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.value().trim().to_owned(),
        Value::Integer(number) => number.value().to_string(),
        _ => String::new(),
    }
}

fn parsed<T: FromStr>(value: &Value, expected: &str) -> Result<T, String> {
    text(value).parse().map_err(|_| expected.to_owned())
}

macro_rules! read_by_parsing {
    ($($type:ty),+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self, String> {
                text(value).parse().map_err(str::to_owned)
            }
        }
    )+};
}
read_by_parsing!(Size, Rate, Allowance, Period, Endpoint, Name, Interface, Mac);

macro_rules! read_whole_numbers {
    ($($type:ty),+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Result<Self, String> {
                parsed(value, &format!("a whole number from 0 to {}", <$type>::MAX))
            }
        }
    )+};
}
read_whole_numbers!(u8, u16, u32);

impl FromValue for i64 {
    fn from_value(value: &Value) -> Result<Self, String> {
        parsed(value, "a whole number")
    }
}

impl FromValue for String {
    fn from_value(value: &Value) -> Result<Self, String> {
        Some(text(value)).filter(|text| !text.is_empty()).ok_or_else(|| "text in quotes".to_owned())
    }
}

impl FromValue for bool {
    fn from_value(value: &Value) -> Result<Self, String> {
        let quoted = || text(value).to_ascii_lowercase().parse().ok();
        value.as_bool().or_else(quoted).ok_or_else(|| "true or false".to_owned())
    }
}

impl FromValue for SocketAddr {
    fn from_value(value: &Value) -> Result<Self, String> {
        parsed(value, r#"an IP address and port, such as "192.168.1.10:80" or "[2001:db8::1]:80""#)
    }
}

impl FromValue for IpNet {
    fn from_value(value: &Value) -> Result<Self, String> {
        let prefix = parsed::<IpNet>(value, r#"an IP address or prefix, such as "192.168.1.10" or "2001:db8::/32""#);
        text(value).parse::<IpAddr>().map(IpNet::from).or(prefix).map(|prefix| prefix.trunc())
    }
}

impl FromValue for RangeInclusive<u16> {
    fn from_value(value: &Value) -> Result<Self, String> {
        let text = text(value);
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
            _ => Err(r#"a port from 1 to 65535, or a range such as "5060-5080""#.to_owned()),
        }
    }
}

/// Picks one of `choices` by name, whatever its letter case and whichever way its words are joined.
pub(super) fn choose<T: Copy>(value: &Value, choices: &[T], name: fn(T) -> &'static str) -> Result<T, String> {
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let written = text(value);
    choices.iter().copied().find(|&choice| plain(name(choice)) == plain(&written)).ok_or_else(|| {
        let names = || choices.iter().map(|&choice| name(choice));
        let hint = nearest(&written, names()).map(|right| format!(r#"; did you mean "{right}"?"#));
        format!(r#"one of "{}"{}"#, names().collect::<Vec<_>>().join(r#"", ""#), hint.unwrap_or_default())
    })
}

macro_rules! read_by_name {
    ($($type:ty),+) => {$(
        impl $crate::config::value::FromValue for $type {
            fn from_value(value: &toml_edit::Value) -> Result<Self, String> {
                $crate::config::value::choose(value, <$type>::ALL, <$type>::name)
            }
        }
    )+};
}
pub(super) use read_by_name;
read_by_name!(bond::Mode, bond::SchedulerKind, bond::CongestionKind, bond::Tier, bond::Priority);
read_by_name!(proxy::Protocol, crate::engine::CarrierChoice);

/// Declares a choice with its names in configs and in JSON. The first is the default.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $text:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $text)] $variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::ALL[0]
            }
        }

        $crate::config::value::read_by_name!($name);
    };
}
pub(super) use choice;

/// A 256-bit key, written in Base64.
impl FromValue for [u8; 32] {
    fn from_value(value: &Value) -> Result<Self, String> {
        let key = STANDARD.decode(text(value)).ok().and_then(|bytes| bytes.try_into().ok());
        key.ok_or_else(|| "44 characters of Base64 ending in =, exactly as Hawser wrote it".to_owned())
    }
}

pub(super) fn key_text(key: &[u8; 32]) -> String {
    STANDARD.encode(key)
}

/// A differentiated-services code point.
pub(super) struct Dscp(pub u8);

impl FromValue for Dscp {
    fn from_value(value: &Value) -> Result<Self, String> {
        let text = text(value).to_ascii_lowercase();
        let code = match *text.as_bytes() {
            [b'e', b'f'] => Some(46),
            [b'c', b's', class @ b'0'..=b'7'] => Some((class - b'0') * 8),
            [b'a', b'f', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => Some((class - b'0') * 8 + (drop - b'0') * 2),
            _ => text.parse().ok().filter(|&code| code < 64),
        };
        code.map(Self).ok_or_else(|| r#"a number from 0 to 63, or a name such as "ef", "af41" or "cs5""#.to_owned())
    }
}

/// A host, by name or address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// The address, if the host is not a name.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.host.parse().ok()?, self.port))
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_label = |label: &str| {
            (1..64).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        let by_name = || {
            let (host, port) = text.rsplit_once(':')?;
            let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
            let is_mistyped_address = host.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
            let is_name = host.len() <= 253 && host.split('.').all(is_label) && !is_mistyped_address;
            is_name.then_some(Self { host, port: port.parse().ok()? })
        };
        let endpoint = match text.parse::<SocketAddr>() {
            Ok(address) if address.ip().is_unspecified() => None,
            Ok(address) => Some(Self { host: address.ip().to_string(), port: address.port() }),
            Err(_) => by_name(),
        };
        endpoint.filter(|endpoint| endpoint.port != 0).ok_or(
            r#"a host that routers can reach and a port, such as "hub.example.com:4433" or "[2001:db8::1]:4433""#,
        )
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            Some(address) => address.fmt(f),
            None => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// The name of a router or a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = text.trim() == text && text.chars().all(|c| c.is_alphanumeric() || " -_.".contains(c));
        let fits = is_plain && (1..=32).contains(&text.len());
        fits.then(|| Self(text.to_owned()))
            .ok_or("1 to 32 bytes of letters, digits, spaces, dots, hyphens and underscores")
    }
}

/// An interface's name, or the start of one followed by `*`: the only pattern that the firewall can match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface(pub String);

impl Interface {
    pub fn is_pattern(&self) -> bool {
        self.0.ends_with('*')
    }

    pub fn matches(&self, device: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == device, |start| device.starts_with(start))
    }
}

impl FromStr for Interface {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = text.strip_suffix('*').unwrap_or(text);
        let fits = (1..16).contains(&start.len())
            && start.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@+".contains(&byte));
        fits.then(|| Self(text.to_owned()))
            .ok_or(r#"an interface's name as `ip link` shows it, or the start of one and a star, such as "ppp*""#)
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

impl FromStr for Mac {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let octets: Option<Vec<_>> = text.split([':', '-']).map(|pair| u8::from_str_radix(pair, 16).ok()).collect();
        let mac = octets.and_then(|octets| octets.try_into().ok());
        mac.map(Self).ok_or(r#"an Ethernet address, such as "02:00:5e:10:00:01""#)
    }
}
