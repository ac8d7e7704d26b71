//! What Rust threads leave for Python, since they must never take the GIL: log records to emit,
//! and objects to drop.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwapOption;
use log::{Level, Log, Metadata, Record};
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use tensorway_sys::fork::Fd;
use tensorway_sys::sync::Mutex;

/// Bounds the log's memory while Python is too busy to collect it.
const MAX_RECORDS: usize = 10_000;

/// Lock-free, so that a forked child can always replace it.
static CURRENT: ArcSwapOption<Mailbox> = ArcSwapOption::const_empty();

/// Records as a level of Python's `logging` and a message, and objects.
pub type Mail = (Vec<(u8, String)>, Vec<Py<PyAny>>);

pub struct Mailbox {
    mail: Mutex<Mail>,
    has_mail: AtomicBool,
    /// A Python thread blocks reading this.
    notifier: Fd,
}

impl Mailbox {
    /// Makes the mailbox to which this process logs from now on.
    pub fn install() -> io::Result<Arc<Self>> {
        let notifier = Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC))?;
        let mailbox = Arc::new(Self { mail: Mutex::default(), has_mail: false.into(), notifier });
        CURRENT.store(Some(mailbox.clone()));
        // It fails only because an earlier call has set it.
        let _ = log::set_logger(&Logger);
        Ok(mailbox)
    }

    pub fn fileno(&self) -> RawFd {
        self.notifier.as_raw_fd()
    }

    pub fn discard(&self, object: Py<PyAny>) {
        self.post(|(_, objects)| objects.push(object));
    }

    fn post(&self, add: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail.lock();
        add(&mut mail);
        if !self.has_mail.swap(true, Ordering::Relaxed) {
            let _ = rustix::io::write(&self.notifier, &1u64.to_ne_bytes());
        }
    }

    /// Drops the objects at once, for a caller that has the GIL.
    pub fn drop_objects(&self, py: Python<'_>) {
        if self.has_mail.load(Ordering::Relaxed) {
            let objects = std::mem::take(&mut self.mail.lock().1);
            objects.into_iter().for_each(|object| object.drop_ref(py));
        }
    }

    pub fn collect(&self) -> Option<Mail> {
        self.has_mail.load(Ordering::Relaxed).then(|| {
            let mut mail = self.mail.lock();
            self.has_mail.store(false, Ordering::Relaxed);
            std::mem::take(&mut *mail)
        })
    }
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let level = match record.level() {
            Level::Error => 40,
            Level::Warn => 30,
            Level::Info => 20,
            Level::Debug | Level::Trace => 10,
        };
        if let Some(mailbox) = &*CURRENT.load() {
            let message = record.args().to_string();
            mailbox.post(|(records, _)| {
                records.extend((records.len() < MAX_RECORDS).then_some((level, message)))
            });
        }
    }

    fn flush(&self) {}
}
