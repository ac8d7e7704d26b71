//! Results that are private mappings of a source's memory: which buffers are worth mapping, and
//! which sources this process had better copy from.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use tensorway_proto::identity::PeerId;
use tensorway_proto::message::{FileId, Leasing, MAX_UNALIGNED};
use tensorway_sys::fork::{Fd, ForkGeneration};
use tensorway_sys::lease;
use tensorway_sys::sync::Mutex;

use super::Trimmer;
use crate::runtime::descriptors;
use crate::{Error, ErrorKind, RegionMut, Result, host};

/// A mapping takes about 35 µs to make and end, and copying this much takes about 100.
const MIN_MAPPING: usize = 1 << 20;
/// Smaller buffers share a mapping with their neighbours, up to this many bytes.
const MAX_SHARED: usize = 8 << 20;
/// Buffers with no more than this between them are neighbours.
const MAX_GAP: usize = 16 << 10;
/// A buffer this small is often kept, like a loss for a plot, so it is always copied.
pub(super) const TINY: usize = MAX_UNALIGNED;
/// A result is aligned as a block of the pool is.
const ALIGN: usize = 64;
/// How many gets that still have results are watched for a reader that keeps only parts.
const MAX_WATCHED: usize = 8;
/// Writing a mapped page takes ten times as long as copying it, so this share of writes undoes the
/// gain.
const WRITTEN_SHARE: usize = 16;
/// How many of the latest get's mappings the next get looks at.
const MAX_SAMPLED: usize = 4;
/// How many sources are remembered after their results have gone.
const MAX_SOURCES: usize = 1024;

/// The kernel's limit on mappings is for the whole process.
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

/// Bytes of a source's shared file that are to become one result.
pub(crate) struct Mappable {
    pub file: FileId,
    pub range: Range<usize>,
    pub leasing: Leasing,
}

/// What [`super::Pool::map`] has mapped.
pub(crate) struct Mapped {
    /// One for each range. `None` has to be copied.
    pub regions: Vec<Option<RegionMut>>,
    /// Why some are to be copied, if that is something that the user could change.
    pub fallback: Option<String>,
}

/// What this process does with the results from one source.
#[derive(Default)]
struct Usage {
    /// Whether it has written enough of them to be given copies from now on.
    writes: AtomicBool,
    /// The bytes that the latest get mapped, and those that have been found written since.
    latest_len: AtomicUsize,
    written: AtomicUsize,
    latest: Mutex<Vec<Weak<Lease>>>,
    /// For recent gets, the bytes in shared mappings that are still alive, and all that were.
    watched: Mutex<Vec<(Arc<AtomicUsize>, usize)>>,
    /// The most that it has kept of a get's shared mappings while dropping the rest.
    kept_part: AtomicUsize,
}

impl Usage {
    /// Looks at one mapping that stands for `weight`.
    fn note_writes(&self, bytes: &RegionMut, weight: usize) {
        if !self.writes.load(Relaxed) {
            let written = match lease::written(bytes) {
                Ok(written) => weight * written,
                // Writes that can never be seen must be assumed.
                Err(error) if is_lasting(&error) => {
                    log::info!(
                        "results will be copied, since writes to mapped ones cannot be seen: {error}"
                    );
                    weight * bytes.len()
                }
                Err(_) => return,
            };
            let total = self.written.fetch_add(written, Relaxed) + written;
            let is_much = written > 0 && total >= self.latest_len.load(Relaxed) / WRITTEN_SHARE;
            self.writes.fetch_or(is_much, Relaxed);
        }
    }

    /// A process that still has its latest results must be found out too.
    fn is_writer(&self) -> bool {
        let latest = std::mem::take(&mut *self.latest.lock());
        let step = latest.len().div_ceil(MAX_SAMPLED).max(1);
        let sampled = latest.iter().step_by(step).filter_map(Weak::upgrade);
        sampled.for_each(|lease| self.note_writes(&lease.bytes, step));
        self.writes.load(Relaxed)
    }

    /// The length up to which buffers are copied. A process that keeps a small part of each value
    /// would hold its neighbours' memory too, and leave the source only gaps that no value fits.
    /// A buffer with a mapping of its own holds no neighbour, so it is mapped regardless.
    fn copied_up_to(&self) -> usize {
        let mut watched = self.watched.lock();
        watched.retain(|(alive, _)| alive.load(Relaxed) > 0);
        let alive = watched.iter().map(|(alive, len)| (alive.load(Relaxed), len));
        let parts: Vec<_> = alive.filter(|&(alive, len)| alive <= len / 2).map(|it| it.0).collect();
        if parts.len() >= 2 {
            self.kept_part.fetch_max(parts.into_iter().fold(0, usize::max), Relaxed);
        }
        self.kept_part.load(Relaxed).clamp(TINY, MIN_MAPPING - 1)
    }

