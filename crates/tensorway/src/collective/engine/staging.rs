//! Takes tensors on devices through bounded host buffers, a window at a time.
//!
//! The device fills the next window and empties the last while the ranks work on this one. Once any
//! rank has a tensor on a device, every rank cuts the call into the same windows. An average that is
//! summed in a wider type goes in windows too, which bounds the memory for the wide copy.

use std::ops::Range;

use tensorway_proto::collective::plan::Shape;
use tensorway_sys::copy::StoreHint;
use tensorway_sys::region::Span;

use crate::collective::kernels::Widening;
use crate::collective::mesh::pipe::{Pipe, StepError};
use crate::collective::operation::Section;
use crate::memory::{HostMirror, PendingCopies, ScatterList};
use crate::{Region, RegionMut, Result};

/// The most bytes of a window's input, and of its output. Part of the wire format.
const WINDOW: usize = 4 << 20;
/// The same for a window that is widened, whose copies should stay in the cache.
const WIDENED_WINDOW: usize = 256 << 10;
/// Windows are cut at multiples of this, and so between elements.
const WINDOW_ALIGNMENT: usize = 4 << 10;

pub(crate) trait Wake: FnOnce() + Clone + Send + 'static {}
impl<F: FnOnce() + Clone + Send + 'static> Wake for F {}

/// The longest of the parts that a call has for each rank, and how much of each is in a window.
fn cut(section: &Section, ranks: usize) -> (usize, usize) {
    let (longest, parts) = match section.shape {
        Shape::AllReduce { len, .. } | Shape::Broadcast { len, .. } | Shape::Reduce { len, .. } => {
            (len, 1)
        }
        Shape::AllGather { len }
        | Shape::ReduceScatter { len }
        | Shape::Gather { len, .. }
        | Shape::Scatter { len, .. } => (len, ranks),
        Shape::AllToAll { ref sends, ref receives } => {
            (sends.iter().chain(receives).copied().max().unwrap_or(0), ranks)
        }
    };
    let window = if section.widening().is_some() { WIDENED_WINDOW } else { WINDOW };
    (longest, (window / parts / WINDOW_ALIGNMENT).max(1) * WINDOW_ALIGNMENT)
}

/// Whether a section runs the same way in windows as it does whole.
pub(crate) fn fits_one_window(section: &Section, ranks: usize) -> bool {
    let (longest, step) = cut(section, ranks);
    longest <= step
}

/// Of parts that lie end to end, what `window` covers of each.
fn within(lens: &[usize], window: &Range<usize>) -> Vec<Range<usize>> {
    let cover = |end: &mut usize, &len: &usize| {
        let start = std::mem::replace(end, *end + len);
        Some(start + window.start.min(len)..start + window.end.min(len))
    };
    lens.iter().scan(0, cover).collect()
}

fn reads_output(shape: &Shape) -> bool {
    matches!(shape, Shape::AllReduce { in_place: true, .. } | Shape::Reduce { .. })
}

/// Replaces the tensors of a reduction with wide copies, and gives the wide output.
fn widen(section: &mut Section, Widening { factor, widen, .. }: Widening) -> RegionMut {
    let wide = |list: &ScatterList<Region>| widen(&list.to_vec(0..list.len()));
    let sums = RegionMut::from(match reads_output(&section.shape) {
        true => wide(&section.output.read_only()),
        false => vec![0; factor * section.output.len()],
    });
    section.input = ScatterList::of([wide(&section.input).into()]);
    section.output = ScatterList::of([sums.clone().into()]);
    section.item *= factor;
    if let Shape::AllReduce { len, .. } | Shape::Reduce { len, .. } | Shape::ReduceScatter { len } =
        &mut section.shape
    {
        *len *= factor;
    }
    sums
}

struct Window {
    loads: PendingCopies,
    section: Section,
    output: HostMirror<RegionMut>,
}

impl Window {
    fn load(whole: &Section, window: Range<usize>) -> Self {
        let mut shape = whole.shape.clone();
        let (inputs, outputs) = match &mut shape {
            Shape::AllToAll { sends, receives } => {
                let (inputs, outputs) = (within(sends, &window), within(receives, &window));
                *sends = inputs.iter().map(Range::len).collect();
                *receives = outputs.iter().map(Range::len).collect();
                (inputs, outputs)
            }
            Shape::AllReduce { len, .. }
            | Shape::Broadcast { len, .. }
            | Shape::Reduce { len, .. }
            | Shape::AllGather { len }
            | Shape::ReduceScatter { len }
            | Shape::Gather { len, .. }
            | Shape::Scatter { len, .. } => {
                let parts = |total: usize| within(&vec![*len; total / (*len).max(1)], &window);
                let ranges = (parts(whole.input.len()), parts(whole.output.len()));
                *len = window.end.min(*len) - window.start;
                ranges
            }
        };
        let (input, output) =
            (HostMirror::new(&whole.input, inputs), HostMirror::new(&whole.output, outputs));
        let mut loads = PendingCopies::default();
        input.load(&mut loads);
        if reads_output(&shape) {
            output.load(&mut loads);
        }
        let section = Section { shape, input: input.bytes, output: output.bytes.clone(), ..*whole };
        Self { loads, section, output }
    }
}

