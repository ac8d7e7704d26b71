//! Notices that the owner of a lent value has written it.

use std::hash::{DefaultHasher, Hasher};

use tensorway_sys::copy::StoreHint;

use crate::Region;
use crate::memory::ScatterList;

/// One cache line.
const SAMPLE_LEN: usize = 64;
/// A buffer has a sample at each end, and about one more for each of these.
const SAMPLE_STEP: usize = 64 << 10;
const MAX_SAMPLES: usize = 64;

/// A hash of samples of a value's host buffers, and of its owner's write counters.
///
/// Hashing every byte would cost as much as the copy that lending saves. The samples catch a write
/// to most of a buffer by any route, such as an optimizer's step. The counters catch a write of any
/// size that the owner's framework has counted.
pub(crate) struct Fingerprint {
    /// As their owner has them, since a cast would hide a small change.
    bytes: ScatterList<Region>,
    counters: Vec<Region>,
    hash: u64,
}

impl Fingerprint {
    pub fn new(bytes: &ScatterList<Region>, counters: Vec<Region>) -> Self {
        let bytes = bytes.before_casts();
        Self { hash: hash(&bytes, &counters), bytes, counters }
    }

    pub fn matches(&self) -> bool {
        hash(&self.bytes, &self.counters) == self.hash
    }
}

fn hash(bytes: &ScatterList<Region>, counters: &[Region]) -> u64 {
    let (mut hasher, mut line) = (DefaultHasher::new(), [0; SAMPLE_LEN]);
    for (_, part, start) in bytes.parts(0..bytes.len()).filter(|(view, ..)| !view.is_on_device()) {
        let sample = &mut line[..part.len().min(SAMPLE_LEN)];
        let gaps = (1 + part.len() / SAMPLE_STEP).min(MAX_SAMPLES - 1);
        let last = part.len() - sample.len();
        for offset in (0..gaps).map(|index| last / gaps * index).chain([last]) {
            bytes.read(start + offset, (&mut *sample).into(), StoreHint::Cached);
            hasher.write(sample);
        }
    }
    counters.iter().for_each(|counter| hasher.write(&counter.to_vec()));
    hasher.finish()
}
