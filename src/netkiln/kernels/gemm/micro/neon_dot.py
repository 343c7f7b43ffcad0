"""ARM's dot-product extension: four int8 by four int8 into each int32 lane."""

from collections.abc import Sequence

from netkiln.base.dtypes import INT8, INT32
from netkiln.kernels.gemm.microkernel import Cpu, Factors, Microkernel
from netkiln.lang import Expr
from netkiln.lang.instructions import instruction


class SignedDot(Microkernel):
    instruction = "sdot"
    cpus = (Cpu("aarch64", 128, ("dotprod",)), Cpu("arm", 128, ("dotprod",)))
    cost = 0.25
    group = 4

    def multiply_add(self, accumulator: Expr, steps: Sequence[Factors]) -> Expr:
        ((left, right),) = steps
        architecture = accumulator.k.target.architecture
        return instruction(f"{architecture}.neon.sdot.v4i32.v16i8", INT32, accumulator, left, right)


VARIANTS = [SignedDot(INT8, INT8)]
