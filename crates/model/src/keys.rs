//! Long-term keys. Their text form is the config's business.

use std::fmt;

use curve25519_dalek::MontgomeryPoint;
use ring::hmac;
use zeroize::Zeroize;

/// An X25519 private key: any 32 random bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretKey(pub [u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey(pub [u8; 32]);

/// Given to every router in its invitation. A hub ignores handshakes that carry no MAC under it.
#[derive(Clone, PartialEq, Eq)]
pub struct GateKey(pub [u8; 32]);

impl SecretKey {
    pub fn public(&self) -> PublicKey {
        PublicKey(MontgomeryPoint::mul_base_clamped(self.0).0)
    }

    /// The gate key of the hub that holds this key.
    pub fn gate(&self) -> GateKey {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), b"hawser gate key");
        GateKey(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

impl Drop for SecretKey {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl Drop for GateKey {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretKey(hidden)")
    }
}

impl fmt::Debug for GateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GateKey(hidden)")
    }
}
