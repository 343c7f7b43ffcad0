"""Kernels that need a whole row before they can finish any of it: softmax, normalization, scans and sorting.

Each evaluates `source` once for each element, and hands each result to `epilogue`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from netkiln.base.dtypes import BOOL, INT64, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.evaluate import SCALAR, Lanes, evaluate
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Indices, count_of, for_each_vector, set_indices
from netkiln.kernels.reduce import Accumulator
from netkiln.lang import Expr, Kernel, Pointer, greater_of, select
from netkiln.lang.expr import intrinsic
from netkiln.lang.functions import exp_of_nonpositive
from netkiln.ops.reduction import Reducer


@dataclass(frozen=True)
class RowKernel:
    rows: Indices
    along: Index
    dtype: DType
    source: Formula
    epilogue: Formula

    @property
    def units(self) -> Size:
        return count_of(self.rows)

    @property
    def work(self) -> Size:
        return self.units * self.along.extent * (self.source.cost + self.epilogue.cost + 10)

    @property
    def scratch_bytes(self) -> Size:
        """A row, and room to finish its last vector."""
        return (self.along.extent + 16) * self.dtype.itemsize

    def emit(self, k: Kernel, launch: Launch) -> None:
        with launch.units() as unit:
            set_indices(k, self.rows, unit)
            self.emit_row(Row(k, launch, self))

    def emit_row(self, row: "Row") -> None:
        raise NotImplementedError


class Row:
    """The current row, which is kept in the thread's scratch memory between passes."""

    def __init__(self, k: Kernel, launch: Launch, kernel: RowKernel) -> None:
        self.k, self.launch, self.kernel = k, launch, kernel
        self.lanes, self.length = k.target.lanes(kernel.dtype), kernel.along.extent
        self.memory = launch.scratch(kernel.dtype)

    def each_vector(self, body: Callable[[Pointer, Lanes], object]) -> None:
        k, along = self.k, self.kernel.along
        for_each_vector(k, along, self.lanes, lambda lanes: body(self.memory + k.symbols[along], lanes))

    def fill(self, observe: Callable[[Expr, Expr | None], object]) -> None:
        def fill_vector(place: Pointer, lanes: Lanes) -> None:
            x = evaluate(self.k, self.launch, self.kernel.source, lanes)
            place.store(x)
            observe(x, lanes.mask)

        self.each_vector(fill_vector)

    def accumulator(self, combine: Reducer = "add") -> Accumulator:
        return Accumulator(self.k, combine, self.kernel.dtype, self.lanes, dim.ceil_div(self.length, self.lanes))

    def mean(self, total: Accumulator) -> Expr:
        return total.overall / self.k.size(self.length).to(total.dtype)

    def store(self, result: Callable[[Expr], Expr]) -> None:
        k, launch, epilogue = self.k, self.launch, self.kernel.epilogue
        self.each_vector(lambda place, lanes: evaluate(k, launch, epilogue, lanes, result(place.load(self.lanes))))


class Softmax(RowKernel):
    def emit_row(self, row: Row) -> None:
        # A NaN may be missed here, but it reaches every result through the sum.
        peaks = row.k.variable(row.k.constant(float("-inf"), self.dtype, row.lanes))

        def raise_peaks(x: Expr, mask: Expr | None) -> None:
            peaks.value = greater_of(peaks.value, x if mask is None else select(mask, x, peaks.value))

        row.fill(raise_peaks)
        peak, total = peaks.value.fold_lanes(greater_of), row.accumulator()

        def exponentiate(place: Pointer, lanes: Lanes) -> None:
            weights = exp_of_nonpositive(place.load(row.lanes) - peak)
            place.store(weights)
            total.include(weights, lanes.mask)

        row.each_vector(exponentiate)
        scale = 1.0 / total.overall
        row.store(lambda weights: weights * scale)


@dataclass(frozen=True)
class Normalize(RowKernel):
    epsilon: float
    statistics: tuple[Formula, ...]  # these store what was measured of the row, if that is wanted

    def keep(self, row: Row, *measured: Expr) -> None:
        for formula, value in zip(self.statistics, measured, strict=False):
            evaluate(row.k, row.launch, formula, SCALAR, value)


