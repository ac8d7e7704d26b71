//! What says where bytes lie: strided layouts, and the header of a ring.

use tensorway_proto::layout::{Dim, Layout};
use tensorway_sys::copy::{StoreHint, copy};
use tensorway_sys::region::{RegionMut, Span};
use tensorway_sys::ring::{End, HEADER, Ring};

/// Where the `at`th byte of an array is, counted from its first element, worked out the slow way.
fn offset(item: usize, dims: &[Dim], at: usize) -> i128 {
    let (mut offset, mut index) = ((at % item) as i128, at / item);
    for &(count, step) in dims.iter().rev() {
        offset += (index % count) as i128 * step as i128;
        index /= count;
    }
    offset
}

/// A layout is refused, or a walk from anywhere in it finds the right bytes, within its extent.
pub fn layouts(bytes: &[u8]) -> bool {
    let Ok((item, start, dims)) = postcard::from_bytes::<(usize, usize, Vec<Dim>)>(bytes) else {
        return false;
    };
    let Some(layout) = Layout::strided(item, &dims) else { return false };
    let len = dims.iter().fold(item as u128, |len, &(count, _)| len.saturating_mul(count as u128));
    assert_eq!(layout.len() as u128, len);
    assert!(layout.may_overlap_itself() || layout.extent() >= layout.len());
    let Some(mut at) = start.checked_rem(layout.len()) else { return false };
    for runs in layout.walk(at..layout.len()).take(16) {
        for (index, within) in [(0, 0), (runs.count - 1, runs.run - 1)] {
            let found = runs.first as i128 + index as i128 * runs.step as i128 + within as i128;
            assert!((0..layout.extent() as i128).contains(&found));
            let expected = offset(item, &dims, at + index * runs.run + within);
            assert_eq!(found - layout.origin() as i128, expected);
        }
        at += runs.count * runs.run;
    }
    true
}

/// Whatever a peer writes into the header, and whenever, both ends see only the ring's slots.
pub fn ring(bytes: &[u8]) -> bool {
    const WORD_SPACING: usize = 128;
    thread_local!(static MEMORY: RegionMut = tensorway_sys::mapping::private(1 << 16).unwrap());
    let [slots, len, steps @ ..] = bytes else { return false };
    let (slots, len) = (usize::from(*slots), HEADER + 64 * usize::from(*len));
    let memory = MEMORY.with(|memory| memory.slice(0, len + 1024));
    let write = |at, bytes: &[u8]| {
        copy(memory.span_mut().slice(at, bytes.len()), bytes.into(), StoreHint::Cached);
    };
    write(0, &[0; HEADER]);
    let attach = |end| Ring::attach(memory.clone(), slots, end);
    let (Ok(mut sender), Ok(mut receiver)) = (attach(End::Sender), attach(End::Receiver)) else {
        return false;
    };
    let is_slot = |span: Span<'_>| {
        let start = span.as_ptr().addr() - memory.span().as_ptr().addr();
        assert!(start >= HEADER && start + span.len() <= memory.len());
    };
    for &[action, word, a, b, c, d] in steps.as_chunks().0 {
        write(usize::from(word) * WORD_SPACING % HEADER, &[a, b, c, d]);
        match action % 5 {
            0 if sender.vacant().map(|slot| is_slot(*slot)).is_some() => sender.publish(a.into()),
            1 if receiver.filled().map(|slot| is_slot(*slot)).is_some() => receiver.consume(),
            2 => sender.returned(1 + usize::from(a) % slots).into_iter().for_each(is_slot),
            3 => {
                (sender, receiver) = (attach(End::Sender).unwrap(), attach(End::Receiver).unwrap())
            }
            _ => {
                _ = [&mut sender, &mut receiver]
                    .map(|end| end.prepare_to_sleep() & end.take_sleeper())
            }
        }
    }
    true
}
