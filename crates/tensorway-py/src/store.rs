//! A store's handle, as Python calls it. Whatever there is one of for each key, other than the key
//! itself, crosses as an array.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use tensorway::{Column, Form, Target};
use tensorway_proto::units::parse_size;

use crate::buffer::KeepAlive;
use crate::call::{Call, Cancel, raise};
use crate::node::Node;
use crate::ticket::Ticket;

type Memory<'py> = Vec<Bound<'py, PyTuple>>;
/// The forms, and the bytes of the arrays `form_of` and `lens`.
type Description<'py> = (Vec<Bound<'py, PyBytes>>, Bound<'py, PyBytes>, Bound<'py, PyBytes>);

#[pyclass(frozen, module = "tensorway._native")]
pub struct Store(tensorway::Store);

fn numbers<const N: usize, T>(bytes: &Bound<'_, PyBytes>, read: fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_bytes().as_chunks().0.iter().copied().map(read).collect()
}

fn array<'py, const N: usize, T: Copy>(
    py: Python<'py>,
    numbers: &[T],
    write: impl Fn(T) -> [u8; N],
) -> Bound<'py, PyBytes> {
    PyBytes::new(py, numbers.iter().copied().map(write).collect::<Vec<_>>().as_flattened())
}

fn column((forms, form_of, lens): &Description) -> Column {
    Column {
        forms: forms.iter().map(|form| Form(form.as_bytes().to_vec())).collect(),
        form_of: numbers(form_of, u32::from_ne_bytes),
        lens: numbers(lens, u64::from_ne_bytes),
    }
}

fn description<'py>(py: Python<'py>, Column { forms, form_of, lens }: &Column) -> Description<'py> {
    let form_of = if forms.len() > 1 { &form_of[..] } else { &[] };
    let forms = forms.iter().map(|form| PyBytes::new(py, &form.0)).collect();
    (forms, array(py, form_of, u32::to_ne_bytes), array(py, lens, u64::to_ne_bytes))
}

#[pymethods]
impl Store {
    #[new]
    fn new(units: Vec<Bound<'_, Ticket>>) -> PyResult<Self> {
        let units = units.iter().map(|unit| unit.get().0.clone()).collect();
        tensorway::Store::of(units).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn start(py: Python<'_>, node: &Node, capacity: Option<&str>) -> PyResult<Self> {
        let read = |text: &str| {
            parse_size(text)
                .and_then(|size| size.try_into().ok())
                .filter(|&size| size > 0)
                .ok_or_else(|| {
                    let message = format!(
                        "capacity is {text:?}, but must be a size above zero, such as 8GiB"
                    );
                    let errors = py.import("tensorway._errors");
                    let made =
                        errors.and_then(|errors| errors.call_method1("ConfigError", (message,)));
                    made.map_or_else(|failure| failure, PyErr::from_value)
                })
        };
        let capacity = capacity.map(read).transpose()?;
        Call::default().run(py, || tensorway::Store::new(&node.node, capacity)).map(Self)
    }

    #[staticmethod]
    fn check_batch(keys: usize, fields: usize) -> PyResult<()> {
        tensorway::Store::check_batch(keys, fields).map_err(raise)
    }

    #[staticmethod]
    fn form_room(form: Vec<u8>) -> u64 {
        Form(form).room()
    }

    #[getter]
    fn units(&self) -> Vec<Ticket> {
        self.0.units().iter().cloned().map(Ticket).collect()
    }

    #[allow(clippy::too_many_arguments)]
    fn put<'py>(
        &self,
        py: Python<'py>,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<(String, Description<'py>, Memory<'py>)>,
        keep: Py<PyAny>,
        wait_for_room: bool,
        timeout: Option<f64>,
        cancel: Option<&Cancel>,
    ) -> PyResult<()> {
        let (call, keep_alive) = (Call::default(), KeepAlive::new(keep, &node.mailbox));
        let field = |(name, description, memory): (String, Description, Memory)| {
            let sources = memory.iter().map(|memory| keep_alive.source(memory));
            Ok((name, column(&description), sources.collect::<PyResult<_>>()?))
        };
        let fields = fields.into_iter().map(field).collect::<PyResult<_>>()?;
        let wait = call.wait(timeout, cancel);
        let result = call.run(py, || self.0.put(&node.node, keys, fields, wait_for_room, wait));
        keep_alive.finish(py);
        result
    }

