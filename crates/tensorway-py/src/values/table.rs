//! Numbers the distinct dense tensors of a value as it is pickled.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{IntoPyObjectExt, intern};

use super::locate::{Located, Locator};

/// A tensor's [identity](Located::identity), and the number of its view.
type ViewKey = (usize, usize);

/// Its own tables hold no Python containers, so the garbage collector has none to pass over. They
/// are trees, since addresses mostly come in order, and a large hash table would miss the cache.
#[pyclass(module = "tensorway._native")]
pub struct BufferTable {
    #[pyo3(get)]
    specs: Py<PyList>,
    #[pyo3(get)]
    memory: Py<PyList>,
    #[pyo3(get)]
    keep: Py<PyList>,
    is_lent: bool,
    locator: Locator,
    /// The function that stands for a buffer in the pickle.
    leaf: Py<PyAny>,
    view_numbers: Py<PyDict>,
    by_view: BTreeMap<ViewKey, usize>,
    /// Each tensor's buffer by its id, and the tensor, so that its id is not used again.
    by_id: BTreeMap<usize, (usize, Py<PyAny>)>,
}

impl BufferTable {
    fn number_of(&self, view: &Bound<'_, PyAny>) -> PyResult<usize> {
        let numbers = self.view_numbers.bind(view.py());
        if let Some(number) = numbers.get_item(view)? {
            return number.extract();
        }
        numbers.set_item(view, numbers.len())?;
        Ok(numbers.len() - 1)
    }

    fn push(&mut self, key: ViewKey, [spec, memory, keep]: [&Bound<PyAny>; 3]) -> PyResult<usize> {
        let py = spec.py();
        let index = self.specs.bind(py).len();
        self.specs.bind(py).append(spec)?;
        self.memory.bind(py).append(memory)?;
        self.keep.bind(py).append(keep)?;
        self.by_view.insert(key, index);
        Ok(index)
    }

    /// `None` if it is to be lent and cannot be.
    fn add_located(&mut self, tensor: &Bound<PyAny>, found: &Located) -> PyResult<Option<usize>> {
        let (py, layout) = (tensor.py(), &found.layout);
        if layout.view_number.get().is_none() {
            let _ = layout.view_number.set(self.number_of(layout.description.view.bind(py))?);
        }
        let key = (found.identity(), *layout.view_number.wait());
        let index = match self.by_view.get(&key) {
            Some(&index) => index,
            None => {
                let keep = match self.is_lent {
                    true => found.kind.get().lend.bind(py).call1((tensor, &found.owner))?,
                    false => found.owner.clone(),
                };
                if keep.is_none() {
                    return Ok(None);
                }
                self.push(key, [layout.description.spec.bind(py), found.memory()?.as_any(), &keep])?
            }
        };
        self.assign(tensor, index);
        Ok(Some(index))
    }

    /// The arguments of `leaf` for a plain tensor.
    fn leaf_arguments(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyAny>>> {
        let py = value.py();
        let Some(found) = self.locator.locate(value)? else { return Ok(None) };
        let Some(index) = self.add_located(value, &found)? else { return Ok(None) };
        Ok(Some(match found.is_torch() {
            true => (index, value.getattr(intern!(py, "requires_grad"))?).into_py_any(py)?,
            false => (index,).into_py_any(py)?,
        }))
    }
}

#[pymethods]
impl BufferTable {
    #[new]
    fn new(py: Python<'_>, types: Py<PyDict>, leaf: Py<PyAny>, is_lent: bool) -> Self {
        let list = || PyList::empty(py).unbind();
        Self {
            specs: list(),
            memory: list(),
            keep: list(),
            is_lent,
            locator: Locator::new(types),
            leaf,
            view_numbers: PyDict::new(py).unbind(),
            by_view: BTreeMap::new(),
            by_id: BTreeMap::new(),
        }
    }

    fn find(&self, address: usize, view: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        Ok(self.by_view.get(&(address, self.number_of(view)?)).copied())
    }

    fn add(
        &mut self,
        address: usize,
        view: &Bound<'_, PyAny>,
        spec: &Bound<'_, PyAny>,
        memory: &Bound<'_, PyAny>,
        keep: &Bound<'_, PyAny>,
    ) -> PyResult<usize> {
        self.push((address, self.number_of(view)?), [spec, memory, keep])
    }

    /// Notes that `tensor` has the buffer `index`.
    fn assign(&mut self, tensor: &Bound<'_, PyAny>, index: usize) {
        self.by_id.insert(tensor.as_ptr().addr(), (index, tensor.clone().unbind()));
    }

    /// Adds items until one is not a plain torch tensor or requires grad, and gives their buffers.
    fn add_leading(&mut self, items: &Bound<'_, PyList>) -> PyResult<Vec<usize>> {
        let (mut indices, grad) = (Vec::new(), intern!(items.py(), "requires_grad"));
        for item in items {
            if let Some(found) = self.locator.locate(&item)?.filter(Located::is_torch)
                && !item.getattr(grad)?.is_truthy()?
                && let Some(index) = self.add_located(&item, &found)?
            {
                indices.push(index);
            } else {
                break;
            }
        }
        Ok(indices)
    }

    /// A pickler's `reducer_override`, which leaves all but plain tensors to `otherwise`.
    fn reduce(
        this: &Bound<'_, Self>,
        otherwise: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<Py<PyAny>> {
        // The borrow ends here, since `otherwise` adds to the table too.
        let arguments = this.try_borrow_mut()?.leaf_arguments(value)?;
        match arguments {
            Some(arguments) => (&this.try_borrow()?.leaf, arguments).into_py_any(this.py()),
            None => Ok(otherwise.call1((value,))?.unbind()),
        }
    }

    /// The buffer of each tensor that has one, by its place.
    fn buffers_of<'py>(
        &self,
        places: &Bound<'py, PyList>,
        tensors: &Bound<'py, PyList>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let buffers = PyDict::new(tensors.py());
        for (place, tensor) in places.iter().zip(tensors) {
            if let Some((index, _)) = self.by_id.get(&tensor.as_ptr().addr()) {
                buffers.set_item(place, index)?;
            }
        }
        Ok(buffers)
    }
}
