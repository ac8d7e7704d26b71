"""What runs in a worker."""

import asyncio
import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import random
import re
import signal
import threading
import time
import traceback
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tensorway as tw
from support.ranks import values
from support.samples import MIB, noise

LONG_TIMEOUT = 90
"""The timeout of a call that must not time out."""
BLANK = 0xA5


@dataclass
class Offer:
    """A value of arrays, each the noise of a seed."""

    source: int
    ref: tw.Ref
    arrays: dict
    fleeting: bool
    """Whether its source releases it during the round."""


@dataclass
class Plan:
    """One worker's part in a round."""

    seed: int
    me: int
    hurried: bool
    offers: list
    store: tw.Store
    units: list
    members: list
    rendezvous: str | None
    """Set if the group has to form anew."""
    forming_timeout: float


@dataclass
class Failure:
    """A call that raised."""

    kind: str
    parties: set
    timeout: float
    error: BaseException
    fleeting: bool


@dataclass
class Report:
    calls: Counter = field(default_factory=Counter)
    """Those that succeeded, by kind."""
    checked: int = 0
    overrun: Counter = field(default_factory=Counter)
    """The longest that a call of each kind went on after its deadline."""
    failures: list = field(default_factory=list)
    wrongs: list = field(default_factory=list)
    """What no fault can excuse."""

    def add(self, other):
        self.calls += other.calls
        self.checked += other.checked
        self.overrun |= other.overrun
        self.failures += other.failures
        self.wrongs += other.wrongs


class Caller:
    """One thread's calls."""

    def __init__(self, plan, name):
        self.plan, self.report = plan, Report()
        self.random = random.Random(f"{plan.seed} {plan.me} {name}")
        self.abandoned = []
        """The outputs of calls that did not finish, and their checksums at the time."""

    @contextlib.contextmanager
    def call(self, kind, peers, timeout=None, outs=(), fleeting=False):
        """Yields a function that gives the time left, and notes how the call ends."""
        if timeout is None:
            timeout = self.random.choice([0.02, 0.2, 0.4]) if self.plan.hurried else LONG_TIMEOUT
        started = time.monotonic()
        try:
            yield lambda: max(0, started + timeout - time.monotonic())
            self.report.calls[kind] += 1
        except (tw.Error, MemoryError) as error:
            error = error.with_traceback(None)
            parties = {self.plan.me, *peers}
            self.report.failures.append(Failure(kind, parties, timeout, error, fleeting))
            self.abandon(outs)
            if isinstance(error, tw.Error) and not error.out_touched:
                assert all((out == BLANK).all() for out in outs), f"out was written: {error}"
            time.sleep(0.01)
        finally:
            self.report.overrun |= {kind: time.monotonic() - started - timeout}

    def abandon(self, outs):
        self.abandoned += [(out, zlib.crc32(out)) for out in outs]

    def expect(self, got, wanted, what):
        assert got.dtype == wanted.dtype and np.array_equal(got, wanted), f"wrong bytes in {what}"
        self.report.checked += got.nbytes

    def guarded(self, function, *args):
        try:
            function(self, *args)
        except MemoryError as error:
            self.report.failures.append(Failure("check", {self.plan.me}, 0, error, False))
        except BaseException:
            self.report.wrongs.append(traceback.format_exc())

    def finish(self):
        if any(zlib.crc32(out) != checksum for out, checksum in self.abandoned):
            self.report.wrongs.append("an output was written after its call had ended")
        return self.report


class State:
    """What this worker keeps between the coordinator's calls."""

    plan = group = unit = None
    stop = threading.Event()
    held, threads, callers, children = [], [], [], []


def start_up():
    faulthandler.register(signal.SIGUSR1)
    faulthandler.enable()
    tw.put(0).release()


def some_size(random, most=4 * MIB):
    return int(
        2 ** random.uniform(3, np.log2(most)) if random.random() < 0.5 else most * random.random()
    )


def blank(nbytes):
    return np.full(nbytes, BLANK, np.uint8)


def release_all():
    while State.held:
        State.held.pop()[0].release()


