//! Loads, stores and copies of bytes that another thread or process may be writing.
//!
//! In Rust such a race is undefined behaviour, even through raw pointers, and its atomics are no
//! wider than a word. So each access to a span is assembly, which behaves as relaxed atomic accesses
//! of single bytes would: a race can mix old bytes with new, and do nothing else.

#[cfg(target_arch = "aarch64")]
pub use std::arch::aarch64::uint8x16_t as Vector;
use std::arch::asm;
#[cfg(target_arch = "x86_64")]
pub use std::arch::x86_64::{__m128i as Vector, __m256i, __m512i};

/// What one instruction moves, at any alignment.
///
/// # Safety
/// For both functions, the word's bytes at `at` are in bounds, and the CPU has the instruction.
pub trait Word: Copy {
    unsafe fn load(at: *const u8) -> Self;
    unsafe fn store(self, at: *mut u8);
}

macro_rules! word {
    ($word:ty, $class:ident, $load:literal, $store:literal $(, $feature:literal)?) => {
        impl Word for $word {
            #[inline]
            $(#[target_feature(enable = $feature)])?
            unsafe fn load(at: *const u8) -> Self {
                let v;
                // SAFETY: the caller vouches for the bytes and the instruction.
                unsafe { asm!($load, v = lateout($class) v, at = in(reg) at, options(nostack, readonly, preserves_flags)) };
                v
            }

            #[inline]
            $(#[target_feature(enable = $feature)])?
            unsafe fn store(self, at: *mut u8) {
                // SAFETY: as above.
                unsafe { asm!($store, v = in($class) self, at = in(reg) at, options(nostack, preserves_flags)) }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
const _: () = {
    word!(u8, reg_byte, "mov {v}, [{at}]", "mov [{at}], {v}");
    word!(u16, reg, "movzx {v:e}, word ptr [{at}]", "mov [{at}], {v:x}");
    word!(u32, reg, "mov {v:e}, [{at}]", "mov [{at}], {v:e}");
    word!(u64, reg, "mov {v}, [{at}]", "mov [{at}], {v}");
    word!(Vector, xmm_reg, "movdqu {v}, [{at}]", "movdqu [{at}], {v}");
    word!(__m256i, ymm_reg, "vmovdqu {v}, [{at}]", "vmovdqu [{at}], {v}", "avx");
    word!(__m512i, zmm_reg, "vmovdqu64 {v}, [{at}]", "vmovdqu64 [{at}], {v}", "avx512f");
};

#[cfg(target_arch = "aarch64")]
const _: () = {
    word!(u8, reg, "ldrb {v:w}, [{at}]", "strb {v:w}, [{at}]");
    word!(u16, reg, "ldrh {v:w}, [{at}]", "strh {v:w}, [{at}]");
    word!(u32, reg, "ldr {v:w}, [{at}]", "str {v:w}, [{at}]");
    word!(u64, reg, "ldr {v}, [{at}]", "str {v}, [{at}]");
    word!(Vector, vreg, "ldr {v:q}, [{at}]", "str {v:q}, [{at}]");
};

/// The C library's `memmove`, called so that the compiler cannot assume the absence of a race.
///
/// # Safety
/// Both pointers are valid for `len` bytes.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: an ordinary call by the C convention, with the arguments that the caller vouches for.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) memmove, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) memmove, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}
