//! Rounds `f32` to 16 bits as torch does: to the nearest, and from halfway to the even one.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::region::{Span, SpanMut};
use crate::zip::{LANES, Lanes, lanes, map};

/// Fills `to` with the `f32`s of `from` as `bfloat16`. Panics unless it is half as long.
pub fn to_bf16(to: SpanMut<'_>, from: Span<'_>) {
    #[inline(always)]
    fn round([numbers]: &[Lanes<f32>; 1]) -> Lanes<u16> {
        lanes(|lane| {
            let bits = numbers[lane].to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            (if numbers[lane].is_nan() { 0x7fc0 } else { rounded }) as u16
        })
    }
    map((to, None), [from], round);
}

/// Fills `to` with the `f32`s of `from` as `float16`. Panics unless it is half as long.
pub fn to_f16(to: SpanMut<'_>, from: Span<'_>) {
    #[inline(always)]
    fn round([numbers]: &[Lanes<f32>; 1]) -> Lanes<u16> {
        let mut bits = [0; LANES];
        bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(numbers);
        bits
    }
    map((to, None), [from], round);
}