def offer(seed, me):
    """Puts this round's values. The first is fleeting."""
    release_all()
    draw, offers = random.Random(f"{seed} {me}"), []
    for number in range(3):
        count = draw.choice([1, 1, 3, 40])
        arrays = {
            f"array {n}": (draw.getrandbits(23), 1 + some_size(draw, 6 * MIB // count))
            for n in range(count)
        }
        value = {name: noise(*recipe) for name, recipe in arrays.items()}
        State.held.append((tw.put(value, copy=draw.random() < 0.5), value))
        offers.append(Offer(me, State.held[-1][0], arrays, number == 0))
    return offers


def put(caller):
    """Releases the fleeting value, and has its memory written at once."""
    State.stop.wait(caller.random.uniform(0, 0.1))
    ref, value = State.held[0]
    ref.release()
    for array in value.values():
        array[:] = 0
    while not State.stop.wait(0.02):
        array = noise(caller.random.getrandbits(23), some_size(caller.random))
        with caller.call("put", []) as left, tw.put(array) as ref:
            caller.expect(tw.get(ref, timeout=left()), array, "a local get")


def get_once(caller, fetch=tw.get):
    draw = caller.random
    offers = draw.sample(caller.plan.offers, draw.choice([1, 1, 2]))
    if relay := draw.random() < 0.2:
        # Readers pass on only what they want at the same time.
        offers = [max(caller.plan.offers, key=lambda each: each.ref.nbytes)]
    refs, wanted = [], []
    for each in offers:
        if not relay and draw.random() < 0.25:
            name, (seed, nbytes) = draw.choice(list(each.arrays.items()))
            part = slice(draw.randrange(nbytes), None, draw.choice([1, 1, 7]))
            refs.append(each.ref[name][part])
            wanted.append({None: noise(seed, nbytes)[part]})
        else:
            refs.append(each.ref)
            wanted.append({name: noise(*recipe) for name, recipe in each.arrays.items()})
    outs, out = [], None
    if fetch is not tw.get or draw.random() < 0.5:
        blanks = [{name: blank(len(array)) for name, array in each.items()} for each in wanted]
        outs = [array for each in blanks for array in each.values()]
        out = [each.get(None, each) for each in blanks]
    sources, fleeting = [each.source for each in offers], any(each.fleeting for each in offers)
    try:
        with caller.call("get", sources, outs=outs, fleeting=fleeting) as left:
            got = fetch(refs, out=out, timeout=left(), relay=relay)
            for value, arrays, ref in zip(got, wanted, refs, strict=True):
                for name, array in arrays.items():
                    caller.expect(value if name is None else value[name], array, ref)
    except (asyncio.CancelledError, KeyboardInterrupt):
        caller.abandon(outs)
        return False
    return True


def get(caller):
    get_once(caller)
    while not State.stop.wait(0.005):
        get_once(caller)


def use_store(caller):
    """Keys of its own must hold what it last put. Everybody writes the common ones."""
    draw, store, units = caller.random, caller.plan.store, caller.plan.units

    def fresh(keys):
        seeds = {key: draw.getrandbits(23) for key in keys}
        return {key: (key, s, noise(s, some_size(draw, MIB))) for key, s in seeds.items()}

    while True:
        own = [f"{caller.plan.me} {draw.getrandbits(64)}" for _ in range(draw.choice([1, 3]))]
        common = f"common {draw.randrange(3)}"
        with caller.call("store", units) as left:
            for _ in range(draw.choice([1, 2])):
                batch = fresh([*own, common])
                store.put(batch, timeout=left())
            got = store.get([*own, common], timeout=left())
            for key, (name, seed, array) in zip([*own, common], got, strict=True):
                assert name == key and (key == common or seed == batch[key][1]), f"{key} is stale"
                length = len(array if key == common else batch[key][2])
                caller.expect(array, noise(seed, length), f"the store's {key}")
            store.delete(own, timeout=left())
        if State.stop.wait(0.005):
            return


def collective(caller, group, draw, left):
    """`draw` is in the same state on every rank."""
    rank, size = group.rank, group.world_size
    count, root = 1 + some_size(draw, MIB // 4), draw.randrange(size)
    mine, options = values(rank, count), {"timeout": left(), "async_op": draw.random() < 0.3}
    match draw.choice(["allreduce", "allreduce", "broadcast", "allgather", "alltoall", "ring"]):
        case "allreduce":
            work, wanted = (
                group.allreduce(mine, **options),
                sum(values(r, count) for r in range(size)),
            )
        case "broadcast":
            work, wanted = group.broadcast(mine, root, **options), values(root, count)
        case "allgather":
            wanted = np.concatenate([values(r, count) for r in range(size)])
            work = group.allgather(out := np.zeros_like(wanted), mine, **options)
            mine = out
        case "alltoall":
            parts = [values(rank * size + r, count // size) for r in range(size)]
            wanted = np.concatenate([values(r * size + rank, count // size) for r in range(size)])
            mine = np.zeros_like(wanted)
            work = group.alltoall(mine, np.concatenate(parts), **options)
        case "ring":
            work = group.isend(values(rank, count), (rank + 1) % size, timeout=left())
            group.recv(mine, (rank - 1) % size, timeout=left())
            wanted = values((rank - 1) % size, count)
    if work:
        work.wait(LONG_TIMEOUT)
    caller.expect(mine, wanted, "a collective")


def use_group(caller):
    plan, draw = caller.plan, random.Random(caller.plan.seed)
    if plan.rendezvous:
        rank, size = plan.members.index(plan.me), len(plan.members)
        with caller.call("form", plan.members, plan.forming_timeout) as left:
            State.group = tw.Group(rank, size, plan.rendezvous, timeout=left())
    stopping = np.zeros(1)
    try:
        while State.group and not stopping[0] and not caller.report.failures:
            with caller.call("collective", plan.members, 0.5 if plan.hurried else None) as left:
                collective(caller, State.group, draw, left)
                stopping[0] = State.stop.is_set()
                State.group.allreduce(stopping, "max", timeout=left())
    finally:
        # A failure of the test's own, such as its MemoryError, must not leave the others waiting.
        if State.group and not stopping[0]:
            State.group.abort("a rank has failed")


def leave_group():
    if State.group:
        State.group.close()
    State.group = None


def begin(plan):
    State.plan = plan
    State.stop.clear()
    for job in put, get, use_store, use_group:
        State.callers.append(caller := Caller(plan, job.__name__))
        State.threads.append(threading.Thread(target=caller.guarded, args=(job,), daemon=True))
        State.threads[-1].start()


def finish():
    State.stop.set()
    report = Report()
    while State.threads:
        State.threads.pop().join()
    while State.callers:
        report.add(State.callers.pop().finish())
    while State.children:
        child, pipe = State.children.pop()
        with open(pipe, "rb") as file:
            said = file.read()
        if status := os.waitpid(child, 0)[1]:
            report.wrongs.append(f"a forked child ended with status {status}")
        else:
            report.add(pickle.loads(said))
    return report


def fork():
    """The child reads, from its parent too."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            caller = Caller(State.plan, "child")
            for _ in range(3):
                caller.guarded(get_once)
            with open(theirs, "wb") as file:
                pickle.dump(caller.finish(), file)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(theirs)
    State.children.append((child, ours))


def _until_one_is_stopped(name, fetch):
    def attempts(caller):
        for _ in range(20):
            delay = caller.random.uniform(0.0005, 0.01)
            if not get_once(caller, lambda refs, d=delay, **options: fetch(d, refs, options)):
                return

    State.callers.append(caller := Caller(State.plan, name))
    caller.guarded(attempts)


def cancel():
    async def cancelled(delay, refs, options):
        task = asyncio.ensure_future(tw.get_async(refs, **options))
        asyncio.get_running_loop().call_later(delay, task.cancel)
        return await task

    _until_one_is_stopped("cancel", lambda *args: asyncio.run(cancelled(*args)))


def interrupt():
    def interrupted(delay, refs, options):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            return tw.get(refs, **options)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    _until_one_is_stopped("interrupt", interrupted)


def abort():
    if State.group:
        State.group.abort("a fault")


def limit_pool(limit):
    tw.configure(pool_limit=limit)
    tw.trim()


def start_unit():
    State.unit = tw.Store("256MiB")
    return State.unit


def leftovers():
    """Lets go of everything, and says what this process still holds."""
    release_all()
    leave_group()
    gc.collect()
    stats = tw.stats()
    return stats.refs, stats.pool.used + stats.pool.mapped


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def usage():
    tw.trim()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = Heap
    heap = libc.mallinfo2().counts
    status = Path("/proc/self/status").read_text()
    return {
        "heap MiB": (heap[4] + heap[7]) / MIB,
        "resident MiB": int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared files": Path("/proc/self/maps").read_text().count("memfd:"),
    }
