"""ARM's dot-product extension: four int8 by four int8 into each int32 lane."""

from netkiln.base.dtypes import INT8, INT32, UINT8
from netkiln.kernels.gemm.blocks import IntegerBlocks
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr
from netkiln.lang.instructions import instruction


class SignedDot(Microkernel):
    instruction = "sdot"
    cpus = (Cpu("aarch64", 128, ("dotprod",)), Cpu("arm", 128, ("dotprod",)))
    cost = 0.25
    step_depth = 4

    def multiply_add(self, accumulator: Expr, left: Expr, right: Expr) -> Expr:
        architecture = accumulator.k.target.architecture
        return instruction(f"{architecture}.neon.sdot.v4i32.v16i8", INT32, accumulator, left, right)


class SignedDotBlocks(IntegerBlocks):
    instruction, cpus, cost = SignedDot.instruction, SignedDot.cpus, SignedDot.cost
    signs_bytes = True
    spare_registers = 3

    def dot(self, sums: Expr, levels: Expr, x: Expr) -> Expr:
        return SignedDot(INT8, INT8).multiply_add(sums, levels, x)


VARIANTS = [SignedDot(INT8, INT8), SignedDotBlocks(INT8, UINT8)]
