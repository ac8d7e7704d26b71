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
        #[cfg(target_arch = "x86_64")]
        if std::is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has just been checked.
            return unsafe { f16c::widen(bits) };
        }
        let mut numbers = [0.0; LANES];
        bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut numbers);
        numbers
    }

    #[inline(always)]
    fn narrow(numbers: &Lanes<f32>) -> Lanes<u16> {
        #[cfg(target_arch = "x86_64")]
        if std::is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has just been checked.
            return unsafe { f16c::narrow(*numbers) };
        }
        let mut bits = [0; LANES];
        bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(numbers);
        bits
    }
}

/// The `half` crate makes a call for every eight numbers, and an allreduce then takes four times
/// as long.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use crate::zip::{LANES, Lanes};

    #[inline]
    #[target_feature(enable = "f16c")]
    pub fn widen(stored: &Lanes<u16>) -> Lanes<f32> {
        let mut worked = [0.0; LANES];
        for at in 0..LANES / 8 {
            // SAFETY: eight elements from `8 * at` are within both arrays.
            unsafe {
                let halves = _mm_loadu_si128(stored.as_ptr().add(8 * at).cast());
                _mm256_storeu_ps(worked.as_mut_ptr().add(8 * at), _mm256_cvtph_ps(halves));
            }
        }
        worked
    }

    #[inline]
    #[target_feature(enable = "f16c")]
    pub fn narrow(worked: Lanes<f32>) -> Lanes<u16> {
        let mut stored = [0; LANES];
        for at in 0..LANES / 8 {
            // SAFETY: as above.
            unsafe {
                let floats = _mm256_loadu_ps(worked.as_ptr().add(8 * at));
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats);
                _mm_storeu_si128(stored.as_mut_ptr().add(8 * at).cast(), halves);
            }
        }
        stored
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
