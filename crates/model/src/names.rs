//! The names of hubs, routers, links, interfaces and devices, checked as they are read.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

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
