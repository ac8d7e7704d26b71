//! Runs an element-wise function over spans, compiled for the widest vectors that this CPU has.

use crate::region::{Span, SpanMut};

/// The elements that the function is given at a time: a few vectors of any type.
pub const LANES: usize = 64;

/// How far ahead to fetch. A CPU's own prefetcher stops at each page, and is slow to pull lines
/// from another core.
#[cfg(target_arch = "x86_64")]
const AHEAD: usize = 2048;

/// A number of which any bits are a value.
pub trait Plain: Copy + Default + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! plain {
    ($($number:ty),*) => {$(
        impl sealed::Sealed for $number {}
        impl Plain for $number {}
    )*};
}

plain!(u8, u16, u32, u64, i8, i16, i32, i64, i128, f32, f64);

/// What is worked on at a time.
pub type Lanes<T> = [T; LANES];

/// Like `array::from_fn`, which some build profiles do not inline. The loop around it is then four
/// times slower.
#[inline(always)]
pub fn lanes<T: Plain>(each: impl Fn(usize) -> T) -> Lanes<T> {
    let (mut lanes, mut lane) = ([T::default(); LANES], 0);
    while lane < LANES {
        lanes[lane] = each(lane);
        lane += 1;
    }
    lanes
}

/// Where results go, and perhaps a second place for them.
pub type Results<'a> = (SpanMut<'a>, Option<SpanMut<'a>>);

/// Sets `to` to `combine` of `a` and `b`, either of which may be `to` itself. No alignment is
/// needed. Mark `combine` `#[inline(always)]`, or it keeps to the baseline instructions.
///
/// Panics unless all spans have the same whole number of elements.
pub fn zip<T: Plain>(
    to: Results<'_>,
    a: Span<'_>,
    b: Span<'_>,
    combine: impl Fn(&Lanes<T>, &Lanes<T>) -> Lanes<T>,
) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        if has!("avx512bw") && has!("avx512dq") && has!("avx512vl") && has!("f16c") {
            // SAFETY: the CPU has just been checked.
            return unsafe { avx512(to, a, b, combine) };
        }
        if has!("avx2") && has!("f16c") {
            // SAFETY: as above.
            return unsafe { avx2(to, a, b, combine) };
        }
    }
    portable(to, a, b, combine);
}

macro_rules! widened {
    ($name:ident, $features:literal) => {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = $features)]
        fn $name<T: Plain>(
            to: Results<'_>,
            a: Span<'_>,
            b: Span<'_>,
            combine: impl Fn(&Lanes<T>, &Lanes<T>) -> Lanes<T>,
        ) {
            portable(to, a, b, combine);
        }
    };
}

widened!(avx512, "avx512bw,avx512dq,avx512vl,f16c");
widened!(avx2, "avx2,f16c");

#[inline(always)]
fn portable<T: Plain>(
    (to, echo): Results<'_>,
    a: Span<'_>,
    b: Span<'_>,
    combine: impl Fn(&Lanes<T>, &Lanes<T>) -> Lanes<T>,
) {
    let (len, step) = (to.len(), size_of::<Lanes<T>>());
    assert!(a.len() == len && b.len() == len && len.is_multiple_of(size_of::<T>()));
    assert!(echo.is_none_or(|echo| echo.len() == len));
    let echo = echo.map(SpanMut::as_mut_ptr);
    let (to, a, b, whole) = (to.as_mut_ptr(), a.as_ptr(), b.as_ptr(), len - len % step);
    for round in 0..len / step {
        let at = round * step;
        #[cfg(target_arch = "x86_64")]
        if at + AHEAD < whole {
            for line in 0..step / 64 {
                let ahead = at + AHEAD + 64 * line;
                // SAFETY: a prefetch cannot fault and changes no byte, and any x86-64 CPU takes these.
                unsafe {
                    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
                    _mm_prefetch::<_MM_HINT_T0>(a.add(ahead).cast());
                    match echo {
                        // Taking a line for writing at once spares a second trip to its core.
                        Some(echo) => std::arch::asm!(
                            "prefetchw [{}]",
                            in(reg) echo.add(ahead),
                            options(nostack, readonly, preserves_flags),
                        ),
                        None => _mm_prefetch::<_MM_HINT_T0>(b.add(ahead).cast()),
                    }
                }
            }
        }
        // SAFETY: `step` bytes from `at` are within every span, and any bits are a `T`.
        unsafe {
            let a = a.add(at).cast::<Lanes<T>>().read_unaligned();
            let b = b.add(at).cast::<Lanes<T>>().read_unaligned();
            let result = combine(&a, &b);
            to.add(at).cast::<Lanes<T>>().write_unaligned(result);
            if let Some(echo) = echo {
                echo.add(at).cast::<Lanes<T>>().write_unaligned(result);
            }
        }
    }
    if whole < len {
        let [mut left, mut right] = [[T::default(); LANES]; 2];
        // SAFETY: the rest is within every span, and shorter than the local arrays.
        unsafe {
            a.add(whole).copy_to_nonoverlapping(left.as_mut_ptr().cast(), len - whole);
            b.add(whole).copy_to_nonoverlapping(right.as_mut_ptr().cast(), len - whole);
            let result = combine(&left, &right);
            for to in [to].into_iter().chain(echo) {
                to.add(whole).copy_from_nonoverlapping(result.as_ptr().cast(), len - whole);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(a: &Lanes<u16>, b: &Lanes<u16>) -> Lanes<u16> {
        lanes(|lane| a[lane] + b[lane])
    }

    #[test]
    fn exactly_the_given_elements_change_in_place_and_off_alignment() {
        for (count, widest) in (0..3 * LANES).flat_map(|count| [(count, true), (count, false)]) {
            let (mut bytes, mut other) = (vec![1u8; 8 * LANES], vec![2u8; 2 * count]);
            let to = SpanMut::from(&mut bytes[1..1 + 2 * count]);
            let echo = SpanMut::from(other.as_mut_slice());
            if widest {
                zip((to, Some(echo)), *to, *echo, add);
            } else {
                portable((to, Some(echo)), *to, *echo, add);
            }
            assert!(other.iter().all(|&byte| byte == 3));
            let expected = |at| if (1..1 + 2 * count).contains(&at) { 3 } else { 1 };
            assert!(bytes.iter().enumerate().all(|(at, &byte)| byte == expected(at)));
        }
    }
}
