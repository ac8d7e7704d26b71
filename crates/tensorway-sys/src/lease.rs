//! Private mappings of a shared file, and the leases that keep its owner from changing them.
//!
//! A page of a private mapping shows the file until it is written. So a reader takes a read lock on
//! the range, through an open file description of its own, and the owner neither reuses nor frees
//! what is locked. Only the mapping refers to that description. The lock therefore lasts exactly as
//! long as the mapping does, through a fork too, and the kernel ends it when the reader dies.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rustix::fs::{self, FallocateFlags, Mode, OFlags};

use crate::fork::Fd;
use crate::mapping::{self, HUGE_PAGE, SharedFile, page_size};
use crate::region::{Region, RegionMut};

/// A byte past the end of any file, which the owner keeps locked to show that it is there.
const OWNER: Range<usize> = 1 << 62..(1 << 62) + 1;

/// A new open file description of `file`.
pub(crate) fn reopen(file: &Fd, access: OFlags) -> io::Result<Fd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Fd::open(|| fs::open(path, access | OFlags::CLOEXEC, Mode::empty()))
}

fn control(file: &Fd, command: i32, kind: i32, range: &Range<usize>) -> io::Result<libc::flock> {
    // SAFETY: all zeros is a valid lock, counted from the start of the file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, range.start as _, range.len() as _);
    // SAFETY: both commands read and write just this structure.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Marks `file` as having an owner, for as long as this description of it lasts.
pub(crate) fn own(file: &Fd) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, libc::F_RDLCK, &OWNER).map(drop)
}

/// The parts of `range` that other descriptions have locked, in order. A failure counts as a lock.
pub(crate) fn leased(file: &Fd, range: Range<usize>) -> Vec<Range<usize>> {
    let (mut found, mut unknown) = (Vec::new(), vec![range]);
    // The kernel names any one lock that is in the way, so both sides of it have to be asked about.
    while let Some(range) = unknown.pop() {
        let lock = match range.is_empty() {
            true => continue,
            false => control(file, libc::F_OFD_GETLK, libc::F_WRLCK, &range),
        };
        let part = match lock {
            Ok(lock) if lock.l_type == libc::F_UNLCK as _ => continue,
            Ok(libc::flock { l_start, l_len: len @ 1.., .. }) => {
                range.start.max(l_start as usize)..range.end.min(l_start as usize + len as usize)
            }
            _ => range.clone(),
        };
        unknown.extend([range.start..part.start, part.end..range.end]);
        found.push(part);
    }
    found.sort_unstable_by_key(|part| part.start);
    found
}

/// The parts of `range` between `parts`, which are in order and within it.
pub(crate) fn between(range: Range<usize>, parts: &[Range<usize>]) -> Vec<Range<usize>> {
    let starts = [range.start].into_iter().chain(parts.iter().map(|part| part.end));
    let ends = parts.iter().map(|part| part.start).chain([range.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

/// Frees `range` of `file`. It then reads as zeros.
pub(crate) fn punch(file: &Fd, range: &Range<usize>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fs::fallocate(file, flags, range.start as u64, range.len() as u64)?)
}

/// Leases `range` of a shared file and maps it, writable and private. The bytes can be relied on once
/// the owner has confirmed, after this call, that they are still what the caller wants.
pub fn map(file: &Fd, range: Range<usize>) -> io::Result<RegionMut> {
    let len = mapping::sealed_len(file)?;
    if range.is_empty() || range.end > len {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "a range outside its file"));
    }
    let description = reopen(file, OFlags::RDONLY)?;
    control(&description, libc::F_OFD_SETLK, libc::F_RDLCK, &range)?;
    // The kernel maps a huge page as such only if the mapping covers all of it.
    let start = range.start / HUGE_PAGE * HUGE_PAGE;
    let end = range.end.next_multiple_of(HUGE_PAGE).min(len);
    let bytes = mapping::map_private(&description, start..end)?;
    let bytes = bytes.slice(range.start - start, range.len());
    mapping::populate(bytes.span(), false);
    Ok(bytes)
}

