//! Registered buffers, for bytes that are too scattered to read in place or cannot be registered.

use std::sync::Arc;
use std::time::Instant;

use tensorway_sys::sync::Mutex;
use tensorway_sys::verbs::{self, Device, Registered};

use super::devices::with_room;
use crate::memory::{Cache, MIN_HOLD, Pins, Trimmer};
use crate::{RegionMut, Result};

/// The length of each.
pub(super) const STAGE: usize = 2 << 20;
/// Bounds those that a source lends to its readers, however many it has.
const MAX_LENT: usize = 24;
const MAX_IDLE: usize = 16;

#[derive(Clone)]
struct Buffer {
    memory: RegionMut,
    pins: Arc<Pins>,
    /// Whether peers read it, rather than our own reads landing in it.
    exposed: bool,
}

#[derive(Default)]
struct Stock {
    /// Each with the time when it came back.
    idle: Vec<(Buffer, Instant)>,
    lent: usize,
}

impl Cache for Mutex<Stock> {
    fn expire(&self, now: Instant) -> bool {
        let mut stock = self.lock();
        let due = stock.idle.partition_point(|&(_, since)| now - since >= MIN_HOLD);
        let (expired, more) = (stock.idle.drain(..due).collect::<Vec<_>>(), !stock.idle.is_empty());
        drop((stock, expired));
        more
    }
}

/// A process's stock of them.
pub(super) struct Stages(Arc<Mutex<Stock>>, Trimmer);

impl Default for Stages {
    fn default() -> Self {
        let stock = Arc::<Mutex<Stock>>::default();
        let trimmer = Trimmer::new(Arc::downgrade(&stock));
        Self(stock, trimmer)
    }
}

impl Stages {
    /// One for our own reads to land in.
    pub fn landing(&self) -> Result<Stage> {
        self.take(&mut self.0.lock(), false)
    }

    /// Two for a peer to read, unless other peers have them all.
    pub fn packing(&self) -> Result<Option<[Stage; 2]>> {
        let mut stock = self.0.lock();
        if stock.lent >= MAX_LENT {
            return Ok(None);
        }
        let both = (self.take(&mut stock, true), self.take(&mut stock, true));
        drop(stock);
        Ok(Some([both.0?, both.1?]))
    }

    fn take(&self, stock: &mut Stock, exposed: bool) -> Result<Stage> {
        let buffer = match stock.idle.iter().rposition(|(idle, _)| idle.exposed == exposed) {
            Some(index) => stock.idle.remove(index).0,
            None => Buffer { memory: verbs::unforked(STAGE)?, pins: Pins::new(false), exposed },
        };
        stock.lent += usize::from(exposed);
        Ok(Stage { buffer, stock: self.0.clone(), trimmer: self.1.clone() })
    }

    /// Frees the idle ones, and says how many bytes.
    pub fn trim(&self) -> usize {
        let idle = std::mem::take(&mut self.0.lock().idle);
        idle.len() * STAGE
    }
}

/// One buffer, which goes back to the stock when dropped.
pub(super) struct Stage {
    buffer: Buffer,
    stock: Arc<Mutex<Stock>>,
    trimmer: Trimmer,
}

impl Stage {
    pub fn memory(&self) -> &RegionMut {
        &self.buffer.memory
    }

    /// The whole buffer, registered on `device`.
    pub fn on(&self, device: &Arc<Device>) -> Result<Registered> {
        let Buffer { memory, pins, exposed } = &self.buffer;
        let register = |_, _| match exposed {
            true => device.expose(memory.clone().into(), false),
            false => device.pin(memory.clone(), false),
        };
        with_room(device, STAGE, || {
            pins.get(device, memory, 0..STAGE, register).map_err(|(error, _)| error)
        })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let mut stock = self.stock.lock();
        stock.lent -= usize::from(self.buffer.exposed);
        if stock.idle.len() < MAX_IDLE {
            stock.idle.push((self.buffer.clone(), Instant::now()));
            self.trimmer.wake();
        }
    }
}
