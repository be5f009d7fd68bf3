//! `snow`'s primitives, made to overwrite their keys when they are dropped.

use std::hint::black_box;

use snow::Error;
use snow::params::{CipherChoice, DHChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Random};

pub(crate) fn curve() -> Box<dyn Dh> {
    Box::new(WipedDh(DefaultResolver.resolve_dh(&DHChoice::Curve25519).expect("Curve25519 is compiled in")))
}

pub(crate) fn cipher(choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
    Some(Box::new(WipedCipher(DefaultResolver.resolve_cipher(choice)?)))
}

/// `snow` keeps each key in a box of its own, which only setting another key can overwrite.
struct WipedDh(Box<dyn Dh>);
struct WipedCipher(Box<dyn Cipher>);

impl Drop for WipedDh {
    fn drop(&mut self) {
        // Hiding the type keeps the compiler from removing a write to memory that is about to be freed.
        black_box(&mut self.0).set(&[0; 32]);
    }
}

impl Drop for WipedCipher {
    fn drop(&mut self) {
        black_box(&mut self.0).set(&[0; 32]);
    }
}

impl Dh for WipedDh {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn pub_len(&self) -> usize {
        self.0.pub_len()
    }

    fn priv_len(&self) -> usize {
        self.0.priv_len()
    }

    fn set(&mut self, key: &[u8]) {
        self.0.set(key);
    }

    fn generate(&mut self, rng: &mut dyn Random) -> Result<(), Error> {
        self.0.generate(rng)
    }

    fn pubkey(&self) -> &[u8] {
        self.0.pubkey()
    }

    fn privkey(&self) -> &[u8] {
        self.0.privkey()
    }

    fn dh(&self, public: &[u8], out: &mut [u8]) -> Result<(), Error> {
        self.0.dh(public, out)
    }
}

impl Cipher for WipedCipher {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.0.set(key);
    }

    fn encrypt(&self, nonce: u64, associated: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        self.0.encrypt(nonce, associated, plain, out)
    }

    fn decrypt(&self, nonce: u64, associated: &[u8], sealed: &[u8], out: &mut [u8]) -> Result<usize, Error> {
        self.0.decrypt(nonce, associated, sealed, out)
    }
}
