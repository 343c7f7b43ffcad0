"""NEON multiplies by any lane of a register, so one load brings a row's values for several steps."""

from collections.abc import Callable

from netkiln.base.dtypes import FLOAT16, FLOAT32
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr, Pointer
from netkiln.lang.casts import BFLOAT16


class ByLane(Microkernel):
    instruction = "fmla"
    cpus = (Cpu("aarch64", 128),)
    registers_per_row = 1

    def broadcaster(self, rows: list[Pointer], first: Expr, count: int) -> Callable[[int, int], Expr]:
        if count != self.unroll:
            return super().broadcaster(rows, first, count)
        loaded = [(row + first).load(count) for row in rows]
        return lambda row, step: loaded[row].shuffle([step] * count)


VARIANTS = [ByLane(FLOAT32, FLOAT32), ByLane(FLOAT32, BFLOAT16), ByLane(FLOAT32, FLOAT16)]
