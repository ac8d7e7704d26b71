"""Checks that the refs of a merge are shards of one value, and not of two training steps, say."""

import contextlib
import math
import re
import reprlib
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from tensorway._values.dense import Spec, framework
from tensorway._values.places import ATOMS, Place, format_path

# Words that identify a process within a job. Ranks are expected to differ in what these name.
_WHO = (
    "(?<!lora_)rank|shard|stage|part|worker|trainer|actor|learner|replica|expert|node|host|gpu|cuda"
    "|device|pid|[tpdec]p"
)
_KEY = re.compile(rf"(?<![a-z])({_WHO}|hostname)[\W_]?(id|idx|index)?$", re.IGNORECASE)
_NUMBERED = re.compile(
    rf"(?<![a-z])(?:({_WHO}|r)[\W_]*\d+|(layers?)[\W_]*\d+(?:[-:]\d+)?)", re.IGNORECASE
)
_WORD_AND_NUMBER = re.compile(r"([^\W\d_]*)[\W_]*(\d+)")

_MAX_COUNTERS = 16

REMEDY = "what is meant to differ belongs under a key that only its own rank has"


def names_a_rank(key: object) -> bool:
    return isinstance(key, str) and _KEY.search(key) is not None


def labels(refs: Iterable[tuple[str | None, Sequence[tuple[int, int]]]]) -> Iterator[str]:
    """`refs` has the label of each, and the tensors that it has a part of, with their buffers.

    Refs that share a tensor must have one label but for the numbers of their ranks. Any others,
    such as an encoder and a decoder, must only agree on the number after each word.
    """
    seen: set[tuple[str, int]] = set()
    first: dict[object, tuple[object, int, str]] = {}
    for index, (label, held) in enumerate(refs):
        if label is None or ((text := _NUMBERED.sub(r"\1\2#", label)), id(held)) in seen:
            continue
        seen.add((text, id(held)))
        numbers: dict[object, list[str]] = {}
        for word, number in _WORD_AND_NUMBER.findall(text):
            numbers.setdefault(word, []).append(number)
        for subject, claim in [*numbers.items(), *((tensor, text) for tensor, _ in held)]:
            known, other, its_label = first.setdefault(subject, (claim, index, label))
            if known != claim:
                yield (
                    f"the label is {its_label!r} in refs[{other}] and {label!r} in refs[{index}], "
                    "but labels may differ only in the number of a rank, as in 'step 7 rank 0'"
                )
                return


def entries(refs: Iterable[tuple[int, dict[Place, Any]]], tensors: Container[Place]) -> list[str]:
    """`refs` has the index of each, and its entries that are not tensors. ``None`` says nothing."""
    first: dict[Place, tuple[int, Any]] = {}
    problems: dict[Place, str] = {}
    for index, found in refs:
        for place, value in found.items():
            if value is None or place in problems or (place and names_a_rank(place[-1])):
                continue
            other, known = first.setdefault(place, (index, value))
            if place in tensors:
                problems[place] = f"{difference(place, (index, value))}, and a tensor in another"
            elif not _same(known, value, {}):
                problems[place] = difference(place, (other, known), (index, value))
    return list(problems.values())


def difference(place: Place, *both: tuple[int, object]) -> str:
    sides = " and ".join(f"{reprlib.repr(value)} in refs[{index}]" for index, value in both)
    return f"{format_path('value', place)} is {sides}"


def is_counter(spec: Spec) -> bool:
    """Whether a tensor may count steps. Others, like batch norm's, differ even within a step."""
    count = math.prod(spec[2])
    return count == 1 or (
        0 < count <= _MAX_COUNTERS and "int" in str(framework(spec[0]).dtype(spec))
    )


def _same(a: Any, b: Any, seen: dict[tuple[int, int], object]) -> bool:
    """Like ``==``, which NaN fails, as does an object of a class that does not define it."""
    with contextlib.suppress(Exception):
        if a is b or (id(a), id(b)) in seen or a == b:
            return True
    seen[id(a), id(b)] = a, b
    if type(a).__qualname__ != type(b).__qualname__:
        return False
    if type(a) in ATOMS or isinstance(a, set | frozenset):
        return bool(a != a and b != b)
    if isinstance(a, type | types.FunctionType):
        return bool(a.__qualname__ == b.__qualname__)
    if isinstance(a, dict):
        keys = a.keys() == b.keys()
        return keys and all(names_a_rank(key) or _same(a[key], b[key], seen) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(_same(*pair, seen) for pair in zip(a, b, strict=True))
    try:
        states = [
            [list(part) if isinstance(part, Iterator) else part for part in each.__reduce_ex__(4)]
            for each in (a, b)
        ]
    except TypeError:  # Only Ray's pickler can reduce it, so it cannot be compared.
        return True
    return _same(states[0], states[1], seen)
