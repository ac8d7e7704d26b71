"""The shape of a value that a benchmark moves."""

from dataclasses import dataclass

from tensorway.cli._common.units import exact_bytes, parse_bytes


@dataclass(frozen=True)
class Case:
    """One value: `count` tensors of `size` bytes each."""

    size: int
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Case":
        """Reads `256MiB` or `2048x32KiB`."""
        count, times, size = text.rpartition("x")
        if times and not count.isdecimal():
            raise ValueError(f"{text!r} is not SIZE or COUNTxSIZE")
        case = cls(parse_bytes(size), int(count) if times else 1)
        if case.nbytes == 0:
            raise ValueError(f"{text!r} holds no bytes")
        return case

    @property
    def nbytes(self) -> int:
        return self.size * self.count

    def __str__(self) -> str:
        size = exact_bytes(self.size)
        return size if self.count == 1 else f"{self.count}x{size}"


def cases(*texts: str) -> tuple[Case, ...]:
    return tuple(map(Case.parse, texts))
