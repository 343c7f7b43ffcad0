"""Short dot products: of small integers, summed exactly into int32 lanes, and of bfloat16, summed into float32."""

import operator
from functools import reduce

from llvmlite import ir

from netkiln.base.dtypes import INT8, INT16, INT32, UINT8, DType
from netkiln.lang.casts import BFLOAT16, cast
from netkiln.lang.expr import Expr, llvm_type
from netkiln.lang.target import Target

_X86_PREFIXES = {4: "sse2", 8: "avx2", 16: "avx512"}


def _x86_lanes(target: Target) -> int:
    """Of the widest integer vectors that the CPU really has."""
    if target.architecture != "x86_64":
        return 0
    return 16 if "avx512bw" in target.features else 8 if "avx2" in target.features else 4


def has_vnni(target: Target) -> bool:
    if "avx512vnni" in target.features and "avx512vl" in target.features:
        return True
    return "avxvnni" in target.features and "avx2" in target.features and target.lanes(INT32) <= 8


def has_saturating_pairs(target: Target) -> bool:
    """Whether the CPU multiplies uint8 by int8 quickly, but clips each pair's sum to 16 bits."""
    return "ssse3" in target.features and not has_vnni(target)


def has_signed_dot(target: Target) -> bool:
    return "dotprod" in target.features and target.vector_bits > 0


def has_bfloat16_dot(target: Target) -> bool:
    return "avx512bf16" in target.features


class _BFloat(ir.Type):  # type: ignore[misc]
    """Which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def regrouped(x: Expr, dtype: DType) -> Expr:
    """The same bytes, as they would lie in memory, in lanes of another width."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return Expr(x.k, x.builder.bitcast(x.value, llvm_type(dtype, lanes)), dtype, lanes)


def add_dot(sums: Expr, *steps: tuple[Expr, Expr]) -> Expr:
    """Adds to each lane of `sums` the products of its own 32 bits of each step: two 16-bit numbers or four bytes.

    Where `has_saturating_pairs`, the caller must know that no sum of two neighbouring byte products leaves int16,
    even when it is summed over the steps. Elsewhere there is one step.
    """
    a, b = steps[0]
    k, lanes, types = sums.k, sums.lanes, (a.dtype, b.dtype)

    def call(name: str, dtype: DType, *operands: Expr) -> Expr:
        count = lanes * 4 // dtype.itemsize
        return Expr(k, k.call_raw(f"llvm.{name}", llvm_type(dtype, count), [x.value for x in operands]), dtype, count)

    if types == (INT8, INT8) and has_signed_dot(k.target) and lanes == 4:
        return call(f"{k.target.architecture}.neon.sdot.v4i32.v16i8", INT32, sums, a, b)
    if 4 <= lanes <= _x86_lanes(k.target):
        prefix = f"x86.{_X86_PREFIXES[lanes]}"
        of_shorts = f"{prefix}.pmaddw.d.512" if lanes == 16 else f"{prefix}.pmadd.wd"
        if types == (BFLOAT16, BFLOAT16) and has_bfloat16_dot(k.target):
            pairs = [x.with_value(k.builder.bitcast(x.value, ir.VectorType(_BFLOAT, x.lanes))) for x in (a, b)]
            return call(f"x86.avx512bf16.dpbf16ps.{32 * lanes}", sums.dtype, sums, *pairs)
        if types == (INT16, INT16):
            return sums + call(of_shorts, INT32, a, b)
        if types == (UINT8, INT8) and has_vnni(k.target):
            return call(f"x86.avx512.vpdpbusd.{32 * lanes}", INT32, sums, a, b)
        if types == (UINT8, INT8) and has_saturating_pairs(k.target):
            of_bytes = {4: "x86.ssse3.pmadd.ub.sw.128", 8: f"{prefix}.pmadd.ub.sw", 16: f"{prefix}.pmaddubs.w.512"}
            shorts = reduce(operator.add, [call(of_bytes[lanes], INT16, *step) for step in steps])
            return sums + call(of_shorts, INT32, shorts, k.constant(1, INT16, 2 * lanes))
    sums = add_dot(sums, *steps[1:]) if steps[1:] else sums
    products, group = cast(a, sums.dtype) * cast(b, sums.dtype), a.lanes // lanes
    return reduce(operator.add, [products.shuffle(range(first, a.lanes, group)) for first in range(group)], sums)
