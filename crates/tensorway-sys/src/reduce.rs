//! The reductions. They are here so that they are compiled once, and not with each change to the
//! crate that uses them.
//!
//! Each gives the same bits whichever operand comes first, and on any CPU, so two ranks that
//! combine the same pair agree. For that, every NaN that comes out is the same NaN, and minus zero
//! is less than zero. Half types are worked in `f32` and rounded once a step.
//!
//! An average must not overflow where its sum would. Integers and `f16` are therefore summed in a
//! wider type. The other floats stay in their own, with each partial sum divided by the power of two
//! that covers its count of ranks. That is exact unless the quotient is subnormal.

use std::ops::{Add, Div, Mul};

use half::f16;

use crate::cast::{self, F16};
use crate::region::Span;
use crate::zip::{LANES, Lanes, Plain, Results, lanes, zip};

/// A type that can be reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Number {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

/// A reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Op {
    Sum,
    Product,
    Min,
    Max,
    Avg,
    BitAnd,
    BitOr,
    BitXor,
}

type Combine = fn(Results<'_>, Span<'_>, Span<'_>);
type Average = fn(Results<'_>, [Span<'_>; 2], [u32; 2], u32);

/// One reduction of one type.
#[derive(Clone, Copy)]
pub struct Kernel {
    step: Step,
    /// If there is one, the kernel combines the wide elements that it makes.
    pub widening: Option<Widening>,
}

#[derive(Clone, Copy)]
enum Step {
    Plain(Combine),
    Average(Average),
}

/// The conversions to and from the wider type in which an average is summed.
#[derive(Clone, Copy)]
pub struct Widening {
    /// How many times larger a wide element is.
    pub factor: usize,
    /// Converts elements to the wide type.
    pub widen: fn(&[u8]) -> Vec<u8>,
    /// Divides wide sums by the number of ranks, and converts them back.
    pub narrow: fn(&[u8], usize) -> Vec<u8>,
}

impl Kernel {
    fn plain(combine: Combine) -> Self {
        Self { step: Step::Plain(combine), widening: None }
    }

    /// Sets one span, or two, from both `operands`, each of which has the elements of so many ranks
    /// in it. The result is final once the `counts` add up to `ranks`.
    #[inline]
    pub fn combine(&self, to: Results<'_>, operands: [Span<'_>; 2], counts: [u32; 2], ranks: u32) {
        match self.step {
            Step::Plain(combine) => combine(to, operands[0], operands[1]),
            Step::Average(average) => average(to, operands, counts, ranks),
        }
    }

    /// `None` if the reduction means nothing for the type.
    pub fn find(number: Number, op: Op) -> Option<Self> {
        match number {
            Number::F32 => float::<f32>(op),
            Number::BF16 => float::<BFloat16>(op),
            Number::F16 if op == Op::Avg => Some(half_average()),
            Number::F16 => float::<f16>(op),
            Number::F64 => float::<f64>(op),
            Number::I64 => i64::kernel(op),
            Number::I32 => i32::kernel(op),
            Number::I16 => i16::kernel(op),
            Number::I8 => i8::kernel(op),
            Number::U64 => u64::kernel(op),
            Number::U32 => u32::kernel(op),
            Number::U16 => u16::kernel(op),
            Number::U8 => u8::kernel(op),
            Number::Bool => boolean(op),
        }
    }
}

/// Applies `$each` to `$a` and `$b`, element by element.
macro_rules! each {
    ($number:ty, |$a:ident, $b:ident| $each:expr) => {
        |to, a, b| {
            zip::<$number>(
                to,
                a,
                b,
                #[inline(always)]
                |a, b| {
                    lanes(|lane| {
                        let ($a, $b) = (a[lane], b[lane]);
                        $each
                    })
                },
            )
        }
    };
}

fn boolean(op: Op) -> Option<Kernel> {
    use Op::*;
    let combine: Combine = match op {
        Sum | Max | BitOr => each!(u8, |a, b| u8::from(a | b != 0)),
        Product | Min | BitAnd => each!(u8, |a, b| u8::from(a.min(b) != 0)),
        BitXor => each!(u8, |a, b| u8::from((a != 0) != (b != 0))),
        _ => return None,
    };
    Some(Kernel::plain(combine))
}

