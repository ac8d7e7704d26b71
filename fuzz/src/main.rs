//! Feeds libFuzzer's inputs to the check that `DECODER` names. `tools/fuzz` runs it.
//!
//! One program serves all decoders, so that a new one takes a line in the list and no new build.

#![no_main]

use std::sync::LazyLock;

use tensorway_fuzz::{Check, DECODERS, run};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let wanted = std::env::var("DECODER").unwrap_or_default();
    let found = DECODERS.iter().find(|(name, _)| *name == wanted);
    found.map(|&(_, check)| check).unwrap_or_else(|| {
        DECODERS.iter().for_each(|(name, _)| println!("{name}"));
        eprintln!("DECODER must be one of these");
        std::process::exit(2)
    })
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&CHECK), |bytes: &[u8]| {
    run(*CHECK, bytes);
});
