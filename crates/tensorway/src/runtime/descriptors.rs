//! Keeps idle connections and unused files from taking descriptors that something else needs.
//!
//! The kernel gives out the lowest free number, so a new descriptor's number says how many are open.

use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError, Weak};

use rustix::process::{Resource, getrlimit};
use tensorway_sys::fork::{self, Fd, ForkGeneration};

use crate::Result;

/// So many at least are left to the program's own files.
const MIN_MARGIN: usize = 16;

/// Something that keeps descriptors open for later use.
pub(crate) trait Idle: Send + Sync {
    /// Closes those that are not in use, and says whether there were any.
    fn close_idle(&self) -> bool;
}

/// Descriptors belong to the process, so all of its nodes share one list.
fn with_all<R>(work: impl FnOnce(&mut Vec<(ForkGeneration, Weak<dyn Idle>)>) -> R) -> R {
    static ALL: Mutex<Vec<(ForkGeneration, Weak<dyn Idle>)>> = Mutex::new(Vec::new());
    fork::postponed(|| work(&mut ALL.lock().unwrap_or_else(PoisonError::into_inner)))
}

pub(crate) fn register(holder: Weak<impl Idle + 'static>) {
    with_all(|all| {
        all.retain(|(generation, holder)| generation.is_current() && holder.strong_count() > 0);
        all.push((ForkGeneration::now(), holder));
    });
}

/// Closes every descriptor of ours that is not in use, and says whether there were any.
pub(crate) fn close_idle() -> bool {
    let all = with_all(|all| all.clone());
    let ours = all.iter().filter(|(generation, _)| generation.is_current());
    ours.filter_map(|(_, holder)| holder.upgrade()).filter(|holder| holder.close_idle()).count() > 0
}

/// Runs `open`, and once more if it lacked a descriptor and idle ones could be closed.
pub(crate) fn retry_with_room<T>(mut open: impl FnMut() -> Result<T>) -> Result<T> {
    match open() {
        Err(error) if error.is_out_of_descriptors() && close_idle() => open(),
        result => result,
    }
}

/// This process's `ulimit -n`.
pub(crate) fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// How many descriptors were open when `new` was made, at least.
pub(crate) fn open_before(new: &Fd) -> usize {
    new.as_raw_fd() as usize
}

/// Whether the process is about to run out with so many `open`.
pub(crate) fn are_scarce(open: usize) -> bool {
    let limit = limit();
    open >= limit.saturating_sub(MIN_MARGIN.max(limit / 8))
}