/// Frees what nobody has leased of a file whose owner has gone. Otherwise one small mapping would
/// keep all the memory of a process that was killed.
pub fn free_if_orphaned(file: &Fd) -> io::Result<()> {
    if !leased(file, OWNER).is_empty() {
        return Ok(());
    }
    let (whole, writable) = (0..mapping::sealed_len(file)?, reopen(file, OFlags::RDWR)?);
    between(whole.clone(), &leased(file, whole)).iter().try_for_each(|gap| punch(&writable, gap))
}

// The bits of an entry, from the kernel's `Documentation/admin-guide/mm/pagemap.rst`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
const MAPPED_ONCE: u64 = 1 << 56;

/// About how many bytes of a result of [`map`] have been written, going by a sample of its pages.
pub fn written(bytes: &Region) -> io::Result<usize> {
    written_among(bytes, &sample(bytes)?, marks_huge_file_pages)
}

/// `is_marked` says whether the `entries` of a file's huge pages have [`FILE_PAGE`].
fn written_among(bytes: &Region, entries: &[u64], is_marked: fn() -> bool) -> io::Result<usize> {
    let private = entries.iter().filter(|&it| it & (PRESENT | SWAPPED) != 0 && it & FILE_PAGE == 0);
    let count = private.clone().count();
    if count == 0 || is_marked() {
        return Ok(bytes.len() * count / entries.len());
    }
    // The owner maps the file's pages too, so the slow, exact count is seldom needed.
    match private.clone().any(|it| it & (MAPPED_ONCE | SWAPPED) != 0) {
        true => copied(bytes),
        false => Ok(0),
    }
}

/// The entries in `pagemap` of some evenly spread runs of the pages under `bytes`.
fn sample(bytes: &Region) -> io::Result<Vec<u64>> {
    const MOST_WINDOWS: usize = 16;
    const WINDOW: usize = 64;

    let (pagemap, page) = (File::open("/proc/self/pagemap")?, page_size());
    let (first, pages) = (bytes.address() / page, bytes.len().div_ceil(page));
    let windows = bytes.len().div_ceil(HUGE_PAGE).clamp(1, MOST_WINDOWS);
    let width = WINDOW.min(pages / windows).max(1);
    let mut entries = vec![[0; 8]; windows * width];
    for (window, entries) in entries.chunks_mut(width).enumerate() {
        let at = first + (2 * window + 1) * pages / (2 * windows) - width / 2;
        pagemap.read_exact_at(entries.as_flattened_mut(), 8 * at as u64)?;
    }
    Ok(entries.into_iter().map(u64::from_ne_bytes).collect())
}

/// Whether a file's huge pages are known to have [`FILE_PAGE`]. Older kernels leave it out, and
/// some have had the fix backported, so this tries it.
fn marks_huge_file_pages() -> bool {
    static MARKS: AtomicU8 = AtomicU8::new(UNKNOWN);
    const UNKNOWN: u8 = 2;
    let attempt = || {
        let file = SharedFile::create("tensorway-probe", HUGE_PAGE).ok()?;
        file.commit(0, HUGE_PAGE).ok()?;
        file.is_worth_mapping(0..HUGE_PAGE).then_some(())?;
        mapping::populate(file.bytes().span(), false);
        Some(sample(file.bytes()).ok()?.iter().all(|entry| entry & FILE_PAGE != 0))
    };
    if MARKS.load(Relaxed) == UNKNOWN {
        MARKS.store(attempt().map_or(UNKNOWN, u8::from), Relaxed);
    }
    MARKS.load(Relaxed) == 1
}

