"""SSE2, AVX2 and AVX-512: two int16 by two into each int32 lane. It is exact for any 8-bit operands."""

from netkiln.base.dtypes import INT8, INT16, INT32
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr
from netkiln.lang.instructions import instruction

_BY_LANES = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}


def sum_of_pairs(left: Expr, right: Expr) -> Expr:
    return instruction(_BY_LANES[left.lanes // 2], INT32, left, right)


class ShortPairs(Microkernel):
    instruction = "pmaddwd"
    cpus = (Cpu("x86_64", 128), Cpu("x86_64", 256, ("avx2",)), Cpu("x86_64", 512, ("avx512bw",)))
    cost = 0.75
    step_depth = 2
    spare_registers = 2

    def multiply_add(self, accumulator: Expr, left: Expr, right: Expr) -> Expr:
        return accumulator + sum_of_pairs(left, right)


VARIANTS = [ShortPairs(INT16, INT8), ShortPairs(INT16, INT16)]
