"""Dozens of processes for the price of one import."""

import contextlib
import multiprocessing
import os
import signal

import tensorway as tw
from support.samples import noise

NBYTES = 200_000


def fork_each(count, work):
    """Runs `work(number)` in one child after another, and gives each child's pid and result. The
    children live on until they are killed."""

    def child(number, results):
        results.send(work(number))
        signal.pause()

    context, found = multiprocessing.get_context("fork"), []
    for number in range(count):
        results, theirs = context.Pipe(duplex=False)
        process = context.Process(target=child, args=(number, theirs), daemon=True)
        process.start()
        theirs.close()
        found.append((process.pid, results.recv()))
    return found


@contextlib.contextmanager
def forked(parent, count, work):
    """`fork_each` in the `Process` `parent`. The children end with the block."""
    children = parent(fork_each, count, work)
    try:
        yield children
    finally:
        for pid, _ in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def forked_sources(parent, count):
    """Sources that each hold `noise(number, NBYTES)`, every other one lent."""
    return forked(parent, count, lambda n: tw.put(noise(n, NBYTES), copy=n % 2 == 0))
