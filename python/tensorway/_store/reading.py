"""Says where the values that a get has found are to land: each by itself, or in one batch."""

import copy
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorway._errors import MismatchError
from tensorway._reading import allocate
from tensorway._store import forms, memory
from tensorway._store.forms import Dense, Form, Packed, Pickled
from tensorway._values.dense import Memory, framework
from tensorway._values.landing import Landing, listed
from tensorway._values.outline import Single
from tensorway._values.parts import Part
from tensorway._values.unpack import unpack


class Found:
    """What one field's value is for each key."""

    def __init__(self, keys: Sequence[str], description: tuple[list[bytes], bytes, bytes]) -> None:
        self.keys = keys
        self.forms = list(map(forms.decode, description[0]))
        """The distinct ones."""
        self._form_of = description[1]
        self.lens = np.frombuffer(description[2], np.int64)

    def each_form(self) -> list[Form]:
        if len(self.forms) == 1:
            return self.forms * len(self.keys)
        return [self.forms[index] for index in np.frombuffer(self._form_of, np.uint32).tolist()]

    def shapes(self) -> list[tuple[int, ...]]:
        """Every value must be a tensor."""
        pairs = zip(self.each_form(), self.lens.tolist(), strict=True)
        return [form.shape(nbytes) for form, nbytes in pairs if isinstance(form, Dense)]

    def expanded(self) -> "Found | None":
        """As if expanded tensors had been stored in full. ``None`` if there is none."""
        if not any(isinstance(form, Packed) for form in self.forms):
            return None
        whole, lens = copy.copy(self), self.lens.copy()
        whole.forms, whole.lens = self.forms.copy(), lens
        for index, form in enumerate(self.forms):
            if not isinstance(form, Packed) or len(form.lens) != 1:
                continue
            if (outline := Single(form.meta)).skeleton is None and outline.expansions:
                (spec,), shape = outline.specs, outline.shape(0)
                name, _, device = spec[0].partition(":")
                size = framework(name).in_elements(spec)[0]
                encoded = forms.of_dense(name, spec[1], size, device, shape, False)
                whole.forms[index] = forms.decode(encoded)
                lens[[each is form for each in self.each_form()]] = size * math.prod(shape)
        return None if whole.forms == self.forms else whole

    def describe(self, index: int) -> str:
        form, key = self.each_form()[index], self.keys[index]
        if not isinstance(form, Dense):
            return f"{key!r} is not a plain tensor"
        dtype = f"torch.{form.dtype}" if form.framework == "torch" else np.dtype(form.dtype)
        return f"{key!r} is {dtype} {list(form.shape(int(self.lens[index])))}"


class Plan(NamedTuple):
    memory: list[Memory]
    """Where the values are to lie, end to end."""
    finish: Callable[[], Any]
    """Gives the result once they do. Until then it keeps that memory alive."""
    own: Sequence[tuple[Memory, str]] = ()
    """The caller's memory that the get or `finish` writes, by name, to be checked for overlap."""


def separately(found: Found, outs: Sequence[Any] | None = None, name: str | None = None) -> Plan:
    """A list of the values. An entry of `outs` that is not ``None`` is where one is to land."""
    lens = found.lens.tolist()
    if outs is None and all(isinstance(form, Pickled) for form in found.forms):
        return _pickles(found.each_form(), lens)
    if outs is None and all(isinstance(f, Dense) and memory.stays_on_host(f) for f in found.forms):
        blocks = memory.allocate(lens)
        values = list(map(_tensor, found.each_form(), lens, blocks))
        return Plan([block.memory for block in blocks], lambda: (blocks, values)[1])
    plans = [
        _one(form, nbytes, outs[index] if outs else None, name or f"out for {found.keys[index]!r}")
        for index, (form, nbytes) in enumerate(zip(found.each_form(), lens, strict=True))
    ]
    parts = [part for plan in plans for part in plan.memory]
    own = [target for plan in plans for target in plan.own]
    return Plan(parts, lambda: [plan.finish() for plan in plans], own)


def _tensor(form: Any, nbytes: int, block: Any) -> Any:
    tensor = memory.build(form, form.shape(nbytes), block)
    return tensor.requires_grad_() if form.requires_grad else tensor


def _unpickle(form: Any, data: memoryview) -> Any:
    return unpack(bytes(data), []) if form.is_meta else pickle.loads(data)


def _pickles(each: list[Form], lens: list[int]) -> Plan:
    (block,), ends = memory.allocate([sum(lens)]), np.cumsum(lens).tolist()

    def finish() -> list[Any]:
        data, places = memoryview(block), zip(each, lens, ends, strict=True)
        return [_unpickle(form, data[end - nbytes : end]) for form, nbytes, end in places]

    return Plan([block.memory], finish)


def _one(form: Form, nbytes: int, out: Any, name: str) -> Plan:
    if isinstance(form, Packed):
        return _packed(form, out, name)
    if out is None and isinstance(form, Dense):
        tensor, place = memory.result(form, form.shape(nbytes))
        return Plan([place], lambda: tensor.requires_grad_() if form.requires_grad else tensor)
    if out is None:
        (block,) = memory.allocate([nbytes])
        return Plan([block.memory], lambda: _unpickle(form, memoryview(block)))
    if isinstance(form, Pickled):
        raise MismatchError(f"{name} is given, but the value has no tensor")
    place = memory.target(form, form.shape(nbytes), out, name)
    return Plan([place], lambda: out, [(place, name)])


def _packed(form: Packed, out: Any, name: str) -> Plan:
    outline, problems = Single(form.meta), list[str]()
    if (on_host := outline.stays_on_host()) and out is None and not outline.shards:
        blocks = memory.allocate(form.lens)
        return Plan([block.memory for block in blocks], lambda: unpack(form.meta, blocks))
    landing = Landing(Part(outline, (), name), None, False, problems, as_shards=True)
    if out is not None:
        landing.match(name, out, {})
    landing.add_rest(name, pooled=on_host)
    cropped = (want.name for want in landing.wants if want.crop is not None)
    problems += [f"{name} is a shard, but not the one that was stored" for name in cropped]
    if problems:
        raise MismatchError(f"{listed(problems)}; the output is untouched")
    targets = [want for want in landing.wants if want.into is not None]
    own = [(to.memory, to.name) for to in targets + [to for to, _ in landing.copies]]
    allocate([want for want in landing.wants if want.into is None])
    given = {want.tensor: want.memory for want in landing.wants}
    blocks = memory.allocate([0 if at in given else n for at, n in enumerate(form.lens)])
    parts = [given.get(at) or block.memory for at, block in enumerate(blocks)]
    return Plan(parts, lambda: landing.finish(blocks), own)
