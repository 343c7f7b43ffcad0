"""Kernels that need a whole row before they can finish any of it: softmax, normalization and scans.

Each evaluates `source` once for each element, and hands each result to `epilogue`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from netkiln.base.dtypes import DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.accumulator import VECTORS_AT_ONCE, Accumulator, lanes_along_row
from netkiln.kernels.core.evaluate import SCALAR, Lanes, evaluate, prefetch
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Indices, count_of, for_each_vector, set_indices
from netkiln.lang import Expr, Kernel, Pointer, greater_of, select
from netkiln.lang.elementary import log1p
from netkiln.lang.expr import intrinsic
from netkiln.lang.functions import exp_of_nonpositive
from netkiln.ops.reduction import Reducer

_MOST_LANES = 16 * VECTORS_AT_ONCE
_LEAST_PREFETCHED = 512  # elements of a row
_LEAST_WIDE = 1024  # from which a row takes several vectors at once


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
        return (self.along.extent + _MOST_LANES) * self.dtype.itemsize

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
        self.lanes = k.target.lanes(kernel.dtype)
        if dim.bounds(kernel.along.extent)[0] >= _LEAST_WIDE:
            self.lanes = lanes_along_row(kernel.along, [kernel.source, kernel.epilogue], self.lanes)
        self.length = kernel.along.extent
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

    def look_ahead(self, lanes: Lanes) -> None:
        """For a pass that only computes: memory meanwhile brings this row's results, and the next row's source."""
        if lanes.mask is None and dim.bounds(self.length)[0] >= _LEAST_PREFETCHED:
            prefetch(self.k, self.launch, self.kernel.source, lanes, self.length, self.kernel.dtype)
            prefetch(self.k, self.launch, self.kernel.epilogue, lanes, 0, self.kernel.dtype)

    def accumulator(self, combine: Reducer = "add") -> Accumulator:
        return Accumulator.of_row(self.k, combine, self.kernel.dtype, self.lanes, dim.ceil_div(self.length, self.lanes))

    def mean(self, total: Accumulator) -> Expr:
        return total.overall / self.k.size(self.length).to(total.dtype)

    def store(self, result: Callable[[Expr], Expr]) -> None:
        k, launch, epilogue = self.k, self.launch, self.kernel.epilogue
        self.each_vector(lambda place, lanes: evaluate(k, launch, epilogue, lanes, result(place.load(self.lanes))))


def _fill_and_find_peak(row: Row) -> Expr:
    """A NaN may be missed here, but it reaches every result through the sum."""
    peaks = row.k.variable(row.k.constant(float("-inf"), row.kernel.dtype, row.lanes))

    def raise_peaks(x: Expr, mask: Expr | None) -> None:
        peaks.value = greater_of(peaks.value, x if mask is None else select(mask, x, peaks.value))

    row.fill(raise_peaks)
    return peaks.value.fold_lanes(greater_of)


class LogSoftmax(RowKernel):
    def emit_row(self, row: Row) -> None:
        peak, rest = _fill_and_find_peak(row), row.accumulator()
        ties = Accumulator(row.k, "add", self.dtype, rest.identity.lanes, 1)  # whole numbers, which add exactly

        def add_weights(place: Pointer, lanes: Lanes) -> None:
            row.look_ahead(lanes)
            shifted = place.load(row.lanes) - peak
            ties.include(shifted.equals(0.0).to(self.dtype), lanes.mask)
            rest.include(select(shifted.equals(0.0), 0.0, exp_of_nonpositive(shifted)), lanes.mask)

        row.each_vector(add_weights)
        normalizer = log1p(rest.overall + (ties.overall - 1.0))
        row.store(lambda x: x - peak - normalizer)


class Softmax(RowKernel):
    def emit_row(self, row: Row) -> None:
        peak, total = _fill_and_find_peak(row), row.accumulator()

        def exponentiate(place: Pointer, lanes: Lanes) -> None:
            row.look_ahead(lanes)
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
