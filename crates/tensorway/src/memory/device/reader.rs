//! Reads a scatter list that is partly on devices, a window at a time. The device fills the next
//! window while this one is being used.

use std::collections::VecDeque;
use std::ops::Range;

use tensorway_sys::device::Move;

use super::slots::SlotAllocator;
use super::{CopyHandle, pair};
use crate::memory::derived::Derived;
use crate::memory::{ScatterList, Source};
use crate::runtime::wait::Deadline;
use crate::{Error, Region, Result};

const WINDOWS: usize = 2;

struct Window {
    /// Its place in the scatter list.
    range: Range<usize>,
    /// The same bytes on the host, once the copying has ended.
    bytes: ScatterList<Region>,
    copying: Option<CopyHandle>,
}

/// Every call must be for the same scatter list.
#[derive(Default)]
pub(crate) struct DeviceReader(VecDeque<Window>);

impl DeviceReader {
    /// Whether the start of `wanted`, which is not empty, is on the host. If not, `wake` is called
    /// when it may be.
    pub fn poll(
        &mut self,
        from: &ScatterList<Region>,
        wanted: Range<usize>,
        wake: impl FnOnce() + Send + 'static,
    ) -> Result<bool> {
        self.advance(from, wanted)?.map_or(Ok(true), |copying| copying.poll(wake))
    }

    pub fn wait(
        &mut self,
        from: &ScatterList<Region>,
        wanted: Range<usize>,
        deadline: &Deadline,
    ) -> Result<()> {
        self.advance(from, wanted)?.map_or(Ok(()), |copying| copying.wait(deadline))
    }

    /// Once it is on the host: as much of the start of `wanted` as is, as a range of a scatter
    /// list.
    pub fn ready(&self, wanted: Range<usize>) -> (&ScatterList<Region>, Range<usize>) {
        let Window { range, bytes, .. } = &self.0[0];
        (bytes, wanted.start - range.start..wanted.end.min(range.end) - range.start)
    }

    fn advance(
        &mut self,
        from: &ScatterList<Region>,
        wanted: Range<usize>,
    ) -> Result<Option<&CopyHandle>> {
        while self.0.front().is_some_and(|window| !window.range.contains(&wanted.start)) {
            self.0.pop_front();
        }
        while let start = self.0.back().map_or(wanted.start, |last| last.range.end)
            && (start < wanted.end && self.0.len() < WINDOWS)
        {
            let (mut room, mut moves) = (SlotAllocator::new(1), Vec::new());
            let bytes = mirror(from, start..wanted.end, &mut room, &mut moves);
            if bytes.len() == 0 {
                return Err(Error::protocol("a cast of an element that is on two devices"));
            }
            let copying = room.device.map(|device| device.submit(moves));
            self.0.push_back(Window { range: start..start + bytes.len(), bytes, copying });
        }
        Ok(self.0[0].copying.as_ref())
    }
}

/// As much of the start of `range` as there is room for, in host memory that `moves` will fill.
fn mirror(
    from: &ScatterList<Region>,
    range: Range<usize>,
    room: &mut SlotAllocator,
    moves: &mut Vec<Move>,
) -> ScatterList<Region> {
    let (mut bytes, start) = (ScatterList::default(), range.start);
    for (view, part, at) in from.parts(range) {
        if bytes.len() < at - start {
            break;
        }
        if let Some(&Derived::Cast { ref of, cast }) = view.derivation()
            && of.is_on_device()
        {
            // The host converts the elements.
            let (from_size, to_size) = (cast.from.size(), cast.to.size());
            let elements = part.start / to_size * from_size..part.end.div_ceil(to_size) * from_size;
            let of = mirror(of, elements, room, moves);
            let (len, skip) = (cast.yields(of.len()), part.start % to_size);
            if len > 0 {
                let cast = Source::derived(len, Derived::Cast { of, cast });
                bytes.push_part(skip..len.min(skip + part.len()), cast);
            }
        } else if let Some(device) = view.device() {
            let Some(slot) = room.take(device, part.len()) else { break };
            pair(moves, (&slot.clone().into(), 0), (view, part.start..part.start + slot.len()));
            bytes.push(Region::from(slot).into());
        } else {
            bytes.push_part(part, view.clone());
        }
    }
    bytes
}
