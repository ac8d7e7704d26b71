//! The source's side of one connection: it makes queue pairs, and leases keys to a get's bytes.
//!
//! Large contiguous buffers are read where they lie. The rest are packed, into two buffers in
//! turn, so that the source fills one while the reader empties the other.

use std::collections::VecDeque;
use std::sync::Arc;

use tensorway_proto::rdma::{Extent, MAX_LANES, RdmaReply, RdmaRequest};
use tensorway_sys::copy::StoreHint;
use tensorway_sys::verbs::{Depths, Device, Registered, Remote};

use super::fabric::{End, Fabric};
use super::staging::{STAGE, StagingBuffer};
use super::{Rdma, connect};
use crate::memory::{DeviceReader, EventWait};
use crate::runtime::reactor::Waker;
use crate::transport::{Grant, RegistrationOwner};
use crate::{Error, Region, Result, Source};

/// A shorter buffer is packed with its neighbours, as one read costs about as much as copying this.
const MIN_POOLED: usize = 16 << 10;
/// And a registration about as much as copying this.
const MIN_LENT: usize = 256 << 10;
/// These bound the work of one answer, which holds a serving thread.
const MAX_LEASED: usize = 256 << 20;
const MAX_EXTENTS: usize = 1024;
/// How far a device may copy ahead of the packing.
const READ_AHEAD: usize = 8 * STAGE;

impl Grant {
    /// The registration owner of `view`, which is at `at`, if the view is worth reading where it
    /// lies.
    fn owner(&self, view: &Source, at: usize) -> Option<&RegistrationOwner> {
        let (_, owner) = self.owners.get(self.owners.partition_point(|&(end, _)| end <= at))?;
        let least = match owner {
            RegistrationOwner::Arena(_) if self.owners.len() == 1 => 0,
            RegistrationOwner::Arena(_) => MIN_POOLED,
            RegistrationOwner::Value(_) => MIN_LENT,
        };
        let reachable = view.device().is_none_or(|device| device.direct().is_some());
        (reachable && view.layout().is_contiguous() && view.len() >= least).then_some(owner)
    }
}

/// One get's state.
struct Serving {
    grant: Grant,
    /// For the bytes on devices that a NIC reads, and for those that are packed.
    events: EventWait,
    device_reader: DeviceReader,
    /// How much of the grant has been leased.
    leased: usize,
    /// The registrations behind the latest two leases.
    leases: VecDeque<Vec<Registered>>,
    /// The first is the one to pack into next.
    stages: Option<[StagingBuffer; 2]>,
    /// Set once a registration has failed, after which everything is packed.
    fallback: Option<String>,
}

pub(super) struct LeaseServer {
    // Declared first, so that no reader can reach a packing buffer once another has it.
    lanes: Box<[Option<End>; MAX_LANES]>,
    serving: Option<Serving>,
    rdma: Arc<Rdma>,
}

impl LeaseServer {
    pub fn new(rdma: Arc<Rdma>) -> Self {
        Self { lanes: Default::default(), serving: None, rdma }
    }

    /// Starts on a get, or with `None` ends every lease and lets go of the bytes.
    pub fn serve(&mut self, grant: Option<Grant>) {
        self.serving = grant.map(|grant| Serving {
            events: EventWait::new(Some(&grant.bytes).filter(|bytes| bytes.is_on_device())),
            grant,
            device_reader: DeviceReader::default(),
            leased: 0,
            leases: VecDeque::new(),
            stages: None,
            fallback: None,
        });
    }

    /// `None` while a device has yet to give the bytes. Ask again when woken.
    pub fn answer(&mut self, ask: RdmaRequest, waker: &Waker) -> Result<Option<RdmaReply>> {
        let fabric = match self.rdma.fabric() {
            Ok(fabric) => fabric,
            Err(why) => return Ok(Some(RdmaReply::Refused(why.to_string()))),
        };
        let answer = match ask {
            RdmaRequest::Ports => fabric.offers().map(RdmaReply::Ports),
            RdmaRequest::Connect { lane, port, gid, queue } => {
                let lane = self
                    .lanes
                    .get_mut(usize::from(lane))
                    .ok_or_else(|| Error::protocol("too high a lane"))?;
                *lane = None;
                let end = fabric.end(&(port, gid), Depths::default());
                end.and_then(|end| connect::accept(lane.insert(end), queue))
            }
            RdmaRequest::Lease { lanes } => {
                for (_, lane) in
                    self.lanes.iter_mut().enumerate().filter(|(index, _)| lanes >> index & 1 == 0)
                {
                    *lane = None;
                }
                let devices: Vec<_> = self
                    .lanes
                    .iter()
                    .enumerate()
                    .filter_map(|(index, lane)| Some((index, &lane.as_ref()?.device)))
                    .collect();
                match &mut self.serving {
                    Some(serving)
                        if !devices.is_empty() && serving.leased < serving.grant.bytes.len() =>
                    {
                        let lease = serving.lease(&fabric, &devices, waker).transpose();
                        let Some(lease) = lease else { return Ok(None) };
                        lease
                    }
                    _ => return Err(Error::protocol("a request for a lease on nothing")),
                }
            }
        };
        Ok(Some(answer.unwrap_or_else(|error| RdmaReply::Refused(error.to_string()))))
    }
}

