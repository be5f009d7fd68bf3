//! Asks whether a hub answers, without starting a data path.

use std::io;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use model::engine::HubTarget;
use model::{Limits, LinkSettings, Options, SecretKey, Tier, Time};
use proxy::socket::receive_by;

/// Shakes hands over a connected, blocking socket as far as the hub's reply. The keys that result are never used, so
/// the hub leaves this router's session alone.
pub fn hub_answers(
    socket: &UdpSocket,
    key: &SecretKey,
    hub: &HubTarget,
    link: LinkSettings,
    timeout: Duration,
) -> io::Result<bool> {
    let started = Instant::now();
    let clock = || Time::from_origin(started.elapsed());
    let config = bond::RouterConfig {
        key: key.clone(),
        hub: hub.key,
        gate: hub.gate.clone(),
        options: Options::default(),
        limits: Limits::default(),
        fast_aes: false,
        seed: rand::random(),
    };
    let mut router = bond::Router::new(clock(), config);
    let settings = LinkSettings { tier: Tier::Always, idle_budget: None, ..link };
    let link = router.add_link(clock(), settings).map_err(io::Error::other)?;
    let mut buffer = vec![0; bond::MAX_PACKET];
    while started.elapsed() < timeout {
        router.handle_timeout(clock());
        while let Some(transmit) = router.poll_transmit(clock(), &mut buffer) {
            buffer[..transmit.len].chunks(transmit.segment).try_for_each(|packet| socket.send(packet).map(drop))?;
        }
        let wake = router.poll_timeout().map_or(Duration::MAX, Time::since_origin).min(timeout);
        if let Some(length) = receive_by(socket, &mut buffer, started + wake)?
            && router.handle_packet(clock(), link, &mut buffer[..length]).is_ok()
            && router.stats(clock()).cipher.is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}
