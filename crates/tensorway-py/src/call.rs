//! Blocking calls: they give up the GIL, answer Ctrl-C and cancellation, and raise our errors.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pyo3::prelude::*;
use tensorway::{Error, Wait};
use tensorway_sys::sync::Mutex;

/// Stops a call from another thread.
#[pyclass(frozen, module = "tensorway._native")]
#[derive(Default)]
pub struct Cancel(Arc<AtomicBool>);

#[pymethods]
impl Cancel {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The Python exception for `error`.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let room = error.room().map(|room| (room.used, room.wanted, room.capacity));
        let kind = format!("{:?}", error.kind());
        let arguments = (kind, error.to_string(), error.touched(), error.keys(), room);
        let made = py
            .import("tensorway._errors")
            .and_then(|errors| errors.call_method1("from_native", arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// The package has checked that `seconds` is a number and not below zero.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

/// One call, and the exception that a signal handler raised during it, if any.
#[derive(Default)]
pub struct Call(Arc<Mutex<Option<PyErr>>>);

impl Call {
    pub fn wait(&self, timeout: Option<f64>, cancel: Option<&Cancel>) -> Wait {
        let (raised, cancel) = (self.0.clone(), cancel.map(|cancel| cancel.0.clone()));
        let wait = Wait::default().interrupt(move || {
            // Only the main thread runs signal handlers, so no other need wait for the GIL.
            if rustix::thread::gettid() == rustix::process::getpid()
                && let Some(Err(error)) = Python::try_attach(|py| py.check_signals())
            {
                *raised.lock() = Some(error);
                return true;
            }
            cancel.as_ref().is_some_and(|cancel| cancel.load(Ordering::Relaxed))
        });
        match timeout {
            Some(timeout) => wait.timeout(duration(timeout)),
            None => wait,
        }
    }

    /// Has [`Self::run`] raise `error`, whatever its work returns.
    pub fn raise_later(&self, error: PyErr) {
        *self.0.lock() = Some(error);
    }

    /// Runs `work` without the GIL.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let result = py.detach(work);
        let raised = self.0.lock().take();
        raised.map_or_else(|| result.map_err(raise), Err)
    }
}
