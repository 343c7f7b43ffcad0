"""AVX-512 VNNI and AVX-VNNI: four uint8 by four int8 into each int32 lane."""

from netkiln.base.dtypes import INT8, INT32, UINT8
from netkiln.kernels.gemm.blocks import IntegerBlocks
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr
from netkiln.lang.instructions import instruction


class Vnni(Microkernel):
    instruction = "vpdpbusd"
    cpus = (
        Cpu("x86_64", 512, ("avx512vnni", "avx512bw")),
        Cpu("x86_64", 256, ("avx512vnni", "avx512vl")),
        Cpu("x86_64", 256, ("avxvnni", "avx2")),
    )
    cost = 0.25
    step_depth = 4

    def multiply_add(self, accumulator: Expr, left: Expr, right: Expr) -> Expr:
        return instruction(f"x86.avx512.vpdpbusd.{32 * accumulator.lanes}", INT32, accumulator, left, right)


class VnniBlocks(IntegerBlocks):
    instruction, cpus, cost = Vnni.instruction, Vnni.cpus, Vnni.cost
    spare_registers = 3

    def dot(self, sums: Expr, levels: Expr, x: Expr) -> Expr:
        return Vnni(UINT8, INT8).multiply_add(sums, levels, x)


VARIANTS = [Vnni(UINT8, INT8), VnniBlocks(INT8, UINT8)]
