//! Where keys come from, and what is left of them. These have a process to themselves, since one searches its memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use hawser_bond::*;
use snow::params::{DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};

type Key = [u8; 32];

const ROUTER: SecretKey = SecretKey([1; 32]);
const HUB: SecretKey = SecretKey([2; 32]);
const REKEY_SECONDS: u64 = 200;

fn router_config(fast_aes: bool) -> RouterConfig {
    let options = Options { rekey: Duration::from_secs(REKEY_SECONDS), ..Options::default() };
    let (hub, gate) = (HUB.public(), HUB.gate());
    RouterConfig { key: ROUTER, hub, gate, options, limits: Limits::default(), fast_aes, seed: [0; 32] }
}

fn hub_config() -> HubConfig {
    HubConfig { key: HUB, limits: Limits::default(), fast_aes: true, features: 0, seed: [0; 32] }
}

fn path() -> Path {
    Path { remote: ([192, 0, 2, 1], 1).into(), local: None, socket: 0 }
}

#[test]
fn the_seed_does_not_decide_the_ephemeral_keys() {
    let initiate = || {
        let (mut router, mut packet) = (Router::new(Time::ZERO, router_config(true)), vec![0; MAX_PACKET]);
        router.add_link(Time::ZERO, LinkSettings::new("wan")).unwrap();
        let len = router.poll_transmit(Time::ZERO, &mut packet).unwrap().len;
        packet[..len].to_vec()
    };
    let initiation = initiate();
    assert_ne!(initiation[2..34], initiate()[2..34]);
    let respond = || {
        let (mut hub, mut packet) = (Hub::new(hub_config()), initiation.clone());
        hub.add_router(ROUTER.public());
        assert!(matches!(hub.handle_packet(Time::ZERO, path(), &mut packet), Ok(Received::Reply(_))));
        packet
    };
    assert_ne!(respond()[4..36], respond()[4..36]);
}

/// Computed a byte at a time, so that the test itself leaves no copy.
fn write_secret(number: u8, bytes: &mut [u8]) {
    for (at, byte) in bytes.iter_mut().enumerate() {
        *byte = ((u64::from(number) << 8 | at as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    }
}

/// Gives the keys numbered from `first` on.
fn numbered(first: u8) -> Entropy {
    let next = AtomicU8::new(first);
    Entropy::from_fn(move |bytes| write_secret(next.fetch_add((bytes.len() == 32).into(), Ordering::Relaxed), bytes))
}

/// The two ephemeral keys, the last chaining key and the two session keys of a handshake, by the Noise specification.
fn secrets_of(router_number: u8, hub_number: u8) -> [Key; 5] {
    let (mut ours, mut theirs, mut chain) = ([0; 32], [0; 32], [0; 32]);
    write_secret(router_number, &mut ours);
    write_secret(hub_number, &mut theirs);
    let mut hash = DefaultResolver.resolve_hash(&HashChoice::Blake2s).unwrap();
    hash.input(b"Noise_IK_25519_ChaChaPoly_BLAKE2s");
    hash.result(&mut chain);
    let mut derive = |chain: Key, input: &[u8]| {
        let (mut first, mut second) = ([0; 32], [0; 32]);
        hash.hkdf(&chain, input, 2, &mut first, &mut second, &mut []);
        (first, second)
    };
    for (private, other) in [(ours, HUB.0), (ROUTER.0, HUB.0), (ours, theirs), (ROUTER.0, theirs)] {
        let (mut curve, mut shared) = (DefaultResolver.resolve_dh(&DHChoice::Curve25519).unwrap(), [0; 32]);
        curve.set(&private);
        curve.dh(&SecretKey(other).public().0, &mut shared).unwrap();
        chain = derive(chain, &shared).0;
    }
    let (up, down) = derive(chain, &[]);
    [ours, theirs, chain, up, down]
}

/// This process's stacks and heaps, without the pages that are blank.
fn memory_image() -> Vec<u8> {
    let (memory, maps) = (File::open("/proc/self/mem").unwrap(), fs::read_to_string("/proc/self/maps").unwrap());
    let mut image = Vec::with_capacity(64 << 20);
    for line in maps.lines().filter(|line| line.contains(" rw-p ")) {
        let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut page = [0; 4096];
        for at in (bounds.next().unwrap()..bounds.next().unwrap()).step_by(page.len()) {
            // Another test's thread may have ended, and taken its stack with it.
            if memory.read_exact_at(&mut page, at).is_ok() && page != [0; 4096] {
                image.extend(page);
            }
        }
    }
    image
}

fn run(router: &mut Router, hub: &mut Hub, seconds: std::ops::Range<u64>) {
    let (id, mut packet) = (hub.add_router(ROUTER.public()), vec![0; MAX_PACKET]);
    for now in (seconds.start * 50..seconds.end * 50).map(|tick| Time::from_origin(Duration::from_millis(20 * tick))) {
        router.handle_timeout(now);
        while let Some(sent) = router.poll_transmit(now, &mut packet) {
            if let Ok(Received::Reply(len)) = hub.handle_packet(now, path(), &mut packet[..sent.len]) {
                router.handle_packet(now, sent.link, &mut packet[..len]).unwrap();
            }
        }
        let Some(session) = hub.session(id) else { continue };
        session.handle_timeout(now);
        while let Some(sent) = session.poll_transmit(now, &mut packet) {
            router.handle_packet(now, sent.link, &mut packet[..sent.len]).unwrap();
        }
    }
}

#[test]
fn a_memory_image_holds_only_the_session_keys_in_use() {
    for (fast_aes, first) in [(false, 10), (true, 20)] {
        let mut router = Router::with_entropy(Time::ZERO, router_config(fast_aes), numbered(first));
        // The hub's first draw is its cookie secret.
        let mut hub = Hub::with_entropy(hub_config(), numbered(first + 99));
        router.add_link(Time::ZERO, LinkSettings::new("wan")).unwrap();
        run(&mut router, &mut hub, 0..2 * REKEY_SECONDS - 10);
        assert_eq!(router.stats(Time::ZERO).handshakes, 2);
        let image = memory_image();
        // The allocator writes over the start of what is freed, so half of a key counts as a find.
        let found = |key: Key| image.windows(16).any(|bytes| bytes == &key[16..]);
        assert_eq!(secrets_of(first, first + 100).map(found), [false; 5], "replaced");
        assert_eq!(secrets_of(first + 1, first + 101).map(found), [false, false, false, true, true], "in use");
    }
}
