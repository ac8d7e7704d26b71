//! Reads a plain torch tensor through DLPack's C exchange API. Asking Python for the same facts
//! takes longer than a small collective does.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, intern};
use tensorway::{DType, RegionMut};

use crate::buffer::KeepAlive;
use crate::mailbox::Mailbox;

const MAJOR_VERSION: u32 = 1;
pub const CPU: i32 = 1;

/// `DLTensor` of `dlpack.h`, with its nested structures laid out in line.
#[repr(C)]
pub struct Tensor {
    pub data: *mut u8,
    /// Its type and its number.
    pub device: [i32; 2],
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    /// The previous version's table, and three functions.
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

/// The function that describes `value`, if that is exactly a `torch.Tensor`, and torch has the API.
fn describer(value: &Bound<'_, PyAny>) -> Option<Describe> {
    static TORCH: PyOnceLock<(Py<PyAny>, Option<Describe>)> = PyOnceLock::new();
    let (py, kind) = (value.py(), value.get_type());
    let find = || {
        let capsule = kind.getattr("__dlpack_c_exchange_api__").ok()?;
        // SAFETY: a capsule of this name holds such a table, for as long as the process lives.
        // Only its version is read before that has been checked.
        unsafe {
            let api = ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            let api = api.cast::<ExchangeApi>();
            ffi::PyErr_Clear();
            (!api.is_null() && (*api).version[0] == MAJOR_VERSION).then(|| (*api).describe)?
        }
    };
    let (torch, describe) = match TORCH.get(py) {
        Some(known) => known,
        None if kind.fully_qualified_name().is_ok_and(|name| name == "torch.Tensor") => {
            TORCH.get_or_init(py, || (kind.clone().into_any().unbind(), find()))
        }
        None => return None,
    };
    describe.filter(|_| kind.is(torch))
}

/// The address, the length in bytes and the type, if the elements are real numbers in a row on the host.
fn describe(value: &Bound<'_, PyAny>) -> Option<(usize, usize, DType)> {
    let describe = describer(value)?;
    // SAFETY: zeros are a valid `Tensor`, `value` is of the type that the function belongs to, and
    // the two arrays have `ndim` entries each, which stay valid until Python next runs.
    let (tensor, mut dims) = unsafe {
        let mut tensor: Tensor = std::mem::zeroed();
        if describe(value.as_ptr(), &mut tensor) != 0 {
            ffi::PyErr_Clear();
            return None;
        }
        let Tensor { shape, strides, ndim, .. } = tensor;
        let count = usize::try_from(ndim).ok().filter(|&count| count == 0 || !strides.is_null())?;
        (tensor, (0..count).rev().map(move |dim| (*shape.add(dim), *strides.add(dim))))
    };
    let in_a_row = |count: i64, (len, stride)| {
        (len == 1 || stride == count).then(|| count.checked_mul(len))?
    };
    let count = usize::try_from(dims.try_fold(1, in_a_row)?).ok()?;
    let dtype = match (tensor.device[0], tensor.code, tensor.bits, tensor.lanes) {
        (CPU, 0, 32, 1) => DType::I32,
        (CPU, 0, 64, 1) => DType::I64,
        (CPU, 1, 8, 1) => DType::U8,
        (CPU, 2, 16, 1) => DType::F16,
        (CPU, 2, 32, 1) => DType::F32,
        (CPU, 2, 64, 1) => DType::F64,
        (CPU, 4, 16, 1) => DType::BF16,
        _ => return None,
    };
    let address = tensor.data.expose_provenance().checked_add(tensor.byte_offset as usize)?;
    Some((address, count.checked_mul(dtype.size())?, dtype))
}

/// The bytes of a contiguous torch tensor of plain numbers on the host, and what keeps them alive.
/// `None` for anything else.
pub fn plain_tensor(
    value: &Bound<'_, PyAny>,
    mailbox: &Arc<Mailbox>,
) -> Option<(RegionMut, DType, Arc<KeepAlive>)> {
    let (py, (address, len, dtype)) = (value.py(), describe(value)?);
    // DLPack tells neither of a lazy negation, nor of a storage that has shrunk or has no memory.
    let storage = value.call_method0(intern!(py, "untyped_storage")).ok()?;
    let number = |name| storage.call_method0(name).ok()?.extract::<usize>().ok();
    let (start, room) = (number(intern!(py, "data_ptr"))?, number(intern!(py, "nbytes"))?);
    let is_negated = value.call_method0(intern!(py, "is_neg")).ok()?.is_truthy().ok()?;
    if is_negated || start == 0 || address.checked_sub(start)?.checked_add(len)? > room {
        return None;
    }
    let (start, keep_alive) =
        (std::ptr::with_exposed_provenance_mut(address), KeepAlive::new(storage.unbind(), mailbox));
    // SAFETY: the bytes lie within the storage, which is writable and is kept alive.
    Some((unsafe { RegionMut::from_raw(start, len, keep_alive.clone()) }, dtype, keep_alive))
}
