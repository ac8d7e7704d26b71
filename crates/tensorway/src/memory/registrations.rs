//! The RDMA registrations of one arena or one lent value.
//!
//! They are kept by the memory's owner and end with it. A cache of addresses would outlive the
//! memory, and then serve old bytes.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Once, Weak};

use tensorway_sys::arena::Arena;
use tensorway_sys::fork::{self, ForkGeneration};
use tensorway_sys::region::Span;
use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::{Device, Registered};

/// Memory is registered in windows of this size, as each is first needed. That bounds the time
/// that one registration takes, and lets reads start while later windows are being pinned.
const WINDOW: usize = 256 << 20;

/// Works on the list of every set that has pinned something. No forked child finds it locked.
fn with_all<R>(work: impl FnOnce(&mut Vec<(ForkGeneration, Weak<Registrations>)>) -> R) -> R {
    static ALL: Mutex<Vec<(ForkGeneration, Weak<Registrations>)>> = Mutex::new(Vec::new());
    fork::postponed(|| work(&mut ALL.lock()))
}

/// A device, and the address and length of a window.
type Key = (usize, usize, usize);

pub(crate) struct Registrations {
    windows: Mutex<HashMap<Key, Registered>>,
    /// Whether a forked child gets this memory too.
    inherited: bool,
    listed: Once,
}

/// The arena that some bytes lie in.
pub(crate) struct ArenaMemory {
    pub arena: Arc<Arena>,
    pub registrations: Arc<Registrations>,
}

impl ArenaMemory {
    /// `inherited` says whether a forked child gets the arena too.
    pub fn new(arena: &Arc<Arena>, inherited: bool) -> Arc<Self> {
        Arc::new(Self { arena: arena.clone(), registrations: Registrations::new(inherited) })
    }

    /// Where `bytes` are in the arena, if they are in it.
    pub fn locate(&self, bytes: Span<'_>) -> Option<Range<usize>> {
        let whole = self.arena.addresses();
        let start = bytes.as_ptr().addr().checked_sub(whole.start)?;
        (bytes.len() <= whole.len().checked_sub(start)?).then(|| start..start + bytes.len())
    }
}

impl Registrations {
    pub fn new(inherited: bool) -> Arc<Self> {
        Arc::new(Self { windows: Mutex::default(), inherited, listed: Once::new() })
    }

    pub fn is_inherited(&self) -> bool {
        self.inherited
    }

    /// As much of the start of `range` of the addresses `memory` as one window holds, registered on `device`.
    /// If it has to be, `register` is called with the window; its error comes with that length.
    pub fn get(
        self: &Arc<Self>,
        device: &Arc<Device>,
        memory: Range<usize>,
        range: Range<usize>,
        register: impl FnOnce(usize, usize) -> io::Result<Registered>,
    ) -> Result<Registered, (io::Error, usize)> {
        let start = range.start / WINDOW * WINDOW;
        let len = WINDOW.min(memory.len() - start);
        let key = (Arc::as_ptr(device).addr(), memory.start + start, len);
        let mut windows = self.windows.lock();
        let window = match windows.get(&key) {
            Some(window) => window,
            None => {
                let window = register(start, len).map_err(|error| (error, len))?;
                self.listed.call_once(|| self.list());
                windows.entry(key).or_insert(window)
            }
        };
        Ok(window.slice(range.start - start, range.len().min(start + len - range.start)))
    }

    pub fn is_empty(&self) -> bool {
        self.windows.lock().is_empty()
    }

    /// Runs `discard` while nothing can be registered, and ends the registrations if it has freed
    /// any bytes, since a NIC would go on using the old pages. Transfers that are under way keep
    /// theirs, which stay valid for the blocks that they use.
    pub fn while_discarding(&self, discard: impl FnOnce() -> usize) -> usize {
        let mut windows = self.windows.lock();
        let freed = discard();
        let stale = (freed > 0).then(|| std::mem::take(&mut *windows));
        drop((windows, stale));
        freed
    }

    fn list(self: &Arc<Self>) {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| fork::before_each(before_fork));
        let generation = ForkGeneration::now();
        with_all(|all| {
            if all.len() == all.capacity() {
                all.retain(|(generation, registrations)| {
                    generation.is_current() && registrations.strong_count() > 0
                });
            }
            all.push((generation, Arc::downgrade(self)));
        });
    }

    /// Ends every registration that no transfer is using, to make room under a limit.
    pub fn unpin_idle() {
        unpin(|_| true);
    }
}

fn unpin(chosen: impl Fn(&Registrations) -> bool) {
    let all = with_all(|all| all.clone());
    let ours = all.iter().filter(|(generation, _)| generation.is_current());
    for registrations in ours
        .filter_map(|(_, registrations)| registrations.upgrade())
        .filter(|registrations| chosen(registrations))
    {
        let windows =
            registrations.windows.try_lock().map(|mut windows| std::mem::take(&mut *windows));
        drop(windows);
    }
}

/// The kernel copies pinned pages into a child at once, where it would share others. Each
/// DataLoader worker would then cost as much memory as the whole pool.
extern "C" fn before_fork() {
    unpin(|registrations| registrations.inherited);
}
