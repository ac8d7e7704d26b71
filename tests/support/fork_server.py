"""Forks test processes from one that has already imported the large libraries.

Importing torch takes seconds, and a test may start eight processes. `multiprocessing`'s fork
server will not do: its processes skip the interpreter's exit, which some tests check, and are not
children of the test, which must wait for them to stop.
"""

import atexit
import ctypes
import functools
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys

_PR_SET_CHILD_SUBREAPER = 36
_MAIN = "from support import fork_server, processes; fork_server.serve(); processes.serve()"
_PER_PROCESS = ("TENSORWAY_", "PYTEST_CURRENT_TEST")
"""Variables that no library reads on import. Any other difference needs a server of its own."""


class Forked:
    """The part of `subprocess.Popen` that tests use. `prefix` is the command that enters a host."""

    def __init__(self, prefix, modules, env):
        shared = frozenset(item for item in env.items() if not item[0].startswith(_PER_PROCESS))
        server = _server(tuple(prefix), modules, shared)
        (their_in, our_in), (our_out, their_out) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_in, "wb"), os.fdopen(our_out, "rb")
        self.returncode = None
        # The new process is orphaned on purpose, and a subreaper becomes an orphan's parent.
        _set_subreaper(True)
        try:
            socket.send_fds(server, [pickle.dumps((env, os.getcwd()))], [their_in, their_out, 2])
            self.pid = int(server.recv(32))
        finally:
            _set_subreaper(False)
            os.close(their_in)
            os.close(their_out)

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            with os.fdopen(os.pidfd_open(self.pid)) as process:
                ended = select.poll()
                ended.register(process, select.POLLIN)
                if not ended.poll(None if timeout is None else timeout * 1000):
                    raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _set_subreaper(is_on):
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(is_on), 0, 0, 0) == 0


@functools.cache
def _server(prefix, modules, env):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [*prefix, sys.executable, "-c", _MAIN, *modules]
        server = subprocess.Popen(command, env=dict(env), stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(lambda: (server.kill(), server.wait(), ours.close()))
    return ours


def serve():
    """The server's loop. It returns only in a new process."""
    while len(sys.argv) > 1:
        importlib.import_module(sys.argv.pop())
    with socket.socket(fileno=os.dup(0)) as tests:
        while True:
            request, fds, _, _ = socket.recv_fds(tests, 1 << 20, 3)
            if not request:
                os._exit(0)
            read_pid, write_pid = os.pipe()
            if not (parent := os.fork()):
                if not (pid := os.fork()):
                    break
                os.write(write_pid, b"%d" % pid)
                os._exit(0)
            os.waitpid(parent, 0)
            tests.send(os.read(read_pid, 32))
            for fd in (*fds, read_pid, write_pid):
                os.close(fd)
    for standard, fd in enumerate(fds):
        os.dup2(fd, standard)
    for fd in (*fds, read_pid, write_pid):
        os.close(fd)
    env, folder = pickle.loads(request)
    os.environ.update(env)
    os.chdir(folder)
    # Or all processes would draw the same numbers, and could not be told apart by them.
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
