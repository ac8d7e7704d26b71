//! Where a value differs from its base, as bitmaps that are made at the put.
//!
//! A bitmap has a bit for each unit of a buffer, so it serves any selection, and the base need not
//! be kept. Nearly every `float32` weight changes in a step, while few change once rounded. So such
//! a buffer also has a bitmap for each of the two types that a reader may have it cast to.

use std::ops::Range;

use tensorway_proto::delta::{BlockBuffer, Patch, Sparse, UNIT};
use tensorway_proto::selection::{Cast, Float, Selection};
use tensorway_sys::copy::{StoreHint, copy};
use tensorway_sys::diff::{WORD_SPAN, diff};
use tensorway_sys::region::{Span, SpanMut};

use crate::memory::{ScatterList, converter, store_hint};
use crate::object::table::Object;
use crate::runtime::wait::Deadline;
use crate::transfer::TransferContext;
use crate::{Block, Region, RegionMut, Result};

/// The bytes that are copied and then compared at a time, so that they are read from memory once.
const CHUNK: usize = 32 << 10;
/// The most bytes in one task of a thread.
const SHARE: usize = 2 << 20;
const WORD: usize = size_of::<u64>();
/// The types of the bitmaps of a `float32` buffer, after that of its own bytes.
const ROUNDED: [Float; 2] = [Float::BF16, Float::F16];

struct Buffer {
    /// Its bytes in the value.
    place: Range<usize>,
    /// Where the base has the same buffer, unless its length is another there.
    in_base: Option<usize>,
    is_float32: bool,
    /// Where its bitmaps start, in words.
    first_word: usize,
}

impl Buffer {
    /// The words of the bitmap of its own bytes, or of what they are `rounded` to.
    fn bitmap(&self, rounded: Option<Float>) -> Option<Range<usize>> {
        self.in_base?;
        let own = self.place.len().div_ceil(WORD_SPAN);
        let Some(rounded) = rounded else { return Some(self.first_word..self.first_word + own) };
        let number = ROUNDED.iter().position(|&float| self.is_float32 && float == rounded)?;
        let start = self.first_word + own + number * own.div_ceil(2);
        Some(start..start + own.div_ceil(2))
    }

    fn end_of_bitmaps(&self) -> usize {
        let last = self.bitmap(ROUNDED.last().copied()).or_else(|| self.bitmap(None));
        last.map_or(self.first_word, |words| words.end)
    }
}

pub(crate) struct Changes {
    buffers: Vec<Buffer>,
    bitmaps: Block,
}

impl Changes {
    /// Compares each buffer of `value`, which is on the host, with that of `base` at its index.
    /// With `copy_to`, it also copies the value there. A lack of room is found before it starts.
    pub fn find(
        context: &TransferContext,
        (value, base): (&Object, &Object),
        float32_buffers: &[usize],
        copy_to: Option<&ScatterList<RegionMut>>,
        deadline: &Deadline,
    ) -> Result<Self> {
        let (mut buffers, mut old) = (Vec::<Buffer>::new(), places(&base.lens));
        for (index, place) in places(&value.lens).enumerate() {
            buffers.push(Buffer {
                in_base: old.next().filter(|old| old.len() == place.len()).map(|old| old.start),
                is_float32: float32_buffers.binary_search(&index).is_ok()
                    && place.len().is_multiple_of(Float::F32.size()),
                first_word: buffers.last().map_or(0, Buffer::end_of_bitmaps),
                place,
            });
        }
        let words = buffers.last().map_or(0, Buffer::end_of_bitmaps);
        let bitmaps = context.pool.private(&[WORD * words.max(1)])?.swap_remove(0);
        let shares = shares(&buffers);
        context.workers.each(shares.len(), deadline, |index| {
            deadline.check()?;
            let mut old = ScatterList::default();
            for (buffer, part) in &shares[index] {
                let Some(start) = buffer.in_base else { continue };
                old.push_range(&base.bytes, start + part.start..start + part.end);
            }
            if old.is_on_device() {
                let host = context.copy_to_host(&old, deadline)?;
                old = ScatterList::of([Region::from(host).into()]);
            }
            compare(&shares[index], (&value.bytes, &old), copy_to, &bitmaps);
            Ok(())
        })?;
        Ok(Self { buffers, bitmaps: Block::reclaim(bitmaps).expect("every task has ended") })
    }

