"""Sizes and times as people write them."""

from tensorway import _native

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_BYTES = {"GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1}


def parse_bytes(text: str) -> int:
    """Reads a size as the settings do, such as `4096`, `32KiB` or `8G`."""
    if (nbytes := _native.parse_size(text)) is None:
        raise ValueError(f"{text!r} is not a size, such as 4096, 32KiB or 1GiB")
    return nbytes


def exact_bytes(nbytes: int) -> str:
    """The shortest form that `parse_bytes` reads back as `nbytes`."""
    return next(f"{nbytes // scale}{unit}" for unit, scale in _BYTES.items() if nbytes % scale == 0)


def format_bytes(nbytes: float) -> str:
    for unit, scale in _BYTES.items():
        if abs(nbytes) >= scale > 1:
            return f"{significant(nbytes / scale)} {unit}"
    return f"{nbytes:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{significant(seconds)} s"
    if seconds >= 1e-3:
        return f"{significant(seconds * 1e3)} ms"
    return f"{significant(seconds * 1e6)} us"


def significant(number: float) -> str:
    """About three digits, and never an exponent."""
    decimals = 0 if abs(number) >= 100 else 1 if abs(number) >= 10 else 2
    decimals += 2 * (0 < abs(number) < 0.1)
    return f"{number:.{decimals}f}"
