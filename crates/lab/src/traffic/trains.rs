//! `hawser lab record`'s packet trains as a workload, to set what they find beside a known link.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;

use super::{Client, Environment, Job};
use crate::network::ORIGIN;
use crate::record::{self, Key, Probe, Responder};
use crate::scenario::workload::{Direction, Trains};

pub fn prepare(
    trains: &Trains,
    client: Client,
    environment: &Environment,
    duration: std::time::Duration,
) -> Result<Job> {
    ensure!(trains.rate.0 >= 1000.0, "rate must be at least 1 kbit/s");
    let target = SocketAddr::from((ORIGIN, 9000 + client.index));
    let far = environment.network.origin.run(|| record::bind(target))??;
    let near = environment.running.client.run(|| record::bind((Ipv4Addr::UNSPECIFIED, 0).into()))??;
    let probe = Probe { upward: trains.direction == Direction::Up, rate: trains.rate.0, duration };
    let meter = client.meter.clone();
    Ok(client.reporting(async move {
        // Both threads end when this job does.
        let alive = Arc::new(());
        let while_alive = |alive: Weak<()>| move || alive.strong_count() > 0;
        let (key, go_on) = (Key::new(b"lab"), while_alive(Arc::downgrade(&alive)));
        let (responder, responder_goes_on) = (Responder::new(key.clone(), probe.rate), go_on.clone());
        spawn_blocking(move || responder.serve(&far, responder_goes_on));
        let (_, rates) = spawn_blocking(move || record::measure(&near, target, &key, probe, go_on))
            .await?
            .map_err(io::Error::other)?;
        meter.readings().rates = rates.iter().map(|rate| rate / 1e6).collect();
        Ok(())
    }))
}
