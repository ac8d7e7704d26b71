//! A get for which Python says where each tensor or window is to land.

use std::collections::HashSet;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyTuple};
use tensorway::{Get, Ref, RegionMut, Value, Wait};
use tensorway_proto::identity::PeerId;
use tensorway_proto::selection::{Cast, Float};
use tensorway_proto::shards::{Axis, Window};

use crate::buffer::KeepAlive;
use crate::call::{Call, raise};
use crate::merged::Merged;
use crate::node::Node;

type Whole<'py> = (usize, usize, Bound<'py, PyTuple>, String);
/// Where a window lands, and its start, count, step and stride in each dimension.
type Placed = (isize, Vec<(usize, usize, usize, isize)>);
/// The names of two types: from, and to.
pub type Named = (PyBackedStr, PyBackedStr);
pub type Windowed<'py> =
    (Bound<'py, PyTuple>, Vec<Placed>, Bound<'py, PyTuple>, Option<Named>, String);
type Targets<'py> =
    (Vec<Whole<'py>>, Vec<Windowed<'py>>, Vec<(Bound<'py, PyTuple>, String)>, Py<PyAny>);

/// Python's `Failover`.
#[derive(FromPyObject)]
pub struct Failover {
    avoided: HashSet<[u8; 16]>,
    lost: HashSet<[u8; 16]>,
    hasty: bool,
}

impl From<Failover> for tensorway::Failover {
    fn from(Failover { avoided, lost, hasty }: Failover) -> Self {
        let ids = |set: HashSet<_>| set.into_iter().map(PeerId).collect();
        Self { avoided: ids(avoided), lost: ids(lost), hasty }
    }
}

/// Runs one step of a get. If a source fails it, `failover` is told which.
fn step<T: Send>(
    (py, call): (Python<'_>, &Call),
    failover: &Option<Bound<'_, PyAny>>,
    work: impl FnOnce() -> tensorway::Result<T> + Send,
) -> PyResult<T> {
    let mut failed_source = None;
    let result = call.run(py, || work().inspect_err(|error| failed_source = error.failed_source()));
    if let (Some(failover), Some(PeerId(id))) = (failover, failed_source) {
        failover.setattr(intern!(py, "culprit"), id)?;
    }
    result
}

pub fn cast((from, to): &Named) -> PyResult<Cast> {
    let float = |name: &str| match name {
        "float32" => Ok(Float::F32),
        "bfloat16" => Ok(Float::BF16),
        "float16" => Ok(Float::F16),
        other => Err(PyValueError::new_err(format!("cannot cast {other}"))),
    };
    Ok(Cast { from: float(from)?, to: float(to)? })
}

pub fn windows((_, placed, memory, named, _): &Windowed<'_>) -> PyResult<Vec<(isize, Window)>> {
    let (landed, cast) = (memory.get_item(1)?.extract()?, named.as_ref().map(cast).transpose()?);
    let item = cast.map_or(landed, |cast| cast.from.size());
    let axis = |&(start, count, step, stride): &_| Axis { start, count, step, stride };
    let window =
        |(at, axes): &Placed| (*at, Window { item, axes: axes.iter().map(axis).collect(), cast });
    Ok(placed.iter().map(window).collect())
}

pub fn get(
    node: &Node,
    call: &Call,
    (refs, wait): (Vec<&Ref>, Wait),
    plan: &Bound<'_, PyAny>,
) -> PyResult<Vec<Value<RegionMut>>> {
    let (py, count, core) = (plan.py(), refs.len(), &node.node);
    let held: Vec<Bound<Merged>> = plan.getattr(intern!(py, "merged"))?.extract()?;
    let merged: Vec<_> = held.iter().map(|merged| &merged.get().0).collect();
    let passed: Vec<usize> = plan.getattr(intern!(py, "passed_over"))?.extract()?;
    let failover: Option<Bound<PyAny>> = plan.getattr(intern!(py, "failover"))?.extract()?;
    let known = failover.as_ref().map(|known| known.extract::<Failover>()).transpose()?;
    let mut get = step((py, call), &failover, || match known {
        None if passed.is_empty() => core.open(refs, wait),
        known => core.describe(refs, known.map(Into::into).unwrap_or_default(), wait),
    })?;
    if plan.getattr(intern!(py, "relay"))?.is_truthy()? {
        get.relay();
    }
    if plan.getattr(intern!(py, "delta"))?.is_truthy()? {
        get.delta();
    }
    passed.into_iter().for_each(|value| get.pass_over(value));
    merged.iter().for_each(|merged| get.include(merged));

    let metas: Vec<_> = (0..count).map(|value| PyBytes::new(py, get.meta(value))).collect();
    let (wholes, windows, copies, keep): Targets =
        plan.call_method1(intern!(py, "targets"), (metas,))?.extract()?;
    let keep_alive = KeepAlive::new(keep, &node.mailbox);
    let run = || {
        aim(&mut get, &merged, (wholes, windows), &keep_alive)?;
        for (memory, name) in copies {
            get.add_target(keep_alive.target(&memory)?, name).map_err(raise)?;
        }
        step((py, call), &failover, || get.finish_mapped(false))
    };
    let values = run();
    keep_alive.finish(py);
    values
}

fn aim<'a>(
    get: &mut Get<'a>,
    merged: &[&'a tensorway::Merged],
    (wholes, windowed): (Vec<Whole<'_>>, Vec<Windowed<'_>>),
    keep_alive: &Arc<KeepAlive>,
) -> PyResult<()> {
    for (value, buffer, memory, name) in wholes {
        get.land_in(value, buffer, keep_alive.target(&memory)?, name).map_err(raise)?;
    }
    for windowed in windowed {
        let (windows, (source, _, memory, _, name)) = (windows(&windowed)?, windowed);
        let into = (&windows[..], keep_alive.target(&memory)?);
        if source.len() == 2 {
            let (value, tensor): (usize, usize) = source.extract()?;
            get.land_shards((merged[value], tensor), into, name).map_err(raise)?;
        } else {
            let (value, buffer, shape, strides): (_, _, Vec<_>, Vec<_>) = source.extract()?;
            get.land_windows((value, buffer), (&shape, &strides), into, name).map_err(raise)?;
        }
    }
    Ok(())
}
