//! What the owner can tell a running router, besides its config.

use std::time::{Duration, Instant};

use model::WithoutHub;
use model::units::Size;
use tracing::info;

use super::choice::Choice;
use super::links::Link;
use super::{Router, quota};
use crate::Error;
use crate::state::StateFolder;

impl Router {
    /// Whether turning off the links called `word` would leave none that works.
    pub fn is_last_link(&self, word: &str) -> Result<bool, Error> {
        let (links, snapshot) = (&self.site.links, self.engine.snapshot(0)?);
        let is_usable = |link: &Link| link.is_ready() && link.is_allowed();
        let running = snapshot.sessions.iter().flat_map(|session| &session.links);
        let answering = running
            .filter(|link| !matches!(link.state, model::engine::LinkState::Failed | model::engine::LinkState::Joining));
        let answering: Vec<_> = answering.map(|link| &link.name).collect();
        // While the hub is silent, any link may be the one that works.
        let works =
            |link: &Link| is_usable(link) && (self.site.hubs.silent_since.is_some() || answering.contains(&&link.name));
        let has_other = links.current.iter().any(|link| works(link) && !link.is_called(word));
        Ok(links.called(word)?.into_iter().any(is_usable) && !has_other)
    }

    pub fn switch_link(
        &mut self,
        word: &str,
        on: bool,
        trial: Option<Duration>,
        state: &mut StateFolder,
    ) -> Result<(), Error> {
        self.site.links.switch(word, on, trial, state)?;
        self.reconcile();
        Ok(())
    }

    /// Says whether any link was on trial.
    pub fn confirm_links(&mut self, state: &mut StateFolder) -> bool {
        self.site.links.confirm(state)
    }

    pub fn set_used(&mut self, word: &str, bytes: u64, state: &mut StateFolder) -> Result<(), Error> {
        let metered = self.site.links.called(word)?.into_iter().filter(|link| link.entry.quota.is_some());
        let mut names: Vec<_> = metered.map(|link| link.entry.name.clone()).collect();
        names.dedup();
        let name = match &names[..] {
            [name] => name,
            [] => return Err(Error::Refused(format!("link {word} has no quota; give it one under its [[link]]"))),
            _ => return Err(Error::Refused(format!("{word} means several quotas; name one of {}", names.join(", ")))),
        };
        // What has crossed so far is part of the figure given.
        self.site.meter(&self.engine.snapshot(0)?, Duration::ZERO);
        self.site.quotas.set_used(name, bytes, quota::today());
        self.site.quotas.save(state);
        info!("link {name} was set to have used {}", Size(bytes));
        self.reconcile();
        Ok(())
    }

    pub fn choose_direct(&mut self, direct: bool, limit: Option<Duration>) -> Result<(), Error> {
        let site = &mut self.site;
        if !site.intercepting {
            return Err(Error::Refused("this router intercepts nothing, so it has no traffic to send directly".into()));
        }
        let choice = Choice {
            direct,
            until: limit.map(|time| Instant::now() + time),
            has_begun: site.hubs.silent_since.is_some(),
        };
        site.choice = (direct != (site.config.without_hub == WithoutHub::Direct)).then_some(choice);
        self.reconcile();
        self.failure.clone().map_or(Ok(()), |failure| Err(Error::Refused(failure)))
    }
}
