//! Memory copies, with the widest vector instructions that this CPU has.

use crate::region::{Span, SpanMut};

/// How a copy writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache: best when the bytes are read again soon.
    Cached,
    /// Past the cache, which spares reading each destination line first. The thread must call
    /// [`fence`] before it tells anyone that the bytes are there.
    Streaming,
}

/// Below this, the partial lines at both ends cost more than streaming saves.
const MIN_STREAMED: usize = 1024;
const LINE: usize = 64;

/// Copies `from` to `to`. Panics if their lengths differ.
#[inline]
pub fn copy(to: SpanMut<'_>, from: Span<'_>, stores: Stores) {
    assert_eq!(to.len(), from.len(), "a copy needs equal lengths");
    let len = from.len();
    if stores == Stores::Streaming
        && len >= MIN_STREAMED
        && to.as_ptr().addr().abs_diff(from.as_ptr().addr()) >= len
        && let Some(kernel) = Kernel::best()
    {
        return kernel.copy(to, from);
    }
    // SAFETY: both spans are valid for `len` bytes, and `ptr::copy` allows overlap.
    unsafe { std::ptr::copy(from.as_ptr(), to.as_mut_ptr(), len) }
}

/// Copies `count` runs of `run` bytes, which start `to_step` and `from_step` bytes apart.
/// Panics if a run is out of bounds.
pub fn copy_runs(
    (to, to_step): (SpanMut<'_>, usize),
    (from, from_step): (Span<'_>, usize),
    (run, count): (usize, usize),
    stores: Stores,
) {
    let Some(last) = count.checked_sub(1) else { return };
    let fits = |step: usize, len| {
        last.checked_mul(step).and_then(|n| n.checked_add(run)).is_some_and(|end| end <= len)
    };
    assert!(fits(to_step, to.len()) && fits(from_step, from.len()), "run out of bounds");
    macro_rules! by_element {
        ($element:ty) => {
            for i in 0..count {
                // SAFETY: the last run of each side was checked above, and the others precede it.
                unsafe {
                    let element =
                        from.as_ptr().add(i * from_step).cast::<$element>().read_unaligned();
                    to.as_mut_ptr().add(i * to_step).cast::<$element>().write_unaligned(element);
                }
            }
        };
    }
    match run {
        1 => by_element!(u8),
        2 => by_element!(u16),
        4 => by_element!(u32),
        8 => by_element!(u64),
        16 => by_element!(u128),
        _ => (0..count)
            .for_each(|i| copy(to.slice(i * to_step, run), from.slice(i * from_step, run), stores)),
    }
}

/// Makes this thread's streaming stores visible before its later stores.
#[inline]
pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// A streaming copy of whole lines that this CPU can run.
#[derive(Clone, Copy)]
struct Kernel(unsafe fn(*mut u8, *const u8, usize));

impl Kernel {
    /// Widest first. Other architectures use their `memcpy`, which streams by itself.
    fn supported() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let kernels = [
            is_x86_feature_detected!("avx512f").then_some(Self(x86::avx512)),
            is_x86_feature_detected!("avx").then_some(Self(x86::avx)),
            Some(Self(x86::sse2)),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let kernels: [Option<Self>; 0] = [];
        kernels.into_iter().flatten()
    }

    fn best() -> Option<Self> {
        Self::supported().next()
    }

    /// The spans are of one length, at least a line, and do not overlap.
    fn copy(self, to: SpanMut<'_>, from: Span<'_>) {
        let head = to.as_ptr().addr().wrapping_neg() % LINE;
        let lines = (from.len() - head) / LINE;
        let tail = head + lines * LINE;
        let (len, to, from) = (from.len(), to.as_mut_ptr(), from.as_ptr());
        // SAFETY: the three parts cover `len` bytes exactly, the middle one starts on a line of
        // `to`, and `supported` checked the CPU.
        unsafe {
            std::ptr::copy_nonoverlapping(from, to, head);
            (self.0)(to.add(head), from.add(head), lines);
            std::ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::LINE;
    use std::arch::x86_64::*;

    macro_rules! kernel {
        ($name:ident, $feature:literal, $vector:ty, $load:ident, $stream:ident) => {
            /// # Safety
            /// Both pointers are valid for `lines` lines, and `to` is aligned to a line.
            #[target_feature(enable = $feature)]
            pub unsafe fn $name(to: *mut u8, from: *const u8, lines: usize) {
                let (to, from) = (to.cast::<$vector>(), from.cast::<$vector>());
                for i in 0..lines * (LINE / size_of::<$vector>()) {
                    // SAFETY: within the lines that the caller vouches for.
                    unsafe { $stream(to.add(i), $load(from.add(i))) }
                }
            }
        };
    }

    kernel!(avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512);
    kernel!(avx, "avx", __m256i, _mm256_loadu_si256, _mm256_stream_si256);
    kernel!(sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_copies_exactly_its_bytes_at_every_alignment() {
        let source: Vec<u8> = (0..40_000).map(|i| (i % 251) as u8 + 1).collect();
        for kernel in Kernel::supported() {
            for (shift, len) in (0..=LINE).flat_map(|s| [1024, 1087, 4096, 39_000].map(|n| (s, n)))
            {
                let mut target = vec![0; source.len()];
                let from = &source[3..3 + len];
                kernel.copy((&mut target[shift..shift + len]).into(), from.into());
                fence();
                assert_eq!(&target[shift..shift + len], from);
                assert!(target[..shift].iter().chain(&target[shift + len..]).all(|&b| b == 0));
            }
        }
    }

    #[test]
    #[should_panic(expected = "run out of bounds")]
    fn runs_cannot_leave_their_span() {
        let (mut to, from) = ([0; 8], [0; 8]);
        copy_runs(
            (to.as_mut_slice().into(), 4),
            (from.as_slice().into(), 5),
            (4, 2),
            Stores::Cached,
        );
    }
}