trait Integer {
    fn kernel(op: Op) -> Option<Kernel>;
}

macro_rules! integers {
    ($($number:ty as $wide:ty),*) => {$(
        impl Integer for $number {
            fn kernel(op: Op) -> Option<Kernel> {
                let combine: Combine = match op {
                    Op::Sum => each!($number, |a, b| a.wrapping_add(b)),
                    Op::Avg => each!($wide, |a, b| a.wrapping_add(b)),
                    Op::Product => each!($number, |a, b| a.wrapping_mul(b)),
                    Op::Min => each!($number, |a, b| a.min(b)),
                    Op::Max => each!($number, |a, b| a.max(b)),
                    Op::BitAnd => each!($number, |a, b| a & b),
                    Op::BitOr => each!($number, |a, b| a | b),
                    Op::BitXor => each!($number, |a, b| a ^ b),
                };
                let widening = (op == Op::Avg).then_some(Widening {
                    factor: size_of::<$wide>() / size_of::<$number>(),
                    widen: |bytes| {
                        convert(bytes, |x| <$wide>::from(<$number>::from_ne_bytes(x)).to_ne_bytes())
                    },
                    narrow: |sums, ranks| {
                        let mean = |sum| <$wide>::from_ne_bytes(sum) / ranks as $wide;
                        convert(sums, |sum| (mean(sum) as $number).to_ne_bytes())
                    },
                });
                Some(Kernel { widening, ..Kernel::plain(combine) })
            }
        }
    )*};
}

// Each wide type has room for the sum of 2^20 ranks, the most that a group can have.
integers!(
    i8 as i32,
    i16 as i64,
    i32 as i64,
    i64 as i128,
    u8 as i32,
    u16 as i64,
    u32 as i64,
    u64 as i128
);

/// Maps each `FROM` bytes to `TO` bytes. A shorter rest is padded, and its result cut in proportion.
#[inline(always)]
fn convert<const FROM: usize, const TO: usize>(
    bytes: &[u8],
    each: impl Fn([u8; FROM]) -> [u8; TO],
) -> Vec<u8> {
    let (whole, rest) = bytes.as_chunks();
    let mut converted = Vec::with_capacity(whole.len() + 1);
    converted.extend(whole.iter().map(|&chunk| each(chunk)));
    let mut padded = [0; FROM];
    padded[..rest.len()].copy_from_slice(rest);
    converted.push(each(padded));
    let mut converted = converted.into_flattened();
    converted.truncate(bytes.len() * TO / FROM);
    converted
}

fn half_average() -> Kernel {
    fn widen(bytes: [u8; 2 * LANES]) -> [u8; 4 * LANES] {
        let stored = lanes(|lane| u16::from_ne_bytes(bytes.as_chunks().0[lane]));
        let mut wide = [0; 4 * LANES];
        wide.copy_from_slice(f16::widen(&stored).map(f32::to_ne_bytes).as_flattened());
        wide
    }
    fn narrow(sums: [u8; 4 * LANES], ranks: f32) -> [u8; 2 * LANES] {
        let mean = |lane| (f32::from_ne_bytes(sums.as_chunks().0[lane]) / ranks).with_one_nan();
        let mut stored = [0; 2 * LANES];
        stored.copy_from_slice(f16::narrow(lanes(mean)).map(u16::to_ne_bytes).as_flattened());
        stored
    }
    let widening = Widening {
        factor: 2,
        widen: |bytes| convert(bytes, widen),
        narrow: |sums, ranks| convert(sums, |sums| narrow(sums, ranks as f32)),
    };
    let sum = Kernel::plain(|to, a, b| zip_floats::<f32>((to, a, b), |a, b| a + b));
    Kernel { widening: Some(widening), ..sum }
}

/// The arithmetic of `f32` or `f64`.
trait Real: Copy + PartialEq + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    fn of(number: f64) -> Self;
    fn is_finite(self) -> bool;
    fn within(self, limit: Self) -> Self;
    fn with_one_nan(self) -> Self;
}

