//! Gets of windows on tensors, which one source may hold or many.

use std::collections::{HashMap, HashSet};

use tensorway_proto::identity::ObjectId;
use tensorway_proto::shards::{self, Copy, Index, Memo, Pick, Read, Tile, Window};

use super::open::Detail;
use super::replicas::{Chooser, Failover};
use super::{Get, ReadRequest, RequestedValue};
use crate::{Error, ErrorKind, Ref, RegionMut, Result, Target, View};

/// A window on equal replicas is cut into slabs of at least this size, so that one large tensor too
/// comes from many of them.
const MIN_SLAB: usize = 4 << 20;

/// The shards of several values as one.
#[derive(Clone)]
pub struct Merged {
    /// The value of each source of the index.
    pub refs: Vec<Ref>,
    /// The sources, in groups whose metadata is alike.
    pub groups: Vec<Vec<usize>>,
    /// Where the tiles are.
    pub index: Index,
}

impl Merged {
    /// The byte form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { refs, groups, index } = self.clone();
        let tickets = refs.into_iter().map(|reference| reference.0).collect();
        shards::Merged { tickets, groups, index }.encode()
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let shards::Merged { tickets, groups, index } = shards::Merged::decode(bytes)
            .map_err(|error| Error::from(error).during("not a valid ref"))?;
        Ok(Self { refs: tickets.into_iter().map(Ref).collect(), groups, index })
    }

    /// Makes the plan that a get of these windows on these tensors would, and counts its reads.
    pub fn count_reads(&self, windows: &[(usize, Window)]) -> Option<usize> {
        let (mut plan, mut count) = (ShardPlan::new(self, &Failover::default(), false), 0);
        windows.iter().try_for_each(|(tensor, window)| plan.add(*tensor, window, drop))?;
        for source in 0..self.refs.len() {
            plan.for_each_read(source, |_, read| {
                std::hint::black_box(read);
                count += 1;
                Some(())
            })?;
        }
        Some(count)
    }
}

/// Which source is to give which tile of some windows on one merged value.
struct ShardPlan<'a> {
    merged: &'a Merged,
    chooser: Chooser,
    /// The distinct windows, and the place of each among those.
    distinct: (Vec<(Window, Memo)>, HashMap<Window, usize>),
    /// The tensor of each window, and which of the distinct ones it is.
    windows: Vec<(usize, usize)>,
    /// For each source, the windows that it has a part of, each with its tile.
    tiles: Vec<Vec<(u32, u32)>>,
}

impl<'a> ShardPlan<'a> {
    fn new(merged: &'a Merged, failover: &Failover, relays: bool) -> Self {
        let chooser = Chooser::new(merged, failover, relays);
        let (distinct, tiles) = (Default::default(), vec![Vec::new(); merged.refs.len()]);
        Self { merged, chooser, distinct, windows: Vec::new(), tiles }
    }

    /// Adds a window as one or more, and tells `added` how far from its first element each of those
    /// starts. `None`, with nothing added, if the window is not one on that tensor.
    fn add(&mut self, tensor: usize, window: &Window, mut added: impl FnMut(isize)) -> Option<()> {
        let (index, mut picks) = (&self.merged.index, Vec::new());
        let count = index.replicated(tensor).unwrap_or(1).min(window.layout()?.len() / MIN_SLAB);
        let slabs = window.slabs(count)?;
        for (number, (_, slab)) in (self.windows.len()..).zip(&slabs) {
            let number = u32::try_from(number).ok()?;
            let choose = |owners: &[u32], equal, bytes| self.chooser.choose(owners, equal, bytes);
            index.plan(tensor, slab, choose, |pick| picks.push((number, pick)))?;
        }
        for (number, Pick { tile, source }) in picks {
            self.tiles[source as usize].push((number, tile));
        }
        let (distinct, places) = &mut self.distinct;
        for (at, slab) in slabs {
            let place = places.entry(slab).or_insert_with_key(|slab| {
                distinct.push((slab.clone(), Memo::default()));
                distinct.len() - 1
            });
            self.windows.push((tensor, *place));
            added(at);
        }
        Some(())
    }

