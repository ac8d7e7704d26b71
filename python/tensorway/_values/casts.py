"""Which tensors a ``dtype=`` converts, and to what."""

from collections.abc import Sequence
from typing import TypeAlias

from tensorway._errors import ConfigError
from tensorway._values.dense import Spec
from tensorway._values.places import Place

Cast: TypeAlias = tuple[str, str]
"""The names of two different floating-point types: from, and to."""

_FLOATS = ("float32", "bfloat16", "float16")
_BY_SPEC = {"<f4": "float32", "<f2": "float16"} | {name: name for name in _FLOATS}


def _name(dtype: object) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def cast_of(dtype: object) -> str | None:
    """The name of a ``dtype=`` argument."""
    if dtype is None:
        return None
    if (name := _name(dtype)) not in _FLOATS:
        raise ConfigError(
            f"dtype is {name}, but Tensorway can cast only to float32, bfloat16 or float16"
        )
    return name


def between(spec: Spec, dtype: object) -> Cast | None:
    """The cast from what a buffer holds to `dtype`. ``None`` if there is none, or no need."""
    has, wanted = _BY_SPEC.get(spec[1]) if isinstance(spec[1], str) else None, _name(dtype)
    if has is None or has == wanted or wanted not in _FLOATS:
        return None
    # numpy has no bfloat16, and an array that has 16 bits already would gain nothing by it.
    return None if (spec[1], wanted) == ("<f2", "bfloat16") else (has, wanted)


def float32_buffers(specs: Sequence[Spec]) -> list[int]:
    return [at for at, spec in enumerate(specs) if between(spec, "bfloat16") == _FLOATS[:2]]


def _is_fp8(dtype: object) -> bool:
    return _name(dtype).startswith("float8")


def names_a_scale(key: object) -> bool:
    """As in ``mlp.weight_scale_inv``, ``mlp.input_scale`` and ``attn.k_scale``."""
    return isinstance(key, str) and "scale" in key.rpartition(".")[2]


def scales(specs: Sequence[Spec], places: dict[Place, int]) -> set[int]:
    """The tensors that may scale a value's FP8 ones. Rounding one would change a block of weights.

    A tensor that has no place, such as an attribute of an object, has no name to tell by.
    """
    if not any(map(_is_fp8, {spec[1] for spec in specs})):
        return set()
    named = {tensor for place, tensor in places.items() if place and names_a_scale(place[-1])}
    return named | set(range(len(specs))).difference(places.values())