/// A stored type, and the type in which it is worked.
trait Float {
    type Stored: Plain;
    type Worked: Real + Plain;
    /// The largest finite value that can be stored.
    const LARGEST: Self::Worked;
    fn widen(stored: &Lanes<Self::Stored>) -> Lanes<Self::Worked>;
    fn narrow(worked: Lanes<Self::Worked>) -> Lanes<Self::Stored>;
}

macro_rules! reals {
    ($($real:ty),*) => {$(
        impl Real for $real {
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                // The two differ only for zeros and NaNs, where or-ing keeps the sign or the NaN.
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }

            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                -(-self).lesser(-other)
            }

            #[inline(always)]
            fn of(number: f64) -> Self {
                number as Self
            }

            #[inline(always)]
            fn is_finite(self) -> bool {
                self.abs() < Self::INFINITY
            }

            #[inline(always)]
            fn within(self, limit: Self) -> Self {
                if self.abs() > limit { limit.copysign(self) } else { self }
            }

            #[inline(always)]
            fn with_one_nan(self) -> Self {
                Self::from_bits(if self.is_nan() { Self::NAN.to_bits() } else { self.to_bits() })
            }
        }

        impl Float for $real {
            type Stored = Self;
            type Worked = Self;
            const LARGEST: Self = Self::MAX;

            #[inline(always)]
            fn widen(stored: &Lanes<Self>) -> Lanes<Self> {
                *stored
            }

            #[inline(always)]
            fn narrow(worked: Lanes<Self>) -> Lanes<Self> {
                worked
            }
        }
    )*};
}

reals!(f32, f64);

impl Float for f16 {
    type Stored = u16;
    type Worked = f32;
    const LARGEST: f32 = f16::MAX.to_f32_const();

    #[inline(always)]
    fn widen(stored: &Lanes<u16>) -> Lanes<f32> {
        <F16 as cast::Float>::widen(stored)
    }

    #[inline(always)]
    fn narrow(worked: Lanes<f32>) -> Lanes<u16> {
        <F16 as cast::Float>::narrow(&worked)
    }
}

/// `bfloat16`, the top half of an `f32`. The `half` crate's conversions branch on NaN, which stops
/// them being vectorised, and our one NaN needs no such care.
struct BFloat16;

impl Float for BFloat16 {
    type Stored = u16;
    type Worked = f32;
    const LARGEST: f32 = half::bf16::MAX.to_f32_const();

    #[inline(always)]
    fn widen(stored: &Lanes<u16>) -> Lanes<f32> {
        lanes(|lane| f32::from_bits(u32::from(stored[lane]) << 16))
    }

    /// Rounds to the nearest, and ties to even.
    #[inline(always)]
    fn narrow(worked: Lanes<f32>) -> Lanes<u16> {
        lanes(|lane| {
            let bits = worked[lane].to_bits();
            (bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16) as u16
        })
    }
}

