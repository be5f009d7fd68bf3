//! The hub's role: it needs no privilege and changes nothing on its machine.

use std::net::SocketAddr;
use std::sync::mpsc::Sender;

use config::{self, Config, HubConfig};
use model::engine::{Engine, HubSettings, Notice, Snapshot};
use model::status::{self, State, Status, Traffic};
use tracing::info;

use super::{Ending, Event, Role, engines, needs_restart, notifier, restart_for};
use crate::Error;
use crate::report::{History, describe};
use crate::state::StateFolder;

pub(super) struct Hub {
    config: HubConfig,
    speedtest: SocketAddr,
    engine: Box<dyn Engine<HubSettings>>,
}

fn settings(config: &HubConfig, speedtest: SocketAddr) -> HubSettings {
    let (allow, deny) = (config.allow.clone(), config.deny.clone());
    HubSettings { routers: config.routers.clone(), allow, deny, speedtest: Some(speedtest), limits: config.limits }
}

impl Hub {
    pub fn start(config: HubConfig, events: &Sender<Event>, state: &StateFolder) -> Result<Self, Error> {
        let speedtest = crate::speedtest::server::start()?;
        let engine = engines::start_hub(&config, state.path(), settings(&config, speedtest), notifier(events))?;
        let carriers = if config.engine == model::EngineKind::Bond { "UDP and TCP" } else { "UDP" };
        info!("listening on {}, over {carriers}", config.listen);
        Ok(Self { config, speedtest, engine })
    }
}

impl Role for Hub {
    fn reconfigure(&mut self, config: Config) -> Result<(), Error> {
        let Config::Hub(new) = config else { return Err(restart_for("`role`")) };
        let old = &self.config;
        needs_restart([
            ("`engine`", new.engine != old.engine),
            ("`private_key`", new.private_key != old.private_key),
            ("the address and port to listen on", new.listen != old.listen),
            ("[web]", new.web != old.web),
            ("`core`", new.core != old.core),
        ])?;
        self.engine.apply(settings(&new, self.speedtest))?;
        self.config = new;
        Ok(())
    }

    fn snapshot(&self, busiest: usize) -> Result<Snapshot, Error> {
        Ok(self.engine.snapshot(busiest)?)
    }

    fn describe(&self, snapshot: &Snapshot, history: &History, status: &mut Status) {
        let sessions: std::collections::HashMap<_, _> = snapshot.sessions.iter().map(|one| (&one.name, one)).collect();
        let routers = self.config.routers.iter().map(|router| {
            let session = sessions.get(&router.name);
            let bond = session.map(|session| describe::bond(model::Role::Hub, session, history, snapshot.busy));
            let connected = session.is_some_and(|session| session.reachable);
            status::Router { name: router.name.clone(), connected, bond: bond.unwrap_or_default() }
        });
        status.routers = routers.collect();
        let bonds = || status.routers.iter().map(|router| &router.bond);
        status.bond.up = Traffic::total(bonds().map(|bond| &bond.up));
        status.bond.down = Traffic::total(bonds().map(|bond| &bond.down));
        status.bond.flows.open = bonds().map(|bond| bond.flows.open).sum();
        let mut busiest: Vec<_> = bonds().flat_map(|bond| &bond.flows.busiest).collect();
        busiest.sort_by_key(|flow| std::cmp::Reverse(flow.rate_bps));
        status.bond.flows.busiest = busiest.into_iter().take(describe::BUSIEST).cloned().collect();
        (status.role, status.engine, status.state) = (model::Role::Hub, self.config.engine, State::Serving);
        status.listen = Some(self.config.listen);
    }

    fn notice(&mut self, notice: Notice) {
        if let Notice::Router { name, connected } = notice {
            info!("router {name} {}", if connected { "is connected" } else { "has gone" });
        }
    }

    fn stop(self: Box<Self>, _: Ending, _: &mut StateFolder) -> Result<(), Error> {
        Ok(())
    }
}
