"""Weight sync: a model to two actors, resharding, fan-out, planning, streaming and deltas."""

from collections.abc import Iterator

from tensorway_bench._harness._endpoints import COPIES
from tensorway_bench._harness._results import Result
from tensorway_bench._harness._suite import Plan, Suite
from tensorway_bench._suites._sync import _delta, _model, _planner, _relay, _reshard, _stream

_ON_ONE_HOST = {"reshard": _reshard.run, "planner": _planner.run, "stream": _stream.run}


def _run(plan: Plan) -> Iterator[Result]:
    if 1 in plan.host_counts:
        yield from _model.run(plan)
        for name, run in _ON_ONE_HOST.items():
            if name in plan.peers:
                yield from run(plan)
    if "relay" in plan.peers:
        yield from _relay.run(plan)
    if "delta" in plan.peers:
        yield from _delta.run(plan)


SUITE = Suite(
    name="sync",
    summary="a model to two actors (tensorway*, nixl), and each feature of weight sync",
    peers=(*COPIES, "nixl", *_ON_ONE_HOST, "relay", "delta"),
    # Each feature has a value of its own, unless --sizes names others.
    sizes=(),
    quick_sizes=(),
    targets=(
        *_model.TARGETS,
        *_reshard.TARGETS,
        *_planner.TARGETS,
        *_stream.TARGETS,
        *_relay.TARGETS,
        *_delta.TARGETS,
    ),
    run=_run,
)