#[inline(always)]
fn zip_floats<F: Float>(
    (to, a, b): (Results<'_>, Span<'_>, Span<'_>),
    each: impl Fn(F::Worked, F::Worked) -> F::Worked,
) {
    zip(
        to,
        a,
        b,
        #[inline(always)]
        move |a, b| {
            let (a, b) = (F::widen(a), F::widen(b));
            F::narrow(lanes(
                #[inline(always)]
                |lane| each(a[lane], b[lane]).with_one_nan(),
            ))
        },
    );
}

fn float<F: Float>(op: Op) -> Option<Kernel> {
    let combine: Combine = match op {
        Op::Avg => return Some(Kernel { step: Step::Average(average::<F>), widening: None }),
        Op::Sum => |to, a, b| zip_floats::<F>((to, a, b), |a, b| a + b),
        Op::Product => |to, a, b| zip_floats::<F>((to, a, b), |a, b| a * b),
        Op::Min => |to, a, b| zip_floats::<F>((to, a, b), Real::lesser),
        Op::Max => |to, a, b| zip_floats::<F>((to, a, b), Real::greater),
        _ => return None,
    };
    Some(Kernel::plain(combine))
}

/// Adds two scaled partial sums. The result is scaled for its own count, or is the mean of all ranks.
fn average<F: Float>(to: Results<'_>, [a, b]: [Span<'_>; 2], counts: [u32; 2], ranks: u32) {
    let (total, of) = (counts[0] + counts[1], F::Worked::of);
    let scale = |count: u32| f64::from(count.next_power_of_two());
    let [up_a, up_b] = counts.map(|count| of(scale(count)));
    let [down_a, down_b] = counts.map(|count| of(scale(count) / scale(total)));
    let (down, one) = (of(1.0 / scale(total)), of(1.0));
    // Scaling the operands down would round small ones away, so only a sum that overflows does that.
    // Rounding must not then carry finite operands past the largest value.
    macro_rules! zip_sums {
        (|$a:ident, $b:ident, $sum:ident, $fits:ident| $result:expr) => {
            zip_floats::<F>(
                (to, a, b),
                #[inline(always)]
                move |$a, $b| {
                    let whole = $a * up_a + $b * up_b;
                    let $fits = whole.is_finite();
                    let $sum = if $fits { whole } else { $a * down_a + $b * down_b };
                    let result = $result;
                    if $a.is_finite() & $b.is_finite() { result.within(F::LARGEST) } else { result }
                },
            )
        };
    }
    if total < ranks || ranks.is_power_of_two() {
        return zip_sums!(|a, b, sum, fits| sum * if fits { down } else { one });
    }
    // These operands are means, and the mean of equal ones must not be rounded to another number.
    let (are_means, ranks) = (counts.iter().all(|count| count.is_power_of_two()), of(ranks.into()));
    zip_sums!(|a, b, sum, fits| {
        let mean = sum / if fits { ranks } else { ranks * down };
        if are_means & (a == b) & (sum != of(0.0)) { a } else { mean }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::bf16;

    fn combined(number: Number, op: Op, a: &[u8], b: &[u8]) -> Vec<u8> {
        let mut result = vec![0; a.len()];
        let to = (result.as_mut_slice().into(), None);
        Kernel::find(number, op).unwrap().combine(to, [a.into(), b.into()], [1, 1], 2);
        result
    }

    #[test]
    fn every_half_value_combines_as_scalar_arithmetic_does_in_either_order() {
        type Conversions = (fn(u16) -> f32, fn(f32) -> u16);
        let halves: [(Number, Conversions); 2] = [
            (Number::F16, (|x| f16::from_bits(x).to_f32(), |x| f16::from_f32(x).to_bits())),
            (Number::BF16, (|x| bf16::from_bits(x).to_f32(), |x| bf16::from_f32(x).to_bits())),
        ];
        let bytes = |all: &[u16]| all.iter().flat_map(|x| x.to_ne_bytes()).collect::<Vec<_>>();
        let a: Vec<u16> = (0..=u16::MAX).collect();
        for ((number, (widen, narrow)), mask) in halves
            .into_iter()
            .flat_map(|half| [0, 1, 0x8000, 0x1234, 0x7E55].map(|mask| (half, mask)))
        {
            let b: Vec<u16> = a.iter().map(|x| x ^ mask).collect();
            for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
                let scalar = |(&a, &b): (&u16, &u16)| {
                    let (a, b) = (widen(a), widen(b));
                    let result = match op {
                        _ if a.is_nan() || b.is_nan() => f32::NAN,
                        Op::Sum => a + b,
                        Op::Product => a * b,
                        Op::Min => std::cmp::min_by(a, b, f32::total_cmp),
                        _ => std::cmp::max_by(a, b, f32::total_cmp),
                    };
                    narrow(if result.is_nan() { f32::NAN } else { result })
                };
                let expected = bytes(&a.iter().zip(&b).map(scalar).collect::<Vec<_>>());
                assert!(
                    combined(number, op, &bytes(&a), &bytes(&b)) == expected,
                    "{number:?} {op:?}"
                );
                assert!(
                    combined(number, op, &bytes(&b), &bytes(&a)) == expected,
                    "{number:?} {op:?}"
                );
            }
        }
    }
}
