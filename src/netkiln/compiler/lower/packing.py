"""Picks the microkernel for a product or a convolution, and brings the operands to its types and its layout."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from netkiln.compiler.lower.operators import PACKED_MATMUL
from netkiln.ir import Node, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.kernels.gemm.tile import choose_tile
from netkiln.lang import Target
from netkiln.lang.casts import BFLOAT16
from netkiln.ops.core import as_array, as_value
from netkiln.ops.elementwise import CAST, add, bitcast, cast
from netkiln.ops.linear import CONV, MATMUL
from netkiln.ops.movement import BROADCAST, CLAMPED_SLICE, RESHAPE, SLICE, TRANSPOSE, pad_axis, reshape
from netkiln.ops.reduction import reduce_sum
from netkiln.passes.quantized import as_quantized


class Operands(NamedTuple):
    """In a microkernel's types, with a depth of whole steps."""

    left: Value
    right: Value
    zero: Value  # what stands for 0 in the left, and so fills a convolution's padding


def lower_matmul(target: Target, precision: DType, node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is not MATMUL:
        return None
    microkernel = choose_microkernel(target, precision, node)
    return multiply_with(microkernel, node, rewriter, partial(_packed_matmul, target, node, microkernel))


def _packed_matmul(target: Target, node: Node, microkernel: Microkernel, operands: Operands) -> Value:
    left, right, _ = operands
    if dim.product(right.shape[:-2]) == 1:
        right = reshape(right, right.shape[-2:])
    rows = dim.product(left.shape[:-1]) if right.rank == 2 else left.shape[-2]
    tile = choose_tile(target, microkernel, rows=rows, depth=right.shape[-2], columns=right.shape[-1])
    return PACKED_MATMUL(left, microkernel.pack(right, tile.columns), type=node.output.type, tile=tile)


def choose_microkernel(target: Target, precision: DType, node: Node) -> Microkernel:
    """The cheapest that gives exact sums of integers, or that rounds no more than `precision` allows."""
    x, weights = node.inputs

    def fits_depth(each: Microkernel) -> bool:
        """The depth is padded to whole steps, which cannot be done within groups."""
        return node.attrs.get("groups", 1) == 1 or weights.shape[-2] % each.step_depth == 0

    def takes_bytes(each: Microkernel) -> bool:
        is_short = each.accumulator == INT32 and each.step_depth > 1
        return is_short and fits_depth(each) and _fits(weights, each.right) and each.is_exact_for(as_array(weights))

    found = None
    if _stored_bytes(node):
        found = micro.cheapest(target, takes_bytes)
    elif x.dtype == FLOAT32 and precision == BFLOAT16 and as_array(weights) is not None:
        found = micro.cheapest(target, lambda each: each.right == BFLOAT16 and fits_depth(each))
    elif x.dtype == FLOAT32 and is_bfloat16(x) and is_bfloat16(weights):
        found = micro.cheapest(target, lambda each: each.left == each.right == BFLOAT16 and fits_depth(each))
    return found or micro.plain(target, x.dtype)


def is_bfloat16(value: Value) -> bool:
    """Whether float32 numbers are known to lose nothing as bfloat16, as are those that autocast has rounded."""
    while value.op in (RESHAPE, TRANSPOSE, BROADCAST, SLICE, CLAMPED_SLICE):
        value = value.node.inputs[0]
    if (array := as_array(value)) is not None:
        return not (array.view(np.uint32) & 0xFFFF).any()
    return value.op is CAST and value.node.inputs[0].dtype == BFLOAT16


def multiply_with(microkernel: Microkernel, node: Node, rewriter: Rewriter, gemm: Callable[[Operands], Value]) -> Value:
    """The result of `node`, from a `gemm` of its converted operands."""
    x, weights = node.inputs
    spare = -weights.shape[-2] % microkernel.step_depth

    def multiply(left: Value, zero: Value) -> Value:
        right = pad_axis(cast(weights, microkernel.right), -2, 0, spare)
        return gemm(Operands(pad_axis(left, -1, 0, spare), right, cast(zero, microkernel.left)))

    quantized = _stored_bytes(node)
    if quantized is None or microkernel.step_depth == 1:
        if microkernel.left == BFLOAT16 and node.op is CONV:
            rewriter.seen[BFLOAT16, x] = node
        return multiply(cast(x, microkernel.left), as_value(0, x.dtype))

    # The stored bytes themselves are multiplied, and what their zero point added is taken away afterwards.
    stored, zero_point = quantized
    if microkernel.left in (INT16, stored.dtype):
        left = cast(stored, microkernel.left)
    else:  # flipping the top bit turns int8 into uint8, or back, and moves the zero point by 128
        left = bitcast(bitcast(stored, UINT8) ^ 128, microkernel.left)
        zero_point = zero_point + (128 if microkernel.left == UINT8 else -128)
    sums = multiply(left, zero_point)
    if (known := as_array(zero_point)) is not None and not known.any():
        return sums
    return sums - zero_point * reduce_sum(weights, range(weights.rank - 1) if node.op is CONV else -2)


def round_residual(node: Node, rewriter: Rewriter) -> Replacement:
    """A residual reads a picture in bfloat16 if a convolution does, so that it is stored once, in half the bytes."""
    if node.op is not add or not any((BFLOAT16, x) in rewriter.seen for x in node.inputs):
        return None
    return add(*(cast(cast(x, BFLOAT16), x.dtype) if (BFLOAT16, x) in rewriter.seen else x for x in node.inputs))


def _stored_bytes(node: Node) -> tuple[Value, Value] | None:
    """The 8-bit tensor that the left operand widens, and its zero point, if that is the same along the depth."""
    x = as_quantized(node.inputs[0]) if node.output.dtype == INT32 else None
    if x is None or x.scale is not None:
        return None
    zero_point = as_value(0, INT32) if x.zero_point is None else x.zero_point
    if zero_point.size == 1:
        zero_point = reshape(zero_point, ())
    elif node.op is CONV or zero_point.shape[-1] != 1:
        return None
    if node.op is CONV and not _fits(zero_point, x.stored.dtype):  # it must fill the padding
        return None
    return x.stored, zero_point


def _fits(value: Value, dtype: DType) -> bool:
    """Whether the elements of an int32 value are sure to be within the range of `dtype`."""
    if (array := as_array(value)) is not None:
        return bool(np.array_equal(array, array.astype(dtype)))
    source = as_quantized(value)
    if source is None or source.scale is not None:
        return False
    if source.zero_point is None:
        return dtype in (source.stored.dtype, INT16)
    return dtype == INT16 and (_fits(source.zero_point, INT8) or _fits(source.zero_point, UINT8))
