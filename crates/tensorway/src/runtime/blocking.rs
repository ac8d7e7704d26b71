//! Threads for what would hold up the reactor: warming memory, and getting a remote writer's bytes.

use std::collections::VecDeque;
use std::sync::Arc;

use tensorway_sys::sync::Mutex;

use crate::{Error, ErrorKind, Result};

/// They mostly wait, so there are enough for healthy writers beside some frozen ones.
const MAX_THREADS: usize = 32;

#[derive(Default)]
struct State {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

/// A thread ends when it finds nothing to do, so an idle unit has none.
#[derive(Default)]
pub(crate) struct BlockingPool(Arc<Mutex<State>>);

impl BlockingPool {
    pub fn run(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = self.0.lock();
        if state.threads < MAX_THREADS {
            let shared = self.0.clone();
            let next = move || {
                let mut state = shared.lock();
                let next = state.waiting.pop_front();
                state.threads -= usize::from(next.is_none());
                next
            };
            let work = move || std::iter::from_fn(next).for_each(|task| task());
            match tensorway_sys::thread::spawn("tensorway-block", work) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => {
                    let message = format!("cannot start a thread: {error}");
                    return Err(Error::new(ErrorKind::Capacity, message));
                }
                Err(_) => {}
            }
        }
        state.waiting.push_back(Box::new(task));
        Ok(())
    }
}
