"""Real processes for tests, on this host or a test host, that run whatever they are sent."""

import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from support import TESTS
from support.fork_server import Forked

try:
    import cloudpickle
except ImportError:  # The GPU tests do without, by sending only what a module defines.
    cloudpickle = pickle

_SERVE = "from support.processes import serve; serve()"


class _Kept(dict):
    def __reduce__(self):
        return "kept"  # By name, so that a function which is sent finds that process's own.


kept = _Kept()
"""In a process that is being driven, a place for what must outlive one call."""


def on_host(host):
    return ["ip", "netns", "exec", f"h{host}"] if host else []


def eventually(condition, timeout=30):
    """For what another process does with no event that a test could wait on."""
    ends = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < ends, "it never came true"
        time.sleep(0.01)
    return result


def is_stopped(pid):
    """Whether a SIGSTOP has reached every thread of a process that is not this one's child."""
    stats = Path(f"/proc/{pid}/task").glob("*/stat")
    try:
        return all(stat.read_text().rpartition(") ")[2][0] == "T" for stat in stats)
    except (FileNotFoundError, ProcessLookupError):  # A thread has just ended.
        return False


def is_sleeping(pid):
    """Whether a process's main thread is in a sleep of a set length."""
    return "nanosleep" in Path(f"/proc/{pid}/wchan").read_text()


def has_ended(pid):
    return not os.path.exists(f"/proc/{pid}")


class Process:
    """`settings` become its TENSORWAY_* variables."""

    preloaded = ()
    """Modules that new processes have imported already. With none, each is a new interpreter."""

    def __init__(self, host=None, **settings):
        env = os.environ | {f"TENSORWAY_{k.upper()}": str(v) for k, v in settings.items()}
        paths = [str(TESTS), env.get("PYTHONPATH", "")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if self.preloaded:
            self.popen = Forked(on_host(host), self.preloaded, env)
        else:
            command, pipe = [*on_host(host), sys.executable, "-c", _SERVE], subprocess.PIPE
            self.popen = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe)
        self.pid = self.popen.pid

    def start(self, function, *args, **kwargs):
        cloudpickle.dump((function, args, kwargs), self.popen.stdin)
        self.popen.stdin.flush()

    def result(self):
        raised, result = pickle.load(self.popen.stdout)
        if raised:
            raise result
        return result

    def __call__(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def close(self):
        self.kill()
        self.popen.stdout.close()
        self.popen.stdin.close()


def serve():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        try:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            outcome = False, function(*args, **kwargs)
        except BaseException as error:
            outcome = True, error
            traceback.print_exc()  # pytest shows this if the test fails.
        results.write(cloudpickle.dumps(outcome))
        results.flush()
        function = args = kwargs = outcome = None
