//! The channel over a stream socket: vectored, and straight into the destination.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use tensorway_sys::copy::StoreHint;
use tensorway_sys::fork::Fd;
use tensorway_sys::socket::{self, Splicer};

use super::{Channel, Direction, Interest};
use crate::link::{arrived, progress};
use crate::memory::ScatterList;
use crate::{ErrorKind, Region, RegionMut, Result};

/// The most bytes offered to one system call.
const MAX_CALL: usize = 4 << 20;
/// Finely strided bytes are packed this many at a time, which stay in the cache.
const PACKED: usize = 256 << 10;
/// The largest pipe that an ordinary user gets.
const PIPE: usize = 1 << 20;
/// Pinning pages for less than this costs more than copying them.
const MIN_SPLICED_SPAN: usize = 16 << 10;

enum Splicing {
    Allowed,
    Using(Splicer),
    Off,
}

pub(crate) struct Stream {
    socket: Arc<Fd>,
    splicing: Splicing,
    /// Packed bytes, of which those in `unsent` have yet to go.
    packed: Vec<u8>,
    unsent: Range<usize>,
}

impl Stream {
    /// A channel that has finished with the sender's memory whenever `send` returns.
    pub fn new(socket: Arc<Fd>) -> Self {
        Self { socket, splicing: Splicing::Off, packed: Vec::new(), unsent: 0..0 }
    }

    /// A channel that sends large spans by reference, which halves the copying. They must not
    /// change until the peer has them, and only the reactor's threads may drive it.
    pub fn by_reference(socket: Arc<Fd>) -> Self {
        Self { splicing: Splicing::Allowed, ..Self::new(socket) }
    }

    /// Puts the start of `range` in the pipe or packs it, or else sends it and says how much.
    fn stage(&mut self, from: &ScatterList<Region>, range: Range<usize>) -> Result<usize> {
        let spans = from.spans(range.start..range.end.min(range.start + MAX_CALL));
        let len: usize = spans.iter().map(|span| span.len()).sum();
        if len < range.len().min(MIN_SPLICED_SPAN) {
            self.unsent = 0..range.len().min(PACKED);
            self.packed.resize(self.unsent.end, 0);
            from.read(range.start, self.packed.as_mut_slice().into(), StoreHint::Cached);
            return Ok(0);
        }
        if len >= PACKED && len >= spans.len() * MIN_SPLICED_SPAN {
            // Sandboxes may forbid splicing, and some memory cannot be pinned.
            if matches!(self.splicing, Splicing::Allowed) {
                self.splicing = Splicer::new(PIPE).map_or(Splicing::Off, Splicing::Using);
            }
            if let Splicing::Using(pipe) = &mut self.splicing {
                if pipe.take(&spans).is_ok() {
                    return Ok(0);
                }
                self.splicing = Splicing::Off;
            }
        }
        progress(socket::send(&self.socket, &spans))
    }

    /// Sends what is staged. `None` if nothing is.
    fn send_staged(&mut self) -> Option<Result<usize>> {
        if !self.unsent.is_empty() {
            let sent =
                progress(socket::send(&self.socket, &[self.packed[self.unsent.clone()].into()]));
            return Some(sent.inspect(|sent| self.unsent.start += sent));
        }
        let Splicing::Using(pipe) = &mut self.splicing else { return None };
        if pipe.held() == 0 {
            return None;
        }
        match progress(pipe.flush(&self.socket)) {
            Err(error) if error.kind() == ErrorKind::System => {
                self.splicing = Splicing::Off;
                None
            }
            sent => Some(sent),
        }
    }
}

impl Channel for Stream {
    fn send(&mut self, from: &ScatterList<Region>, range: Range<usize>) -> Result<usize> {
        if let Some(sent) = self.send_staged() {
            return sent;
        }
        let sent = self.stage(from, range)?;
        self.send_staged().unwrap_or(Ok(sent))
    }

    fn receive(
        &mut self,
        into: &ScatterList<RegionMut>,
        range: Range<usize>,
        hint: StoreHint,
    ) -> Result<usize> {
        let spans = into.spans(range.start..range.end.min(range.start + MAX_CALL));
        if !spans.is_empty() {
            return arrived(socket::receive(&self.socket, &spans));
        }
        let mut packed = [0; 64 << 10];
        let packed = &mut packed[..range.len().min(64 << 10)];
        let received = arrived(socket::receive(&self.socket, &[(&mut *packed).into()]))?;
        into.write(range.start, packed[..received].into(), hint);
        Ok(received)
    }

    fn spin_time(&self) -> Duration {
        Duration::ZERO
    }

    fn prepare_to_sleep(&mut self, direction: Direction) -> Result<Vec<Interest<'_>>> {
        let events = if direction == Direction::Send { PollFlags::OUT } else { PollFlags::IN };
        Ok(vec![(self.socket.as_fd(), events)])
    }
}
