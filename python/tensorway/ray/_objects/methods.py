"""Wraps an actor's methods: to see its generators, and to fetch an async one's arguments.

Ray deserializes an async actor's arguments on its event loop, and starts no other call meanwhile.
So a large argument is first given as a `Pending`, and the call awaits it before its method runs.
"""

import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ray.exceptions import RayError

from tensorway._compat.ray import hooks, objects

_Arguments: TypeAlias = tuple[list[Any], dict[str, Any]]

generators: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that this actor's methods have returned, and that Ray is still taking items from."""

takes_pending = False
"""Whether this is an async actor, and all of its methods are wrapped."""


class Batch(Protocol):
    """The large arguments of one call, which are given by their places."""

    def read(self) -> dict[int, Any]: ...
    def read_async(self) -> Awaitable[dict[int, Any]]: ...


@dataclass(frozen=True)
class Pending:
    batch: Batch
    place: int


def _batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch | None:
    return next((arg.batch for arg in (*args, *kwargs.values()) if type(arg) is Pending), None)


def _filled(args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[int, Any]) -> _Arguments:
    for value in values.values():
        if isinstance(value, RayError):
            raise value

    def fill(arg: Any) -> Any:
        return values[arg.place] if type(arg) is Pending else arg

    return list(map(fill, args)), {name: fill(arg) for name, arg in kwargs.items()}


def _awaiting_arguments(function: Any) -> Any:
    """Ray runs each kind of method in its own way."""
    is_coroutine = inspect.iscoroutinefunction(function.method)

    def beside_the_loop(*args: Any, **kwargs: Any) -> Any:
        if batch := _batch(args, kwargs):
            filled = _filled(args, kwargs, batch.read())
            return function(*filled[0], **filled[1])
        return function(*args, **kwargs)

    async def start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if batch := _batch(args, kwargs):
            filled = _filled(args, kwargs, await batch.read_async())
            return function(*filled[0], **filled[1])
        return function(*args, **kwargs)

    async def on_the_loop(*args: Any, **kwargs: Any) -> Any:
        result = await start(args, kwargs)
        return await result if is_coroutine else result

    async def items(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        generator, sent = await start(args, kwargs), None
        try:
            while True:
                sent = yield await generator.asend(sent)
        except StopAsyncIteration:
            return
        finally:
            await generator.aclose()

    def streaming(*args: Any, **kwargs: Any) -> Any:
        return (items if _batch(args, kwargs) else function)(*args, **kwargs)

    if inspect.isasyncgenfunction(function.method):
        return functools.wraps(function)(streaming)
    is_rays = function.name.startswith("__ray") and not is_coroutine
    return functools.wraps(function)(beside_the_loop if is_rays else on_the_loop)


def _noting_generators(function: Any) -> Any:
    """Ray streams the items of generator functions alone."""
    method = inspect.unwrap(function.method)
    if not (inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)):
        return function

    @functools.wraps(function)
    def execute(*args: Any, **kwargs: Any) -> Any:
        generator = function(*args, **kwargs)
        if inspect.isgenerator(generator) or inspect.isasyncgen(generator):
            generators.add(generator)
        return generator

    return execute


def _find_function(original: Callable[..., Any], *args: Any) -> Any:
    global takes_pending
    info = original(*args)
    if not hasattr(info.function, "method"):
        return info
    function = _noting_generators(info.function)
    # Ray looks each method up only once, so none that has run before this would be wrapped.
    takes_pending |= function.name == "__init__" and objects.is_async_actor()
    return info._replace(function=_awaiting_arguments(function) if takes_pending else function)


def install() -> None:
    hooks.wrap("find function", _find_function)
