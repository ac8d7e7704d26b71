//! Host memory that stands in for some ranges of a scatter list, with copies that nobody has to
//! wait for.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tensorway_sys::device::Move;

use super::slots::SlotAllocator;
use super::{CopyHandle, Device, pair};
use crate::memory::ScatterList;
use crate::{Region, RegionMut, Result, Wait};

/// How long after its call has failed a copy may go on before the device counts as hung.
const GRACE: Duration = Duration::from_secs(30);

pub(crate) struct HostMirror<R> {
    /// The ranges end to end, all on the host. What was there already stands for itself.
    pub bytes: ScatterList<R>,
    /// What is on devices, and the stand-in for each element of that.
    on_device: ScatterList<R>,
    on_host: Vec<RegionMut>,
}

impl<R: Borrow<Region> + Clone + From<RegionMut>> HostMirror<R> {
    pub fn new(of: &ScatterList<R>, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let (mut bytes, mut on_device, mut on_host) =
            (ScatterList::default(), ScatterList::default(), Vec::new());
        let mut room = SlotAllocator::new(1);
        for (view, mut part, _) in ranges.into_iter().flat_map(|range| of.parts(range)) {
            let Some(device) = view.device() else {
                bytes.push_part(part, view.clone());
                continue;
            };
            while !part.is_empty() {
                let Some(slot) = room.take(device, part.len()) else {
                    room = SlotAllocator::new(1);
                    continue;
                };
                let len = Region::len(&slot);
                on_device.push_part(part.start..part.start + len, view.clone());
                bytes.push(R::from(slot.clone()).into());
                on_host.push(slot);
                part.start += len;
            }
        }
        Self { bytes, on_device, on_host }
    }
}

impl HostMirror<Region> {
    /// Starts to fill the host memory.
    pub fn load(&self, copies: &mut PendingCopies) {
        load(&self.on_device, &self.on_host, copies);
    }
}

impl HostMirror<RegionMut> {
    /// Starts to fill the host memory.
    pub fn load(&self, copies: &mut PendingCopies) {
        load(&self.on_device.read_only(), &self.on_host, copies);
    }

    /// Starts to write the host memory back.
    pub fn store(self, copies: &mut PendingCopies) {
        let mut jobs = Jobs::default();
        for ((view, part, _), slot) in
            self.on_device.parts(0..self.on_device.len()).zip(self.on_host)
        {
            let Some(device) = view.device() else { continue };
            pair(jobs.of(device), (view, part.start), (&Region::from(slot).into(), 0..part.len()));
        }
        jobs.submit(copies);
    }
}

fn load(on_device: &ScatterList<Region>, on_host: &[RegionMut], copies: &mut PendingCopies) {
    let mut jobs = Jobs::default();
    for ((view, part, _), slot) in on_device.parts(0..on_device.len()).zip(on_host) {
        let Some(device) = view.device() else { continue };
        pair(jobs.of(device), (&slot.clone().into(), 0), (view, part));
    }
    jobs.submit(copies);
}

#[derive(Default)]
struct Jobs(Vec<(Arc<Device>, Vec<Move>)>);

impl Jobs {
    fn of(&mut self, device: &Arc<Device>) -> &mut Vec<Move> {
        let known = self.0.iter().position(|(other, _)| Arc::ptr_eq(other, device));
        let index = known.unwrap_or_else(|| {
            self.0.push((device.clone(), Vec::new()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    fn submit(self, copies: &mut PendingCopies) {
        copies.0.extend(self.0.into_iter().map(|(device, moves)| device.submit(moves)));
    }
}

/// Copies that have been started. Once this has been dropped, none of them goes on.
#[derive(Default)]
pub(crate) struct PendingCopies(Vec<CopyHandle>);

impl PendingCopies {
    /// Whether all have succeeded. If not yet, `wake` is called when that may have changed.
    pub fn poll(&mut self, wake: impl FnOnce() + Clone + Send + 'static) -> Result<bool> {
        CopyHandle::poll_all(&mut self.0, wake)
    }

    /// A device that has yet to be seen to finish.
    pub fn device(&self) -> Option<&str> {
        self.0.last().map(|copying| copying.device().name())
    }
}

impl Drop for PendingCopies {
    fn drop(&mut self) {
        self.0.retain(CopyHandle::cancel);
        for copying in &self.0 {
            if copying.wait(&Wait::default().start(GRACE)).is_err() && copying.cancel() {
                log::error!("a device has hung in a copy, and may yet write to a call's output");
            }
        }
    }
}
