//! `[web]`: where the status page and the metrics are served.

use std::net::SocketAddr;

use super::section::{Error, Section, Shape};

pub(super) const WEB: Shape = Shape { header: "[web]", keys: &["enabled", "listen", "hosts"] };

#[derive(Clone, Debug, PartialEq)]
pub struct WebConfig {
    pub enabled: bool,
    /// Without one, a port on loopback is used.
    pub listen: Option<SocketAddr>,
    /// The names by which a browser may ask for the page, besides `localhost` and any IP address.
    pub hosts: Vec<String>,
}

impl WebConfig {
    pub(super) fn read(top: &Section) -> Result<Self, Error> {
        let section = top.table(&WEB)?;
        let hosts: Vec<String> = section.list("hosts")?;
        if hosts.iter().any(|host| host.contains([':', '/', '*', ' '])) {
            return Err(section.error("hosts", r#"must be plain names without a port, such as "router.lan""#));
        }
        Ok(Self { enabled: section.optional("enabled")?.unwrap_or(true), listen: section.optional("listen")?, hosts })
    }
}
