"""The command that tools/soak runs on the first test host."""

import argparse
import random
import sys
import time
import traceback

from system.soak.coordinator import Coordinator

RESTS = 20
SLACK = {"heap MiB": 2, "resident MiB": 6, "descriptors": 16, "threads": 4, "shared files": 8}
"""What idle connections, their rings and threads that start on demand may add."""


def listed(counts):
    return ", ".join(f"{name} {round(count, 2):,}" for name, count in sorted(counts.items()))


def check_flat(samples):
    """The last third of the run must need no more than the first."""
    third = len(samples) // 3
    for survivor in samples[0]:
        for name, slack in SLACK.items():
            series = [sample[survivor][name] for sample in samples]
            early, late = max(series[:third]), max(series[-third:])
            print(f"worker {survivor}, {name}: at most {early:.4g} early, and {late:.4g} late")
            assert late <= early + slack, f"worker {survivor} grows in {name}: {series}"


def run(coordinator, faults, seconds):
    started, samples = time.monotonic(), []
    rests = max(3, min(RESTS, faults // 25))
    while (done := coordinator.faults.total()) < faults:
        time.sleep(max(0, started + seconds * done / faults - time.monotonic()))
        coordinator.round()
        if coordinator.faults.total() * rests >= (len(samples) + 1) * faults:
            samples.append(coordinator.rest())
            usage = listed(samples[-1][0])
            print(
                f"{time.monotonic() - started:5.0f} s, {coordinator.faults.total()} faults: {usage}"
            )
    time.sleep(max(0, started + seconds - time.monotonic()))
    total = coordinator.total
    print(
        f"{coordinator.faults.total()} faults in {coordinator.rounds} rounds: "
        f"{listed(coordinator.faults)}"
    )
    print(f"calls that succeeded: {listed(total.calls)}; {total.checked / 2**30:.1f} GiB checked")
    print(f"errors, each explained: {listed(coordinator.errors)}")
    print(f"most seconds past a deadline: {listed(total.overrun)}")
    assert total.calls.keys() == {"put", "get", "store", "form", "collective"}
    check_flat(samples)
    coordinator.end()


def main():
    parser = argparse.ArgumentParser(
        prog="tools/soak", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    parser.add_argument("--faults", type=int, default=2000, help="how many to inject (2000)")
    parser.add_argument("--seconds", type=float, default=1200, help="the least time (1200)")
    options = parser.parse_args()
    if options.faults < 12:
        parser.error("it takes at least 12 faults")
    print(f"seed {options.seed}")
    coordinator = Coordinator(options.seed)
    try:
        run(coordinator, options.faults, options.seconds)
    except Exception:
        coordinator.show_stacks()
        traceback.print_exc()
        sys.exit(
            f"FAILED in round {coordinator.rounds} ({', '.join(map(str, coordinator.latest))}); "
            f"run it again with: tools/soak --seed {options.seed} --faults {options.faults}"
        )


main()
