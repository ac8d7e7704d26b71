//! The report that `tensorway status` reads from each process. Making it needs no GIL.

use pyo3::prelude::*;
use serde_json::{Map, Value, json};
use tensorway::{Counters, LiveRef, Node, Result};

use crate::call::{Call, duration};

/// JSON with the fields of the classes in `_stats.py`.
pub fn report(node: &Node) -> Result<String> {
    let value = |r: LiveRef| {
        json!({
            "label": r.label,
            "age": r.age.as_secs_f64(),
            "nbytes": r.nbytes,
            "lent": r.lent,
            "readers_left": r.readers_left,
        })
    };
    let path = |(path, c): (&str, Counters)| {
        let counters = json!({
            "transfers": c.transfers,
            "nbytes": c.nbytes,
            "seconds": c.time.as_secs_f64(),
            "errors": c.errors,
            "fallbacks": c.fallbacks,
            "collective_nbytes": c.collective_nbytes,
        });
        (path.to_owned(), counters)
    };
    let report = Map::from_iter([
        ("values".to_owned(), node.stats()?.refs.into_iter().map(value).collect()),
        ("memory".to_owned(), json!(node.memory()?)),
        ("paths".to_owned(), node.counters()?.into_iter().map(path).collect()),
    ]);
    Ok(Value::Object(report).to_string())
}

/// The report of another process on this host.
#[pyfunction]
pub fn read_status(py: Python<'_>, ticket: &[u8], timeout: f64) -> PyResult<String> {
    Call::default().run(py, || tensorway::read_status(ticket, duration(timeout)))
}
