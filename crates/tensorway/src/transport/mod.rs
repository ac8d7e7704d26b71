//! The ways in which bytes cross from one process to another.
//!
//! A [`Channel`] never blocks, so the same one can be driven by a reader's own thread or by the
//! reactor. Transports do not know each other: `peer` and `object` choose between them.

pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod socket;

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tensorway_sys::copy::{StoreHint, fence};
use tensorway_sys::region::Span;

use crate::memory::ScatterList;
use crate::runtime::wait::{Deadline, Spin};
use crate::{Region, RegionMut, Result};

/// Which way a channel's user wants to move bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// A descriptor, and the events on it that mean that a channel should be tried again.
pub(crate) type Interest<'a> = (BorrowedFd<'a>, PollFlags);

/// An ordered stream of bytes to or from one peer.
pub(crate) trait Channel: Send {
    /// Sends a bounded part of the start of `range`, and says how much: zero if there is no room.
    /// The channel may have staged more than that, so the next call must carry on from there.
    fn send(&mut self, from: &ScatterList<Region>, range: Range<usize>) -> Result<usize>;

    /// Fills a bounded part of the start of `range`, and says how much: zero if nothing has come.
    /// Nothing is written to `into` after it returns.
    fn receive(
        &mut self,
        into: &ScatterList<RegionMut>,
        range: Range<usize>,
        hint: StoreHint,
    ) -> Result<usize>;

    /// The next bytes that have come, where they lie, if this channel can show them so.
    fn peek(&mut self) -> Option<Span<'_>> {
        None
    }

    /// Passes over the first `len` of the bytes that [`Self::peek`] has just shown.
    fn skip(&mut self, _len: usize) {}

    /// The ring, if this is one. Bytes can come back in its slots.
    fn as_ring(&mut self) -> Option<&mut shm::RingChannel> {
        None
    }

    /// How long it pays to retry before sleeping.
    fn spin_time(&self) -> Duration;

    /// What to sleep on, which also fires if the peer dies. Empty if there is work already.
    fn prepare_to_sleep(&mut self, direction: Direction) -> Result<Vec<Interest<'_>>>;
}

/// Fills `range` from `channel` on this thread. `range` shrinks as bytes land, so after a
/// failure it is what is still missing.
pub(crate) fn receive_all(
    channel: &mut dyn Channel,
    into: &ScatterList<RegionMut>,
    range: &mut Range<usize>,
    hint: StoreHint,
    deadline: &Deadline,
) -> Result<()> {
    let mut spin = Spin::new(channel.spin_time());
    let mut run = || {
        while range.start < range.end {
            let received = channel.receive(into, range.clone(), hint)?;
            range.start += received;
            if received > 0 {
                spin.reset();
            } else if !spin.again() {
                let interests = channel.prepare_to_sleep(Direction::Receive)?;
                let mut fds: Vec<_> = interests
                    .into_iter()
                    .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events))
                    .collect();
                if !fds.is_empty() {
                    deadline.poll(&mut fds)?;
                }
            }
            deadline.check()?;
        }
        Ok(())
    };
    let result = run();
    fence();
    result
}
