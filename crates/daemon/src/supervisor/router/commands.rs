//! What the owner can tell a running router, besides its config.

use std::time::Duration;

use model::units::{Period, Size};
use model::{LanDevice, Profile};
use policy::site::portal::{LONGEST_LOGIN, Login};
use policy::site::{Link, SwitchError};
use tracing::info;

use super::Router;
use crate::Error;
use crate::state::{LINKS_OFF, StateFolder};
use crate::system::{now, today};

impl Router {
    fn called(&self, word: &str) -> Result<Vec<&Link>, Error> {
        self.site.links.called(word).map_err(|error| self.refusal(word, error))
    }

    fn refusal(&self, word: &str, error: SwitchError) -> Error {
        let names = self.site.links.current.iter().map(|link| link.name.as_str());
        Error::Refused(match (error, config::nearest(word, names)) {
            (SwitchError::PatternIsOff(entry), _) => format!("all of {entry} is off; run `hawser link '{entry}' on`"),
            (SwitchError::NoSuchLink, Some(right)) => format!("there is no link called {word}; did you mean {right}?"),
            (SwitchError::NoSuchLink, None) => format!("there is no link called {word}; `hawser status` lists them"),
        })
    }

    /// Whether turning off the links called `word` would leave none that works.
    pub fn is_last_link(&self, word: &str) -> Result<bool, Error> {
        let (links, snapshot) = (&self.site.links, self.engine.snapshot(0)?);
        let running = snapshot.sessions.iter().flat_map(|session| &session.links);
        let answering = running
            .filter(|link| !matches!(link.state, model::engine::LinkState::Failed | model::engine::LinkState::Joining));
        let answering: Vec<_> = answering.map(|link| &link.name).collect();
        // While the hub is silent, any link may be the one that works.
        let works = |link: &Link| {
            link.is_usable() && (self.site.hubs.silent_since.is_some() || answering.contains(&&link.name))
        };
        let has_other = links.current.iter().any(|link| works(link) && !link.is_called(word));
        Ok(self.called(word)?.into_iter().any(Link::is_usable) && !has_other)
    }

    pub fn switch_link(
        &mut self,
        word: &str,
        on: bool,
        trial: Option<Duration>,
        state: &mut StateFolder,
    ) -> Result<(), Error> {
        self.site.links.switch(now(), word, on, trial).map_err(|error| self.refusal(word, error))?;
        state.save(LINKS_OFF, &self.site.links.settled_off());
        self.reconcile();
        Ok(())
    }

    /// Says whether any link was on trial.
    pub fn confirm_links(&mut self, state: &mut StateFolder) -> bool {
        let any = !std::mem::take(&mut self.site.links.on_trial).is_empty();
        if any {
            state.save(LINKS_OFF, &self.site.links.settled_off());
        }
        any
    }

    pub fn set_used(&mut self, word: &str, bytes: u64, state: &mut StateFolder) -> Result<(), Error> {
        let metered = self.called(word)?.into_iter().filter(|link| link.entry.quota.is_some());
        let mut names: Vec<_> = metered.map(|link| link.entry.name.clone()).collect();
        names.dedup();
        let name = match &names[..] {
            [name] => name,
            [] => return Err(Error::Refused(format!("link {word} has no quota; give it one under its [[link]]"))),
            _ => return Err(Error::Refused(format!("{word} means several quotas; name one of {}", names.join(", ")))),
        };
        // What has crossed so far is part of the figure given.
        self.observe(&self.engine.snapshot(0)?, state);
        self.site.quotas.set_used(name, bytes, today());
        self.save_quotas(true, state);
        info!("link {name} was set to have used {}", Size(bytes));
        self.reconcile();
        Ok(())
    }

    /// Lets one device use one link outside the bond, in place of any earlier login.
    pub fn open_link(&mut self, word: &str, device: LanDevice, lasts: Duration) -> Result<(), Error> {
        let refuse = |why: &str| Err(Error::Refused(format!("link {word} cannot be opened: {why}")));
        let link = match self.called(word)?[..] {
            _ if !self.site.intercepting || self.site.config.lan.is_empty() => return refuse("this router has no LAN"),
            _ if lasts > LONGEST_LOGIN => return refuse(&format!("a login lasts at most {}", Period(LONGEST_LOGIN))),
            [link] if link.device.is_none() || !link.is_ready() => return refuse("it has no interface that is up"),
            [link] if !link.is_allowed() => return refuse("it is off, or has spent its quota"),
            [link] if link.entry.profile == Profile::Iridium => return refuse("it is too slow for unbonded traffic"),
            [link] if self.site.portals.reaches_hub(&link.name) => {
                return refuse("it reaches the hub, so needs no login");
            }
            [link] => link.name.clone(),
            _ => return refuse("name one link; `hawser status` lists them"),
        };
        // Closing first also restarts the firewall's own timer.
        self.site.portals.close();
        self.reconcile();
        info!("link {link} is open to {device} for {}", Period(lasts));
        self.site.portals.login = Some(Login { link, device, began: now(), lasts });
        self.reconcile();
        let failure = self.failure.clone().inspect(|_| self.site.portals.close());
        failure.map_or(Ok(()), |failure| Err(Error::Refused(failure)))
    }

    pub fn close_link(&mut self, word: &str) -> Result<(), Error> {
        let open = self.site.portals.login.as_ref().map(|login| &login.link);
        if self.called(word)?.iter().any(|link| Some(&link.name) == open) {
            self.site.portals.close();
        }
        self.reconcile();
        self.failure.clone().map_or(Ok(()), |failure| Err(Error::Refused(failure)))
    }

    pub fn choose_direct(&mut self, direct: bool, limit: Option<Duration>) -> Result<(), Error> {
        let site = &mut self.site;
        if !site.intercepting {
            return Err(Error::Refused("this router intercepts nothing, so it has no traffic to send directly".into()));
        }
        site.choose_direct(now(), direct, limit);
        self.reconcile();
        self.failure.clone().map_or(Ok(()), |failure| Err(Error::Refused(failure)))
    }
}
