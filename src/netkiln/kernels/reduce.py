"""Reductions. Pooling and depthwise convolution are reductions too, over the taps of a window."""

import itertools
from dataclasses import dataclass, replace

from netkiln.base.dtypes import DType
from netkiln.ir import Size, dim
from netkiln.kernels.core import loops
from netkiln.kernels.core.accumulator import VECTORS_AT_ONCE, Accumulator, lanes_along_row
from netkiln.kernels.core.evaluate import SCALAR, Lanes, all_hold, evaluate
from netkiln.kernels.core.formula import Formula, Guards, Holds, Index, Load
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Grid, Indices, count_of, for_each_vector
from netkiln.kernels.sweep import ReduceColumns
from netkiln.lang import Kernel, Target
from netkiln.ops.reduction import Reducer

_MOST_UNROLLED = 200  # terms, over all taps
_SHORT_REDUCTION = 32
_FOLD_COST = 6  # of combining a vector's lanes
_LEAST_SWEPT = 128  # columns
_ELEMENTS_A_UNIT = 1024  # of short rows


@dataclass(frozen=True)
class Reduce:
    """For each element of `grid`, combines `source` over `reduced` and hands the result to `epilogue`."""

    grid: Grid
    reduced: Indices
    inner_lanes: int  # above 1 if vectors run along the last reduced index, and not along the grid
    combine: Reducer
    dtype: DType
    source: Formula
    epilogue: Formula
    scratch_bytes = 0

    @staticmethod
    def plan(
        kept: Indices, reduced: Indices, combine: Reducer, dtype: DType, formulas: list[Formula], target: Target
    ) -> "Reduce | ReduceColumns":
        lanes = target.lanes()
        kept, formulas = loops.merge_indices(kept, formulas)
        reduced, formulas = loops.merge_indices(reduced, formulas)
        along = loops.best_vector_index(kept, formulas, lanes)
        source, epilogue = formulas
        inner_lanes, count = 1, dim.bounds(count_of(reduced))[1]
        within = loops.vector_cost(reduced[-1], [source], lanes) + _FOLD_COST / max(count, 1)
        if within < loops.vector_cost(along, [source], lanes) + epilogue.scattered_accesses(along) / max(count, 1):
            grid = Grid.over(kept, kept[-1], lanes=1, piece=max(int(_ELEMENTS_A_UNIT // max(count, 1)), 1))
            inner_lanes = lanes_along_row(reduced[-1], [source], lanes)
        elif count < _SHORT_REDUCTION:
            grid = Grid.over(kept, along, lanes)
        elif dim.bounds(along.extent)[0] >= _LEAST_SWEPT and not (source.scattered_accesses(along) or _guards(source)):
            width = ReduceColumns.lanes_for(along, formulas, target)
            return ReduceColumns(*ReduceColumns.arranged(kept, along), reduced, width, combine, dtype, source, epilogue)
        else:
            wide = VECTORS_AT_ONCE * lanes
            is_wide = lanes > 1 and along.extent % wide == 0 and not source.scattered_accesses(along)
            width = min(each.widest_vector(along, lanes, wide) for each in formulas) if is_wide else lanes
            grid = Grid.over(kept, along, width, piece=2 * wide)
        return Reduce(grid, reduced, inner_lanes, combine=combine, dtype=dtype, source=source, epilogue=epilogue)

    @property
    def units(self) -> Size:
        return self.grid.units

    @property
    def work(self) -> Size:
        return self.grid.size * (count_of(self.reduced) * self.source.cost + self.epilogue.cost)

    def emit(self, k: Kernel, launch: Launch) -> None:
        with self.grid.each_unit(k, launch) as each_vector:
            if self.inner_lanes > 1:
                each_vector(lambda _: self._reduce_along_lanes(k, launch))
            else:
                each_vector(lambda lanes: self._reduce_vector(k, launch, lanes))

    def _reduce_along_lanes(self, k: Kernel, launch: Launch) -> None:
        *outer, along = self.reduced
        steps = count_of(outer) * dim.ceil_div(along.extent, self.inner_lanes)
        total = Accumulator.of_row(k, self.combine, self.dtype, self.inner_lanes, steps)
        with loops.nested_loops(k, outer):
            for_each_vector(k, along, self.inner_lanes, lambda v: total.include_formula(launch, self.source, v, v.mask))
        evaluate(k, launch, self.epilogue, SCALAR, total.overall)

    def _reduce_vector(self, k: Kernel, launch: Launch, lanes: Lanes) -> None:
        if lanes.mask is not None or not (interior := self._interior(lanes.count)):
            self._reduce_in_lanes(k, launch, self.source, lanes)
            return
        inside, border = k.branch(all_hold(k, interior))
        with inside:
            self._reduce_in_lanes(k, launch, _unguarded(self.source), lanes)
        with border:
            self._reduce_in_lanes(k, launch, self.source, lanes)

    def _reduce_in_lanes(self, k: Kernel, launch: Launch, source: Formula, lanes: Lanes) -> None:
        accumulator = Accumulator(k, self.combine, self.dtype, lanes.count, count_of(self.reduced))
        looped, unrolled = list(self.reduced), list[range]()
        budget = _MOST_UNROLLED // len(source.terms) if lanes.mask is None or lanes.filled else 0
        while looped and isinstance(extent := looped[-1].extent, int) and 0 < extent <= budget:
            looped.pop()
            unrolled.insert(0, range(extent))
            budget //= extent
        with loops.nested_loops(k, looped):
            for tap in itertools.product(*unrolled):
                k.symbols.update(zip(self.reduced[len(looped) :], map(k.constant, tap), strict=True))
                accumulator.include_formula(launch, source, lanes)
        evaluate(k, launch, self.epilogue, lanes, accumulator.per_lane)

    def _interior(self, lanes: int) -> Guards:
        """Conditions on a vector's start under which every guard holds for all its lanes and taps, if any."""
        worst_cases = []
        for guard in _guards(self.source):
            for each in (*self.reduced, self.grid.along):
                parts = dim.linear_in(guard, each)
                if parts is None or not isinstance(parts[1], int):
                    return ()
                is_tap = each is not self.grid.along
                guard = (parts[0] if is_tap else guard) + min(parts[1], 0) * ((each.extent if is_tap else lanes) - 1)
            worst_cases.append(guard)
        inner = {symbol for symbol in dim.symbols_of(*worst_cases) if isinstance(symbol, Index)}
        return tuple(dict.fromkeys(worst_cases)) if inner <= {*self.grid.rows, self.grid.along} else ()


def _guards(formula: Formula) -> Guards:
    return tuple(guard for term in formula.terms if isinstance(term, Load | Holds) for guard in term.guards)


def _unguarded(formula: Formula) -> Formula:
    terms = [replace(term, guards=()) if isinstance(term, Load | Holds) else term for term in formula.terms]
    return Formula(tuple(terms))
