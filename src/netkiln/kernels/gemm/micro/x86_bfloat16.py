"""AVX-512 BF16: two bfloat16 by two into each float32 lane."""

from netkiln.base.dtypes import FLOAT32
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr
from netkiln.lang.casts import BFLOAT16
from netkiln.lang.instructions import instruction


class BFloat16Dot(Microkernel):
    instruction = "vdpbf16ps"
    cpus = (Cpu("x86_64", 512, ("avx512bf16",)),)
    cost = 0.5
    step_depth = 2

    def multiply_add(self, accumulator: Expr, left: Expr, right: Expr) -> Expr:
        return instruction("x86.avx512bf16.dpbf16ps.512", FLOAT32, accumulator, left, right)


VARIANTS = [BFloat16Dot(BFLOAT16, BFLOAT16)]
