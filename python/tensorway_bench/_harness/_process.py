"""An object in a process of its own, on this host or another, called over stdin and stdout.

The command line holds nothing that a shell would rewrite, so a prefix that hands it to one
(`ssh`) works like a prefix that does not (`ip netns exec`). The process ends with its stdin, and
so cannot outlive the benchmark.
"""

import os
import pickle
import shlex
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import tensorway as tw
from tensorway.cli._common.errors import CommandError

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_EXIT_SECONDS = 20


class Process(Generic[T]):
    """Holds a `make()`, whose `close` method, if it has one, is called at the end."""

    def __init__(
        self,
        make: Callable[[], T],
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._command = [*prefix, sys.executable, "-Pm", "tensorway_bench._harness._serve"]
        try:
            self._child = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        except OSError as error:
            raise CommandError(f"cannot run {self._command[0]}: {error.strerror}") from error
        # ssh does not pass the environment on, and the user's settings must hold at both ends.
        settings = {k: v for k, v in os.environ.items() if k.startswith("TENSORWAY_")}
        try:
            self._exchange((make, {**(env or {}), **settings}))
        except BaseException:
            self.close()
            raise

    def call(self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs `method(the_object, ...)` there, and returns or raises what it does."""
        value: R = self._exchange((method, args, kwargs))
        return value

    def _exchange(self, request: object) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()
            value, error = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.close()
            raise CommandError(
                f"`{shlex.join(self._command)}` gave no answer "
                f"(exit status {self._child.returncode})"
            ) from None
        if error is not None:
            raise error
        return value

    def close(self) -> None:
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
        try:
            self._child.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve() -> None:
    """The other end of a `Process`."""
    # Ctrl-C reaches the whole process group. The benchmark answers it, by closing our stdin.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the replies.
    held: Any = None

    def start(make: Callable[[], object], env: dict[str, str]) -> None:
        nonlocal held
        os.environ.update(env)
        held = make()

    def call(method: Callable[..., object], args: Any, kwargs: Any) -> object:
        return method(held, *args, **kwargs)

    try:
        with suppress(EOFError, BrokenPipeError), replies:
            while True:
                request = pickle.load(requests)
                replies.write(_answer(start if held is None else call, request))
                replies.flush()
    finally:
        if hasattr(held, "close"):
            held.close()


def _answer(handler: Callable[..., object], request: tuple[object, ...]) -> bytes:
    try:
        return pickle.dumps((handler(*request), None))
    except (CommandError, tw.Error) as error:
        return pickle.dumps((None, CommandError(str(error))))
    except MemoryError:
        return pickle.dumps((None, CommandError("out of memory")))
    except Exception:
        return pickle.dumps((None, RuntimeError(traceback.format_exc())))
