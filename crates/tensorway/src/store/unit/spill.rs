//! The file to which a unit moves its coldest blobs. It has no name, so it goes with its process.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::fs::{self, Advice, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};
use tensorway_proto::store::{BlobId, Extent};
use tensorway_sys::copy::StoreHint;
use tensorway_sys::fork::Fd;
use tensorway_sys::gaps::Gaps;
use tensorway_sys::sync::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use crate::memory::ScatterList;
use crate::{Region, RegionMut};

/// Each so many bytes have a checksum, so a read of fewer reads that many.
const BLOCK: usize = 16 << 10;
/// The most bytes of one system call, which still fit in a core's cache.
pub(super) const PIECE: usize = 512 << 10;

pub(super) struct SpillFile {
    fd: Fd,
    pub folder: PathBuf,
    gaps: Mutex<Gaps>,
    /// Ranges that are no longer read, each with whether it may be used again.
    garbage: Mutex<Vec<(Range<usize>, bool)>>,
}

/// The bytes of one blob in the file. Dropping it frees them.
pub(super) struct Spilled {
    pub blob: BlobId,
    pub is_damaged: AtomicBool,
    file: Arc<SpillFile>,
    place: Range<usize>,
    checksums: Vec<u32>,
}

impl SpillFile {
    pub fn create(folder: &Path) -> io::Result<Arc<Self>> {
        std::fs::create_dir_all(folder)?;
        let fd = Fd::open(|| tempfile::tempfile_in(folder).map(Into::into))?;
        let mut gaps = Gaps::default();
        gaps.insert(0, isize::MAX as usize);
        Ok(Arc::new(Self {
            fd,
            folder: folder.to_owned(),
            gaps: gaps.into(),
            garbage: Mutex::default(),
        }))
    }

    pub fn free_bytes(&self) -> u64 {
        fs::fstatvfs(&self.fd).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Gives the disk back what has been freed. That may take long, so no lock of the unit is held.
    pub fn collect_garbage(&self) {
        // Holding this keeps a range from being used again while an earlier part of it is punched.
        let mut gaps = self.gaps.lock();
        let garbage = std::mem::take(&mut *self.garbage.lock());
        for (range, is_reusable) in garbage {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // Where a file system cannot punch holes, the range is still written over later.
            let _ = fs::fallocate(&self.fd, punch, range.start as u64, range.len() as u64);
            if is_reusable {
                gaps.insert(range.start, range.len());
            }
        }
    }

    /// The bytes are safe only after [`Self::sync`].
    pub fn write(
        self: &Arc<Self>,
        blob: BlobId,
        bytes: &ScatterList<Region>,
    ) -> io::Result<Spilled> {
        let (len, mut gaps) = (bytes.len(), self.gaps.lock());
        let (room, start) = gaps.tightest(len).ok_or(Errno::FBIG)?;
        gaps.remove(start, room);
        gaps.insert(start + len, room - len);
        drop(gaps);
        let checksums = Vec::with_capacity(len.div_ceil(BLOCK));
        let mut spilled = Spilled {
            blob,
            is_damaged: false.into(),
            file: self.clone(),
            place: start..start + len,
            checksums,
        };
        // A full disk then fails at once, and not after all that still fitted.
        match retry_on_intr(|| {
            fs::fallocate(&self.fd, FallocateFlags::empty(), start as u64, len as u64)
        }) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
        let mut buffer = vec![0; PIECE.min(len)];
        for at in (0..len).step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min(len - at)];
            bytes.read(at, (&mut *piece).into(), StoreHint::Cached);
            spilled.checksums.extend(piece.chunks(BLOCK).map(checksum));
            let write =
                |done| rustix::io::pwrite(&self.fd, &piece[done..], (start + at + done) as u64);
            repeat(piece.len(), write)?;
        }
        Ok(spilled)
    }

    /// Waits for the disk, and then drops `written` from the page cache, to which it would only move.
    pub fn sync<'a>(&self, written: impl Iterator<Item = &'a Spilled>) -> io::Result<()> {
        fs::fdatasync(&self.fd)?;
        written.for_each(|spilled| self.advise(spilled.place.clone(), Advice::DontNeed));
        Ok(())
    }

    fn advise(&self, range: Range<usize>, advice: Advice) {
        let _ =
            fs::fadvise(&self.fd, range.start as u64, (range.len() as u64).try_into().ok(), advice);
    }
}

fn checksum(block: &[u8]) -> u32 {
    xxh3_64(block) as u32
}

/// Calls `step` with the bytes done so far, until there are `len`.
fn repeat(len: usize, mut step: impl FnMut(usize) -> Result<usize, Errno>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match retry_on_intr(|| step(done))? {
            0 => return Err(io::Error::other("the file ends too soon")),
            more => done += more,
        }
    }
    Ok(())
}

impl Spilled {
    pub fn index_bytes(&self) -> u64 {
        (size_of::<Self>() + size_of_val(&self.checksums[..])) as u64
    }

    /// The whole blocks that `part` lies in.
    fn blocks(&self, part: Extent) -> Range<usize> {
        part.start as usize / BLOCK * BLOCK
            ..(part.end() as usize).next_multiple_of(BLOCK).min(self.place.len())
    }

    /// Has the disk start on `part`, which will be read soon.
    pub fn prefetch(&self, part: Extent) {
        let (blocks, start) = (self.blocks(part), self.place.start);
        self.file.advise(start + blocks.start..start + blocks.end, Advice::WillNeed);
    }

    /// Checks `part`, and copies it to `into` from `at` on.
    pub fn read(
        &self,
        part: Extent,
        (into, at): (&ScatterList<RegionMut>, usize),
        buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        let blocks = self.blocks(part);
        buffer.resize(buffer.len().max(blocks.len()), 0);
        let (bytes, start) = (&mut buffer[..blocks.len()], self.place.start + blocks.start);
        repeat(blocks.len(), |done| {
            rustix::io::pread(&self.file.fd, &mut bytes[done..], (start + done) as u64)
        })?;
        let expected = &self.checksums[blocks.start / BLOCK..];
        if !bytes.chunks(BLOCK).zip(expected).all(|(block, &sum)| checksum(block) == sum) {
            return Err(io::Error::other("its bytes do not match their checksum"));
        }
        let bytes = &bytes[part.start as usize - blocks.start..][..part.len as usize];
        into.write(at, bytes.into(), StoreHint::Cached);
        Ok(())
    }

    /// Frees the blocks that lie wholly within `parts`.
    pub fn discard(&mut self, parts: &[Extent]) {
        let within = |part: &Extent| {
            let (first, end) = (
                (part.start as usize).next_multiple_of(BLOCK),
                part.end() as usize / BLOCK * BLOCK,
            );
            (first < end).then(|| (self.place.start + first..self.place.start + end, false))
        };
        self.file.garbage.lock().extend(parts.iter().filter_map(within));
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        self.file.garbage.lock().push((self.place.clone(), true));
    }
}
