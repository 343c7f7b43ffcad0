"""Choosing and emitting the loops around formulas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from netkiln.base.dtypes import INT64, UINT64
from netkiln.ir import Size, dim
from netkiln.ir.dim import Call
from netkiln.kernels.core.evaluate import Lanes, first_lanes
from netkiln.kernels.core.formula import Formula, Index, index
from netkiln.kernels.core.launch import Launch
from netkiln.lang import Expr, Kernel, lesser_of

Indices = tuple[Index, ...]

_PIECE = 4096  # the most elements of a row in one unit of parallel work
_BAND_SHARE = 4  # short rows share a unit until they have that part of a piece, which spares finding each
_STRIDED_COST = 1.6  # of vectors along another index than the last
_BLOCK_SIDE = 16


def count_of(indices: Sequence[Index]) -> Size:
    return dim.product(each.extent for each in indices)


def merge_indices(indices: Sequence[Index], formulas: Sequence[Formula]) -> tuple[Indices, list[Formula]]:
    """Drops loops of one trip, and joins neighbours that every address runs through as one. At least one stays."""
    merged: list[Index] = []
    for inner in (each for each in indices if each.extent != 1):
        if merged and all(_run_as_one(size, merged[-1], inner) for each in formulas for size in each.sizes()):
            outer = merged.pop()
            joined = index(inner.name, outer.extent * inner.extent)
            formulas = [formula.substitute({outer: 0, inner: joined.dim}) for formula in formulas]
            inner = joined
        merged.append(inner)
    return tuple(merged) or (index("only", 1),), list(formulas)


def split_repeats(indices: Sequence[Index], formula: Formula, least: int) -> tuple[Indices, Formula]:
    """An index that addresses divide by at least `least`, as a tiling's do, becomes the quotient and the remainder."""
    divisors: dict[Size, int] = {}
    for atom in (atom for size in formula.sizes() for monomial in size.terms for atom in monomial):
        if isinstance(atom, Call) and atom.function == "floordiv" and isinstance(atom.arguments[1], int):
            divisors[atom.arguments[0]] = atom.arguments[1]
    split: list[Index] = []
    for each in indices:
        divisor = divisors.get(each.dim, 0)
        if divisor < least or each.extent % divisor != 0:
            split.append(each)
            continue
        split += index(f"{each.name}q", each.extent // divisor), index(f"{each.name}r", divisor)
        formula = formula.substitute({each: split[-2].at * divisor + split[-1].at})
    return tuple(split), formula


def _run_as_one(size: Size, outer: Index, inner: Index) -> bool:
    by_outer, by_inner = dim.linear_in(size, outer), dim.linear_in(size, inner)
    return by_outer is not None and by_inner is not None and by_outer[1] == by_inner[1] * inner.extent


def vector_cost(along: Index, formulas: Sequence[Formula], lanes: int) -> float:
    """Roughly the time for each element, if vectors run along `along`."""
    extent = along.extent if isinstance(along.extent, int) else 16 * lanes
    per_vector = sum(each.cost + each.shuffles(along) + lanes * each.scattered_accesses(along) for each in formulas)
    return per_vector * -(-extent // lanes) / max(extent, 1)


def best_vector_index(indices: Indices, formulas: Sequence[Formula], lanes: int) -> Index:
    """The last index, which keeps memory accesses near each other, unless another is much cheaper."""
    costs = {i: vector_cost(i, formulas, lanes) * (1 if i is indices[-1] else _STRIDED_COST) for i in reversed(indices)}
    return min(costs, key=costs.__getitem__)


def split_index(k: Kernel, flat: Expr, extents: Sequence[Size]) -> list[Expr]:
    """The row-major digits of `flat`."""
    digits, rest = [], flat.to(UINT64)
    for extent in reversed(extents[1:]):
        divisor = k.size(dim.maximum(extent, 1)).to(UINT64)
        digits.append((rest % divisor).to(INT64))
        rest //= divisor
    return [rest.to(INT64), *reversed(digits)] if extents else []


def share(total: Expr, parts: Expr, part: Expr) -> tuple[Expr, Expr]:
    """The start and the size of one of `parts` nearly equal parts."""
    total, parts, part = (each.to(UINT64) for each in (total, parts, part))
    start = part * total // parts
    return start.to(INT64), ((part + 1) * total // parts - start).to(INT64)


def set_indices(k: Kernel, indices: Sequence[Index], flat: Expr) -> None:
    k.symbols.update(zip(indices, split_index(k, flat, [each.extent for each in indices]), strict=True))


@contextmanager
def nested_loops(k: Kernel, indices: Sequence[Index]) -> Iterator[None]:
    with ExitStack() as stack:
        for each in indices:
            k.symbols[each] = stack.enter_context(k.loop(each.extent))
        yield


def for_each_vector(
    k: Kernel, along: Index, lanes: int, body: Callable[[Lanes], object], span: tuple[Expr, Expr] | None = None
) -> None:
    """Runs `body` on whole vectors, then on a masked one if the axis has more. `span` cuts no vector in two."""
    extent = along.extent
    start, stop = span or (0, extent)
    whole: Size | Expr = stop & -lanes if isinstance(stop, Expr) else stop // lanes * lanes
    if dim.bounds(extent)[1] >= lanes:
        with k.loop(whole, start, lanes) as k.symbols[along]:
            body(Lanes(along, lanes))
    if extent % lanes != 0:
        k.symbols[along] = k.size(whole)
        left = k.size(stop) - k.symbols[along]
        filled = extent % lanes if isinstance(extent, int) else None
        with k.when(left > 0):
            body(Lanes(along, lanes, first_lanes(k, k.size(filled or left), lanes), filled))


@dataclass(frozen=True)
class Grid:
    """Independent elements, in rows that are cut into vectors. A unit of work is a row, or a piece of a long one."""

    rows: Indices
    along: Index
    lanes: int
    piece: int = _PIECE
    band: int = 1  # a unit takes the same piece of this many neighbours along the last of `rows`

    @staticmethod
    def over(indices: Indices, along: Index, lanes: int, piece: int = _PIECE) -> "Grid":
        rows = tuple(each for each in indices if each is not along)
        band = 1
        if rows and isinstance(along.extent, int) and 0 < along.extent < piece // _BAND_SHARE:
            band = piece // _BAND_SHARE // along.extent
        return Grid(rows, along, 1 if along.extent == 1 else lanes, piece, band)

    @property
    def pieces(self) -> Size:
        return dim.ceil_div(self.along.extent, self.piece)

    def in_blocks(self, across: Index, piece: int = _BLOCK_SIDE, band: int = _BLOCK_SIDE) -> "Grid":
        """For a transposition: small blocks use the whole of each cache line that they touch."""
        rows = (*(each for each in self.rows if each is not across), across)
        return Grid(rows, self.along, self.lanes, piece=piece, band=band)

    @property
    def _counts(self) -> list[Size]:
        bands = [dim.ceil_div(each.extent, self.band) for each in self.rows[-1:]]
        return [*(each.extent for each in self.rows[:-1]), *bands, self.pieces]

    @property
    def units(self) -> Size:
        return dim.product(self._counts)

    @property
    def size(self) -> Size:
        return count_of(self.rows) * self.along.extent

    @contextmanager
    def each_unit(self, k: Kernel, launch: Launch) -> Iterator[Callable[[Callable[[Lanes], object]], None]]:
        """Sets the row's indices, and yields a function that runs a body on the unit's vectors."""
        with launch.units() as unit, ExitStack() as loops:
            *row, piece = split_index(k, unit, self._counts)
            k.symbols.update(zip(self.rows, row, strict=True))
            if self.band > 1:
                across, first = self.rows[-1], row[-1] * self.band
                stop = lesser_of(first + self.band, k.size(across.extent))
                k.symbols[across] = loops.enter_context(k.loop(stop, first))
            start = piece * self.piece
            span = None if self.pieces == 1 else (start, lesser_of(start + self.piece, k.size(self.along.extent)))
            yield lambda body: for_each_vector(k, self.along, self.lanes, body, span)
