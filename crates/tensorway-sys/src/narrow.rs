//! Rounds `f32` to 16 bits as torch does: to the nearest, and from halfway to the even one.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::region::{Span, SpanMut};

const LANES: usize = 64;

/// Fills `to` with the `f32`s of `from` as `bfloat16`. Panics unless it is half as long.
pub fn to_bf16(to: SpanMut<'_>, from: Span<'_>) {
    narrow(
        to,
        from,
        #[inline(always)]
        |numbers| {
            numbers.map(|number| {
                let bits = number.to_bits();
                let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
                (if number.is_nan() { 0x7fc0 } else { rounded }) as u16
            })
        },
    );
}

/// Fills `to` with the `f32`s of `from` as `float16`. Panics unless it is half as long.
pub fn to_f16(to: SpanMut<'_>, from: Span<'_>) {
    narrow(
        to,
        from,
        #[inline(always)]
        |numbers| {
            let mut bits = [0; LANES];
            bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(numbers);
            bits
        },
    );
}

fn narrow(to: SpanMut<'_>, from: Span<'_>, round: impl Fn(&[f32; LANES]) -> [u16; LANES]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn avx2(to: SpanMut<'_>, from: Span<'_>, round: impl Fn(&[f32; LANES]) -> [u16; LANES]) {
            portable(to, from, round);
        }
        // SAFETY: the CPU has just been checked.
        return unsafe { avx2(to, from, round) };
    }
    portable(to, from, round);
}

#[inline(always)]
fn portable(to: SpanMut<'_>, from: Span<'_>, round: impl Fn(&[f32; LANES]) -> [u16; LANES]) {
    assert!(from.len() == 2 * to.len() && to.len().is_multiple_of(2), "a cast halves the bytes");
    let (blocks, rest) = (to.len() / (2 * LANES), to.len() % (2 * LANES));
    let (to, from) = (to.as_mut_ptr().cast::<[u16; LANES]>(), from.as_ptr().cast::<[f32; LANES]>());
    // SAFETY: both spans hold `blocks` blocks and then `rest / 2` elements, fewer than a block, and
    // every access allows any alignment and any bits.
    unsafe {
        for block in 0..blocks {
            to.add(block).write_unaligned(round(&from.add(block).read_unaligned()));
        }
        let mut last = [0.0; LANES];
        std::ptr::copy(from.add(blocks).cast::<u8>(), last.as_mut_ptr().cast(), 2 * rest);
        std::ptr::copy(round(&last).as_ptr().cast::<u8>(), to.add(blocks).cast(), rest);
    }
}