    /// Sets `units` to those of `range` that may have changed, where the range is a block of what a
    /// sound `selection` yields. The error is the patch to send if they are unknown or too many.
    pub fn units_of(
        &self,
        selection: &Selection,
        range: Range<usize>,
        units: &mut Vec<u16>,
    ) -> Result<(), Patch> {
        let widens = selection.cast.is_some_and(|cast| cast.to.size() > cast.from.size());
        // The bytes of the block that one bit stands for.
        let (width, mut count) = (if widens { 2 * UNIT } else { UNIT }, 0);
        let counted = self.visit(selection, &range, |word, _| count += word.count_ones() as usize);
        counted.ok_or(Patch::NoBase)?;
        if !Sparse::pays(count * width / UNIT, range.len()) {
            return Err(Patch::Dense);
        }
        // A selection that starts at an odd byte has the bytes of each bit in one more unit.
        units.resize(count * (width / UNIT + 1) + 2, 0);
        let (list, mut len) = (units.as_mut_slice(), 0);
        let (last, mut next) = ((range.len() - 1) / UNIT, 0);
        let listed = self.visit(selection, &range, |mut word, origin| {
            let first = origin as usize;
            if width == UNIT
                && origin >= 0
                && first.is_multiple_of(UNIT)
                && first + WORD_SPAN <= range.len()
            {
                len = list_bits(word, (first / UNIT) as u16, list, len);
                return;
            }
            while word != 0 {
                let at = origin + (word.trailing_zeros() as usize * width) as isize;
                let end = ((at + width as isize - 1).max(0) as usize / UNIT).min(last) + 1;
                for unit in next.max(at.max(0) as usize / UNIT)..end {
                    (list[len], len) = (unit as u16, len + 1);
                }
                (next, word) = (next.max(end), word & (word - 1));
            }
        });
        units.truncate(len);
        listed.ok_or(Patch::NoBase)
    }

    /// Calls `each` with the words of bits for `range` of what `selection` yields, and with the
    /// byte of that range that the first bit of each stands for. `None` if a bitmap is missing.
    fn visit(
        &self,
        selection: &Selection,
        range: &Range<usize>,
        mut each: impl FnMut(u64, isize),
    ) -> Option<()> {
        let (from, to) = selection.cast.map_or((1, 1), |cast| (cast.from.size(), cast.to.size()));
        let rounded = selection.cast.filter(|_| to < from).map(|cast| cast.to);
        // The bytes of the value that one bit stands for, and the bytes that those become.
        let step = if rounded.is_some() { from } else { UNIT };
        let width = (step * to / from) as isize;
        let layout = selection.layout_within(self.buffers.last()?.place.end)?;
        let wanted = range.start / to * from..range.end.div_ceil(to) * from;
        let mut done = wanted.start;
        for runs in layout.walk(wanted) {
            for index in 0..runs.count {
                let run = runs.first.wrapping_add_signed(runs.step * index as isize);
                let run = selection.first + run..selection.first + run + runs.run;
                let first = self.buffers.partition_point(|buffer| buffer.place.end <= run.start);
                let buffers = self.buffers[first..].iter().filter(|it| !it.place.is_empty());
                for buffer in buffers.take_while(|buffer| buffer.place.start < run.end) {
                    let words = self.bitmaps.as_chunks().0.get(buffer.bitmap(rounded)?)?;
                    let start = run.start.saturating_sub(buffer.place.start);
                    let end = run.end.min(buffer.place.end) - buffer.place.start;
                    let origin = (done as isize - start as isize) * to as isize / from as isize;
                    let origin = origin - range.start as isize;
                    for_each_word(words, start / step..end.div_ceil(step), |word, bit| {
                        each(word, origin + bit as isize * width)
                    })?;
                    done += end - start;
                }
            }
        }
        Some(())
    }
}

/// Lists the bits of `word`, counted from `first`, after the `len` that `list` has. Gives the new
/// length. The list must have room for two more than that.
#[inline(always)]
fn list_bits(mut word: u64, first: u16, list: &mut [u16], mut len: usize) -> usize {
    // A loop that stops at the last bit is mispredicted for most words. Few have more than two
    // bits, so two are always written, and count only if they were there.
    loop {
        let second = word & word.wrapping_sub(1);
        list[len] = first.wrapping_add(word.trailing_zeros() as u16);
        list[len + 1] = first.wrapping_add(second.trailing_zeros() as u16);
        len += usize::from(word != 0) + usize::from(second != 0);
        word = second & second.wrapping_sub(1);
        if word == 0 {
            return len;
        }
    }
}