class Standardize(Normalize):
    def emit_row(self, row: Row) -> None:
        total = row.accumulator()
        row.fill(total.include)
        rough_mean, offsets, squares = row.mean(total), row.accumulator(), row.accumulator()

        def measure(place: Pointer, lanes: Lanes) -> None:
            offset = place.load(row.lanes) - rough_mean
            offsets.include(offset, lanes.mask)
            squares.include(offset * offset, lanes.mask)

        row.each_vector(measure)
        correction = row.mean(offsets)  # what rounding left in the first mean
        variance = greater_of(row.mean(squares) - correction * correction, 0.0)
        scale = 1.0 / intrinsic("sqrt", variance + self.epsilon)
        self.keep(row, rough_mean + correction, scale)
        row.store(lambda x: (x - rough_mean - correction) * scale)


class RmsNormalize(Normalize):
    def emit_row(self, row: Row) -> None:
        squares = row.accumulator()
        row.fill(lambda x, mask: squares.include(x * x, mask))
        scale = 1.0 / intrinsic("sqrt", row.mean(squares) + self.epsilon)
        self.keep(row, scale)
        row.store(lambda x: x * scale)


@dataclass(frozen=True)
class Cumulative(RowKernel):
    combine: Reducer
    scratch_bytes = 0

    def emit_row(self, row: Row) -> None:
        k, total = row.k, Accumulator(row.k, self.combine, self.dtype, 1, row.length)
        with k.loop(row.length) as k.symbols[self.along]:
            total.include(evaluate(k, row.launch, self.source))
            evaluate(k, row.launch, self.epilogue, SCALAR, total.per_lane)


@dataclass(frozen=True)
class TopIndices(RowKernel):
    """Keeps the best so far in a heap whose root is the worst of them, then sorts that heap."""

    rank: Index  # the index of the results
    largest: bool

    @property
    def _heap_offset(self) -> Size:
        return dim.ceil_div(super().scratch_bytes, 8)

    @property
    def scratch_bytes(self) -> Size:
        return 8 * (self._heap_offset + self.rank.extent)

    def emit_row(self, row: Row) -> None:
        k, count = row.k, row.k.size(self.rank.extent)
        heap = row.memory.to(INT64) + k.size(self._heap_offset)
        with k.when(count > 0):
            row.fill(lambda x, mask: None)
            with k.loop(count) as position:
                heap[position] = position
            with k.loop(count >> 1) as step:
                start = (count >> 1) - 1 - step
                self._sink(row, heap, heap[start], start, count)
            with k.loop(row.length, start=count) as candidate, k.when(self._beats(row, candidate, heap[0])):
                self._sink(row, heap, candidate, k.constant(0), count)
            with k.loop(count) as step:
                last = k.symbols[self.rank] = count - 1 - step
                evaluate(k, row.launch, self.epilogue, SCALAR, heap[0])
                self._sink(row, heap, heap[last], k.constant(0), last)

    def _beats(self, row: Row, a: Expr, b: Expr) -> Expr:
        def above(x: Expr, y: Expr) -> Expr:
            return (x > y) | (x.differs(x) & y.equals(y))

        x, y = (row.memory[a], row.memory[b]) if self.largest else (row.memory[b], row.memory[a])
        return above(x, y) | (~above(y, x) & (a < b))

    def _sink(self, row: Row, heap: Pointer, entry: Expr, start: Expr, size: Expr) -> None:
        """Puts `entry` at `start` or below it, moving worse entries up."""
        k = row.k
        hole, sinking = k.variable(start), k.variable(k.constant(True, BOOL))
        with k.loop_while(lambda: sinking.value & (hole.value * 2 + 1 < size)):
            left = hole.value * 2 + 1
            right = select(left + 1 < size, left + 1, left)
            worse = select(self._beats(row, heap[left], heap[right]), right, left)
            sinking.value = self._beats(row, entry, heap[worse])
            with k.when(sinking.value):
                heap[hole.value] = heap[worse]
                hole.value = worse
        heap[hole.value] = entry
