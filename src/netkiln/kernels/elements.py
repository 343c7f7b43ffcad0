"""Kernels that evaluate a formula for each element."""

import operator
from dataclasses import dataclass

from netkiln.base.dtypes import INT64, UINT64, DType
from netkiln.formats.abi import Context
from netkiln.ir import Size, dim
from netkiln.kernels.core import loops
from netkiln.kernels.core.evaluate import SCALAR, Lanes, evaluate
from netkiln.kernels.core.formula import Formula, Index, Lookup, Store
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Grid, Indices, count_of, for_each_vector
from netkiln.kernels.transpose import Transpose
from netkiln.lang import Kernel, Target, lesser_of

_SHORT_ROW = 64  # its scattered accesses stay in the cache without blocking
_LOOKUP_BLOCK = 64, 8  # rows and columns. More columns of int64 indices may all fall in one set of the cache
_LONG_CHAIN = 10  # the cost of a formula from which two vectors at once keep the CPU busier
_LONG_ROW = 4  # wide vectors


def _lanes_for(formula: Formula, along: Index, target: Target) -> int:
    """A whole register of narrow elements, or two registers for a long chain of arithmetic."""
    lanes = target.lanes()
    most = lanes * max(4 // formula.widest_item, 2 if formula.cost >= _LONG_CHAIN else 1)
    is_long = isinstance(along.extent, int) and along.extent >= _LONG_ROW * most
    return (
        formula.widest_vector(along, lanes, most)
        if lanes > 1 and is_long and not formula.scattered_accesses(along)
        else lanes
    )


@dataclass(frozen=True)
class Map:
    """In any order, in parallel."""

    grid: Grid
    formula: Formula
    scratch_bytes = 0

    @staticmethod
    def plan(indices: Indices, formula: Formula, dtype: DType, target: Target) -> "Map | Transpose":
        indices, formula = loops.split_repeats(indices, formula, max(target.lanes(), 2))
        indices, (formula,) = loops.merge_indices(indices, [formula])
        if transposed := Transpose.plan(indices, formula, dtype, target):
            return transposed
        along = loops.best_vector_index(indices, [formula], target.lanes())
        grid = Grid.over(indices, along, _lanes_for(formula, along, target))
        across = next((each for each in reversed(grid.rows) if formula.transposes(along, each)), None)
        if across and dim.bounds(along.extent)[1] > _SHORT_ROW:
            if formula.scattered_accesses(along) and any(isinstance(term, Lookup) for term in formula.terms):
                grid = grid.in_blocks(across, max(grid.lanes, _LOOKUP_BLOCK[1]), _LOOKUP_BLOCK[0])
            elif formula.scattered_accesses(along):
                grid = grid.in_blocks(across)
            elif formula.shuffles(along):
                grid = grid.in_blocks(across, grid.piece)
        return Map(grid, formula)

    @property
    def units(self) -> Size:
        return self.grid.units

    @property
    def work(self) -> Size:
        return self.grid.size * self.formula.cost

    def emit(self, k: Kernel, launch: Launch) -> None:
        with self.grid.each_unit(k, launch) as each_vector:
            each_vector(lambda lanes: evaluate(k, launch, self.formula, lanes))


@dataclass(frozen=True)
class Scatter:
    """In order, because several elements may go to one place."""

    indices: Indices
    formula: Formula
    lanes: int
    units = 1
    scratch_bytes = 0

    @staticmethod
    def plan(indices: Indices, formula: Formula, target: Target) -> "Scatter":
        indices, (formula,) = loops.merge_indices(indices, [formula])
        store = formula.terms[-1]
        assert isinstance(store, Store)
        by_last = dim.linear_in(store.offset, indices[-1])
        is_contiguous = by_last is not None and by_last[1] == 1 and not formula.scattered_accesses(indices[-1])
        return Scatter(indices, formula, target.lanes() if is_contiguous else 1)

    @property
    def work(self) -> Size:
        return count_of(self.indices) * self.formula.cost

    def emit(self, k: Kernel, launch: Launch) -> None:
        with loops.nested_loops(k, self.indices[:-1]):
            for_each_vector(k, self.indices[-1], self.lanes, lambda lanes: evaluate(k, launch, self.formula, lanes))


@dataclass(frozen=True)
class Compact:
    """Stream compaction: hands `epilogue` the position of each true element of `source`, in order."""

    along: Index
    rank: Index  # the index of the results
    source: Formula
    epilogue: Formula
    units = 1
    scratch_bytes = 0

    @property
    def work(self) -> Size:
        return self.along.extent * self.source.cost

    def emit(self, k: Kernel, launch: Launch) -> None:
        lanes, found = k.target.lanes(), k.variable(0)
        positions = k.stack(INT64, lanes)

        def compact(vector: Lanes) -> None:
            flags = evaluate(k, launch, self.source, vector)
            flags = flags if vector.mask is None else flags & vector.mask
            with k.when(flags.fold_lanes(operator.or_)):
                count = k.constant(0)
                for lane in range(lanes):  # without a branch, which could not be predicted
                    positions[count] = k.symbols[self.along] + lane
                    count += flags.lane(lane).to(INT64)
                # The bound matters only if the caller changes an input during the call.
                with k.loop(lesser_of(count, k.size(self.rank.extent) - found.value)) as number:
                    k.symbols[self.rank] = found.value + number
                    evaluate(k, launch, self.epilogue, SCALAR, positions[number])
                found.value += count

        for_each_vector(k, self.along, lanes, compact)


@dataclass(frozen=True)
class DrawRandomState:
    """Copies the context's random state to its one operand, and advances it."""

    units = work = 1
    scratch_bytes = 0

    def emit(self, k: Kernel, launch: Launch) -> None:
        state, result = k.pointer(launch.context[Context.RANDOM], UINT64), launch.operand(0, UINT64)
        result[0], result[1] = state[0], state[1]
        state[1] += 1