/// Calls `each` with every word that has any of the `bits`, less its other bits, and with the
/// number of its first bit.
fn for_each_word(
    words: &[[u8; WORD]],
    bits: Range<usize>,
    mut each: impl FnMut(u64, usize),
) -> Option<()> {
    const BITS: usize = u64::BITS as usize;
    let first = bits.start / BITS;
    for (index, word) in words.get(first..bits.end.div_ceil(BITS))?.iter().enumerate() {
        let bit = (first + index) * BITS;
        let from_start = u64::MAX << bits.start.saturating_sub(bit);
        let before_end = u64::MAX >> (bit + BITS).saturating_sub(bits.end);
        each(u64::from_le_bytes(*word) & from_start & before_end, bit);
    }
    Some(())
}

fn places(lens: &[u64]) -> impl Iterator<Item = Range<usize>> {
    lens.iter().scan(0, |end, &len| Some(std::mem::replace(end, *end + len as usize)..*end))
}

/// Parts of buffers, which one thread compares.
type Share<'a> = Vec<(&'a Buffer, Range<usize>)>;

/// Cuts large buffers and groups small ones.
fn shares(buffers: &[Buffer]) -> Vec<Share<'_>> {
    let (mut shares, mut room) = (Vec::<Share>::new(), 0);
    for buffer in buffers {
        for start in (0..buffer.place.len()).step_by(SHARE) {
            let part = start..buffer.place.len().min(start + SHARE);
            if part.len() > room {
                shares.push(Vec::new());
                room = SHARE;
            }
            room -= part.len();
            shares.last_mut().into_iter().for_each(|share| share.push((buffer, part.clone())));
        }
    }
    shares
}

/// Fills in the bitmaps of a share, whose parts of the base lie end to end in `old`.
fn compare(
    share: &Share,
    (new, old): (&ScatterList<Region>, &ScatterList<Region>),
    copy_to: Option<&ScatterList<RegionMut>>,
    bitmaps: &RegionMut,
) {
    let (mut words, mut done) = ([[0; WORD]; CHUNK / WORD_SPAN], 0);
    let (mut scratch, hint) = (BlockBuffer::default(), store_hint(new.len()));
    let scratch = SpanMut::from(scratch.first(3 * CHUNK));
    let [new_copy, old_copy, halves] = [0, 1, 2].map(|part| scratch.slice(part * CHUNK, CHUNK));
    let mut mark = |first_word: usize, new: Span, old: Span| {
        let words = &mut words[..new.len().div_ceil(WORD_SPAN)];
        diff(words, new, old);
        let to = bitmaps.span_mut().slice(WORD * first_word, size_of_val(words));
        copy(to, words.as_flattened().into(), StoreHint::Cached);
    };
    for (buffer, part) in share {
        for at in part.clone().step_by(CHUNK) {
            let len = CHUNK.min(part.end - at);
            let new = in_a_row(new, buffer.place.start + at, new_copy.slice(0, len));
            copy_to.into_iter().for_each(|to| to.write(buffer.place.start + at, new, hint));
            if buffer.in_base.is_none() {
                continue;
            }
            let old = in_a_row(old, done, old_copy.slice(0, len));
            done += len;
            mark(buffer.first_word + at / WORD_SPAN, new, old);
            for to in ROUNDED {
                let Some(bitmap) = buffer.bitmap(Some(to)) else { continue };
                let (round, half) = (converter(Cast { from: Float::F32, to }), len / 2);
                let (new_half, old_half) = (halves.slice(0, half), halves.slice(half, half));
                round(new_half, new);
                round(old_half, old);
                mark(bitmap.start + at / 2 / WORD_SPAN, *new_half, *old_half);
            }
        }
    }
}

/// As many bytes from `offset` as `scratch` has: where they lie, or else copied into that.
fn in_a_row<'a>(bytes: &'a ScatterList<Region>, offset: usize, scratch: SpanMut<'a>) -> Span<'a> {
    let run = bytes.run_at(offset..offset + scratch.len());
    run.filter(|run| run.len() == scratch.len()).unwrap_or_else(|| {
        bytes.read(offset, scratch, StoreHint::Cached);
        *scratch
    })
}
