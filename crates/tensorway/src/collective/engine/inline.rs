//! Runs a small collective whose bytes all travel with the headers of its agreement.
//!
//! The engine's queues, jobs and scatter lists take longer than such a call's bytes do. This sends
//! what the engine would send, straight between one tensor and the rings, and handles nothing that
//! is unexpected. At a header that differs, a channel that is no ring or a peer that is late, it
//! stops, and the engine carries on from that step.

use std::convert::Infallible;
use std::time::Duration;

use tensorway_proto::collective::Rank;
use tensorway_proto::collective::call::{CALL_HEADER_LEN, CallHeader, Kind};
use tensorway_proto::collective::notice::Lane;
use tensorway_proto::collective::schedule::Action;
use tensorway_proto::collective::topology::AgreementStep;
use tensorway_sys::copy::{StoreHint, copy, prefetch};
use tensorway_sys::region::{Span, SpanMut};

use crate::collective::Operation;
use crate::collective::kernels::Kernel;
use crate::collective::mesh::Mesh;
use crate::collective::mesh::pipe::Pipe;
use crate::collective::operation::Tensor;
use crate::runtime::wait::{Attempt, SpinTime, spin_then_sleep};
use crate::{DType, Region};

/// Beyond this many bytes, the engine gains more by filling one slot while the last is emptied.
const MAX_LEN: usize = 64 << 10;
/// About as many lines as a core can have on their way at once.
const PREFETCHED: usize = 20 * 64;
/// A peer that is later than this makes the engine's cost negligible.
const SPIN_TIME: Duration = Duration::from_micros(50);

/// All that a [`Plan`] depends on: the call, and the type and the bytes of its tensor.
pub(super) type Key = (Kind, DType, usize);

/// A call with at most one tensor, which is small, contiguous and on the host.
pub(crate) struct SmallCall<'a> {
    pub(super) key: Key,
    source: Span<'a>,
    /// The same bytes, if they are written.
    target: Option<SpanMut<'a>>,
}

impl<'a> SmallCall<'a> {
    pub fn of(operation: &'a Operation, me: Rank) -> Option<Self> {
        fn only<R: std::borrow::Borrow<Region>>(
            tensors: &[Tensor<R>],
        ) -> Option<(&R, DType, usize)> {
            let [Tensor { view, dtype }] = tensors else { return None };
            let is_plain = view.layout().is_contiguous() && !view.is_on_device();
            (is_plain && view.len() <= MAX_LEN).then(|| (view.region(), *dtype, view.len()))
        }
        let written = |kind, output: &'a [_]| {
            let (region, dtype, len): (&crate::RegionMut, _, _) = only(output)?;
            let bytes = region.span_mut().slice(0, len);
            Some(Self { key: (kind, dtype, len), source: *bytes, target: Some(bytes) })
        };
        match *operation {
            Operation::Barrier => Some(Self {
                key: (Kind::Barrier, DType::U8, 0),
                source: [][..].into(),
                target: None,
            }),
            Operation::AllReduce { ref output, op } => written(Kind::AllReduce(op), output),
            Operation::Broadcast { ref input, root, .. } if root == me.index() => {
                let (region, dtype, len) = only(input)?;
                let source = region.span().slice(0, len);
                Some(Self { key: (Kind::Broadcast(me), dtype, len), source, target: None })
            }
            Operation::Broadcast { ref output, root, .. } => {
                written(Kind::Broadcast(Rank(root.try_into().ok()?)), output)
            }
            _ => None,
        }
    }
}

/// The steps of the agreement, each with the move of the whole tensor that goes with it, if one does.
pub(super) struct Plan {
    pub header: CallHeader,
    pub kernel: Option<Kernel>,
    pub ranks: u32,
    pub steps: Vec<(AgreementStep, Option<Action>)>,
}

impl Plan {
    /// `None` once all is done, and otherwise how many steps are.
    pub fn run(&self, call: &SmallCall<'_>, mesh: &mut Mesh) -> Option<usize> {
        // On a contended core, only the engine spins before it sleeps.
        let spin_time = SpinTime { contended: Duration::ZERO, total: SPIN_TIME, ..mesh.spin_time };
        let mut done = 0;
        let attempt = |mesh: &mut Mesh| {
            let Some(&(step, action)) = self.steps.get(done) else { return Ok(Attempt::Done(())) };
            Ok::<_, Infallible>(match self.step(step, action, call, mesh) {
                Some(true) => {
                    done += 1;
                    Attempt::Progress
                }
                Some(false) => Attempt::Blocked,
                None => Attempt::Done(()),
            })
        };
        let Ok(()) = spin_then_sleep(spin_time, mesh, attempt, |_| Ok(Some(())));
        (done < self.steps.len()).then_some(done)
    }

    /// Says whether the step is done, or `None` if it is for the engine to do.
    fn step(
        &self,
        step: AgreementStep,
        action: Option<Action>,
        call: &SmallCall<'_>,
        mesh: &mut Mesh,
    ) -> Option<bool> {
        let payload = call.source.slice(0, action.map_or(0, |_| call.source.len()));
        let from = match step {
            AgreementStep::ReceiveFrom(from) => from,
            AgreementStep::SendTo(to) => {
                let ring = mesh.send_pipe(to).ok().and_then(Pipe::slots)?;
                return ring.send_whole([self.header[..].into(), payload]).then_some(true);
            }
        };
        let pipe = mesh.receive_pipe(Lane::Collectives, from)?;
        let ring = pipe.slots()?;
        let Some(slot) = ring.peek() else { return Some(false) };
        let (len, mut header) = (CALL_HEADER_LEN + payload.len(), [0; CALL_HEADER_LEN]);
        if slot.len() < len {
            return None;
        }
        // Otherwise the bytes would start to cross only once the header has.
        prefetch(slot.slice(0, len.min(PREFETCHED)));
        copy(header.as_mut_slice().into(), slot.slice(0, CALL_HEADER_LEN), StoreHint::Cached);
        if header != self.header {
            return None;
        }
        let arrived = slot.slice(CALL_HEADER_LEN, payload.len());
        match action {
            Some(Action::Combine { counts, .. }) => {
                self.kernel?.combine((call.target?, None), [payload, arrived], counts, self.ranks)
            }
            Some(_) => copy(call.target?, arrived, StoreHint::Shared),
            None => {}
        }
        ring.skip(len);
        pipe.received.add(payload.len());
        Some(true)
    }
}
