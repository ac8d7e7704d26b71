//! The channel over a stream socket: vectored, and straight into the destination.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use tensorway_sys::copy::StoreHint;
use tensorway_sys::fork::Fd;
use tensorway_sys::socket::{self, IoVecs, Splicer};
use tensorway_sys::sync::Mutex;

use super::{
    Channel, Direction, Interest, Opened, PathError, Transport, TransportKind, TransportState,
    Usage,
};
use crate::link::{Link, arrived, progress, tcp};
use crate::memory::{MappedFiles, ScatterList};
use crate::{Error, ErrorKind, Region, RegionMut, Result};

/// The most bytes offered to one system call.
const MAX_CALL: usize = 4 << 20;
/// Finely strided bytes are packed this many at a time, which stay in the cache.
const PACKED: usize = 256 << 10;
/// The largest pipe that an ordinary user gets.
const PIPE: usize = 1 << 20;
/// Pinning pages for less than this costs more than copying them.
const MIN_SPLICED_SPAN: usize = 16 << 10;

enum Splicing {
    /// Large spans go by reference, which halves the copying. They must not change until the peer
    /// has them, and only the reactor's threads may drive the channel.
    Allowed,
    Using(Splicer),
    Off,
}

/// The transport that every link has: its own socket, TCP or Unix.
pub(crate) struct Socket;

impl Transport for Socket {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn open(&self, link: &mut Link, usage: Usage, _: bool) -> Result<Option<Opened>, PathError> {
        let splicing = if matches!(usage, Usage::Get) { Splicing::Allowed } else { Splicing::Off };
        if matches!(usage, Usage::Group { .. }) && !link.is_local() {
            // A rank may be minutes late for a collective, and its full window is no sign of death.
            tcp::wait_for_slow_reader(&link.lend_socket()).map_err(Error::from)?;
        }
        Ok(Some(Opened { channel: Stream::on(link, splicing), token: None, nic: None }))
    }

    fn accept(
        &self,
        _: Option<u64>,
        link: &mut Link,
        _: &mut TransportState,
        _: &Mutex<MappedFiles>,
    ) -> Result<Box<dyn Channel>> {
        Ok(Stream::on(link, Splicing::Off))
    }
}

struct Stream {
    socket: Arc<Fd>,
    splicing: Splicing,
    /// Packed bytes, of which those in `unsent` have yet to go.
    packed: Vec<u8>,
    unsent: Range<usize>,
}

impl Stream {
    fn on(link: &Link, splicing: Splicing) -> Box<Self> {
        Box::new(Self { socket: link.lend_socket(), splicing, packed: Vec::new(), unsent: 0..0 })
    }

    /// Puts the start of `range` in the pipe or packs it, or else sends it and says how much.
    fn stage(&mut self, from: &ScatterList<Region>, range: Range<usize>) -> Result<usize> {
        let spans = from.spans(range.start..range.end.min(range.start + MAX_CALL));
        let (count, len) = spans.size();
        if len < range.len().min(MIN_SPLICED_SPAN) {
            self.unsent = 0..range.len().min(PACKED);
            self.packed.resize(self.unsent.end, 0);
            from.read(range.start, self.packed.as_mut_slice().into(), StoreHint::Cached);
            return Ok(0);
        }
        if len >= PACKED && len >= count * MIN_SPLICED_SPAN {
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
            let unsent = IoVecs::from_iter([self.packed[self.unsent.clone()].into()]);
            let sent = progress(socket::send(&self.socket, &unsent));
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
        if spans.size().0 > 0 {
            return arrived(socket::receive(&self.socket, &spans));
        }
        let mut packed = [0; 64 << 10];
        let packed = &mut packed[..range.len().min(64 << 10)];
        let received = arrived(socket::receive(&self.socket, &IoVecs::from_iter([packed.into()])))?;
        into.write(range.start, packed[..received].into(), hint);
        Ok(received)
    }

    fn stop_zero_copy(&mut self) {
        self.splicing = Splicing::Off;
    }

    fn spin_time(&self) -> Duration {
        Duration::ZERO
    }

    fn prepare_to_sleep(&mut self, direction: Direction) -> Result<Vec<Interest<'_>>> {
        let events = if direction == Direction::Send { PollFlags::OUT } else { PollFlags::IN };
        Ok(vec![(self.socket.as_fd(), events)])
    }
}
