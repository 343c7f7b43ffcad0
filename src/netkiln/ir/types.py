"""Tensor types, and the conditions on sizes that only a run can settle."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

from netkiln.base.dtypes import DType
from netkiln.base.errors import CheckKind, ModelError, UnsupportedError
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_RANK, MAX_SIZE
from netkiln.ir import dim
from netkiln.ir.dim import Dim, Size, Symbol

Shape: TypeAlias = tuple[int | Dim, ...]

_kind = ContextVar("kind", default=CheckKind.OTHER)


def format_shape(shape: Iterable[object]) -> str:
    return f"({', '.join(map(str, shape))})"


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise UnsupportedError(f"a tensor has rank {len(self.shape)}; the limit is {MAX_RANK}")
        known = self.dtype.itemsize
        for size in self.shape:
            if isinstance(size, int):
                if size < 0:
                    raise ModelError(f"the shape {format_shape(self.shape)} has a negative size")
                known *= max(size, 1)
            elif not isinstance(size, Dim):
                raise TypeError(f"a size is an int or a Dim, not {size!r}")
        if known > MAX_SIZE:
            raise UnsupportedError(f"a tensor of type {self} exceeds the limit of {MAX_SIZE:,} bytes")

    @cached_property
    def size(self) -> Size:
        return dim.product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Requirement:
    """Holds where `margin >= 0`. Otherwise `message` is the error, with `{0}` and `{1}` standing for `sizes`."""

    margin: Size
    message: str
    sizes: tuple[Size, Size]
    origin: str = ""
    matches_sizes: bool = False  # whether it says that `sizes` are equal, or that the first broadcasts to the second
    kind: CheckKind = field(default_factory=_kind.get)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return dim.symbols_of(self.margin, *self.sizes)


@contextmanager
def checking_indices() -> Iterator[None]:
    """The requirements that are made inside fail as an index out of range does."""
    token = _kind.set(CheckKind.INDEX)
    try:
        yield
    finally:
        _kind.reset(token)


def fill_message(message: str, *numbers: object) -> str:
    """Fills the blanks `{0}`, `{1}` and so on. Unlike `str.format`, leaves alone other braces in quoted names."""
    for position, number in enumerate(numbers):
        message = message.replace(f"{{{position}}}", str(number))
    return message


class Needs:
    """What a type rule needs of its sizes. What is false raises now, and what is undecided is left to the run."""

    def __init__(self, origin: str = "") -> None:
        self.origin = origin
        self.undecided: list[Requirement] = []

    def nonnegative(
        self, margin: Size, message: str, first: Size = 0, second: Size = 0, *, matches_sizes: bool = False
    ) -> None:
        if dim.bounds(margin)[1] < 0:
            raise ModelError(fill_message(message, first, second))
        if not dim.is_nonnegative(margin):
            self.undecided.append(Requirement(margin, message, (first, second), self.origin, matches_sizes))

    def at_least(self, a: Size, b: Size, message: str) -> None:
        self.nonnegative(a - b, message, a, b)

    def equal(self, a: Size, b: Size, message: str) -> Size:
        """Returns the better known of the two."""
        if a != b:
            self.nonnegative(dim.minimum(a - b, b - a), message, a, b, matches_sizes=True)
        return b if isinstance(b, int) else a

    def stretchable(self, size: Size, target: Size) -> None:
        if size not in (1, target):
            margin = dim.maximum(dim.minimum(size - target, target - size), dim.minimum(size - 1, 1 - size))
            message = "an axis of size {0} cannot be broadcast to size {1}"
            self.nonnegative(margin, message, size, target, matches_sizes=True)

    def broadcast(self, *shapes: Shape) -> Shape:
        """The shape that NumPy's broadcasting gives."""
        rank = max(map(len, shapes))
        if len(whole := {shape for shape in shapes if shape}) == 1:
            return whole.pop()
        result = []
        for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            if len({size for size in sizes if isinstance(size, int)} - {1}) > 1:
                raise ModelError(f"the shapes {' and '.join(map(format_shape, shapes))} do not broadcast")
            result.append(sizes[0] if len(set(sizes)) == 1 else dim.broadcast(*sizes))
            for size in sizes:
                self.stretchable(size, result[-1])
        return tuple(result)
