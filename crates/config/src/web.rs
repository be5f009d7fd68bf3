//! `[web]`: where the status page and the metrics are served.

use model::config::WebConfig;

use super::section::{Error, Section, Shape};

pub(super) const WEB: Shape = Shape { header: "[web]", keys: &["enabled", "listen", "hosts"] };

pub(super) fn read_web(top: &Section) -> Result<WebConfig, Error> {
    let section = top.table(&WEB)?;
    let hosts: Vec<String> = section.list("hosts")?;
    if hosts.iter().any(|host| host.contains([':', '/', '*', ' '])) {
        return Err(section.error("hosts", r#"must be plain names without a port, such as "router.lan""#));
    }
    Ok(WebConfig { enabled: section.optional("enabled")?.unwrap_or(true), listen: section.optional("listen")?, hosts })
}
