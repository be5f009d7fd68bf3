//! Logs each warning once when it appears, and once when it has gone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use model::status::{Code, Link, LinkState, Reason, Status, Warning};
use tracing::{info, warn};

/// A warning that returns within this time has not gone, so that one that flickers does not fill the log.
const SETTLE: Duration = Duration::from_secs(10);

/// When each warning, by code and subject, was last seen.
#[derive(Default)]
pub(super) struct Journal(BTreeMap<(Code, Option<String>), Instant>);

impl Journal {
    pub fn record(&mut self, now: Instant, status: &Status) {
        for Warning { code, subject, message, remedy } in &status.warnings {
            if self.0.insert((*code, subject.clone()), now).is_none() {
                warn!("{code}: {}. {remedy}", message.trim_end_matches('.'));
            }
        }
        for (code, subject) in self.cleared(now, status) {
            info!("{code} has cleared{}", subject.map(|subject| format!(" for {subject}")).unwrap_or_default());
        }
    }

    fn cleared(&mut self, now: Instant, status: &Status) -> Vec<(Code, Option<String>)> {
        let gone = self.0.extract_if(.., |(code, subject), seen| {
            now - *seen > SETTLE && !is_only_hidden(*code, subject.as_deref(), status)
        });
        // A link that has vanished was not mended.
        gone.map(|(key, _)| key)
            .filter(|(code, subject)| !is_about_health(*code) || link(status, subject.as_deref()).is_some())
            .collect()
    }
}

fn is_about_health(code: Code) -> bool {
    [Code::LinkFailed, Code::CaptivePortal, Code::LinkLossy, Code::LinkOnTcp].contains(&code)
}

fn link<'a>(status: &'a Status, name: Option<&str>) -> Option<&'a Link> {
    status.bond.links.iter().find(|link| Some(link.name.as_str()) == name)
}

/// Whether a warning has left the status only because a graver one hides it, or because nobody can tell now.
fn is_only_hidden(code: Code, subject: Option<&str>, status: &Status) -> bool {
    if is_about_health(code) {
        let is_out =
            |link: &Link| link.state == LinkState::Failed || matches!(link.reason, Reason::Off | Reason::Quota);
        return link(status, subject).is_some_and(is_out);
    }
    let about_hubs = [Code::HubUnreachable, Code::HubFailedOver, Code::SpareHubSilent];
    about_hubs.contains(&code) && status.hub.as_ref().is_some_and(|hub| !hub.reachable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_link_is_not_cleared_by_a_warning_that_hides_it() {
        let (mut journal, start) = (Journal::default(), Instant::now());
        let mut status = Status { warnings: vec![Code::LinkFailed.about("lte", "dead")], ..Status::default() };
        status.bond.links.push(Link { name: "lte".into(), state: LinkState::Failed, ..Link::default() });
        journal.record(start, &status);
        status.warnings = vec![Code::HubUnreachable.says("silent")];
        assert_eq!(journal.cleared(start + 2 * SETTLE, &status), []);
        status.bond.links[0].state = LinkState::Healthy;
        assert_eq!(journal.cleared(start + 2 * SETTLE, &status), [(Code::LinkFailed, Some("lte".into()))]);
    }
}
