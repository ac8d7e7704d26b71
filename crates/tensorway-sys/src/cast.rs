//! Converts among `f32`, `bfloat16` and `float16`. It rounds as torch does: to the nearest, and
//! from halfway to the even one.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::region::{Span, SpanMut};
use crate::zip::{LANES, Lanes, Plain, lanes, map};

/// A floating-point type, which is converted by way of `f32`.
pub trait Float {
    #[doc(hidden)]
    type Bits: Plain;
    #[doc(hidden)]
    fn widen(bits: &Lanes<Self::Bits>) -> Lanes<f32>;
    #[doc(hidden)]
    fn narrow(numbers: &Lanes<f32>) -> Lanes<Self::Bits>;
}

/// `float32`.
pub enum F32 {}
/// `bfloat16`.
pub enum BF16 {}
/// `float16`.
pub enum F16 {}

impl Float for F32 {
    type Bits = f32;

    #[inline(always)]
    fn widen(bits: &Lanes<f32>) -> Lanes<f32> {
        *bits
    }

    #[inline(always)]
    fn narrow(numbers: &Lanes<f32>) -> Lanes<f32> {
        *numbers
    }
}

impl Float for BF16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: &Lanes<u16>) -> Lanes<f32> {
        lanes(|lane| f32::from_bits(u32::from(bits[lane]) << 16))
    }

    #[inline(always)]
    fn narrow(numbers: &Lanes<f32>) -> Lanes<u16> {
        lanes(|lane| {
            let bits = numbers[lane].to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
            (if numbers[lane].is_nan() { 0x7fc0 } else { rounded }) as u16
        })
    }
}

impl Float for F16 {
    type Bits = u16;

    #[inline(always)]
    fn widen(bits: &Lanes<u16>) -> Lanes<f32> {
        let mut numbers = [0.0; LANES];
        bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut numbers);
        numbers
    }

    #[inline(always)]
    fn narrow(numbers: &Lanes<f32>) -> Lanes<u16> {
        let mut bits = [0; LANES];
        bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(numbers);
        bits
    }
}

/// Fills `to` with the elements of `from`. Panics unless both have the same number of them.
pub fn cast<From: Float, To: Float>(to: SpanMut<'_>, from: Span<'_>) {
    map(
        (to, None),
        [from],
        #[inline(always)]
        |[bits]| To::narrow(&From::widen(bits)),
    );
}
