"""Reductions. Pooling and depthwise convolution are reductions too, over the taps of a window."""

import itertools
from dataclasses import dataclass, replace

from netkiln.base.dtypes import FLOAT32, FLOAT64, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core import loops
from netkiln.kernels.core.arithmetic import ARITHMETIC
from netkiln.kernels.core.evaluate import SCALAR, Lanes, all_hold, evaluate, evaluate_factors
from netkiln.kernels.core.formula import Formula, Guards, Holds, Index, Load
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Grid, Indices, count_of, for_each_vector
from netkiln.lang import Expr, Kernel, Target, multiply_add, select
from netkiln.ops.reduction import Reducer, identity_of

LONGEST_FLOAT32_SUM = 256  # in one lane; its error stays within a few units in the last place
_MOST_UNROLLED = 200  # terms, over all taps
_SHORT_REDUCTION = 32
_VECTORS_AT_ONCE = 4  # which use whole cache lines, and hide the latency of each step


class Accumulator:
    """Combines values lane by lane. A long float32 sum is kept in float64."""

    def __init__(self, k: Kernel, combine: Reducer, dtype: DType, lanes: int, count: Size) -> None:
        is_long = dim.bounds(count)[1] > LONGEST_FLOAT32_SUM
        self.combine, self.dtype = combine, dtype
        self.wide = FLOAT64 if dtype == FLOAT32 and combine == "add" and is_long else dtype
        self.identity = k.constant(identity_of(combine, dtype), self.wide, lanes)
        self.running = k.variable(self.identity)

    def include(self, value: Expr, mask: Expr | None = None) -> None:
        value = value.to(self.wide)
        value = value if mask is None else select(mask, value, self.identity)
        self.running.value = ARITHMETIC[self.combine](self.running.value, value)

    def include_product(self, a: Expr, b: Expr) -> None:
        self.running.value = multiply_add(a.to(self.wide), b.to(self.wide), self.running.value)

    @property
    def per_lane(self) -> Expr:
        return self.running.value.to(self.dtype)

    @property
    def overall(self) -> Expr:
        return self.running.value.fold_lanes(ARITHMETIC[self.combine]).to(self.dtype)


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
    ) -> "Reduce":
        lanes = target.lanes()
        kept, formulas = loops.merge_indices(kept, formulas)
        reduced, formulas = loops.merge_indices(reduced, formulas)
        along = loops.best_vector_index(kept, formulas, lanes)
        source, epilogue = formulas
        inner_lanes = 1
        if loops.vector_cost(reduced[-1], [source], lanes) < loops.vector_cost(along, [source], lanes):
            grid, inner_lanes = Grid.over(kept, kept[-1], lanes=1, piece=1), lanes
        elif dim.bounds(count_of(reduced))[1] < _SHORT_REDUCTION:
            grid = Grid.over(kept, along, lanes)
        else:
            wide = _VECTORS_AT_ONCE * lanes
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
            elif interior := self._interior():
                inside, border = k.branch(all_hold(k, interior))
                with inside:
                    each_vector(lambda lanes: self._reduce_in_lanes(k, launch, _unguarded(self.source), lanes))
                with border:
                    each_vector(lambda lanes: self._reduce_in_lanes(k, launch, self.source, lanes))
            else:
                each_vector(lambda lanes: self._reduce_in_lanes(k, launch, self.source, lanes))

    def _reduce_along_lanes(self, k: Kernel, launch: Launch) -> None:
        *outer, along = self.reduced
        steps = count_of(outer) * dim.ceil_div(along.extent, self.inner_lanes)
        accumulator = Accumulator(k, self.combine, self.dtype, self.inner_lanes, steps)
        with loops.nested_loops(k, outer):
            for_each_vector(
                k, along, self.inner_lanes, lambda v: accumulator.include(evaluate(k, launch, self.source, v), v.mask)
            )
        evaluate(k, launch, self.epilogue, SCALAR, accumulator.overall)

    def _reduce_in_lanes(self, k: Kernel, launch: Launch, source: Formula, lanes: Lanes) -> None:
        accumulator = Accumulator(k, self.combine, self.dtype, lanes.count, count_of(self.reduced))
        looped, unrolled = list(self.reduced), list[range]()
        budget = _MOST_UNROLLED // len(source.terms) if lanes.mask is None else 0
        while looped and isinstance(extent := looped[-1].extent, int) and 0 < extent <= budget:
            looped.pop()
            unrolled.insert(0, range(extent))
            budget //= extent
        with loops.nested_loops(k, looped):
            for tap in itertools.product(*unrolled):
                k.symbols.update(zip(self.reduced[len(looped) :], map(k.constant, tap), strict=True))
                factors = evaluate_factors(k, launch, source, lanes) if self.combine == "add" else None
                if factors:
                    accumulator.include_product(*factors)
                else:
                    accumulator.include(evaluate(k, launch, source, lanes))
        evaluate(k, launch, self.epilogue, lanes, accumulator.per_lane)

    def _interior(self) -> Guards:
        """Conditions on a row alone under which every guard holds for all its taps, if there are such."""
        worst_cases = []
        for guard in (guard for term in self.source.terms if isinstance(term, Load | Holds) for guard in term.guards):
            for tap in self.reduced:
                parts = dim.linear_in(guard, tap)
                if parts is None or not isinstance(parts[1], int):
                    return ()
                guard = parts[0] + min(parts[1], 0) * (tap.extent - 1)
            worst_cases.append(guard)
        inner = [symbol for symbol in dim.symbols_of(*worst_cases) if isinstance(symbol, Index)]
        return tuple(dict.fromkeys(worst_cases)) if set(inner) <= set(self.grid.rows) else ()


def _unguarded(formula: Formula) -> Formula:
    terms = [replace(term, guards=()) if isinstance(term, Load | Holds) else term for term in formula.terms]
    return Formula(tuple(terms))
