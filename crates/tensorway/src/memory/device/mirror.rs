//! Host memory that stands in for some ranges of a chain, with copies that nobody has to wait for.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tensorway_sys::device::Move;

use super::slots::Room;
use super::{Copying, Device, pair};
use crate::memory::Chain;
use crate::{Region, RegionMut, Result, Wait};

/// How long after its call has failed a copy may go on before the device counts as hung.
const GRACE: Duration = Duration::from_secs(30);

pub(crate) struct Mirror<R> {
    /// The ranges end to end, all on the host. What was there already stands for itself.
    pub bytes: Chain<R>,
    /// What is on devices, and the stand-in for each link of that.
    far: Chain<R>,
    near: Vec<RegionMut>,
}

impl<R: Borrow<Region> + Clone + From<RegionMut>> Mirror<R> {
    pub fn new(of: &Chain<R>, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let (mut bytes, mut far, mut near) = (Chain::default(), Chain::default(), Vec::new());
        let mut room = Room::new(1);
        for (view, mut part, _) in ranges.into_iter().flat_map(|range| of.parts(range)) {
            let Some(device) = view.device() else {
                bytes.push_part(part, view.clone());
                continue;
            };
            while !part.is_empty() {
                let Some(slot) = room.take(device, part.len()) else {
                    room = Room::new(1);
                    continue;
                };
                let len = Region::len(&slot);
                far.push_part(part.start..part.start + len, view.clone());
                bytes.push(R::from(slot.clone()).into());
                near.push(slot);
                part.start += len;
            }
        }
        Self { bytes, far, near }
    }
}

impl Mirror<Region> {
    /// Starts to fill the host memory.
    pub fn load(&self, copies: &mut Copies) {
        load(&self.far, &self.near, copies);
    }
}

impl Mirror<RegionMut> {
    /// Starts to fill the host memory.
    pub fn load(&self, copies: &mut Copies) {
        load(&self.far.read_only(), &self.near, copies);
    }

    /// Starts to write the host memory back.
    pub fn store(self, copies: &mut Copies) {
        let mut jobs = Jobs::default();
        for ((view, part, _), slot) in self.far.parts(0..self.far.len()).zip(self.near) {
            let Some(device) = view.device() else { continue };
            pair(jobs.of(device), (view, part.start), (&Region::from(slot).into(), 0..part.len()));
        }
        jobs.submit(copies);
    }
}

fn load(far: &Chain<Region>, near: &[RegionMut], copies: &mut Copies) {
    let mut jobs = Jobs::default();
    for ((view, part, _), slot) in far.parts(0..far.len()).zip(near) {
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

    fn submit(self, copies: &mut Copies) {
        copies.0.extend(self.0.into_iter().map(|(device, moves)| device.submit(moves)));
    }
}

/// Copies that have been started. Once this has been dropped, none of them goes on.
#[derive(Default)]
pub(crate) struct Copies(Vec<Copying>);

impl Copies {
    /// Whether all have succeeded. If not yet, `wake` is called when that may have changed.
    pub fn poll(&mut self, wake: impl FnOnce() + Clone + Send + 'static) -> Result<bool> {
        Copying::poll_all(&mut self.0, wake)
    }

    /// A device that has yet to be seen to finish.
    pub fn device(&self) -> Option<&str> {
        self.0.last().map(|copying| copying.device().name())
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        self.0.retain(Copying::call_off);
        for copying in &self.0 {
            if copying.wait(&Wait::default().start(GRACE)).is_err() && copying.call_off() {
                log::error!("a device has hung in a copy, and may yet write to a call's output");
            }
        }
    }
}
