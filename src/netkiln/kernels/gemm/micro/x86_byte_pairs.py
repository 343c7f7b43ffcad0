"""SSSE3, AVX2 and AVX-512 without VNNI: two uint8 by two int8 into each int16, and two of those into an int32.

The 16-bit sums saturate, so `BytePairs` serves only weights that are small enough, as netkiln's quantizer's are.
"""

import operator
from functools import reduce

from netkiln.base.dtypes import INT8, INT16, UINT8, Array
from netkiln.kernels.gemm.blocks import IntegerBlocks
from netkiln.kernels.gemm.micro.x86_short_pairs import sum_of_pairs
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang import Expr, Target, select
from netkiln.lang.instructions import in_order, instruction
from netkiln.ops.quantization import largest_short_sums

_BY_LANES = {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_SIGN_BY_LANES = {4: "x86.ssse3.psign.b.128", 8: "x86.avx2.psign.b"}
_LARGEST_SUM = 128  # of the weights that share an int16: 255 times it still fits


def _widened(shorts: Expr) -> Expr:
    return sum_of_pairs(shorts, shorts.k.constant(1, INT16, shorts.lanes))


class BytePairs(Microkernel):
    instruction = "pmaddubsw"
    cpus = (Cpu("x86_64", 128, ("ssse3",)), Cpu("x86_64", 256, ("avx2",)), Cpu("x86_64", 512, ("avx512bw",)))
    cost = 0.5
    step_depth = 4
    spare_registers = 3

    def is_exact_for(self, weights: Array | None) -> bool:
        if weights is None:
            return False
        return bool(largest_short_sums(weights, self.steps_at_once).max(initial=0) <= _LARGEST_SUM)

    def multiply_add_steps(self, accumulator: Expr, steps: list[tuple[Expr, Expr]]) -> Expr:
        shorts = reduce(operator.add, [instruction(_BY_LANES[accumulator.lanes], INT16, *step) for step in steps])
        return accumulator + _widened(shorts)


class TwoStepBytePairs(BytePairs):
    """Smaller weights let two steps share a 16-bit sum, which spares widening each."""

    cost = 0.4
    steps_at_once = 2
    spare_registers = 4

    def is_exact_for(self, weights: Array | None) -> bool:
        has_whole_pairs = weights is not None and weights.shape[-2] % (2 * self.step_depth) == 0
        return has_whole_pairs and super().is_exact_for(weights)


class _Blocks(IntegerBlocks):
    instruction, cpus = BytePairs.instruction, BytePairs.cpus

    def most_rows(self, target: Target, vectors: int) -> int:
        """The float sums are touched only once a run, so they may live in memory."""
        return max(target.registers // 2 // vectors, 2)


class NibbleBlocks(_Blocks):
    """A whole run fits the 16-bit sums: 16 * 15 * 127 = 30,480."""

    cost = 0.4
    bits = (2, 4)
    sums_dtype = INT16
    words_at_once = 1

    def dot(self, sums: Expr, levels: Expr, x: Expr) -> Expr:
        return in_order(sums + instruction(_BY_LANES[x.lanes // 4], INT16, levels, x))

    def total(self, sums: Expr) -> Expr:
        return _widened(sums)


class ByteBlocks(_Blocks):
    """The activations take the weights' signs, as in ggml, so that a pair stays within 2 * 128 * 127."""

    cost = 0.75
    bits = (8,)
    signs_bytes = True
    words_at_once = 2

    def dot(self, sums: Expr, levels: Expr, x: Expr) -> Expr:
        weights, sign = levels.bits_as(INT8), _SIGN_BY_LANES.get(sums.lanes)
        signed = instruction(sign, INT8, x, weights) if sign else select(weights < 0, -x, x)
        return in_order(sums + _widened(instruction(_BY_LANES[sums.lanes], INT16, abs(weights), signed)))


VARIANTS = [TwoStepBytePairs(UINT8, INT8), BytePairs(UINT8, INT8), NibbleBlocks(INT8, UINT8), ByteBlocks(INT8, UINT8)]
