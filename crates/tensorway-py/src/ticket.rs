//! The Rust side of `tensorway.Ref`.

use pyo3::prelude::*;
use tensorway::Ref;

use crate::call::raise;

#[pyclass(frozen, eq, hash, str = "{0}", module = "tensorway._native")]
#[derive(PartialEq, Hash)]
pub struct Ticket(pub Ref);

pub fn refs<'a>(tickets: &'a [Bound<'_, Ticket>]) -> Vec<&'a Ref> {
    tickets.iter().map(|ticket| &ticket.get().0).collect()
}

#[pymethods]
impl Ticket {
    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        Ref::from_bytes(bytes).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn from_token(token: &str) -> PyResult<Self> {
        Ref::from_token(token).map(Self).map_err(raise)
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn to_token(&self) -> String {
        self.0.to_token()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.nbytes()
    }

    #[getter]
    fn source_id(&self) -> [u8; 16] {
        self.0.source_id()
    }

    #[getter]
    fn is_on_this_host(&self) -> bool {
        self.0.is_on_this_host()
    }

    #[getter]
    fn label(&self) -> Option<&str> {
        self.0.label()
    }
}
