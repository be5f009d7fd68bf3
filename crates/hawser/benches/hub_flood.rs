//! How much of its throughput a connected router keeps while its hub is flooded. It needs root, and makes a network
//! of its own: `cargo bench --bench hub_flood`. `HAWSER` names another build to measure.

mod support;

use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use support::Download;
use testkit::{HUB_PORT, HUB_V4, LinkPlan, PATIENCE, Site};

const LINK_MBIT: u32 = 100;
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(4);

fn main() {
    if !support::is_wanted() {
        return;
    }
    let Some(site) = Site::new(&[LinkPlan::shaped(LINK_MBIT); 2]) else { return };
    let (mut hub, mut router) = site.configure(support::program(), &[], "");

    // Until the hub starts, its port belongs to an eavesdropper.
    let eavesdropper = site.hub.run(|| UdpSocket::bind((HUB_V4, HUB_PORT))).unwrap().unwrap();
    eavesdropper.set_read_timeout(Some(PATIENCE)).unwrap();
    router.up();
    let mut handshake = vec![0; 2000];
    let length = eavesdropper.recv(&mut handshake).unwrap();
    handshake.truncate(length);
    drop(eavesdropper);
    hub.up();
    site.wait_for_bond();

    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut junk = vec![0; 1400];
    let mut forged = handshake.clone();
    let attacker = site.origin.run(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))).unwrap().unwrap();
    attacker.connect((HUB_V4, HUB_PORT)).unwrap();
    let send = |packet: &[u8]| drop(attacker.send(packet));

    let (calm, _) = measure(&site, || thread::sleep(Duration::from_millis(100)));
    println!("Two links of {LINK_MBIT} Mbit/s; with no flood, a download gets {calm:.1} Mbit/s.\n");
    println!("| Flood | Each second | Throughput kept |\n|---|---|---|");
    let report = |name, (mbit, rate): (f64, f64)| println!("| {name} | {rate:.0} | {:.2} |", mbit / calm);
    let flood_of_junk = || {
        rng.fill_bytes(&mut junk[..16]);
        send(&junk);
    };
    report("Junk, 1,400 bytes", measure(&site, flood_of_junk));
    let flood_of_forgeries = || {
        rng.fill_bytes(&mut forged[2..18]);
        send(&forged);
    };
    report("Forged handshakes", measure(&site, flood_of_forgeries));
    report("A replayed handshake", measure(&site, || send(&handshake)));
    let connect = || {
        let stream = TcpStream::connect_timeout(&(HUB_V4, HUB_PORT).into(), Duration::from_millis(100));
        let _ = stream.and_then(|stream| socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO)));
    };
    report("TCP connections", measure(&site, connect));
}

/// Downloads while one thread at the origin repeats `attack`. Returns Mbit/s, and attacks a second.
fn measure(site: &Site, mut attack: impl FnMut() + Send) -> (f64, f64) {
    let mut download = Download::start(site);
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let attacker = scope.spawn(|| {
            site.origin.enter().unwrap();
            let start = Instant::now();
            let count = std::iter::repeat_with(&mut attack).take_while(|()| !over.load(Ordering::Relaxed)).count();
            count as f64 / start.elapsed().as_secs_f64()
        });
        download.read_for(WARM_UP);
        let mbit = download.read_for(MEASURED);
        over.store(true, Ordering::Relaxed);
        (mbit, attacker.join().unwrap())
    })
}
