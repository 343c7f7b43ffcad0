"""Formulas: how to compute one element from its indices. They are what fusion puts into kernels.

A formula is a list of terms, each of which may use earlier ones by their positions. Its result is the last.
Addresses are `Size`s of the kernel's indices, so a kernel can see which of them are contiguous.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from typing import Any, TypeAlias

from netkiln.base.dtypes import DType
from netkiln.ir import Dim, Size, Symbol, dim
from netkiln.ir.node import map_dims
from netkiln.ops.elementwise import LIBM

Guards: TypeAlias = tuple[Size, ...]  # hold where all are at least 0


class Index(Symbol):
    """Counts from 0 up to `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(name, 0, extent - 1 if isinstance(extent, Dim) else max(extent - 1, 0))
        self.extent = extent

    @property
    def at(self) -> Size:
        return 0 if self.extent == 1 else self.dim


@lru_cache(maxsize=4096)
def index(name: str, extent: Size) -> Index:
    """Equal loops get the same index, which makes their kernels equal."""
    return Index(name, extent)


@dataclass(frozen=True)
class Load:
    """An element of an operand, or anything where the guards fail."""

    operand: int
    offset: Size
    dtype: DType
    guards: Guards = ()


@dataclass(frozen=True)
class Store:
    operand: int
    offset: Size
    value: int
    combine: str = "replace"  # or the operator that combines it with what is there


@dataclass(frozen=True)
class Literal:
    bits: int
    dtype: DType


@dataclass(frozen=True)
class SizeOf:
    size: Size


@dataclass(frozen=True)
class Holds:
    guards: Guards


@dataclass(frozen=True)
class Apply:
    op: str
    arguments: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Lookup:
    """Gives `index` the value of an earlier term. A negative one counts from the end; one out of range fails."""

    index: Index
    value: int
    check: int | None  # None if it is sure to be from 0 up and in range
    guards: Guards = ()
    has_runs: bool = False  # whether neighbours are likely to look up neighbours


@dataclass(frozen=True)
class Given:
    """The value that the kernel itself has computed for this element."""


Term: TypeAlias = Load | Store | Literal | SizeOf | Holds | Apply | Lookup | Given

_COSTS = {"exp": 8, "log": 12, "tanh": 10, "erf": 10, "power": 60, "sin": 16, "cos": 16, "divide": 3, "sqrt": 4}
_COSTS |= dict.fromkeys(LIBM, 20)
_WIDEST_STRIDE = 4  # up to which loading whole vectors and shuffling them beats a gather


@dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]

    @property
    def cost(self) -> int:
        return sum(_COSTS.get(term.op, 1) if isinstance(term, Apply) else 1 for term in self.terms)

    def sizes(self) -> list[Dim]:
        found: list[Dim] = []
        for term in self.terms:
            _map_term(term, found.append)
        return found

    def substitute(self, values: Mapping[Symbol, Size]) -> Formula:
        return Formula(tuple(_map_term(term, lambda size: dim.substitute(size, values)) for term in self.terms))

    def is_contiguous_anywhere(self, along: Index) -> bool:
        return any(isinstance(term, Load | Store) and lane_slope(term.offset, along, 4) == 1 for term in self.terms)

    def transposes(self, along: Index, across: Index) -> bool:
        """Whether some access is contiguous across the vectors, and not along them."""
        offsets = [term.offset for term in self.terms if isinstance(term, Load | Store)]
        return any(lane_slope(each, across, 4) == 1 and lane_slope(each, along, 4) not in (0, 1) for each in offsets)

    def widest_vector(self, along: Index, lanes: int, most: int) -> int:
        """The most lanes that make no access less regular than `lanes` do. LLVM interleaves the vectors of a wide
        value, which keeps the CPU busy through a long chain of arithmetic."""
        sizes = self.sizes()
        slopes = [lane_slope(size, along, lanes) for size in sizes]
        while most % (2 * lanes) == 0 and [lane_slope(size, along, 2 * lanes) for size in sizes] == slopes:
            lanes *= 2
        return lanes

    def shuffles(self, along: Index) -> int:
        """Roughly how many its loads with a short stride take."""
        slopes = [lane_slope(term.offset, along, 4) for term in self.terms if isinstance(term, Load)]
        return sum(abs(slope) for slope in slopes if isinstance(slope, int) and is_short_stride(slope))

    @property
    def widest_item(self) -> int:
        """In bytes, of all that it loads and computes."""
        typed = (term.dtype.itemsize if isinstance(term, Load | Literal | Apply) else 8 for term in self.terms[:-1])
        return max(typed, default=8)

    def scattered_accesses(self, along: Index) -> int:
        """How many loads and stores would be gathers and scatters, with lanes along `along`."""
        varying: set[int] = set()
        looked_up: set[Symbol] = set()
        count = 0
        for position, term in enumerate(self.terms):
            symbols = dim.symbols_of(*Formula((term,)).sizes())
            if isinstance(term, Load | Store):
                slope = lane_slope(term.offset, along, 4)
                is_spread = slope is None or dim.bounds(slope)[1] > 1 or dim.bounds(slope)[0] < 0
                is_shuffled = isinstance(term, Load) and is_short_stride(slope)
                count += (is_spread and not is_shuffled) or not looked_up.isdisjoint(symbols)
            used = term.arguments if isinstance(term, Apply) else (term.value,) if isinstance(term, Lookup) else ()
            if along in symbols or not looked_up.isdisjoint(symbols) or not varying.isdisjoint(used):
                varying.add(position)
                looked_up.update([term.index] if isinstance(term, Lookup) else [])
        return count


def is_short_stride(slope: Size | None) -> bool:
    return isinstance(slope, int) and (slope == -1 or 1 < slope <= _WIDEST_STRIDE)


def _map_term(term: Term, change: Callable[[Dim], Any]) -> Term:
    return replace(term, **{field.name: map_dims(getattr(term, field.name), change) for field in fields(term)})


@cache
def _vector_indices(lanes: int) -> tuple[Symbol, Index]:
    return Symbol("vector"), Index("lane", lanes)


def lane_slope(size: Size, along: Index, lanes: int) -> Size | None:
    """By how much `size` grows from lane to lane of a vector that starts at a multiple of `lanes`, if evenly."""
    parts = dim.linear_in(size, along)
    if parts is None:
        vector, lane = _vector_indices(lanes)
        parts = dim.linear_in(dim.substitute(size, {along: vector.dim * lanes + lane.dim}), lane)
    return None if parts is None else parts[1]