/// Describes bytes that are registered once for each lane.
fn extent(lanes: &[(usize, &Arc<Device>)], registered: &[Registered]) -> Extent {
    let mut extent = Extent { address: 0, len: 0, keys: [0; MAX_LANES] };
    for (&(lane, _), bytes) in lanes.iter().zip(registered) {
        let Remote { address, key } = bytes.remote();
        (extent.address, extent.len, extent.keys[lane]) = (address, bytes.len() as u64, key);
    }
    extent
}

impl Serving {
    fn lease(
        &mut self,
        fabric: &Fabric,
        lanes: &[(usize, &Arc<Device>)],
        waker: &Waker,
    ) -> Result<Option<RdmaReply>> {
        if !self.events.poll(waker.callback())? {
            return Ok(None);
        }
        if self.leases.len() == 2 {
            self.leases.pop_front();
        }
        let (mut extents, mut held) = (Vec::new(), Vec::new());
        let (end, mut packed) = (self.grant.bytes.len().min(self.leased + MAX_LEASED), 0);
        while self.leased < end && extents.len() < MAX_EXTENTS && packed < STAGE {
            let registered = match self.in_place(fabric, lanes, end) {
                Some(registered) => registered,
                None => {
                    let stop = self.next_in_place(end.min(self.leased + STAGE - packed));
                    let Some(stop) = self.on_host(stop, waker)? else {
                        if extents.is_empty() {
                            return Ok(None);
                        }
                        break;
                    };
                    let Some(registered) = self.pack(fabric, lanes, stop, &mut packed)? else {
                        break;
                    };
                    registered
                }
            };
            extents.push(extent(lanes, &registered));
            self.leased += registered.first().map_or(0, Registered::len);
            held.extend(registered);
        }
        if extents.is_empty() {
            return Ok(Some(RdmaReply::Busy));
        }
        self.leases.push_back(held);
        self.stages.iter_mut().for_each(|stages| stages.reverse());
        Ok(Some(RdmaReply::Leased { extents, fallback: self.fallback.clone() }))
    }

    /// Registers the next bytes where they lie, if that pays and works.
    fn in_place(
        &mut self,
        fabric: &Fabric,
        lanes: &[(usize, &Arc<Device>)],
        end: usize,
    ) -> Option<Vec<Registered>> {
        let (view, part, at) =
            self.grant.bytes.parts(self.leased..end).next().filter(|_| self.fallback.is_none())?;
        let owner = self.grant.owner(view, at)?;
        if let Some(gpu) = view.device() {
            let expose = |&(_, nic): &(usize, &Arc<Device>)| {
                let registered = fabric.expose_gpu(nic, (gpu, view.region()), part.clone());
                registered.map_err(|why| self.fallback = Some(why)).ok()
            };
            return lanes.iter().map(expose).collect();
        }
        let (memory, registrations, range): (&Region, _, _) = match owner {
            RegistrationOwner::Arena(arena) => (
                arena.arena.shared_memory()?,
                &arena.registrations,
                arena.locate(view.region().span().slice(part.start, part.len()))?,
            ),
            RegistrationOwner::Value(registrations) => (view.region(), registrations, part),
        };
        let register = |&(_, device): &(usize, &Arc<Device>)| {
            let expose =
                |start, len| device.expose(memory.slice(start, len), registrations.is_inherited());
            let registered = registrations.get(device, memory.addresses(), range.clone(), expose);
            registered
                .map_err(|(error, len)| {
                    self.fallback = Some(fabric.copied_because(device, &error, len))
                })
                .ok()
        };
        lanes.iter().map(register).collect()
    }

    /// Where the next bytes after the first buffer start that can be read in place, or else `end`.
    fn next_in_place(&self, end: usize) -> usize {
        let mut later = self.grant.bytes.parts(self.leased..end).skip(1);
        let stop = later
            .find(|(view, _, at)| self.fallback.is_none() && self.grant.owner(view, *at).is_some());
        stop.map_or(end, |(.., at)| at)
    }

    /// How far towards `stop` the next bytes are on the host. `None` if none is yet.
    fn on_host(&mut self, stop: usize, waker: &Waker) -> Result<Option<usize>> {
        if !self.grant.bytes.is_on_device() {
            return Ok(Some(stop));
        }
        let ahead = self.next_in_place(self.grant.bytes.len().min(stop + READ_AHEAD));
        let ready =
            self.device_reader.poll(&self.grant.bytes, self.leased..ahead, waker.callback())?;
        Ok(ready.then(|| self.leased + self.device_reader.ready(self.leased..stop).1.len()))
    }

    /// Packs the next bytes, up to `stop`. `None` if there is no buffer.
    fn pack(
        &mut self,
        fabric: &Fabric,
        lanes: &[(usize, &Arc<Device>)],
        stop: usize,
        packed: &mut usize,
    ) -> Result<Option<Vec<Registered>>> {
        if self.stages.is_none() {
            self.stages = fabric.stages.packing()?;
        }
        let Some([stage, _]) = &self.stages else { return Ok(None) };
        let (from, range) = match self.grant.bytes.is_on_device() {
            true => self.device_reader.ready(self.leased..stop),
            false => (&self.grant.bytes, self.leased..stop),
        };
        let (start, len) = (*packed, range.len());
        from.read(range.start, stage.memory().span_mut().slice(start, len), StoreHint::Cached);
        *packed += len;
        lanes
            .iter()
            .map(|(_, device)| Ok(stage.on(device)?.slice(start, len)))
            .collect::<Result<_>>()
            .map(Some)
    }
}
