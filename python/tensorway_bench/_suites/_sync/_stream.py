"""What a stream holds on each side, beyond what was there before it."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import tensorway as tw
from tensorway.cli._common.errors import CommandError
from tensorway.cli._common.units import MIB
from tensorway_bench._harness._case import Case, cases
from tensorway_bench._harness._payload import Bytes
from tensorway_bench._harness._process import Process
from tensorway_bench._harness._results import Reading, Result, Timing
from tensorway_bench._harness._sampling import errors_naming
from tensorway_bench._harness._suite import Plan
from tensorway_bench._harness._targets import Ceiling
from tensorway_bench._harness._usage import usage
from tensorway_bench._suites._sync._matrices import Boxes, compare, matrix, shape_of

_EXTRA = "extra memory / bucket"
_BUCKET = 128 * MIB

TARGETS = (Ceiling(_EXTRA, "ratio", 3),)


class _Sender:
    """Makes each tensor as it is asked for, as a trainer that gathers its shards does."""

    def __init__(self, case: Case) -> None:
        self._case, self._scratch = case, np.empty(shape_of(case), np.uint8)
        self._make(0)

    def _make(self, number: int) -> tuple[str, Bytes]:
        self._scratch[:] = matrix(shape_of(self._case), number, 0)
        return f"layer.{number}", self._scratch

    def open(self) -> tw.Stream:
        self._stream = tw.Stream(bucket=_BUCKET)
        return self._stream

    def send(self) -> None:
        self._stream.send(map(self._make, range(self._case.count)))


class _Reader:
    def __init__(self, case: Case, has_model: bool) -> None:
        self._case, self._shape = case, shape_of(case)
        self._model = Boxes(case.count * has_model, self._shape)
        matrix(self._shape, 0, 0)  # Its noise is not the stream's memory.

    def receive(self, stream: tw.Stream) -> float:
        start = time.perf_counter()
        stream.receive(self._model.arrays)
        seconds = time.perf_counter() - start
        self._model.check(0)
        return seconds

    def items(self, stream: tw.Stream) -> float:
        start, count = time.perf_counter(), 0
        for count, (_, array) in enumerate(stream.items(), 1):
            compare(count - 1, array, matrix(self._shape, count - 1, 0))
        if count != self._case.count:
            raise CommandError(f"wrong result: {count} tensors came")
        return time.perf_counter() - start


def run(plan: Plan) -> Iterator[Result]:
    for case in plan.cases or cases("48x8MiB" if plan.quick else "256x16MiB"):
        readings = []
        for read in _Reader.receive, _Reader.items:
            name = f"Stream.{read.__name__}"
            plan.say(f"{name}, {case}")
            with (
                errors_naming(name, case),
                Process(partial(_Sender, case)) as sender,
                Process(partial(_Reader, case, read is _Reader.receive)) as reader,
                ThreadPoolExecutor(1) as threads,
            ):
                before = sender.call(usage), reader.call(usage)
                reading = threads.submit(reader.call, read, sender.call(_Sender.open))
                sender.call(_Sender.send)
                seconds = reading.result()
                after = sender.call(usage), reader.call(usage)
            sent, read_into = (b.peak - a.held for a, b in zip(before, after, strict=True))
            # The reader maps the sender's buckets, and the kernel counts them for both.
            extra = sent / _BUCKET, max(0, read_into - after[1].shared) / _BUCKET
            note = "with making each tensor" + " and checking it" * (read is _Reader.items)
            yield Timing(1, case, name, "cold", (seconds,), note, work="stream")
            readings.append(Reading(1, case, name, _EXTRA, "ratio", *extra))
        yield from readings