/// How much of the mapping under `bytes` has been copied by writes. For this the kernel walks the
/// page tables of every mapping at a lower address.
fn copied(bytes: &Region) -> io::Result<usize> {
    let (wanted, mut is_within, mut kib) = (bytes.addresses(), false, 0);
    // The names of other mappings need not be UTF-8.
    for line in BufReader::new(File::open("/proc/self/smaps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_ascii_whitespace();
        let (Some(key), Some(value)) = (words.next(), words.next()) else { continue };
        let address = |hex| usize::from_str_radix(hex, 16).ok();
        match key.split_once('-').and_then(|(start, end)| address(start).zip(address(end))) {
            Some((start, _)) if start >= wanted.end => break,
            Some((_, end)) => is_within = end > wanted.start,
            None if is_within && key == "Anonymous:" => kib += value.parse().unwrap_or(0usize),
            None => {}
        }
    }
    Ok(bytes.len().min(kib << 10))
}

/// Whether `prctl(PR_SET_THP_DISABLE)` rules out all huge pages for this process.
pub fn refuses_huge_pages() -> bool {
    // SAFETY: it only asks. Any other answer than 1 still allows those that are asked for.
    unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0usize, 0usize, 0usize, 0usize) == 1 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::{StoreHint, copy};

    const LEN: usize = 4 * HUGE_PAGE;

    fn fill(bytes: &RegionMut, byte: u8) {
        copy(bytes.span_mut(), vec![byte; bytes.len()].as_slice().into(), StoreHint::Cached);
    }

    fn file_of_sevens() -> (SharedFile, Fd) {
        let file = SharedFile::create("test", LEN).unwrap();
        file.commit(0, LEN).unwrap();
        fill(file.bytes(), 7);
        let theirs = file.read_only().unwrap();
        (file, theirs)
    }

    #[test]
    fn a_range_is_leased_for_exactly_as_long_as_it_is_mapped() {
        let (file, theirs) = file_of_sevens();
        let mut mapped = [9000..9100, 100..5000, 4000..6000].map(|it| map(&theirs, it).ok());
        assert_eq!(between(0..LEN, &file.leased(0..LEN)), [0..100, 6000..9000, 9100..LEN]);
        mapped[1] = None;
        assert_eq!(file.leased(0..9050), [4000..6000, 9000..9050]);
        drop(mapped);
        assert!(file.leased(0..LEN).is_empty());
        assert!(map(&theirs, 5..5).is_err() && map(&theirs, 5..LEN + 1).is_err());
    }

    #[test]
    fn writes_are_private_and_are_counted() {
        let (file, theirs) = file_of_sevens();
        let mapped = map(&theirs, 64..LEN).unwrap();
        assert_eq!(written(&mapped).unwrap(), 0);
        fill(&mapped.slice(0, LEN / 2), 9);
        assert!(written(&mapped).unwrap().abs_diff(LEN / 2) < LEN / 16);
        assert_eq!(file.bytes().to_vec(), vec![7; LEN]);
    }

    #[test]
    fn writes_are_counted_where_the_kernel_does_not_mark_huge_file_pages() {
        let on_old_kernel = |bytes: &Region| {
            let entries: Vec<_> = sample(bytes).unwrap().iter().map(|it| it & !FILE_PAGE).collect();
            written_among(bytes, &entries, || false).unwrap()
        };
        let (file, theirs) = file_of_sevens();
        let mapped = map(&theirs, 0..LEN).unwrap();
        assert_eq!(on_old_kernel(&mapped), 0);
        // Without the owner's mapping, the file's pages are mapped once, as copies are.
        drop(file);
        assert_eq!(on_old_kernel(&mapped), 0);
        fill(&mapped.slice(0, LEN / 2), 9);
        assert_eq!(on_old_kernel(&mapped), LEN / 2);
    }

    #[test]
    fn freeing_a_file_spares_what_is_leased() {
        for by_owner in [true, false] {
            let (file, theirs) = file_of_sevens();
            let mapped = map(&theirs, HUGE_PAGE - 100..HUGE_PAGE + 100).unwrap();
            let held = || fs::fstat(&theirs).unwrap().st_blocks as usize * 512;
            free_if_orphaned(&theirs).unwrap();
            assert_eq!(held(), LEN);
            if by_owner {
                file.discard();
            } else {
                drop(file);
                free_if_orphaned(&theirs).unwrap();
            }
            assert!(held() <= 2 * HUGE_PAGE);
            assert_eq!(mapped.to_vec(), [7; 200]);
        }
    }
}
