//! Sets `snow` up to draw its ephemeral key from an [`Entropy`], and to leave no key behind.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver};
use snow::types::{Cipher, Dh, Hash, Random};
use snow::{Builder, Error, HandshakeState};

use crate::secret::{Wiped, cipher, curve};
use crate::{Entropy, PublicKey, SecretKey};

pub(super) type Noise = Wiped<HandshakeState>;

/// The router's side when `hub` is given, and otherwise the hub's.
pub(super) fn noise(key: &SecretKey, hub: Option<&PublicKey>, entropy: &Entropy) -> Result<Noise, Error> {
    let resolver = Box::new(Resolver(entropy.clone()));
    let builder = Builder::with_resolver("Noise_IK_25519_ChaChaPoly_BLAKE2s".parse()?, resolver)
        .prologue(b"hawser")?
        .local_private_key(&key.0)?;
    let state = match hub {
        Some(hub) => builder.remote_public_key(&hub.0)?.build_initiator(),
        None => builder.build_responder(),
    };
    state.map(Wiped::new)
}

#[derive(Clone)]
struct Resolver(Entropy);

impl Random for Resolver {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        self.0.fill(bytes);
        Ok(())
    }
}

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(self.clone()))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(curve())
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        cipher(choice)
    }
}
