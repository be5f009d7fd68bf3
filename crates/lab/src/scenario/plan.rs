//! A scenario's keys as its file writes them, and how one part inherits them from another.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::events::{Event, Failures};
use super::link::LinkSpec;
use super::quantity::Time;
use super::workload::Workload;
use super::{PaperFigure, System};

const VERSION: i64 = 1;

/// The top of a file, one of its experiments, or the `quick` part of either. The inner inherits from the outer.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    version: Option<i64>,
    pub title: Option<String>,
    #[serde(default)]
    pub networks: BTreeMap<String, Vec<LinkSpec>>,
    #[serde(default)]
    pub experiment: Vec<Plan>,

    pub name: Option<String>,
    pub note: Option<String>,
    #[serde(default)]
    pub paper: Vec<PaperFigure>,
    pub quick: Option<Box<Plan>>,
    pub skip: Option<bool>,

    pub link: Option<Vec<LinkSpec>>,
    pub on: Option<Vec<String>>,
    pub systems: Option<Vec<System>>,
    pub workload: Option<Vec<Workload>>,
    pub event: Option<Vec<Event>>,
    pub failures: Option<Failures>,
    pub flight: Option<bool>,
    pub duration: Option<Time>,
    pub warmup: Option<Time>,
    pub repeats: Option<NonZeroU16>,
    pub seed: Option<u32>,
    pub router: Option<toml::Table>,
    pub hub: Option<toml::Table>,
    pub show: Option<Vec<String>>,
}

impl Plan {
    pub fn parse(text: &str) -> Result<Self> {
        // The version is read first, so that a newer file is not blamed for its newer keys.
        match text.parse::<toml::Table>()?.get("version") {
            Some(toml::Value::Integer(VERSION)) => {}
            Some(other) => bail!("this scenario has version {other}, and this Hawser reads version {VERSION}"),
            None => bail!("a scenario begins with `version = {VERSION}`"),
        }
        let plan: Self = toml::from_str(text)?;
        let quick = plan.experiment.iter().chain([&plan]).filter_map(|plan| plan.quick.as_deref());
        for inner in plan.experiment.iter().chain(quick) {
            let nested = inner.version.is_some() || inner.title.is_some() || !inner.networks.is_empty();
            ensure!(
                !nested && inner.experiment.is_empty(),
                "version, title, networks and experiment belong at the top"
            );
        }
        Ok(plan)
    }

    pub fn over(self, outer: &Self) -> Self {
        let outer = outer.clone();
        let has_links = self.link.is_some() || self.on.is_some();
        Self {
            link: if has_links { self.link } else { outer.link },
            on: if has_links { self.on } else { outer.on },
            skip: self.skip.or(outer.skip),
            systems: self.systems.or(outer.systems),
            workload: self.workload.or(outer.workload),
            event: self.event.or(outer.event),
            failures: self.failures.or(outer.failures),
            flight: self.flight.or(outer.flight),
            duration: self.duration.or(outer.duration),
            warmup: self.warmup.or(outer.warmup),
            repeats: self.repeats.or(outer.repeats),
            seed: self.seed.or(outer.seed),
            router: self.router.or(outer.router),
            hub: self.hub.or(outer.hub),
            show: self.show.or(outer.show),
            ..self
        }
    }
}
