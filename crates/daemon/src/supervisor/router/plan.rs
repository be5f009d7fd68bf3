//! What the data path should be doing, worked out from the config and the state of things.

use std::net::{Ipv4Addr, SocketAddr};

use model::engine::{self, RouterSettings};
use model::status::State;
use model::{Protocol, WithoutHub};

use super::Site;
use crate::speedtest;

/// Where a router that cannot intercept offers its proxy.
const DEFAULT_PROXY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 1080);

const ANY_PORT: SocketAddr = SocketAddr::new(DEFAULT_PROXY.ip(), 0);

impl Site {
    /// The config's choice, unless the owner has made another for this outage.
    pub(super) fn without_hub(&self) -> WithoutHub {
        match self.choice {
            Some(choice) if choice.direct => WithoutHub::Direct,
            Some(_) if self.config.without_hub == WithoutHub::Direct => WithoutHub::Wait,
            _ => self.config.without_hub,
        }
    }

    pub(super) fn state(&self) -> State {
        let is_told = self.choice.is_some_and(|choice| choice.has_begun);
        match self.without_hub() {
            _ if self.hubs.silent_since.is_none() => State::Connected,
            _ if !(self.hubs.given_up || is_told) || !self.intercepting => State::Connecting,
            WithoutHub::Block => State::Blocked,
            WithoutHub::Direct if self.links.best_for_direct().is_some() => State::Direct,
            WithoutHub::Direct | WithoutHub::Wait => State::Connecting,
        }
    }

    pub(super) fn engine_settings(&self) -> RouterSettings {
        let config = &self.config;
        let hub = &config.hubs[self.hubs.index];
        let forwards = config.forwards.iter();
        RouterSettings {
            hub: hub.target(self.hubs.trusted(hub)),
            links: self
                .links
                .current
                .iter()
                .filter(|link| link.is_ready())
                .map(|link| link.for_engine(self.calling, self.hubs.addresses_on(hub, link)))
                .collect(),
            rules: self
                .lent
                .iter()
                .map(|links| speedtest_rule(links))
                .chain(config.rules.iter().map(|rule| self.engine_rule(rule)))
                .collect(),
            forwards: forwards
                .map(|one| engine::Forward { protocol: one.protocol, hub_port: one.port, to: one.to })
                .collect(),
            proxy: config
                .proxy
                .or((!self.intercepting).then_some(DEFAULT_PROXY))
                .filter(|_| self.proxy_obstacle.is_none())
                .or(self.lent.as_ref().map(|_| ANY_PORT)),
            tun: self.tun.clone(),
            options: config.options,
        }
    }
}

/// Decides every setting, so that none of the config's rules bends the test.
fn speedtest_rule(links: &[String]) -> engine::Rule {
    engine::Rule {
        protocols: vec![Protocol::Tcp],
        ports: vec![speedtest::PORT..=speedtest::PORT],
        priority: Some(model::Priority::Normal),
        replicate: Some(false),
        links: Some(links.to_vec()),
        block: Some(false),
        ..engine::Rule::default()
    }
}
