//! Workloads of plain TCP flows: bulk transfers, requests, and flows held open.

use std::net::SocketAddrV4;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::exchange::{ENDLESS, HEADER, Request};
use super::{Client, RETRY};
use crate::scenario::workload::{Direction, Fetch, Hold};

/// Thousands of flows start this far apart, so that they do not overflow a listener's queue.
const STAGGER: Duration = Duration::from_micros(200);

async fn in_parallel<F: Future<Output = ()> + Send + 'static>(count: u32, spacing: Duration, flow: impl Fn(u32) -> F) {
    let delayed = |turn| {
        let flow = flow(turn);
        async move {
            sleep(spacing * turn).await;
            flow.await;
        }
    };
    JoinSet::from_iter((0..count).map(delayed)).join_all().await;
}

pub async fn bulk(client: Client, direction: Direction, flows: u32) {
    in_parallel(flows * client.dialer.path_count(), STAGGER, |turn| endless(client.clone(), direction, turn)).await;
}

async fn endless(client: Client, direction: Direction, turn: u32) {
    let request = match direction {
        Direction::Down => Request { download: ENDLESS, flow: turn, ..Request::default() },
        Direction::Up => Request { upload: ENDLESS, flow: turn, meter: Some(client.index), ..Request::default() },
    };
    loop {
        let transfer = async {
            let mut stream = client.connect(turn).await?;
            request.exchange(&mut stream, |bytes| client.meter.arrived(bytes.len())).await
        };
        if let Err(error) = transfer.await {
            client.meter.fail(&error);
        }
        sleep(RETRY).await;
    }
}

pub async fn fetch(client: Client, fetch: Fetch) {
    let connections = fetch.connections.map_or(1, |count| count.get().into());
    in_parallel(connections, STAGGER, |turn| requests(client.clone(), fetch.clone(), turn)).await;
}

pub async fn hold(client: Client, hold: Hold, target: SocketAddrV4) {
    let client = Client { target, ..client };
    let flows = u32::from(hold.flows.get()) * client.dialer.path_count();
    let size = crate::scenario::quantity::Size(1000);
    let fetch = Fetch { size, request: None, connections: None, keep_alive: true, pause: hold.every, count: None };
    in_parallel(flows, hold.every.0 / flows, |turn| requests(client.clone(), fetch.clone(), turn)).await;
}

async fn requests(client: Client, fetch: Fetch, turn: u32) {
    let upload = fetch.request.map_or(100, |size| size.0).saturating_sub(HEADER as u64);
    let mut kept: Option<TcpStream> = None;
    for number in 0..fetch.count.map_or(u32::MAX, u32::from) {
        if number > 0 && !fetch.pause.0.is_zero() {
            sleep(fetch.pause.0).await;
        }
        let request = Request { upload, download: fetch.size.0.max(1), flow: number ^ (turn << 16), meter: None };
        let mut transfer = client.meter.begin();
        let outcome = async {
            let mut stream = match kept.take() {
                Some(stream) => stream,
                None => client.connect(turn.wrapping_add(number)).await?,
            };
            request.exchange(&mut stream, |bytes| transfer.arrived(bytes)).await?;
            kept = fetch.keep_alive.then_some(stream);
            Ok(())
        };
        let outcome = outcome.await;
        transfer.end(&outcome);
        if outcome.is_err() {
            sleep(RETRY).await;
        }
    }
}
