//! The buffers of a value that this process has put, for code that only reads them.

use pyo3::prelude::*;
use tensorway::Region;

use crate::node::Node;
use crate::ticket::Ticket;

/// Keeps one buffer in place.
#[pyclass(frozen, module = "tensorway._native")]
pub struct View(Region);

#[pymethods]
impl View {
    /// The value's metadata and buffers, if this process has copied it into host memory.
    #[staticmethod]
    fn of(node: &Node, ticket: &Ticket) -> Option<(Vec<u8>, Vec<Self>)> {
        let (meta, buffers) = node.node.view(&ticket.0)?;
        Some((meta, buffers.into_iter().map(Self).collect()))
    }

    #[getter]
    fn memory(&self) -> (usize, usize) {
        (self.0.span().as_ptr().expose_provenance(), self.0.len())
    }
}
