//! Hands a buffer to torch as a DLPack tensor. torch takes 0.5 µs to import one, and 2.1 µs for
//! `frombuffer` and `as_strided_`.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::locate::Exported;
use crate::dlpack::{CPU, Tensor};

/// `DLManagedTensor` of `dlpack.h`.
#[repr(C)]
struct ManagedTensor {
    tensor: Tensor,
    /// A reference to the object that owns the bytes.
    owner: *mut ffi::PyObject,
    deleter: unsafe extern "C" fn(*mut Export),
}

/// The tensor comes first, so a pointer to it is a pointer to this.
#[repr(C)]
struct Export {
    tensor: ManagedTensor,
    _dims: Arc<Dims>,
}

struct Dims {
    shape: Vec<i64>,
    strides: Vec<i64>,
}

/// Any thread may call it. torch releases the GIL while it frees a storage, which PyO3 cannot see,
/// so this takes the GIL through Python's own interface.
unsafe extern "C" fn delete(export: *mut Export) {
    // SAFETY: the consumer calls this once, with the box that `build` gave up. That holds
    // one reference to the owner.
    unsafe {
        let owner = Box::from_raw(export).tensor.owner;
        if ffi::Py_IsInitialized() != 0 {
            let state = ffi::PyGILState_Ensure();
            ffi::Py_DecRef(owner);
            ffi::PyGILState_Release(state);
        }
    }
}

/// The bytes from the first element to the end of the last, if the dimensions are sound.
fn reach(shape: &[i64], strides: &[i64], bits: u8) -> Option<usize> {
    let mut elements = (shape.len() == strides.len()).then_some(1usize)?;
    for (&count, &stride) in shape.iter().zip(strides) {
        let steps = usize::try_from(count).ok()?.checked_sub(1)?;
        elements = elements.checked_add(steps.checked_mul(stride.try_into().ok()?)?)?;
    }
    elements.checked_mul(usize::from(bits).div_ceil(8))
}

/// Makes tensors of one dtype and layout. Each keeps alive the object that it lies in.
#[pyclass(frozen, module = "tensorway._native")]
pub struct DlpackBuilder {
    /// Takes a capsule, and gives a tensor.
    consume: Py<PyAny>,
    /// The `DLDataTypeCode` and the bits.
    dtype: (u8, u8),
    dims: Arc<Dims>,
    reach: Option<usize>,
}

#[pymethods]
impl DlpackBuilder {
    #[new]
    fn new(consume: Py<PyAny>, dtype: (u8, u8), shape: Vec<i64>, strides: Vec<i64>) -> Self {
        let reach = reach(&shape, &strides, dtype.1);
        Self { consume, dtype, dims: Arc::new(Dims { shape, strides }), reach }
    }

    fn build<'py>(&self, block: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, bytes) = (block.py(), Exported::of(&block, ffi::PyBUF_WRITABLE)?);
        if self.reach.is_none_or(|reach| reach > bytes.len) {
            return Err(PyValueError::new_err(
                "a tensor's shape and strides do not fit its buffer",
            ));
        }
        let tensor = Tensor {
            data: std::ptr::with_exposed_provenance_mut(bytes.address),
            device: [CPU, 0],
            ndim: self.dims.shape.len() as i32,
            code: self.dtype.0,
            bits: self.dtype.1,
            lanes: 1,
            shape: self.dims.shape.as_ptr(),
            strides: self.dims.strides.as_ptr(),
            byte_offset: 0,
        };
        let tensor = ManagedTensor { tensor, owner: block.into_ptr(), deleter: delete };
        let export = Box::into_raw(Box::new(Export { tensor, _dims: self.dims.clone() }));
        // SAFETY: the GIL is held, and the name is static. The capsule has no destructor, since a
        // consumer that fails may or may not have called the deleter, and a leak is the lesser harm.
        let capsule = unsafe {
            let capsule = ffi::PyCapsule_New(export.cast(), c"dltensor".as_ptr(), None);
            Bound::from_owned_ptr_or_err(py, capsule)?
        };
        self.consume.bind(py).call1((capsule,))
    }
}