/// The windows of a collective. Once this has been dropped, no device writes for it.
pub(crate) struct Windows {
    /// As in a collective, the last comes first.
    sections: Vec<Section>,
    ranks: usize,
    /// How much of each part of the last section is in earlier windows.
    offset: usize,
    ahead: Option<Window>,
    /// The output of the window that has been handed out.
    current: Option<HostMirror<RegionMut>>,
    /// What stands in for that output if the window has been widened.
    sums: Option<(RegionMut, Widening)>,
    write_backs: PendingCopies,
}

impl Windows {
    pub fn new(sections: Vec<Section>, ranks: usize) -> Self {
        let (ahead, current, sums, write_backs) = Default::default();
        let mut windows = Self { sections, ranks, offset: 0, ahead, current, sums, write_backs };
        windows.load();
        windows
    }

    fn load(&mut self) {
        let Some(section) = self.sections.last() else { return };
        let (longest, step) = cut(section, self.ranks);
        self.ahead = Some(Window::load(section, self.offset..self.offset + step));
        self.offset += step;
        if self.offset >= longest {
            self.sections.pop();
            self.offset = 0;
        }
    }

    /// The next window, once it is on the host. A call means that the last one has been run.
    pub fn next(&mut self, wake: impl Wake) -> Result<Option<Section>> {
        if self.current.is_some() && !self.write_backs.poll(wake.clone())? {
            return Ok(None);
        }
        if let Some(output) = self.current.take() {
            if let Some((sums, Widening { narrow, .. })) = self.sums.take() {
                let means = narrow(&sums.to_vec(), self.ranks);
                output.bytes.write(0, means.as_slice().into(), StoreHint::Cached);
            }
            output.store(&mut self.write_backs);
        }
        let Some(ahead) = &mut self.ahead else { return self.write_backs.poll(wake).map(|_| None) };
        let is_loaded = ahead.loads.poll(wake)?;
        Ok(self.ahead.take_if(|_| is_loaded).map(|Window { mut section, output, .. }| {
            self.sums = section.widening().map(|how| (widen(&mut section, how), how));
            self.current = Some(output);
            self.load();
            section
        }))
    }

    pub fn is_finished(&self) -> bool {
        self.ahead.is_none() && self.current.is_none() && self.write_backs.device().is_none()
    }

    /// The device that has yet to make a copy.
    pub fn awaited(&self) -> Option<&str> {
        self.write_backs.device().or(self.ahead.as_ref().and_then(|window| window.loads.device()))
    }
}

/// Fills the tensors of a message from their start. Once this has been dropped, no device writes
/// for it.
#[derive(Default)]
pub(crate) struct Sink {
    /// With its place in the message.
    window: Option<(HostMirror<RegionMut>, Range<usize>)>,
    write_backs: PendingCopies,
}

impl Sink {
    /// Takes some of what follows the first `landed` bytes, and says how much.
    pub fn receive(
        &mut self,
        (into, landed): (&ScatterList<RegionMut>, usize),
        receive_pipe: &mut Pipe,
        wake: impl Wake,
    ) -> Result<usize, StepError> {
        if self.window.as_ref().is_some_and(|(_, place)| place.end == landed)
            && !self.store(wake)?
        {
            return Ok(0);
        }
        let (mirror, place) = self.window.get_or_insert_with(|| {
            let place = landed..into.len().min(landed + WINDOW);
            (HostMirror::new(into, [place.clone()]), place)
        });
        receive_pipe.receive(&mirror.bytes, landed - place.start..place.len(), StoreHint::Cached)
    }

    /// Takes a whole message that is no longer than a window.
    pub fn write(&mut self, into: &ScatterList<RegionMut>, bytes: Span<'_>) {
        let place = 0..into.len();
        let mirror = HostMirror::new(into, [place.clone()]);
        mirror.bytes.write(0, bytes, StoreHint::Cached);
        self.window = Some((mirror, place));
    }

    /// Once all has been taken: whether it has reached the device.
    pub fn settle(&mut self, wake: impl Wake) -> Result<bool> {
        Ok(self.store(wake.clone())? && self.write_backs.poll(wake)?)
    }

    /// Starts to empty the window, once the one before it is empty.
    fn store(&mut self, wake: impl Wake) -> Result<bool> {
        let has_room = self.write_backs.poll(wake)?;
        if let Some((mirror, _)) = self.window.take_if(|_| has_room) {
            mirror.store(&mut self.write_backs);
        }
        Ok(has_room)
    }
}