    /// Calls `visit` with what to read of one source, each with the number of its window.
    fn for_each_read(
        &mut self,
        source: usize,
        mut visit: impl FnMut(usize, Read) -> Option<()>,
    ) -> Option<()> {
        self.tiles[source].iter().try_for_each(|&(number, tile)| {
            let (tensor, place) = self.windows[number as usize];
            let (window, memo) = &mut self.distinct.0[place];
            let pick = Pick { tile, source: source as u32 };
            visit(number as usize, self.merged.index.read(tensor, (window, memo), pick)?)
        })
    }
}

/// A plan that waits for its sources to be opened.
struct Planned<'a> {
    plan: ShardPlan<'a>,
    /// The memory of each window, and how far into it the first element is.
    targets: Vec<(RegionMut, usize)>,
}

/// The merged values of one get.
#[derive(Default)]
pub(crate) struct ShardPlans<'a>(Vec<Planned<'a>>);

impl<'a> ShardPlans<'a> {
    fn of(&mut self, merged: &'a Merged, failover: &Failover, relays: bool) -> &mut Planned<'a> {
        let known = self.0.iter().position(|planned| std::ptr::eq(planned.plan.merged, merged));
        let place = known.unwrap_or_else(|| {
            self.0.push(Planned {
                plan: ShardPlan::new(merged, failover, relays),
                targets: Vec::new(),
            });
            self.0.len() - 1
        });
        &mut self.0[place]
    }

    /// The values of merged ones that are not among `wanted`, each once.
    pub fn unread(&self, wanted: &[RequestedValue]) -> Vec<&'a Ref> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let mut seen: HashSet<_> = wanted.iter().map(|wanted| wanted.reference).collect();
        let all = self.0.iter().flat_map(|planned| &planned.plan.merged.refs);
        all.filter(|reference| seen.insert(reference)).collect()
    }
}

/// The request for `copy` out of a buffer, into a window whose first element is `origin` bytes into
/// `memory`. `None` if it leaves either.
fn request(
    (value, (start, len)): (usize, (usize, usize)),
    Copy { mut from, at, to }: Copy,
    (memory, origin): (&RegionMut, usize),
) -> Option<ReadRequest> {
    let lowest = origin.checked_add_signed(at)?.checked_sub(to.origin())?;
    let fits = from.yields(&from.layout_within(len)?) == to.len()
        && to.extent() <= memory.len().checked_sub(lowest)?;
    from.first += start;
    let target = View::new(fits.then(|| memory.slice(lowest, to.extent()))?, to).ok()?;
    Some(ReadRequest { value, selection: from, target })
}

#[doc(hidden)]
impl<'a> Get<'a> {
    /// Has windows on one buffer fill `whole`. Each comes with how far from that target's first
    /// element it lands. The buffer holds a tensor of this shape and these strides, and is not
    /// otherwise fetched.
    pub fn land_windows(
        &mut self,
        (value, buffer): (usize, usize),
        (shape, strides): (&[usize], &[usize]),
        (windows, whole): (&[(isize, Window)], Target),
        name: String,
    ) -> Result<()> {
        let (memory, place) =
            (self.memory(windows, &whole, &name)?, self.locate(value, buffer, &name)?);
        let tile = Tile { offset: &vec![0; shape.len()], shape, strides };
        let request = |(at, window): &(isize, Window)| {
            let origin = whole.layout().origin().checked_add_signed(*at)?;
            let request = request((value, place), window.copy_from(tile)?, (&memory, origin))?;
            (request.target.len() == window.layout()?.len()).then_some(request)
        };
        let Some(requests) = windows.iter().map(request).collect::<Option<Vec<_>>>() else {
            return Err(self.mismatch(&name, "is for elements that the tensor does not have"));
        };
        self.add_target(whole, name)?;
        self.wanted[value].skip_allocation(buffer);
        self.requests.extend(requests);
        Ok(())
    }

