//! Which reductions mean something for which types.

pub(super) use tensorway_sys::reduce::{Kernel, Widening};
use tensorway_sys::reduce::{Number, Op};

use crate::{DType, ReduceOp};

pub(super) fn find(dtype: DType, op: ReduceOp) -> Option<Kernel> {
    let op = match op {
        ReduceOp::Sum => Op::Sum,
        ReduceOp::Product => Op::Product,
        ReduceOp::Min => Op::Min,
        ReduceOp::Max => Op::Max,
        ReduceOp::Avg => Op::Avg,
        ReduceOp::BitAnd => Op::BitAnd,
        ReduceOp::BitOr => Op::BitOr,
        ReduceOp::BitXor => Op::BitXor,
        _ => return None,
    };
    let number = match dtype {
        DType::F32 => Number::F32,
        DType::BF16 => Number::BF16,
        DType::F16 => Number::F16,
        DType::F64 => Number::F64,
        DType::I64 => Number::I64,
        DType::I32 => Number::I32,
        DType::I16 => Number::I16,
        DType::I8 => Number::I8,
        DType::U64 => Number::U64,
        DType::U32 => Number::U32,
        DType::U16 => Number::U16,
        DType::U8 => Number::U8,
        DType::BOOL => Number::Bool,
        // A complex sum is the sums of its two parts.
        _ if !matches!(op, Op::Sum | Op::Avg) => return None,
        DType::C32 => Number::F16,
        DType::C64 => Number::F32,
        DType::C128 => Number::F64,
        _ => return None,
    };
    Kernel::find(number, op)
}
