"""Formulas that read along one index and store along another. Squares of them are transposed in registers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from netkiln.base.dtypes import BOOL, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.evaluate import Lanes, evaluate
from netkiln.kernels.core.formula import Formula, Given, Index, Store, lane_slope
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Indices, count_of, for_each_vector, set_indices, split_index
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, Target, lesser_of

Span = tuple[Expr, Expr] | None

_PIECE = 64  # of each index, in a unit of work
_MOST_INTERLEAVED = 4


def _transpose_function(module: Module, dtype: DType, lanes: int) -> Function:
    """Swaps the two blocks off the diagonal, then those within each block, and so on."""

    def write(k: Kernel, square: Pointer) -> None:
        rows = [(square + row * lanes).load(lanes) for row in range(lanes)]
        for size in (lanes >> shift for shift in range(1, lanes.bit_length())):
            upper = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & size):
                a, b = rows[row], rows[row + size]
                rows[row], rows[row + size] = a.shuffle(upper, b), a.shuffle([lane + size for lane in upper], b)
        for row, value in enumerate(rows):
            (square + row * lanes).store(value)

    return module.function("transpose_square", [PointerTo(dtype)], write, key=(dtype, lanes))


def for_each_transposed(
    k: Kernel,
    read: Callable[[Lanes], Expr],
    write: Callable[[Lanes, Expr], object],
    indices: tuple[Index, Index],
    dtype: DType,
    spans: tuple[Span, Span] = (None, None),
) -> None:
    """Reads vectors along the first index, and writes the same elements as vectors along the second."""
    (reading, writing), lanes = indices, k.target.lanes()
    square = k.stack(dtype, lanes * lanes)

    def each_row(index: Index, vector: Lanes, body: Callable[[Pointer], object]) -> None:
        first = k.symbols[index]
        with k.loop(lanes if vector.mask is None else k.size(index.extent) - first) as row:
            k.symbols[index] = first + row
            body(square + row * lanes)
        k.symbols[index] = first

    def transpose(source: Lanes, result: Lanes) -> None:
        with k.loop(0 if result.mask is None else lanes) as row:
            (square + row * lanes).store(k.constant(0, np.dtype(f"u{dtype.itemsize}"), lanes).bits_as(dtype))
        each_row(writing, result, lambda row: row.store(read(source)))
        k.call(_transpose_function(k.module, dtype, lanes), square)
        each_row(reading, source, lambda row: write(result, row.load(lanes)))

    def transpose_band(result: Lanes) -> None:
        for_each_vector(k, reading, lanes, lambda source: transpose(source, result), spans[0])

    for_each_vector(k, writing, lanes, transpose_band, spans[1])


@dataclass(frozen=True)
class Transpose:
    others: Indices
    reading: Index
    writing: Index
    dtype: DType
    source: Formula
    store: Store
    scratch_bytes = 0

    @staticmethod
    def plan(indices: Indices, formula: Formula, dtype: DType, target: Target) -> "Transpose | None":
        """None unless that saves gathering or scattering."""
        source, store, lanes = Formula(formula.terms[:-1]), formula.terms[-1], target.lanes()
        assert isinstance(store, Store)
        writing = next((each for each in indices if lane_slope(store.offset, each, lanes) == 1), None)
        if lanes == 1 or dtype == BOOL or writing is None or store.value != len(source.terms) - 1:
            return None
        for reading in reversed(indices) if source.scattered_accesses(writing) else ():
            is_long = dim.bounds(reading.extent)[1] >= lanes // 2 and source.is_contiguous_anywhere(reading)
            if is_long and not source.scattered_accesses(reading):
                others = tuple(each for each in indices if each not in (reading, writing))
                found = Transpose(others, reading, writing, dtype, source, Store(store.operand, store.offset, 0))
                return found if found.interleaves or dim.bounds(writing.extent)[1] >= lanes // 2 else None
        return None

    @property
    def interleaves(self) -> bool:
        """Whether a few planes, such as a picture's colours, merge into one run."""
        count = self.writing.extent
        is_few = isinstance(count, int) and count <= _MOST_INTERLEAVED
        return is_few and lane_slope(self.store.offset, self.reading, 4) == count

    @property
    def _pieces(self) -> tuple[int, int]:
        return _PIECE * (16 if self.interleaves else 1), _PIECE

    @property
    def _counts(self) -> list[Size]:
        return [count_of(self.others), *map(dim.ceil_div, (self.reading.extent, self.writing.extent), self._pieces)]

    @property
    def units(self) -> Size:
        return dim.product(self._counts)

    @property
    def work(self) -> Size:
        return count_of((*self.others, self.reading, self.writing)) * (self.source.cost + 4)

    def emit(self, k: Kernel, launch: Launch) -> None:
        def span(index: Index, number: Expr, piece: int) -> Span:
            return number * piece, lesser_of((number + 1) * piece, k.size(index.extent))

        read, write = partial(evaluate, k, launch, self.source), Formula((Given(), self.store))
        with launch.units() as unit:
            other, *numbers = split_index(k, unit, self._counts)
            set_indices(k, self.others, other)
            indices = self.reading, self.writing
            first, second = map(span, indices, numbers, self._pieces)
            if self.interleaves:
                for_each_vector(k, self.reading, k.target.lanes(), partial(self._interleave, k, launch), first)
            else:
                for_each_transposed(k, read, partial(evaluate, k, launch, write), indices, self.dtype, (first, second))

    def _interleave(self, k: Kernel, launch: Launch, lanes: Lanes) -> None:
        count, width, planes = self.writing.extent, lanes.count, list[Expr]()
        assert isinstance(count, int)
        for plane in reversed(range(count)):
            k.symbols[self.writing] = k.constant(plane)
            planes.insert(0, evaluate(k, launch, self.source, lanes))
        low, high = (planes[n % count].shuffle(range(2 * width), planes[(n + 1) % count]) for n in (0, 2))
        merged = low.shuffle([plane * width + lane for lane in range(width) for plane in range(count)], high)
        mask = None if lanes.mask is None else lanes.mask.shuffle([n // count for n in range(width * count)])
        (launch.operand(self.store.operand, self.dtype) + k.size(self.store.offset)).store(merged, mask)