    #[allow(clippy::too_many_arguments)]
    fn get(
        &self,
        py: Python<'_>,
        node: &Node,
        keys: Vec<String>,
        fields: Vec<String>,
        land: Py<PyAny>,
        timeout: Option<f64>,
        cancel: Option<&Cancel>,
    ) -> PyResult<()> {
        let (call, mut keep_alive) = (Call::default(), None::<Arc<KeepAlive>>);
        let mut aim = |py: Python<'_>, columns: &[Column]| -> PyResult<Vec<Vec<Target>>> {
            // What an earlier attempt has landed in makes room first.
            keep_alive.take().into_iter().for_each(|earlier| earlier.finish(py));
            let columns: Vec<_> = columns.iter().map(|column| description(py, column)).collect();
            let (memory, own, names, keep): (Vec<Memory>, Memory, Vec<String>, _) =
                land.bind(py).call1((columns,))?.extract()?;
            let keep_alive = keep_alive.insert(KeepAlive::new(keep, &node.mailbox));
            let aim_at =
                |parts: &Memory| parts.iter().map(|part| keep_alive.target(part)).collect();
            let targets: Vec<Vec<_>> = memory.iter().map(aim_at).collect::<PyResult<_>>()?;
            // The core checks the targets again, but knows neither their names nor the copies.
            let own: Vec<_> = aim_at(&own)?;
            tensorway::check_apart(own.iter(), &names).map_err(raise)?;
            Ok(targets)
        };
        let land = |columns: &[Column]| {
            Python::try_attach(|py| aim(py, columns))?.map_err(|error| call.raise_later(error)).ok()
        };
        let wait = call.wait(timeout, cancel);
        let result = call.run(py, || self.0.get(&node.node, keys, fields, wait, land));
        keep_alive.into_iter().for_each(|keep_alive| keep_alive.finish(py));
        result
    }

    fn contains(
        &self,
        py: Python<'_>,
        node: &Node,
        keys: Vec<String>,
        field: &str,
        timeout: Option<f64>,
        cancel: Option<&Cancel>,
    ) -> PyResult<Vec<bool>> {
        let call = Call::default();
        call.run(py, || self.0.contains(&node.node, keys, field, call.wait(timeout, cancel)))
    }

    fn delete(
        &self,
        py: Python<'_>,
        node: &Node,
        keys: Vec<String>,
        timeout: Option<f64>,
        cancel: Option<&Cancel>,
    ) -> PyResult<()> {
        let call = Call::default();
        call.run(py, || self.0.delete(&node.node, keys, call.wait(timeout, cancel)))
    }

    fn listing(
        &self,
        py: Python<'_>,
        node: &Node,
        whole: bool,
        timeout: Option<f64>,
        cancel: Option<&Cancel>,
    ) -> PyResult<BTreeMap<String, BTreeMap<String, u64>>> {
        let call = Call::default();
        call.run(py, || self.0.list(&node.node, whole, call.wait(timeout, cancel)))
    }

    fn usage(
        &self,
        py: Python<'_>,
        node: &Node,
        timeout: Option<f64>,
    ) -> PyResult<Vec<(String, u64, u64, u64)>> {
        let call = Call::default();
        let units = call.run(py, || self.0.usage(&node.node, call.wait(timeout, None)))?;
        Ok(units
            .into_iter()
            .map(|unit| (unit.name, unit.used, unit.capacity, unit.values))
            .collect())
    }

    fn close(&self, py: Python<'_>, node: &Node, timeout: Option<f64>) -> PyResult<()> {
        let call = Call::default();
        call.run(py, || self.0.close(&node.node, call.wait(timeout, None)))
    }
}
