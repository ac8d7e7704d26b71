//! The Rust side of a ref from `tensorway.merge`.

use std::fmt;
use std::hash::{Hash, Hasher};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tensorway_proto::shards::{Builder, Refusal, Shard};

use crate::call::raise;
use crate::plan::{Failover, Windowed, windows};
use crate::ticket::{Ticket, refs};

type Sizes = Vec<usize>;
type Described =
    (u32, u32, (PyBackedStr, Sizes, Sizes), Option<(Sizes, Sizes, usize)>, Option<u32>);

#[pyclass(frozen, eq, hash, str, module = "tensorway._native")]
pub struct Merged(pub tensorway::Merged);

#[derive(IntoPyObject)]
enum Built {
    Merged(Merged),
    Refused(Vec<Refusal>),
}

#[pymethods]
impl Merged {
    #[staticmethod]
    fn build(
        tickets: Vec<Bound<'_, Ticket>>,
        groups: Vec<Vec<usize>>,
        tensors: usize,
        shards: &Bound<'_, PyAny>,
    ) -> PyResult<Built> {
        let mut builder = Builder::new(tensors);
        for source in shards.try_iter()? {
            for described in source?.try_iter()? {
                let (tensor, buffer, (dtype, shape, strides), position, replica): Described =
                    described?.extract()?;
                let (offset, whole, start) =
                    position.unwrap_or_else(|| (vec![0; shape.len()], shape.clone(), 0));
                let (whole, offset, shape, strides) = (&whole, &offset, &shape, &strides);
                let dtype = &*dtype;
                builder.add(Shard {
                    tensor,
                    buffer,
                    dtype,
                    whole,
                    offset,
                    shape,
                    strides,
                    start,
                    replica,
                });
            }
            builder.end_source();
        }
        let refs = refs(&tickets).into_iter().cloned().collect();
        Ok(match shards.py().detach(|| builder.finish()) {
            Ok(index) => Built::Merged(Self(tensorway::Merged { refs, groups, index })),
            Err(refusals) => Built::Refused(refusals),
        })
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        tensorway::Merged::from_bytes(bytes).map(Self).map_err(raise)
    }

    fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn tickets(&self) -> Vec<Ticket> {
        self.0.refs.iter().cloned().map(Ticket).collect()
    }

    /// The best source of each group, by number, with its ticket.
    fn describers(&self, failover: Failover) -> Vec<(usize, Ticket)> {
        let describe = |source: usize| (source, Ticket(self.0.refs[source].clone()));
        self.0.describers(&failover.into()).into_iter().map(describe).collect()
    }

    #[getter]
    fn tensors(&self) -> usize {
        self.0.index.tensors()
    }

    fn buffers(&self, source: usize) -> Vec<(u32, u32)> {
        self.0.index.buffers(source).unwrap_or_default()
    }

    /// Plans as a get would, and moves nothing: for the benchmark.
    fn count_reads(&self, windowed: Vec<Windowed<'_>>) -> PyResult<usize> {
        let mut all = Vec::new();
        for each in &windowed {
            let tensor: usize = each.0.get_item(1)?.extract()?;
            all.extend(windows(each)?.into_iter().map(|(_, window)| (tensor, window)));
        }
        let reads = self.0.count_reads(&all);
        reads.ok_or_else(|| PyValueError::new_err("a window leaves its tensor"))
    }
}

impl PartialEq for Merged {
    fn eq(&self, other: &Self) -> bool {
        self.0.refs == other.0.refs
    }
}

impl Hash for Merged {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.refs.first().hash(state);
    }
}

impl fmt::Display for Merged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} merged with {} more", self.0.refs[0], self.0.refs.len() - 1)
    }
}
