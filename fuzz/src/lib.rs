//! What must hold of each decoder, whatever bytes it is given.
//!
//! `tools/fuzz` runs these checks under libFuzzer, and `cargo test` on seeded noise.

mod memory;
mod parts;
mod store;
mod text;
mod wire;

/// Panics if a decoder has done wrong, and otherwise says whether it accepted anything.
pub type Check = fn(&[u8]) -> bool;

/// Every check, by the name that `tools/fuzz` takes.
pub const DECODERS: &[(&str, Check)] = &[
    ("handshake", wire::handshake),
    ("messages", wire::messages),
    ("rdma", wire::rdma),
    ("ipc", wire::ipc),
    ("collectives", wire::collectives),
    ("tokens", text::tokens),
    ("settings", text::settings),
    ("layouts", memory::layouts),
    ("ring", memory::ring),
    ("selections", parts::selections),
    ("merged", parts::merged),
    ("shards", parts::shards),
    ("relay", parts::relay),
    ("store", store::store),
];

/// A check may hold this much for each byte of its input. The emptiest message takes 24 times its
/// bytes in memory, a growing list is briefly there three times, and a check makes two.
const GROWTH: u64 = 160;
/// And this much in all, since serde reserves up to 1 MiB for each of the lists that are open.
const ALLOWANCE: u64 = 4 << 20;

/// Runs a check, which also fails if it takes memory out of proportion to `bytes`.
pub fn run(check: Check, bytes: &[u8]) -> bool {
    let mut accepted = false;
    let peak = allocation_counter::measure(|| accepted = check(bytes)).bytes_max;
    let limit = ALLOWANCE + GROWTH * bytes.len() as u64;
    assert!(peak <= limit, "{} bytes of input took {peak} of memory", bytes.len());
    accepted
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    const CASES: u32 = 3000;

    #[test]
    fn every_decoder_holds_up_under_noise() {
        // Tags and lengths are small numbers, so even noise would hardly get past the first.
        let byte = prop_oneof![12 => 0..2u8, 4 => 0..16u8, 1 => Just(0xFF), 2 => any::<u8>()];
        let noise = prop::collection::vec(byte, 0..300);
        for &(name, check) in DECODERS {
            let config = ProptestConfig {
                cases: CASES,
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                ..Default::default()
            };
            let accepted = Cell::new(0);
            let outcome = TestRunner::new(config).run(&noise, |bytes| {
                accepted.set(accepted.get() + u32::from(run(check, &bytes)));
                Ok(())
            });
            outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
            assert!(accepted.get() > CASES / 50, "{name} accepted only {}", accepted.get());
        }
    }

    #[test]
    #[should_panic(expected = "of memory")]
    fn a_decoder_that_believes_a_length_is_caught() {
        run(|bytes| !std::hint::black_box(vec![0u8; usize::from(bytes[0]) << 20]).is_empty(), &[9]);
    }
}
