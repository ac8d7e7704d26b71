//! Finds where a plain tensor's bytes lie, by reading its attributes.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{ffi, intern};

/// How to read the tensors of one exact type.
#[pyclass(frozen, module = "tensorway._native")]
pub struct TensorType {
    is_torch: bool,
    /// The attributes that a plain tensor has, with their values.
    attributes: Vec<(Py<PyString>, Py<PyAny>)>,
    /// The methods that give `False` for a plain tensor.
    flags: Vec<Py<PyString>>,
    /// Gives a tensor's `Description`, or `None` if its dtype or its strides are not plain.
    describe: Py<PyAny>,
    /// Takes a tensor and its owner. Gives what keeps them in place, or `None` if nothing can.
    pub(super) lend: Py<PyAny>,
}

#[pymethods]
impl TensorType {
    #[new]
    fn new(
        is_torch: bool,
        attributes: Vec<(Py<PyString>, Py<PyAny>)>,
        flags: Vec<Py<PyString>>,
        describe: Py<PyAny>,
        lend: Py<PyAny>,
    ) -> Self {
        Self { is_torch, attributes, flags, describe, lend }
    }
}

impl TensorType {
    fn is_plain(&self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        for (name, wanted) in &self.attributes {
            let found = value.getattr(name)?;
            if !found.is(wanted) && found.ne(wanted)? {
                return Ok(false);
            }
        }
        for name in &self.flags {
            if value.call_method0(name)?.is_truthy()? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Python's `Description`: what follows from a dtype, a shape and strides.
#[derive(FromPyObject)]
pub(super) struct Description {
    pub spec: Py<PyAny>,
    pub view: Py<PyAny>,
    extent: Vec<Py<PyAny>>,
    itemsize: usize,
    reach: usize,
}

pub(super) struct Layout {
    pub description: Description,
    /// The number that a table has given to the description's `view`.
    pub view_number: OnceLock<usize>,
}

pub(super) struct Located<'py> {
    pub kind: Bound<'py, TensorType>,
    pub layout: Arc<Layout>,
    pub address: usize,
    /// The array itself, or the tensor's storage.
    pub owner: Bound<'py, PyAny>,
    is_writable: bool,
}

impl<'py> Located<'py> {
    pub fn is_torch(&self) -> bool {
        self.kind.get().is_torch
    }

    /// The address by which identical views are found. Every empty torch tensor lies at 0, so the
    /// id of its storage stands in.
    pub fn identity(&self) -> usize {
        match self.is_torch() && self.layout.description.reach == 0 {
            true => self.owner.as_ptr().addr(),
            false => self.address,
        }
    }

    /// Python's `Memory`.
    pub fn memory(&self) -> PyResult<Bound<'py, PyTuple>> {
        let (py, address) = (self.owner.py(), self.address);
        match &self.layout.description.extent[..] {
            [nbytes] => (address, nbytes).into_pyobject(py),
            [itemsize, dims] => (address, itemsize, dims).into_pyobject(py),
            _ => unreachable!("an extent is a length, or an item's size and dimensions"),
        }
    }
}

/// The dtype, which is kept so that its address is not used again, and the layout if it is plain.
type Known = (Py<PyAny>, Option<Arc<Layout>>);

/// Asks Python about each distinct layout once, since most tensors share theirs with others.
pub(super) struct Locator {
    /// A `TensorType` for each type.
    types: Py<PyDict>,
    /// By the dtype's address, the shape and the strides.
    layouts: HashMap<Vec<isize>, Known>,
    key: Vec<isize>,
}

impl Locator {
    pub fn new(types: Py<PyDict>) -> Self {
        Self { types, layouts: HashMap::new(), key: Vec::new() }
    }

    /// `None` for anything but a plain tensor whose bytes are all there.
    pub fn locate<'py>(&mut self, value: &Bound<'py, PyAny>) -> PyResult<Option<Located<'py>>> {
        let py = value.py();
        let Some(kind) = self.types.bind(py).get_item(value.get_type())? else { return Ok(None) };
        let kind = kind.cast_into::<TensorType>()?;
        if !kind.get().is_plain(value)? {
            return Ok(None);
        }
        let Some(layout) = self.layout(value, kind.get())? else { return Ok(None) };
        if !kind.get().is_torch {
            let owner = value.clone();
            let found = Exported::of(value, ffi::PyBUF_STRIDES).ok();
            return Ok(found.map(|Exported { address, is_writable, .. }| Located {
                kind,
                layout,
                address,
                owner,
                is_writable,
            }));
        }
        let owner = value.call_method0(intern!(py, "untyped_storage"))?;
        let offset: usize = value.call_method0(intern!(py, "storage_offset"))?.extract()?;
        let Description { itemsize, reach, .. } = layout.description;
        let end = offset.saturating_mul(itemsize).saturating_add(reach);
        if end > owner.call_method0(intern!(py, "nbytes"))?.extract()? {
            return Ok(None);
        }
        let address = value.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok(Some(Located { kind, layout, address, owner, is_writable: true }))
    }

    fn layout(
        &mut self,
        value: &Bound<'_, PyAny>,
        kind: &TensorType,
    ) -> PyResult<Option<Arc<Layout>>> {
        let py = value.py();
        let dtype = value.getattr(intern!(py, "dtype"))?;
        let strides = match kind.is_torch {
            true => value.call_method0(intern!(py, "stride"))?,
            false => value.getattr(intern!(py, "strides"))?,
        };
        self.key.clear();
        self.key.push(dtype.as_ptr().addr() as isize);
        for numbers in [value.getattr(intern!(py, "shape"))?, strides] {
            for number in numbers.cast::<PyTuple>()?.iter_borrowed() {
                self.key.push(number.extract()?);
            }
        }
        if let Some((_, layout)) = self.layouts.get(&self.key) {
            return Ok(layout.clone());
        }
        let description: Option<_> = kind.describe.bind(py).call1((value,))?.extract()?;
        let layout = description
            .map(|description| Arc::new(Layout { description, view_number: OnceLock::new() }));
        self.layouts.insert(self.key.clone(), (dtype.unbind(), layout.clone()));
        Ok(layout)
    }
}

/// What an object's buffer protocol says. It holds for as long as the object keeps its bytes.
pub(super) struct Exported {
    pub address: usize,
    pub len: usize,
    is_writable: bool,
}

impl Exported {
    pub fn of(object: &Bound<'_, PyAny>, flags: std::ffi::c_int) -> PyResult<Self> {
        let mut view = ffi::Py_buffer::new();
        // SAFETY: the GIL is held, and the view is read only between getting and releasing it.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), &mut view, flags) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            let (address, len) = (view.buf.expose_provenance(), view.len as usize);
            let is_writable = view.readonly == 0;
            ffi::PyBuffer_Release(&mut view);
            Ok(Self { address, len, is_writable })
        }
    }
}

/// The memory of each of `targets` that is plain and writable and has exactly its spec.
#[pyfunction]
pub fn locate_targets<'py>(
    types: Py<PyDict>,
    targets: Vec<Bound<'py, PyAny>>,
    specs: Vec<Bound<'py, PyAny>>,
) -> PyResult<Vec<Option<Bound<'py, PyTuple>>>> {
    let mut locator = Locator::new(types);
    let memory = |(target, spec): (_, &Bound<'py, PyAny>)| match locator.locate(target)? {
        Some(found) if found.is_writable && spec.eq(&found.layout.description.spec)? => {
            found.memory().map(Some)
        }
        _ => Ok(None),
    };
    targets.iter().zip(&specs).map(memory).collect()
}