    /// Makes `merged` one of this get's values, so that all its sources count this reader.
    pub fn include(&mut self, merged: &'a Merged) {
        self.shard_plans.of(merged, &self.batch.failover, self.relays);
    }

    /// Like [`Self::land_windows`], for a tensor of a merged value.
    pub fn land_shards(
        &mut self,
        (merged, tensor): (&'a Merged, usize),
        (windows, whole): (&[(isize, Window)], Target),
        name: String,
    ) -> Result<()> {
        let memory = self.memory(windows, &whole, &name)?;
        let Planned { plan, targets } =
            self.shard_plans.of(merged, &self.batch.failover, self.relays);
        let added = windows.iter().try_for_each(|(at, window)| {
            let origin = whole.layout().origin().checked_add_signed(*at)?;
            let aim = |at| targets.push((memory.clone(), origin.wrapping_add_signed(at)));
            plan.add(tensor, window, aim)
        });
        if added.is_none() {
            return Err(self.mismatch(&name, "is for elements that the tensor does not have"));
        }
        self.add_target(whole, name)
    }

    fn memory(
        &self,
        windows: &[(isize, Window)],
        target: &Target,
        name: &str,
    ) -> Result<RegionMut> {
        let add = |sum: usize, (_, window): &(_, Window)| sum.checked_add(window.layout()?.len());
        if windows.iter().try_fold(0, add) != Some(target.len()) {
            return Err(self.mismatch(name, "has another size than what is to land there"));
        }
        Ok(target.region().clone())
    }

    /// Opens the sources that planned reads need, all at once, and makes requests of those reads.
    pub(crate) fn open_shards(&mut self) -> Result<()> {
        if self.shard_plans.0.iter().all(|planned| planned.targets.is_empty()) {
            return Ok(());
        }
        let id = |reference: &Ref| reference.0.object;
        let mut values: HashMap<ObjectId, usize> =
            self.wanted.iter().enumerate().map(|(at, wanted)| (id(wanted.reference), at)).collect();
        let mut unopened = Vec::new();
        for Planned { plan, .. } in &self.shard_plans.0 {
            let needed = plan.merged.refs.iter().zip(&plan.tiles);
            for (reference, _) in needed.filter(|(_, tiles)| !tiles.is_empty()) {
                values.entry(id(reference)).or_insert_with(|| {
                    unopened.push(reference);
                    self.wanted.len() + unopened.len() - 1
                });
            }
        }
        if let Some(lost) = unopened.iter().find(|each| self.batch.failover.has_lost(each)) {
            let error = Error::new(ErrorKind::PeerLost, format!("only {lost} has these shards"));
            return Err(error.with_failed_source(lost.0.source.id));
        }
        self.wanted
            .extend(self.batch.open(unopened, Detail::Lens)?.into_iter().map(RequestedValue::new));

        for Planned { plan, targets } in &mut self.shard_plans.0 {
            self.requests.reserve(plan.tiles.iter().map(Vec::len).sum());
            for (source, reference) in plan.merged.refs.iter().enumerate() {
                let Some(&value) = values.get(&id(reference)) else { continue };
                let ordered = plan.for_each_read(source, |window, Read { buffer, copy }| {
                    let ((memory, origin), wanted) = (&targets[window], &mut self.wanted[value]);
                    let place = (value, wanted.locate(buffer)?);
                    self.requests.push(request(place, copy.clone(), (memory, *origin))?);
                    Some(())
                });
                let other = || Error::protocol("other shards than were merged").during(reference);
                ordered.ok_or_else(other)?;
            }
            plan.tiles.iter_mut().for_each(Vec::clear);
            plan.windows.clear();
            targets.clear();
        }
        Ok(())
    }
}
