//! The bytes of each format version, as they were recorded, still mean what they did.
//!
//! A line has a kind of message, its bytes in hex, and its meaning. After adding a message, run
//! `cargo test -p tensorway-proto --test recorded -- --ignored` to append lines for it. The bytes
//! of a line never change: that takes a new version.

use std::collections::HashSet;
use std::fmt::{Debug, Write};
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tensorway_proto::collective::{call, notice};
use tensorway_proto::identity::Secret;
use tensorway_proto::{FORMAT_VERSION, handshake, message, rdma, store};

/// Reads the message at the start of some bytes, and gives its encoding and its meaning.
type Reader = fn(&[u8]) -> Option<(Vec<u8>, String)>;

const KINDS: &[(&str, Reader)] = &[
    ("handshake", read_handshake),
    ("request", read::<message::Request>),
    ("reply", read::<message::Reply>),
    ("rdma-ask", read::<rdma::RdmaRequest>),
    ("rdma-answer", read::<rdma::RdmaReply>),
    ("store-ask", read::<store::StoreRequest>),
    ("store-answer", read::<store::StoreReply>),
    ("group-purpose", read::<notice::Purpose>),
    ("group-answer", read::<notice::ChannelReply>),
    ("group-notice", read::<notice::Notice>),
    ("call", read::<call::Call>),
    ("envelope", read::<call::Envelope>),
];

fn read<M: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<(Vec<u8>, String)> {
    let (found, mut frame) = (postcard::take_from_bytes::<M>(bytes).ok()?.0, Vec::new());
    message::encode(&found, &mut frame);
    Some((frame.split_off(message::HEADER_LEN), format!("{found:?}")))
}

/// All three steps, whatever the bytes.
fn read_handshake(_: &[u8]) -> Option<(Vec<u8>, String)> {
    let secret = Secret([7; 32]);
    let hello = handshake::hello(&secret, [1; 16]);
    let challenge = handshake::challenge(&secret, &hello, [2; 16])?.0;
    let proof = handshake::answer(&secret, &hello, &challenge).ok()?;
    Some(([&hello[..], &challenge, &proof].concat(), "Secret of 7s, nonces of 1s and 2s".into()))
}

fn file() -> PathBuf {
    format!("{}/tests/recorded/format-{FORMAT_VERSION}.txt", env!("CARGO_MANIFEST_DIR")).into()
}

fn line(kind: &str, (bytes, meaning): &(Vec<u8>, String)) -> String {
    let hex = bytes.iter().fold(String::new(), |hex, byte| hex + &format!("{byte:02x}"));
    format!("{kind} {hex} {meaning}")
}

/// The names of the variants and structures in a line, each with its kind.
fn names(line: &str) -> impl Iterator<Item = (String, String)> {
    let kind = line.split(' ').next().unwrap_or_default();
    let unquoted = line.split('"').step_by(2);
    let words = unquoted.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric()));
    let names = words.filter(|word| word.starts_with(|c: char| c.is_ascii_uppercase()));
    names.map(move |name| (kind.into(), name.into()))
}

/// Lines for what seeded noise can be read as, and `recorded` has no example of.
fn missing(recorded: &str) -> String {
    let (mut seen, mut lines): (HashSet<_>, _) =
        (recorded.lines().flat_map(names).collect(), String::new());
    // Tags and lengths are small numbers.
    let byte = prop_oneof![3 => Just(0), 6 => Just(1), 2 => 2..5u8, 1 => 0..24u8];
    let (noise, mut runner) = (prop::collection::vec(byte, 400), TestRunner::deterministic());
    for first in (0..24).cycle().take(12_000) {
        let bytes = [vec![first], noise.new_tree(&mut runner).unwrap().current()].concat();
        for (kind, read) in KINDS {
            let Some(line) = read(&bytes).map(|found| line(kind, &found)) else { continue };
            if names(&line).filter(|name| seen.insert(name.clone())).count() > 0 {
                writeln!(lines, "{line}").unwrap();
            }
        }
    }
    lines
}

#[test]
fn recorded_bytes_are_read_and_written_as_they_were() {
    let recorded = std::fs::read_to_string(file()).unwrap();
    for (kind, read) in KINDS {
        let lines: Vec<_> =
            recorded.lines().filter(|line| line.split(' ').next() == Some(kind)).collect();
        assert!(!lines.is_empty(), "nothing is recorded of {kind}");
        for expected in lines {
            let hex = expected.split(' ').nth(1).unwrap();
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
            assert_eq!(read(&bytes).map(|found| line(kind, &found)).as_deref(), Some(expected));
        }
    }
}

#[test]
#[ignore = "appends to the recording"]
fn record_new_messages() {
    let recorded = std::fs::read_to_string(file()).unwrap_or_default();
    std::fs::write(file(), recorded.clone() + &missing(&recorded)).unwrap();
}
