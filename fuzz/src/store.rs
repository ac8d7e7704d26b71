//! What a store's clients and units say to each other.

use tensorway_proto::store::{Batch, Cutter, Extent, StoreReply, StoreRequest};

use crate::wire::framed;

/// A batch is refused, or a unit can look up the form and the size of each of its values.
fn batch(batch: &Batch) -> bool {
    let Ok(measure) = batch.measure() else { return false };
    let mut bytes = 0u128;
    for column in (0..batch.names.fields.len()).map(|field| &batch.columns[field]) {
        for key in 0..batch.names.keys.len() {
            let form = if column.form_of.is_empty() { 0 } else { column.form_of[key] };
            assert!((form as usize) < column.forms.len());
            bytes += u128::from(column.lens[key]);
        }
    }
    assert_eq!(u128::from(measure.bytes), bytes);
    assert!(measure.room() >= measure.bytes);
    true
}

/// Cutting succeeds for as long as the extents last, and yields just the bytes that were wanted.
fn cut(extents: &[Extent], lens: &[u64]) {
    let total = |extents: &[Extent]| extents.iter().map(|one| u128::from(one.len)).sum::<u128>();
    let (mut cutter, mut left) = (Cutter::new(extents), total(extents));
    for &len in lens {
        let mut parts = Vec::new();
        let whole = cutter.cut(len, |part| parts.push(part));
        assert_eq!((whole, total(&parts)), (left >= len.into(), left.min(len.into())));
        left -= total(&parts);
    }
}

pub fn store(bytes: &[u8]) -> bool {
    if let Ok((extents, lens)) = postcard::from_bytes::<(Vec<Extent>, Vec<u64>)>(bytes) {
        cut(&extents, &lens);
    }
    postcard::from_bytes(bytes).is_ok_and(|decoded| batch(&decoded))
        | framed::<StoreRequest>(bytes)
        | framed::<StoreReply>(bytes)
}
