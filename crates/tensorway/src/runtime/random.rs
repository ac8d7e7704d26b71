//! Ids, nonces and secrets from the kernel's generator.

use rustix::rand::{GetRandomFlags, getrandom};

/// At most 256 bytes, which the kernel always gives whole.
pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel gave no random bytes");
    bytes
}
