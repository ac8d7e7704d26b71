"""The command that tools/soak runs on the first test host."""

import argparse
import random
import sys
import time
import traceback

from soak.director import Director

RESTS = 20
SLACK = {"heap MiB": 2, "resident MiB": 6, "descriptors": 16, "threads": 4, "shared files": 8}
"""What idle connections, their rings and threads that start on demand may add."""


def listed(counts):
    return ", ".join(f"{name} {round(count, 2):,}" for name, count in sorted(counts.items()))


def check_flat(samples):
    """The last third of the run must need no more than the first."""
    third = len(samples) // 3
    for veteran in samples[0]:
        for name, slack in SLACK.items():
            series = [sample[veteran][name] for sample in samples]
            early, late = max(series[:third]), max(series[-third:])
            print(f"worker {veteran}, {name}: at most {early:.4g} early, and {late:.4g} late")
            assert late <= early + slack, f"worker {veteran} grows in {name}: {series}"


def run(director, faults, seconds):
    started, samples = time.monotonic(), []
    rests = max(3, min(RESTS, faults // 25))
    while (done := director.faults.total()) < faults:
        time.sleep(max(0, started + seconds * done / faults - time.monotonic()))
        director.round()
        if director.faults.total() * rests >= (len(samples) + 1) * faults:
            samples.append(director.rest())
            usage = listed(samples[-1][0])
            print(f"{time.monotonic() - started:5.0f} s, {director.faults.total()} faults: {usage}")
    time.sleep(max(0, started + seconds - time.monotonic()))
    total = director.total
    print(
        f"{director.faults.total()} faults in {director.rounds} rounds: {listed(director.faults)}"
    )
    print(f"calls that succeeded: {listed(total.calls)}; {total.checked / 2**30:.1f} GiB checked")
    print(f"errors, each explained: {listed(director.errors)}")
    print(f"most seconds past a deadline: {listed(total.overrun)}")
    assert total.calls.keys() == {"put", "get", "store", "form", "collective"}
    check_flat(samples)
    director.end()


def main():
    parser = argparse.ArgumentParser(prog="tools/soak", description=sys.modules["soak"].__doc__)
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    parser.add_argument("--faults", type=int, default=2000, help="how many to inject (2000)")
    parser.add_argument("--seconds", type=float, default=1200, help="the least time (1200)")
    options = parser.parse_args()
    if options.faults < 12:
        parser.error("it takes at least 12 faults")
    print(f"seed {options.seed}")
    director = Director(options.seed)
    try:
        run(director, options.faults, options.seconds)
    except Exception:
        director.show_stacks()
        traceback.print_exc()
        sys.exit(
            f"FAILED in round {director.rounds} ({', '.join(map(str, director.latest))}); "
            f"run it again with: tools/soak --seed {options.seed} --faults {options.faults}"
        )


main()
