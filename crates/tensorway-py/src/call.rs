//! Blocking calls: they give up the GIL, answer Ctrl-C and cancellation, and raise our errors.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tensorway::{Error, Wait};
use tensorway_proto::identity::PeerId;
use tensorway_sys::sync::Mutex;

use crate::exit;

/// A stalled call says so every 50 ms. If it has not for this long, it has moved on.
const STALL_OVER: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Control {
    cancelled: AtomicBool,
    /// When the call last found each peer silent.
    silent: Mutex<HashMap<PeerId, Instant>>,
}

/// Stops a call from another thread, and tells whom it is waiting for.
#[pyclass(frozen, module = "tensorway._native")]
#[derive(Default)]
pub struct Cancel(Arc<Control>);

#[pymethods]
impl Cancel {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set(&self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }

    /// The `source_id` of each peer that is keeping the call waiting.
    fn silent_peers(&self) -> Vec<[u8; 16]> {
        let mut silent = self.0.silent.lock();
        silent.retain(|_, at| at.elapsed() < STALL_OVER);
        silent.keys().map(|peer| peer.0).collect()
    }
}

/// The Python exception for `error`.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let room = error.room().map(|room| (room.used, room.wanted, room.capacity));
        let kind = format!("{:?}", error.kind());
        let arguments =
            (kind, error.to_string(), error.touched(), error.keys(), error.ranks(), room);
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

#[derive(Default)]
struct State {
    /// What a signal handler, a callback or the process's exit has raised during the call.
    raised: Mutex<Option<PyErr>>,
    /// When its latest stall began, and when that was last reported.
    stall: Mutex<Option<(Instant, Instant)>>,
}

impl State {
    fn stalled_since(&self) -> Option<Instant> {
        self.stall.lock().filter(|(_, last)| last.elapsed() < STALL_OVER).map(|(since, _)| since)
    }

    fn should_raise(&self) -> Option<PyErr> {
        // Only the main thread runs signal handlers, so no other need wait for the GIL.
        if rustix::thread::gettid() == rustix::process::getpid() {
            return Python::try_attach(|py| py.check_signals())?.err();
        }
        exit::give_up(|| self.stalled_since())
    }
}

/// One blocking call. Its state is made on first use, which a small collective never gets to.
#[derive(Default)]
pub struct Call(OnceLock<Arc<State>>);

impl Call {
    fn state(&self) -> &Arc<State> {
        self.0.get_or_init(Arc::default)
    }

    pub fn wait(&self, timeout: Option<f64>, cancel: Option<&Cancel>) -> Wait {
        let shared = || (self.state().clone(), cancel.map(|cancel| cancel.0.clone()));
        let (state, control) = shared();
        let wait = Wait::default().interrupt(move || {
            if exit::is_stopped() {
                return true;
            }
            if let Some(error) = state.should_raise() {
                *state.raised.lock() = Some(error);
                return true;
            }
            control.as_ref().is_some_and(|control| control.cancelled.load(Ordering::Relaxed))
        });
        let (state, control) = shared();
        let wait = wait.on_stall(move |peer| {
            let (since, now) = (state.stalled_since(), Instant::now());
            *state.stall.lock() = Some((since.unwrap_or(now), now));
            if let Some((control, peer)) = control.as_ref().zip(peer) {
                control.silent.lock().insert(peer, now);
            }
        });
        match timeout {
            Some(timeout) => wait.timeout(duration(timeout)),
            None => wait,
        }
    }

    /// Has [`Self::run`] raise `error`, whatever its work returns.
    pub fn raise_later(&self, error: PyErr) {
        *self.state().raised.lock() = Some(error);
    }

    /// Runs `work` without the GIL.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let result = py.detach(|| {
            let result = work();
            exit::hang_if_stopped();
            result
        });
        let raised = self.0.get().and_then(|state| state.raised.lock().take());
        raised.map_or_else(|| result.map_err(raise), Err)
    }
}
