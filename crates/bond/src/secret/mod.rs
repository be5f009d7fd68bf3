//! Where secrets come from, and how they leave memory.

mod snow;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use rand::TryRngCore;
use rand::rngs::OsRng;
use zeroize::Zeroize;

pub(crate) use self::snow::{cipher, curve};

/// More stack than a handshake uses, even in a build that is not optimised.
const HANDSHAKE_STACK: usize = 64 << 10;

type Fill = dyn Fn(&mut [u8]) + Send + Sync;

/// The source of ephemeral keys, the cookie secret and challenge tokens.
#[derive(Clone)]
pub struct Entropy(Arc<Fill>);

impl Entropy {
    /// Asks the operating system each time, so this process holds nothing from which past secrets follow.
    pub fn system() -> Entropy {
        Entropy::from_fn(|bytes| OsRng.try_fill_bytes(bytes).expect("the system gives random bytes"))
    }

    /// For simulations that must repeat. Whoever can reproduce `fill` can read all of the traffic.
    pub fn from_fn(fill: impl Fn(&mut [u8]) + Send + Sync + 'static) -> Entropy {
        Entropy(Arc::new(fill))
    }

    pub(crate) fn fill(&self, bytes: &mut [u8]) {
        (self.0)(bytes);
    }

    pub(crate) fn bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.fill(&mut bytes);
        bytes
    }
}

/// A box that is zeroed when dropped, for the types of `snow` and `ring` that hold keys and do not wipe them.
///
/// It is a vector of one item, because safe code may overwrite a vector's memory once the item is gone.
pub(crate) struct Wiped<T>(Vec<T>);

impl<T> Wiped<T> {
    pub fn new(value: T) -> Wiped<T> {
        Wiped(vec![value])
    }
}

impl<T> Deref for Wiped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0[0]
    }
}

impl<T> DerefMut for Wiped<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0[0]
    }
}

impl<T> Drop for Wiped<T> {
    fn drop(&mut self) {
        self.0.clear();
        self.0.spare_capacity_mut().zeroize();
    }
}

/// Runs `work`, and then zeroes the stack on which it left copies of keys.
pub(crate) fn wiping_stack<R>(work: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn in_own_frame<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    let result = in_own_frame(work);
    zeroize::zeroize_stack::<HANDSHAKE_STACK>();
    result
}
