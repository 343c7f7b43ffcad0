"""Walks decision trees without a branch on the data, which could not be predicted.

Several trees go in step, so that their waits for memory overlap, as in Asadi, Lin and de Vries's "Runtime Optimizations
for Tree-Based Machine Learning Models" (2014). They take all of a unit's rows while they are in the cache.
"""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from netkiln.base.dtypes import BOOL, INT64, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.arithmetic import ARITHMETIC
from netkiln.kernels.core.launch import THREADS, Launch
from netkiln.kernels.core.loops import share
from netkiln.lang import Expr, Kernel, Pointer
from netkiln.ops.reduction import Reducer, identity_of
from netkiln.ops.trees import TREES_AT_ONCE, Slot

_MOST_ROWS = 2048  # of a unit
_WALK_COST = 100
_LANES = 8


@dataclass(frozen=True)
class TreeScores:
    operands: tuple[int, ...]  # the result, then the inputs
    dtype: DType
    rows: Size
    features: Size
    trees: Size
    width: int  # of a leaf's scores
    targets: int
    combine: Reducer
    scratch_bytes = 0

    @property
    def units(self) -> Size:
        return dim.minimum(self.rows, dim.ceil_div(self.rows, _MOST_ROWS * THREADS.dim) * THREADS.dim)

    @property
    def work(self) -> Size:
        return self.rows * self.trees * (_WALK_COST + self.width)

    def emit(self, k: Kernel, launch: Launch) -> None:
        word = np.dtype(f"i{self.dtype.itemsize}")
        dtypes = self.dtype, self.dtype, word, word, self.dtype, word
        totals, x, slots, roots, scores, firsts = map(launch.operand, self.operands, dtypes)
        with launch.units() as unit:
            start, count = share(k.size(self.rows), k.size(self.units), unit)
            with k.loop((start + count) * self.targets, start * self.targets) as place:
                totals[place] = identity_of(self.combine, self.dtype)
            with k.loop(self.trees, step=TREES_AT_ONCE) as tree, k.loop(start + count, start) as row:
                starts = [roots[tree + n].to(INT64) for n in range(TREES_AT_ONCE)]
                for leaf in _leaves(k, slots, starts, x + row * k.size(self.features)):
                    first = 0 if self.width == self.targets else firsts[leaf].to(INT64)
                    self._include(k, totals + row * self.targets + first, scores + leaf * self.width)

    def _include(self, k: Kernel, totals: Pointer, scores: Pointer) -> None:
        def include(start: Expr | int, lanes: int) -> None:
            place = totals + start
            place.store(ARITHMETIC[self.combine](place.load(lanes), (scores + start).load(lanes)))

        if whole := self.width // _LANES * _LANES:
            with k.loop(whole, step=_LANES) as start:
                include(start, _LANES)
        for lanes in (4, 2, 1):
            if self.width & lanes:
                include(self.width & -2 * lanes, lanes)


def _leaves(k: Kernel, slots: Pointer, roots: list[Expr], row: Pointer) -> list[Expr]:
    walks, has_moved = [k.variable(root) for root in roots], k.variable(k.constant(True, BOOL))
    with k.loop_while(lambda: has_moved.value):
        moves = []
        for walk in walks:
            slot = slots + walk.value * len(Slot)
            goes_left = row[slot[Slot.FEATURE]] <= (slot + Slot.THRESHOLD).to(row.dtype).load()
            following = slot[Slot.LEFT].to(INT64) + (~goes_left).to(INT64)
            moves.append(following ^ walk.value)
            walk.value = following
        has_moved.value = reduce(operator.or_, moves).differs(0)
    return [slots[walk.value * len(Slot) + Slot.LEAF].to(INT64) for walk in walks]