    fn note_get(&self, leases: Vec<Weak<Lease>>, len: usize, alive: Arc<AtomicUsize>) {
        if let shared @ 1.. = alive.load(Relaxed) {
            let mut watched = self.watched.lock();
            if watched.len() == MAX_WATCHED {
                watched.remove(MAX_WATCHED / 2);
            }
            watched.push((alive, shared));
        }
        self.latest_len.store(len, Relaxed);
        self.written.store(0, Relaxed);
        *self.latest.lock() = leases;
    }
}

/// Whether `/proc` is missing or closed to this process, unlike a passing lack of descriptors or memory.
fn is_lasting(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | PermissionDenied | Unsupported | InvalidInput | UnexpectedEof)
}

/// One mapping.
struct Lease {
    bytes: RegionMut,
    /// The bytes of its get's buffers that share a mapping and have not been dropped.
    alive: Arc<AtomicUsize>,
    trimmer: Trimmer,
    usage: Arc<Usage>,
    total: Arc<AtomicUsize>,
    /// Keeps the file in the list that [`Leases::sweep`] goes through.
    _file: Arc<Fd>,
    generation: ForkGeneration,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.generation.is_current() {
            self.usage.note_writes(&self.bytes, 1);
            self.trimmer.wake();
        }
        self.total.fetch_sub(self.bytes.len(), Relaxed);
        MAPPINGS.fetch_sub(1, Relaxed);
    }
}

/// One buffer's share in a mapping, and what it adds to [`Lease::alive`].
struct Share(Arc<Lease>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.alive.fetch_sub(self.1, Relaxed);
    }
}

/// The mapped results of one node.
pub(super) struct Leases {
    sources: Mutex<HashMap<PeerId, Arc<Usage>>>,
    /// The files that results lie in, or lately did.
    files: Mutex<HashMap<(PeerId, FileId), Arc<Fd>>>,
    total: Arc<AtomicUsize>,
    trimmer: Trimmer,
}

impl Leases {
    pub fn new(trimmer: Trimmer) -> Self {
        let (sources, files, total) = Default::default();
        Self { sources, files, total, trimmer }
    }

    /// The bytes that are mapped.
    pub fn len(&self) -> usize {
        self.total.load(Relaxed)
    }

    /// Like [`super::Pool::map`], for at most `room` bytes.
    pub fn map(
        &self,
        (source, wanted): (PeerId, &[Mappable]),
        mut room: usize,
        mut open: impl FnMut(usize) -> Result<Fd>,
    ) -> Result<Mapped> {
        let mut mapped = Mapped { regions: vec![None; wanted.len()], fallback: None };
        let usage = self.usage(source);
        let groups = groups(wanted, usage.copied_up_to());
        if groups.is_empty() || usage.is_writer() {
            return Ok(mapped);
        }
        let (mut leases, mut len, alive) = (Vec::new(), 0, Arc::<AtomicUsize>::default());
        for group in groups {
            let (first, last) = (&wanted[group[0]], &wanted[group[group.len() - 1]]);
            let range = first.range.start..last.range.end;
            let Some(left) = room.checked_sub(range.len()) else { continue };
            let attempt = check(first.leasing).and_then(|()| {
                let file = self.file((source, first.file), || open(group[0]))?;
                let map = || Ok(lease::map(&file, range.clone())?);
                Ok((descriptors::retry_with_room(map)?, file))
            });
            let (bytes, _file) = match attempt {
                Ok(both) => both,
                Err(error) if matches!(error.kind(), ErrorKind::Capacity | ErrorKind::System) => {
                    mapped.fallback = Some(format!("copied instead of mapped: {error}"));
                    continue;
                }
                Err(error) => return Err(error),
            };
            MAPPINGS.fetch_add(1, Relaxed);
            self.total.fetch_add(range.len(), Relaxed);
            let (alive, trimmer) = (alive.clone(), self.trimmer.clone());
            let (usage, total, generation) =
                (usage.clone(), self.total.clone(), ForkGeneration::now());
            let lease = Arc::new(Lease { bytes, alive, trimmer, usage, total, _file, generation });
            for &at in &group {
                let Range { start, end } = wanted[at].range;
                let shared = if group.len() > 1 { end - start } else { 0 };
                lease.alive.fetch_add(shared, Relaxed);
                len += end - start;
                let share = Arc::new(Share(lease.clone(), shared));
                mapped.regions[at] =
                    Some(lease.bytes.slice(start - range.start, end - start).tagged(share));
            }
            leases.push(Arc::downgrade(&lease));
            room = left;
        }
        if !leases.is_empty() {
            usage.note_get(leases, len, alive);
        }
        Ok(mapped)
    }

    fn usage(&self, source: PeerId) -> Arc<Usage> {
        let mut sources = self.sources.lock();
        if sources.len() >= MAX_SOURCES && !sources.contains_key(&source) {
            sources.retain(|_, usage| Arc::strong_count(usage) > 1);
        }
        sources.entry(source).or_default().clone()
    }

