"""A process exits promptly and cleanly, whatever Tensorway is doing in its background."""

import subprocess
import sys
import textwrap

import pytest

START = """
import asyncio, atexit, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import tensorway as tw

tw.configure(timeout=600)
versions, store, ref = tw.Versions(), tw.Store("1MiB"), tw.put(np.arange(1 << 18))
store.put({"full": np.zeros(700_000, np.uint8)})
WAITS = [
    versions.get,
    ref.wait,
    lambda: store.put({"more": np.zeros(700_000, np.uint8)}, wait=True),
    lambda: asyncio.run(versions.get_async()),
    lambda: tw.Stream(readers=1).send({"weight": np.ones(9)}),
]

def in_daemon(call):
    threading.Thread(target=call, daemon=True).start()

def for_ever(call):
    started = threading.Event()
    def repeat():
        while True:
            call()
            started.set()
    in_daemon(repeat)
    started.wait()
"""

PROGRAMS = {
    "daemons": """
        for wait in *WAITS, lambda: asyncio.run(ref.wait_async()):
            in_daemon(wait)
        out = np.zeros(1 << 18, int)
        for_ever(lambda: tw.get(ref, out=out))
        for_ever(lambda: store.get("full"))
        for_ever(lambda: tw.put(out).release())
        for_ever(lambda: asyncio.run(tw.get_async(ref[5:])))
    """,
    "torch": """
        import torch
        model = {str(n): torch.ones(64, 64) for n in range(200)}
        weights, rows = tw.put(model), tw.Store("8MiB")
        rows.put(model)
        for_ever(lambda: tw.get(weights))
        for_ever(lambda: tw.get(weights, dtype="bfloat16"))
        for_ever(lambda: rows.get(list(model), batch="dense"))
        for_ever(lambda: tw.put(model).release())
    """,
    "executor": """
        executor = ThreadPoolExecutor(len(WAITS))
        futures = [executor.submit(wait) for wait in WAITS]
    """,
    "loop": """
        loop = asyncio.new_event_loop()
        tasks = [loop.create_task(versions.get_async()) for _ in range(100)]
        loop.run_until_complete(tw.get_async(ref))
    """,
}


def run(program):
    command = [sys.executable, "-c", START + textwrap.dedent(program)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stdout


@pytest.mark.parametrize("name", PROGRAMS)
def test_calls_in_the_background_do_not_hold_up_or_spoil_the_exit(name):
    run(PROGRAMS[name])


def test_calls_that_the_program_waits_for_at_its_exit_finish():
    program = """
        def outlive_main():
            time.sleep(2.5)  # Longer than a call in an executor is waited for by itself.
            versions.publish("news")
            print(waiting.result()[1], asyncio.run(tw.get_async(ref))[7])

        def last():
            helper.publish("last")
            daemon.join()

        helper = tw.Versions()
        waiting = ThreadPoolExecutor().submit(versions.get)
        daemon = threading.Thread(target=lambda: print(helper.get()[1]), daemon=True)
        daemon.start()
        threading.Thread(target=outlive_main).start()
        atexit.register(last)
    """
    assert run(program) == "news 7\nlast\n"
