//! What a forked child must not keep.
//!
//! A child has none of our threads, may inherit a lock that is held for ever, and would hide its
//! parent's death by keeping its sockets open. So it closes our descriptors at once and never
//! runs the destructors of what it inherited.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockWriteGuard};

static FORKS: AtomicU32 = AtomicU32::new(0);
// The standard mutex is a bare futex, so a child may unlock it.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static GATE_OVER_FORK: RefCell<Option<RwLockWriteGuard<'static, ()>>> =
        const { RefCell::new(None) };
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> =
        const { RefCell::new(None) };
}

fn open_descriptors() -> MutexGuard<'static, BTreeSet<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    GATE_OVER_FORK.set(Some(GATE.write().unwrap_or_else(PoisonError::into_inner)));
    HELD_OVER_FORK.set(Some(open_descriptors()));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
    GATE_OVER_FORK.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(mut open) = HELD_OVER_FORK.take() {
        for &fd in open.iter() {
            // SAFETY: each is owned by an `Fd` of the parent's era, which will not use it again.
            unsafe { libc::close(fd) };
        }
        std::mem::forget(std::mem::take(&mut *open));
    }
    GATE_OVER_FORK.take();
}

/// Runs `work`, which may be slow but must not call this again, while no fork can happen.
pub fn postponed<R>(work: impl FnOnce() -> R) -> R {
    ForkGeneration::now();
    let _gate = GATE.read().unwrap_or_else(PoisonError::into_inner);
    work()
}

/// Has `hook` run in the forking thread ahead of every fork, before forks are locked out.
pub fn before_each(hook: extern "C" fn()) {
    // Handlers run in reverse order of registration, so ours must be there first.
    ForkGeneration::now();
    // SAFETY: the handler is a plain function that lives as long as this library.
    unsafe { libc::pthread_atfork(Some(hook), None, None) };
}

/// Identifies a process between forks: a forked child has a new generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkGeneration(u32);

impl ForkGeneration {
    /// The present era.
    pub fn now() -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handlers are plain functions that live as long as this library.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in a child forked since this era began.
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A value that only the process that made it will drop.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    generation: ForkGeneration,
}

impl<T> ProcessLocal<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), generation: ForkGeneration::now() }
    }

    /// True in a forked child, which must not use the value.
    pub fn is_inherited(&self) -> bool {
        !self.generation.is_current()
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: the value is dropped here alone, and never used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A descriptor that a forked child does not inherit.
#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    generation: ForkGeneration,
}

impl Fd {
    /// Opens a descriptor while no fork can happen. `open` must not block or use another `Fd`'s
    /// constructor or destructor.
    pub fn open<E: Into<io::Error>>(open: impl FnOnce() -> Result<OwnedFd, E>) -> io::Result<Self> {
        Self::open_many(|adopt| open().map(adopt).map_err(Into::into))
    }

    /// Like [`Self::open`], for a call that yields any number of descriptors: pass each to the
    /// given function, and return them all.
    pub fn open_many<R>(open: impl FnOnce(&mut dyn FnMut(OwnedFd) -> Self) -> R) -> R {
        let generation = ForkGeneration::now();
        let mut all = open_descriptors();
        open(&mut |fd| {
            let raw = fd.into_raw_fd();
            all.insert(raw);
            Self { raw, generation }
        })
    }

    /// Gives the descriptor up without closing it, to a library that will.
    pub(crate) fn disown(self) {
        open_descriptors().remove(&self.raw);
        std::mem::forget(self);
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.generation.is_current(), "a descriptor was used across a fork");
        // SAFETY: in its own era the descriptor stays open until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.raw) }
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.generation.is_current() {
            let mut all = open_descriptors();
            all.remove(&self.raw);
            // SAFETY: we own the descriptor, and no fork has closed it.
            unsafe { libc::close(self.raw) };
        }
    }
}
