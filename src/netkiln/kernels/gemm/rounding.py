"""Packs the left operand of `IntegerBlocks`: rounds each run of a row to int8, as `round_blocks` defines it."""

import operator
from dataclasses import dataclass

from netkiln.base.dtypes import FLOAT32, INT8, INT32
from netkiln.ir import Size
from netkiln.kernels.core.evaluate import Lanes, evaluate
from netkiln.kernels.core.formula import Formula, Index
from netkiln.kernels.core.launch import Launch
from netkiln.kernels.core.loops import Indices, count_of, set_indices
from netkiln.kernels.gemm.blocks import RUN_TRAILER, WORD, IntegerBlocks
from netkiln.lang import Expr, Kernel, Pointer, greater_of, select
from netkiln.ops.weights import LARGEST_LEVEL, LEAST_RANGE

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_COST = 4  # for each element, in the units of `Formula.cost`


@dataclass(frozen=True)
class RoundRows:
    rows: Indices
    along: Index
    source: Formula
    result: int  # the operand
    microkernel: IntegerBlocks
    scratch_bytes = 0

    @property
    def units(self) -> Size:
        return count_of(self.rows)

    @property
    def work(self) -> Size:
        return self.units * self.along.extent * (self.source.cost + _COST) // 4

    def emit(self, k: Kernel, launch: Launch) -> None:
        size = self.microkernel.format.run
        runs = self.along.extent // size
        with launch.units() as row:
            set_indices(k, self.rows, row)
            with k.loop(runs) as run:
                k.symbols[self.along] = run * size
                place = launch.operand(self.result, INT8) + (row * k.size(runs) + run) * (size + RUN_TRAILER)
                self._round(evaluate(k, launch, self.source, Lanes(self.along, size)), place)

    def _round(self, x: Expr, place: Pointer) -> None:
        # As integers, NaN is the greatest magnitude, and so reaches the scale.
        largest = abs(x).bits_as(INT32).fold_lanes(greater_of).bits_as(FLOAT32)
        scaled = x * select(largest > LEAST_RANGE, LARGEST_LEVEL / largest, 0.0)
        levels = (scaled + _ROUNDER).bits_as(INT32) - x.k.constant(_ROUNDER, FLOAT32).bits_as(INT32)
        planes, correction = self.microkernel.format.planes, self.microkernel.correction
        words = range(0, x.lanes, WORD * planes)
        order = [word + byte * planes + plane for word in words for plane in range(planes) for byte in range(WORD)]
        place.store(levels.to(INT8).shuffle(order))
        scale, total, trailer = largest / LARGEST_LEVEL, levels.fold_lanes(operator.add), (place + x.lanes).to(FLOAT32)
        trailer[0] = scale
        trailer[1] = total.to(FLOAT32) * scale if correction is None else (total * correction).bits_as(FLOAT32)
