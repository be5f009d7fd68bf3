//! The bytes that the lab sends: noise that a receiver can check, and that no modem can compress.

use std::sync::LazyLock;

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub const CHUNK: usize = 65_536;
/// A prime, so that no loss or swap of whole buffers leaves the bytes as they were.
const PERIOD: usize = 262_147;

/// One period of noise, and its first chunk again.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut noise);
    noise.extend_from_within(..CHUNK);
    noise
});

/// A flow's bytes from `offset` on: `length` of them, or one chunk if that is less.
pub fn payload(flow: u32, offset: u64, length: u64) -> &'static [u8] {
    let start = (u64::from(flow) * 7919 + offset) % PERIOD as u64;
    &NOISE[start as usize..][..length.min(CHUNK as u64) as usize]
}
