//! The objects whose lives keep values alive.

use std::sync::{Arc, Weak};

use pyo3::prelude::*;
use tensorway::{Position, Ref};

use crate::buffer::KeepAlive;
use crate::call::{Call, Cancel, duration};
use crate::mailbox::Mailbox;
use crate::node::Node;
use crate::ticket::Ticket;

/// Releases a value of this process when it is dropped, unless the value has been pinned.
#[pyclass(frozen, module = "tensorway._native")]
pub struct Owner {
    reference: Ref,
    node: Arc<tensorway::Node>,
    mailbox: Arc<Mailbox>,
}

impl Owner {
    pub fn new(node: &Node, reference: Ref) -> Self {
        Self { reference, node: node.node.clone(), mailbox: node.mailbox.clone() }
    }
}

#[pymethods]
impl Owner {
    #[getter]
    fn ticket(&self) -> Ticket {
        Ticket(self.reference.clone())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // It fails in a forked child, where neither the value nor the mailbox is ours.
        if self.node.abandon(&self.reference).is_ok() {
            Python::try_attach(|py| self.mailbox.drop_objects(py));
        }
    }
}

/// Tells whether the core still holds what was given to `amend`.
#[pyclass(frozen, module = "tensorway._native")]
pub struct Kept(pub Weak<KeepAlive>);

#[pymethods]
impl Kept {
    fn __bool__(&self) -> bool {
        self.0.strong_count() > 0
    }
}

#[pyclass(frozen, module = "tensorway._native")]
pub struct Subscription(tensorway::Subscription);

#[pymethods]
impl Subscription {
    #[new]
    fn new(ticket: &Ticket) -> Self {
        Self(tensorway::Subscription::new(ticket.0.clone()))
    }

    fn read(
        &self,
        py: Python<'_>,
        node: &Node,
        reached: Option<u64>,
        timeout: f64,
        cancel: Option<&Cancel>,
    ) -> PyResult<Vec<u8>> {
        let call = Call::default();
        call.run(py, || self.0.read(&node.node, reached, call.wait(Some(timeout), cancel)))
    }
}

#[pyclass(frozen, module = "tensorway._native")]
pub struct Positions(pub Arc<tensorway::Positions>);

#[pymethods]
impl Positions {
    fn poll(&self, py: Python<'_>, longest: f64) -> PyResult<Vec<Option<(String, u64, bool)>>> {
        let call = Call::default();
        let all = call.run(py, || self.0.poll(duration(longest), call.wait(None, None)))?;
        let fields = |it: Position| (it.name.to_string(), it.reached, it.connected);
        Ok(all.into_iter().map(|position| position.map(fields)).collect())
    }
}
