//! What calls do while the process exits. `python/tensorway/_runtime/shutdown.py` says when each step comes.

use std::sync::OnceLock;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// How long a call may keep an exiting process waiting without getting any further.
const EXIT_WAIT: Duration = Duration::from_secs(2);

static BEGUN: OnceLock<(Instant, Py<PyAny>)> = OnceLock::new();
static LAST_THREAD: OnceLock<ThreadId> = OnceLock::new();

/// From now on, a stalled call runs `give_up` now and then, and ends with whatever that raises.
#[pyfunction]
pub fn begin_exit(give_up: Py<PyAny>) {
    BEGUN.get_or_init(|| (Instant::now(), give_up));
}

/// From now on, the calls of all other threads stop, and never return.
#[pyfunction]
pub fn stop_other_threads() {
    LAST_THREAD.get_or_init(|| thread::current().id());
}

pub fn is_stopped() -> bool {
    LAST_THREAD.get().is_some_and(|last| *last != thread::current().id())
}

/// Call without the GIL.
pub fn hang_if_stopped() {
    while is_stopped() {
        thread::park();
    }
}

/// The exception that ends this thread's call, if it is to end. `stalled` says since when it has
/// been waiting in vain.
pub fn give_up(stalled: impl FnOnce() -> Option<Instant>) -> Option<PyErr> {
    let (begun, give_up) = BEGUN.get()?;
    if stalled()?.max(*begun).elapsed() < EXIT_WAIT {
        return None;
    }
    Python::try_attach(|py| give_up.call0(py))?.err()
}
