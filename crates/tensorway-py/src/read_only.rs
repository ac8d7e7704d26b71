//! Makes a numpy array read-only while it is lent.
//!
//! The array must be writable again before anyone hears of the release, and the thread that releases
//! cannot wait for the GIL. So this changes the flag in the array's C structure directly.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::mailbox::Mailbox;

/// The start of `PyArrayObject_fields`, which is part of numpy's stable ABI.
#[repr(C)]
struct Array {
    object: ffi::PyObject,
    data: usize,
    ndim: c_int,
    shape_strides_base_and_dtype: [usize; 4],
    flags: AtomicI32,
}

const NPY_ARRAY_WRITEABLE: c_int = 0x400;

/// One for each writable array that is lent, shared by all the values that hold the array.
#[pyclass(frozen, weakref, module = "tensorway._native")]
pub struct ReadOnly {
    array: Py<PyAny>,
    values: AtomicUsize,
}

#[pymethods]
impl ReadOnly {
    #[new]
    fn new(array: Bound<'_, PyAny>) -> PyResult<Self> {
        let kind = array.py().import("numpy")?.getattr("ndarray")?;
        if !array.get_type().is_subclass(&kind)? {
            return Err(PyTypeError::new_err("not a numpy array"));
        }
        Ok(Self { array: array.unbind(), values: 0.into() })
    }

    /// Whether any value holds the array now.
    #[getter]
    fn is_lent(&self) -> bool {
        self.values.load(Ordering::Relaxed) > 0
    }

    /// Makes the array writable, whoever holds it.
    fn lift(&self) {
        self.flags().fetch_or(NPY_ARRAY_WRITEABLE, Ordering::Relaxed);
    }
}

impl ReadOnly {
    fn flags(&self) -> &AtomicI32 {
        // SAFETY: `new` has checked that the object is an array, and `self` keeps it alive.
        unsafe { &(*self.array.as_ptr().cast::<Array>()).flags }
    }
}

/// One value's share in keeping its arrays read-only.
pub struct Protection {
    arrays: Vec<Py<ReadOnly>>,
    mailbox: Arc<Mailbox>,
}

impl Protection {
    pub fn start(arrays: Vec<Py<ReadOnly>>, mailbox: &Arc<Mailbox>) -> Self {
        for array in arrays.iter().map(Py::get) {
            array.values.fetch_add(1, Ordering::Relaxed);
            array.flags().fetch_and(!NPY_ARRAY_WRITEABLE, Ordering::Relaxed);
        }
        Self { arrays, mailbox: mailbox.clone() }
    }
}

impl Drop for Protection {
    fn drop(&mut self) {
        for array in self.arrays.drain(..) {
            if array.get().values.fetch_sub(1, Ordering::Relaxed) == 1 {
                array.get().lift();
            }
            self.mailbox.discard(array.into_any());
        }
    }
}
