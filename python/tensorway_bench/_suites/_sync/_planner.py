"""What one reader spends on working out which bytes of which rank it needs."""

import dataclasses
import pickle
import time
from collections.abc import Iterator
from functools import partial

import tensorway as tw
from tensorway import _native, _reading
from tensorway._runtime import process
from tensorway.cli._common.errors import CommandError
from tensorway_bench._harness._case import Case
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Result, Timing
from tensorway_bench._harness._sampling import Contender, take_turns
from tensorway_bench._harness._suite import Plan
from tensorway_bench._suites._sync._endpoints import WHOLE, Layout
from tensorway_bench._suites._sync._matrices import Boxes
from tensorway_bench._suites._sync._targets import Within

_TENSORS, _RANKS = 1000, 512
_QUICK_TENSORS, _QUICK_RANKS = 100, 16
# The shards are tiny, so that a get of them is all bookkeeping.
_ROWS_A_RANK, _COLUMNS = 2, 16
_READERS: dict[str, Layout] = {
    "an eighth by rows": ("rows", 3, 8),
    "an eighth by columns": ("columns", 3, 8),
    "whole tensors": WHOLE,
}


def _work(verb: str, ranks: int) -> str:
    return f"{verb} {ranks} ranks"


TARGETS = (Within(_work("plan over", _RANKS), 0.1),)


class _Planner:
    """Holds every rank's value itself, so that no connection is timed."""

    def __init__(self, tensors: int, ranks: int) -> None:
        self._tensors, self._ranks = tensors, ranks
        shape = _ROWS_A_RANK * ranks, _COLUMNS
        self._refs = []
        for rank in range(ranks):
            boxes = Boxes(tensors, shape, "rows", rank, ranks)
            boxes.fill(0)
            self._refs.append(tw.put(boxes.shards))
        self._outs = {layout: Boxes(tensors, shape, *layout) for layout in _READERS.values()}

    def merge(self) -> tuple[float, int]:
        start = time.perf_counter()
        self._pickled = pickle.dumps(tw.merge(self._refs))
        return time.perf_counter() - start, len(self._pickled)

    def plan(self, layout: Layout) -> list[float]:
        """From the pickled ref and ``out``, to the list of reads."""
        out, start = self._outs[layout].shards, time.perf_counter()
        reads = _count_reads(pickle.loads(self._pickled), out)
        seconds = time.perf_counter() - start
        if reads != self._tensors * self._ranks // (layout[2] if layout[0] == "rows" else 1):
            raise CommandError(f"wrong result: a plan of {reads} reads")
        return [seconds]

    def get(self, layout: Layout) -> list[float]:
        boxes = self._outs[layout]
        boxes.fill(1)
        out, start = boxes.shards, time.perf_counter()
        tw.get(pickle.loads(self._pickled), out=out)
        seconds = time.perf_counter() - start
        boxes.check(0)
        return [seconds]


def _count_reads(ref: tw.Ref, out: object) -> int:
    merged = ref._source
    assert isinstance(merged, _native.Merged)
    reading = _reading.GetPlan([(ref._value, ())], [("out", out)], None, False)
    asking = _reading._MetadataPlan(len(reading.tickets))
    described = process.node().get(reading.tickets, asking, None, None)
    _, windows, *_ = reading.targets([meta for meta, _ in described])
    return merged.count_reads(windows)


def run(plan: Plan) -> Iterator[Result]:
    tensors, ranks = (_QUICK_TENSORS, _QUICK_RANKS) if plan.quick else (_TENSORS, _RANKS)
    case = Case(_ROWS_A_RANK * ranks * _COLUMNS, tensors)
    plan.say(f"planning {tensors} tensors over {ranks} ranks")
    with Process(partial(_Planner, tensors, ranks)) as planner:
        seconds, size = planner.call(_Planner.merge)
        note = f"a ref of {size // 1000} kB"
        yield Timing(1, case, "tw.merge", "cold", (seconds,), note, False, _work("merge of", ranks))
        for verb, step in {"plan over": _Planner.plan, "whole get from": _Planner.get}.items():
            contenders = [
                Contender(name, "warm", partial(planner.call, step, layout), str, 1, False)
                for name, layout in _READERS.items()
            ]
            for timing in take_turns(1, case, contenders, plan.repeats):
                yield dataclasses.replace(timing, work=_work(verb, ranks))
