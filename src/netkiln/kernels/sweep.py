"""Reductions and scans along an axis that is not the contiguous one.

Walking down each column alone would touch a new page at every step. These take a few rows at a time, and sweep along
them, with the columns' totals in the thread's scratch memory.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from netkiln.base.dtypes import DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.accumulator import VECTORS_AT_ONCE, Accumulator, total_dtype
from netkiln.kernels.core.arithmetic import ARITHMETIC
from netkiln.kernels.core.evaluate import Lanes, evaluate
from netkiln.kernels.core.formula import Formula, Index, index
from netkiln.kernels.core.launch import THREADS, Launch
from netkiln.kernels.core.loops import Indices, count_of, for_each_vector, nested_loops, set_indices, share, split_index
from netkiln.lang import Kernel, Pointer, Target, lesser_of, select
from netkiln.ops.reduction import Reducer, identity_of

_LONGEST_PIECE = 2048  # columns, whose totals stay in the first-level cache
_MOST_BAND = 8


@dataclass(frozen=True)
class Sweep:
    """A unit of work is a piece of the columns. No result depends on where the pieces end."""

    others: Indices
    band: Index  # a short one, whose results share a unit, and so what they read
    column: Index
    reduced: Indices
    lanes: int
    combine: Reducer
    dtype: DType
    source: Formula
    epilogue: Formula
    rows_at_once: ClassVar[int]  # the CPU's prefetcher follows each, but they may all fall in one set of its cache

    @staticmethod
    def arranged(kept: Indices, column: Index) -> tuple[Indices, Index, Index]:
        """The first three fields."""
        others = tuple(each for each in kept if each is not column)
        if others and dim.bounds(others[-1].extent)[1] <= _MOST_BAND:
            return others[:-1], others[-1], column
        return others, index("band", 1), column

    @staticmethod
    def lanes_for(column: Index, formulas: list[Formula], target: Target, vectors: int = VECTORS_AT_ONCE) -> int:
        lanes = target.lanes()
        is_long = lanes > 1 and dim.bounds(column.extent)[0] >= 2 * vectors * lanes
        return min(each.widest_vector(column, lanes, vectors * lanes) for each in formulas) if is_long else lanes

    @property
    def vectors(self) -> Size:
        return dim.ceil_div(self.column.extent, self.lanes)

    @property
    def pieces(self) -> Size:
        for_threads = dim.ceil_div(THREADS.dim, dim.maximum(count_of(self.others), 1))
        return dim.maximum(dim.ceil_div(self.column.extent, _LONGEST_PIECE), dim.minimum(for_threads, self.vectors))

    @property
    def units(self) -> Size:
        return count_of(self.others) * self.pieces

    @property
    def work(self) -> Size:
        return count_of((*self.others, self.band, self.column, *self.reduced)) * self.source.cost

    @property
    def total_dtype(self) -> DType:
        return total_dtype(self.combine, self.dtype, count_of(self.reduced))

    @property
    def scratch_bytes(self) -> Size:
        return self.band.extent * (_LONGEST_PIECE + self.lanes) * self.total_dtype.itemsize

    def emit(self, k: Kernel, launch: Launch) -> None:
        def each_total(body: Callable[[Pointer, Lanes], object]) -> None:
            with k.loop(self.band.extent) as k.symbols[self.band]:
                totals = launch.scratch(self.total_dtype) + (
                    k.symbols[self.band] * (_LONGEST_PIECE + self.lanes) - start
                )
                for_each_vector(k, self.column, self.lanes, lambda v: body(totals + k.symbols[self.column], v), span)

        with launch.units() as unit:
            other, piece = split_index(k, unit, [count_of(self.others), self.pieces])
            set_indices(k, self.others, other)
            start, count = (each * self.lanes for each in share(k.size(self.vectors), k.size(self.pieces), piece))
            span = start, lesser_of(start + count, k.size(self.column.extent))
            identity = k.constant(identity_of(self.combine, self.dtype), self.total_dtype, self.lanes)
            each_total(lambda total, _: total.store(identity))
            with nested_loops(k, self.reduced[:-1]), k.loop(self.reduced[-1].extent, step=self.rows_at_once) as first:

                @contextmanager
                def each_row() -> Iterator[None]:
                    stop = lesser_of(first + self.rows_at_once, k.size(self.reduced[-1].extent))
                    with k.loop(stop, first) as k.symbols[self.reduced[-1]]:
                        yield

                each_total(lambda total, lanes: self.add_rows(k, launch, total, lanes, each_row))
            self.finish(k, launch, each_total)

    def add_rows(self, k: Kernel, launch: Launch, total: Pointer, lanes: Lanes, each_row: Callable[..., Any]) -> None:
        raise NotImplementedError

    def finish(self, k: Kernel, launch: Launch, each_total: Callable[..., None]) -> None:
        pass


class ReduceColumns(Sweep):
    rows_at_once = 8

    def add_rows(self, k: Kernel, launch: Launch, total: Pointer, lanes: Lanes, each_row: Callable[..., Any]) -> None:
        part = Accumulator(k, self.combine, self.dtype, lanes.count, self.rows_at_once)
        with each_row():
            part.include_formula(launch, self.source, lanes)
        total.store(ARITHMETIC[self.combine](total.load(lanes.count), part.per_lane.to(total.dtype)))

    def finish(self, k: Kernel, launch: Launch, each_total: Callable[..., None]) -> None:
        each_total(lambda total, v: evaluate(k, launch, self.epilogue, v, total.load(v.count).to(self.dtype)))


class CumulativeColumns(Sweep):
    rows_at_once = 1

    def add_rows(self, k: Kernel, launch: Launch, total: Pointer, lanes: Lanes, each_row: Callable[..., Any]) -> None:
        # Converting each result is slow, so a wide total's room holds a narrow one and Kahan's correction to it.
        places = [total.to(self.dtype) + n * lanes.count for n in range(total.dtype.itemsize // self.dtype.itemsize)]
        running, *excess = (k.variable(place.load(lanes.count)) for place in places)
        with each_row():
            value, before = evaluate(k, launch, self.source, lanes), running.value
            value = value - excess[0].value if excess else value
            running.value = ARITHMETIC[self.combine](before, value)
            if excess:
                error = (running.value - before) - value
                excess[0].value = select(abs(error) < math.inf, error, 0.0)
            evaluate(k, launch, self.epilogue, lanes, running.value)
        for place, each in zip(places, (running, *excess), strict=True):
            place.store(each.value)
