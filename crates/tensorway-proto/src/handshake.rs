//! Both sides prove that they know the listener's secret, without sending it.
//!
//! | From | Bytes |
//! |---|---|
//! | dialler | magic (4), version (2), nonce (16) |
//! | listener | magic (4), version (2), nonce (16), proof (32) |
//! | dialler | proof (32) |
//!
//! Every step has a fixed size, so a stranger can make a listener hold no more than that. The
//! first six bytes are the same in every version, so that a mismatch can be named.

use crate::identity::Secret;
use crate::{DecodeError, FORMAT_VERSION};

const MAGIC: [u8; 4] = *b"TWAY";

/// Fresh random bytes, which keep a recorded proof from being used again.
pub type Nonce = [u8; 16];
/// The dialler's opening.
pub type Hello = [u8; 22];
/// The listener's answer.
pub type Challenge = [u8; 54];
/// The dialler's proof.
pub type Proof = [u8; 32];

fn proof(secret: &Secret, role: &str, dialler: &[u8], listener: &[u8]) -> blake3::Hash {
    blake3::Hasher::new_keyed(&secret.0)
        .update(role.as_bytes())
        .update(dialler)
        .update(listener)
        .finalize()
}

/// The opening for `nonce`.
pub fn hello(nonce: Nonce) -> Hello {
    let mut hello = [0; 22];
    hello[..4].copy_from_slice(&MAGIC);
    hello[4..6].copy_from_slice(&FORMAT_VERSION.to_le_bytes());
    hello[6..].copy_from_slice(&nonce);
    hello
}

/// Checks the magic and version at the start of either side's first bytes.
pub fn check_version(start: &[u8]) -> Result<(), DecodeError> {
    match *start {
        [a, b, c, d, low, high, ..] if [a, b, c, d] == MAGIC => {
            match u16::from_le_bytes([low, high]) {
                FORMAT_VERSION => Ok(()),
                other => Err(DecodeError::Version(other)),
            }
        }
        _ => Err(DecodeError::Malformed("another program answers there")),
    }
}

/// What a listener expects of the dialler next.
pub struct Expected(blake3::Hash);

impl Expected {
    /// Compares in constant time.
    pub fn accepts(&self, proof: &Proof) -> bool {
        self.0 == *proof
    }
}

/// The listener's step.
pub fn challenge(secret: &Secret, theirs: &Hello, nonce: Nonce) -> (Challenge, Expected) {
    let ours = hello(nonce);
    let mut challenge = [0; 54];
    challenge[..22].copy_from_slice(&ours);
    challenge[22..].copy_from_slice(proof(secret, "listener", theirs, &ours).as_bytes());
    (challenge, Expected(proof(secret, "dialler", theirs, &ours)))
}

/// The dialler's step: checks the listener, and only then proves itself.
pub fn answer(secret: &Secret, ours: &Hello, challenge: &Challenge) -> Result<Proof, DecodeError> {
    check_version(challenge)?;
    let (theirs, shown) = challenge.split_at(22);
    if proof(secret, "listener", ours, theirs) != *shown {
        return Err(DecodeError::Malformed("another process answers there"));
    }
    Ok(proof(secret, "dialler", ours, theirs).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: Secret = Secret([7; 32]);

    #[test]
    fn peers_with_the_secret_accept_each_other() {
        let (challenge, expected) = challenge(&SECRET, &hello([1; 16]), [2; 16]);
        assert!(expected.accepts(&answer(&SECRET, &hello([1; 16]), &challenge).unwrap()));
    }

    #[test]
    fn a_listener_without_the_secret_gets_no_proof() {
        let (challenge, _) = challenge(&Secret([8; 32]), &hello([1; 16]), [2; 16]);
        assert!(answer(&SECRET, &hello([1; 16]), &challenge).is_err());
    }

    #[test]
    fn replayed_and_reflected_proofs_are_refused() {
        let (first, _) = challenge(&SECRET, &hello([1; 16]), [2; 16]);
        let recorded = answer(&SECRET, &hello([1; 16]), &first).unwrap();
        let (second, expected) = challenge(&SECRET, &hello([1; 16]), [3; 16]);
        assert!(!expected.accepts(&recorded));
        assert!(!expected.accepts(second.last_chunk().unwrap()));
        assert!(answer(&SECRET, &hello([4; 16]), &first).is_err());
    }
}
