"""Walks decision trees without a branch on the data, which could not be predicted.

Several trees go in step, so that their waits for memory overlap, as in Asadi, Lin and de Vries's "Runtime Optimizations
for Tree-Based Machine Learning Models" (2014). They take all of a unit's rows while they are in the cache.
"""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from netkiln.base.dtypes import BOOL, FLOAT64, INT64, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.arithmetic import ARITHMETIC
from netkiln.kernels.core.launch import THREADS, Launch
from netkiln.kernels.core.loops import share, split_index
from netkiln.lang import Expr, Kernel, Pointer
from netkiln.ops.reduction import Reducer, identity_of
from netkiln.ops.trees import TREES_AT_ONCE, Slot

_MOST_TOTALS = 8192  # of a unit's rows
_WALK_COST = 400
_LANES = 4


@dataclass(frozen=True)
class TreeScores:
    operands: tuple[int, ...]  # the result, then the inputs
    dtype: DType
    rows: Size
    features: Size
    parts: Size
    trees: Size  # of a part
    width: int  # of a leaf's scores
    targets: int
    combine: Reducer

    @property
    def most_rows(self) -> int:
        return max(_MOST_TOTALS // self.targets, 1)

    @property
    def blocks(self) -> Size:
        """Of rows."""
        for_threads = dim.minimum(self.rows, dim.ceil_div(2 * THREADS.dim, self.parts))
        return dim.maximum(dim.ceil_div(self.rows, self.most_rows), for_threads)

    @property
    def units(self) -> Size:
        return self.parts * self.blocks

    @property
    def work(self) -> Size:
        return self.rows * self.parts * self.trees * (_WALK_COST + self.width)

    @property
    def scratch_bytes(self) -> Size:
        """For the totals, whose places in the result may share a cache line with another thread's."""
        return self.most_rows * self.targets * FLOAT64.itemsize

    def emit(self, k: Kernel, launch: Launch) -> None:
        word, totals = np.dtype(f"i{self.dtype.itemsize}"), launch.scratch(FLOAT64)
        dtypes = FLOAT64, self.dtype, word, word, self.dtype, word
        result, x, slots, roots, scores, firsts = map(launch.operand, self.operands, dtypes)
        with launch.units() as unit:
            part, block = split_index(k, unit, [self.parts, self.blocks])
            start, count = share(k.size(self.rows), k.size(self.blocks), block)
            with k.loop(count * self.targets) as place:
                totals[place] = identity_of(self.combine, FLOAT64)
            with k.loop(self.trees, step=TREES_AT_ONCE) as tree, k.loop(count) as row:
                starts = [roots[part * k.size(self.trees) + tree + n].to(INT64) for n in range(TREES_AT_ONCE)]
                for leaf in _leaves(k, slots, starts, x + (start + row) * k.size(self.features)):
                    first = 0 if self.width == self.targets else firsts[leaf].to(INT64)
                    self._include(k, totals + row * self.targets + first, scores + leaf * self.width)
            own = result + (part * k.size(self.rows) + start) * self.targets
            own.copy_from(totals, count * (self.targets * FLOAT64.itemsize))

    def _include(self, k: Kernel, totals: Pointer, scores: Pointer) -> None:
        def include(start: Expr | int, lanes: int) -> None:
            place = totals + start
            place.store(ARITHMETIC[self.combine](place.load(lanes), (scores + start).load(lanes).to(FLOAT64)))

        if whole := self.width // _LANES * _LANES:
            with k.loop(whole, step=_LANES) as start:
                include(start, _LANES)
        for lanes in (2, 1):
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
