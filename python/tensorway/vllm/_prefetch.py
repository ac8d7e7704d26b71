"""Fetches an update into host memory while the engine generates."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from tensorway._ref import Ref
from tensorway.vllm._messages import ReadOptions
from tensorway.vllm._plan import Forms, Plan, Slice, describe
from tensorway.vllm._reads import read_slices

_log = logging.getLogger("vllm.tensorway")


class Staging:
    """A copy on the host of all that a plan reads.

    It is kept for the next prefetch, which then finds its pages warm and its delta's base in place.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._slices = [
            _on_host(each.name, each.box, each.out.shape, each.out.dtype) for each in plan.slices
        ]
        forms = [(name, *plan.forms[name]) for name in plan.whole]
        self._whole = [
            _on_host(name, (slice(None),) * len(shape), shape, dtype)
            for name, dtype, shape in forms
        ]

    def fill(self, ref: Ref, options: ReadOptions) -> None:
        read_slices(ref, self.plan.forms, [*self._slices, *self._whole], options)

    def write_slices(self) -> None:
        for live, staged in zip(self.plan.slices, self._slices, strict=True):
            live.out.copy_(staged.out)

    def whole(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Copies, since a loader may keep what it is given, and the next prefetch writes these."""
        return ((each.name, each.out.to(device, copy=True)) for each in self._whole)


def _on_host(
    name: str, box: tuple[slice, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> Slice:
    return Slice(name, box, torch.empty(shape, dtype=dtype, device="cpu"))


class Prefetcher:
    """Runs prefetches one after another, on a thread of its own. Only the latest can be taken."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tensorway-prefetch")
        self._staging: Staging | None = None
        self._latest: tuple[Ref, Future[Staging | None]] | None = None

    def start(
        self,
        ref: Ref,
        plan_for: Callable[[Forms], Plan | None],
        options: ReadOptions,
        receipt: Ref | None,
    ) -> None:
        """`receipt` counts this worker as done once the prefetch has ended, well or badly."""
        self._latest = ref, self._thread.submit(self._fetch, ref, plan_for, options)
        if receipt is not None:
            self._thread.submit(receipt.done)

    def _fetch(
        self, ref: Ref, plan_for: Callable[[Forms], Plan | None], options: ReadOptions
    ) -> Staging | None:
        try:
            if (plan := plan_for(describe(ref))) is None:
                _log.info("Nothing is prefetched until an update of these tensors has been planned")
                return None
            if self._staging is None or self._staging.plan is not plan:
                self._staging = None  # Frees the old copy first.
                self._staging = Staging(plan)
            self._staging.fill(ref, options)
        except Exception as error:
            _log.warning("A prefetch failed, so the update will read its own bytes: %s", error)
            return None
        return self._staging

    def take(self, ref: Ref) -> Staging | None:
        """Waits for the prefetch of `ref`, if that is the latest."""
        if self._latest is None or self._latest[0] != ref:
            return None
        return self._latest[1].result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._staging = self._latest = None