    fn file(&self, key: (PeerId, FileId), open: impl FnOnce() -> Result<Fd>) -> Result<Arc<Fd>> {
        self.trimmer.wake();
        if let Some(file) = self.files.lock().get(&key) {
            return Ok(file.clone());
        }
        let is_full = || self.files.lock().len() >= descriptors::limit() / 16;
        if is_full() && (self.take_idle().is_empty() || is_full()) {
            return Err(refusal("results hold their share of descriptors; raise `ulimit -n`"));
        }
        let file = Arc::new(open()?);
        Ok(self.files.lock().entry(key).or_insert(file).clone())
    }

    /// Frees what dead sources have left around the results, and closes the files that have none.
    pub fn sweep(&self) {
        let mut files = self.take_idle();
        files.extend(self.files.lock().values().cloned());
        for error in files.iter().filter_map(|file| lease::free_if_orphaned(file).err()) {
            log::debug!("the memory of a source that has gone is kept: {error}");
        }
    }

    /// Takes out the files in which no result lies.
    pub fn take_idle(&self) -> Vec<Arc<Fd>> {
        let is_idle = |_: &_, file: &mut Arc<Fd>| Arc::strong_count(file) == 1;
        self.files.lock().extract_if(is_idle).map(|(_, file)| file).collect()
    }

    pub fn has_files(&self) -> bool {
        !self.files.lock().is_empty()
    }
}

fn refusal(why: &str) -> Error {
    Error::new(ErrorKind::Capacity, why)
}

/// Fails with the reason if bytes of this kind are not to be mapped just now.
fn check(leasing: Leasing) -> Result<()> {
    let why = match leasing {
        Leasing::SmallPages | Leasing::Off => {
            "the source's memory has no huge pages; run `tensorway doctor` there"
        }
        // The source's container would pay for whatever this process keeps.
        Leasing::Allowed { cgroup: theirs @ Some(_) }
            if theirs != host::memory::limiting_cgroup() =>
        {
            "the source is in another container, whose memory limit results would count against"
        }
        _ if MAPPINGS.load(Relaxed) >= host::memory::max_mappings() / 4 => {
            "results hold their share of mappings; raise `vm.max_map_count`"
        }
        _ if lease::refuses_huge_pages() => "this process has turned huge pages off with `prctl`",
        Leasing::Allowed { .. } => return Ok(()),
    };
    Err(refusal(why))
}

/// The indices of the ranges that each mapping is to hold, in the order of the file.
fn groups(wanted: &[Mappable], copied_up_to: usize) -> Vec<Vec<usize>> {
    let is_fit = |Mappable { range, leasing, .. }: &Mappable| {
        range.len() > copied_up_to && range.start.is_multiple_of(ALIGN) && *leasing != Leasing::Off
    };
    let mut order: Vec<_> = (0..wanted.len()).filter(|&at| is_fit(&wanted[at])).collect();
    order.sort_by_key(|&at| (wanted[at].file.0, wanted[at].range.start));
    let mut len = 0;
    let shares = |&before: &usize, &next: &usize| {
        let (before, next) = (&wanted[before], &wanted[next]);
        // Ranges that overlap, as when a batch names a value twice, must not be the same memory.
        let gap = next.range.start.checked_sub(before.range.end);
        len += before.range.len();
        let shares = (before.file, before.leasing) == (next.file, next.leasing)
            && gap.is_some_and(|gap| gap <= MAX_GAP)
            && before.range.len().max(next.range.len()) < MIN_MAPPING
            && len < MAX_SHARED;
        len = if shares { len } else { 0 };
        shares
    };
    let pays = |group: &&[usize]| {
        group.iter().map(|&at| wanted[at].range.len()).sum::<usize>() >= MIN_MAPPING
    };
    order.chunk_by(shares).filter(pays).map(<[_]>::to_vec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: usize = 1024;

    fn laid_out(lens: &[usize]) -> Vec<Mappable> {
        let mut end = 0;
        let next = |&len: &usize| {
            end += len;
            Mappable {
                file: FileId(0),
                range: end - len..end,
                leasing: Leasing::Allowed { cgroup: None },
            }
        };
        lens.iter().map(next).collect()
    }

    #[test]
    fn small_neighbours_share_a_mapping_and_a_large_buffer_has_its_own() {
        let wanted = laid_out(&[600, 1, 600, 1024, 600, 2048].map(|len| len * KIB));
        assert_eq!(groups(&wanted, TINY), [vec![0, 2], vec![3], vec![5]]);
        assert_eq!(groups(&wanted, 600 * KIB), [[3], [5]]);
        let many = groups(&laid_out(&[32 * KIB; 1024]), TINY);
        assert_eq!(many.iter().map(Vec::len).collect::<Vec<_>>(), [256; 4]);
        assert_eq!(groups(&laid_out(&[8, MIN_MAPPING]), TINY).len(), 0);
    }

    #[test]
    fn the_memory_of_another_container_is_not_mapped() {
        let other = Some(host::memory::limiting_cgroup().map_or(1, |ours| ours + 1));
        let error = check(Leasing::Allowed { cgroup: other }).unwrap_err();
        assert!(error.to_string().contains("another container"), "{error}");
        assert!(check(Leasing::Allowed { cgroup: host::memory::limiting_cgroup() }).is_ok());
    }
}
