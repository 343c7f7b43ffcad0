"""Puts products and convolutions on the matrix-multiply core, with their right operands packed for its tiles."""

import numpy as np

from netkiln.base.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from netkiln.compiler.lower.operators import PACKED_CONV, PACKED_MATMUL
from netkiln.ir import Node, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.kernels.gemm.tile import Factors, Tile
from netkiln.lang import Target, dot
from netkiln.lang.casts import BFLOAT16
from netkiln.ops.core import as_array, as_value, constant
from netkiln.ops.elementwise import add, bitcast, cast
from netkiln.ops.linear import CONV, MATMUL
from netkiln.ops.movement import broadcast_to, move_axis, pad, pad_axis, reshape
from netkiln.ops.quantization import largest_short_sums
from netkiln.ops.reduction import reduce_sum
from netkiln.passes.quantized import Quantized, as_quantized
from netkiln.passes.simplify import FEW_CHANNELS


def pack(target: Target, precision: DType, node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is add and any((BFLOAT16, x) in rewriter.seen for x in node.inputs):
        # A residual reads the picture as its convolution does, so that it is stored once, in half the bytes.
        return add(*(cast(cast(x, BFLOAT16), x.dtype) if (BFLOAT16, x) in rewriter.seen else x for x in node.inputs))
    if node.op not in (MATMUL, CONV):
        return None
    (x, weights), groups = node.inputs, node.attrs.get("groups", 1)
    if groups > 1 and weights.shape[-2] == 1:
        return None  # depthwise, which is a reduction
    small = as_quantized(x) if x.dtype == INT32 else None
    result = None if small is None else _pack_integers(target, node, small)
    if result is not None:
        return result
    if precision == BFLOAT16 and x.dtype == FLOAT32 and as_array(weights) is not None:
        return _pack_bfloat16(target, node, rewriter)
    return _pack(target, node, x, weights, Factors(x.dtype, x.dtype), as_value(0, x.dtype))


def _pack_bfloat16(target: Target, node: Node, rewriter: Rewriter) -> Value:
    """Without an instruction for it only the weights are rounded, which halves the time of reading them."""
    x, weights = node.inputs[0], cast(node.inputs[1], BFLOAT16)
    spare = -weights.shape[-2] % 2
    if not dot.has_bfloat16_dot(target) or (spare != 0 and node.attrs.get("groups", 1) > 1):
        return _pack(target, node, x, weights, Factors(FLOAT32, BFLOAT16), as_value(0, FLOAT32))
    if node.op is CONV:
        rewriter.seen[BFLOAT16, x] = node
    left, right = pad_axis(cast(x, BFLOAT16), -1, 0, spare), pad_axis(weights, -2, 0, spare)
    return _pack(target, node, left, right, Factors(BFLOAT16, BFLOAT16, 2), as_value(0, BFLOAT16))


def _pack_integers(target: Target, node: Node, x: Quantized) -> Value | None:
    """Multiplies the stored bytes themselves, then takes away what their zero point added."""
    weights, is_conv = node.inputs[1], node.op is CONV
    zero_point = as_value(0, INT32) if x.zero_point is None else x.zero_point
    if zero_point.size == 1:
        zero_point = reshape(zero_point, ())
    elif is_conv or zero_point.shape[-1] != 1:
        return None
    factors = _integer_factors(target, weights)
    if factors is None or x.scale is not None or (is_conv and not _fits(zero_point, x.stored.dtype)):
        return None
    spare = -weights.shape[-2] % factors.group
    if spare != 0 and node.attrs.get("groups", 1) > 1:
        return None

    if factors.left == INT16 or factors.left == x.stored.dtype:
        left = cast(x.stored, factors.left)
    else:
        left = bitcast(bitcast(x.stored, UINT8) ^ 128, factors.left)
        zero_point = zero_point + (128 if factors.left == UINT8 else -128)
    right = cast(pad_axis(weights, -2, 0, spare), factors.right)
    sums = _pack(target, node, pad_axis(left, -1, 0, spare), right, factors, cast(zero_point, factors.left))
    if (known := as_array(zero_point)) is not None and not known.any():
        return sums
    return sums - zero_point * reduce_sum(weights, range(weights.rank - 1) if is_conv else -2)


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


def _integer_factors(target: Target, weights: Value) -> Factors | None:
    """The quickest way to exact sums."""
    if not _fits(weights, INT8):
        return Factors(INT16, INT16, 2) if _fits(weights, INT16) else None
    if dot.has_signed_dot(target):
        return Factors(INT8, INT8, 4)
    if dot.has_vnni(target):
        return Factors(UINT8, INT8, 4)
    if dot.has_saturating_pairs(target) and (known := as_array(weights)) is not None:
        for merged in (2, 1) if known.shape[-2] % 8 == 0 else (1,):
            if largest_short_sums(known, merged).max(initial=0) <= 128:
                return Factors(UINT8, INT8, 4, merged)
    return Factors(INT16, INT8, 2)


def _pack(target: Target, node: Node, x: Value, weights: Value, factors: Factors, fill: Value) -> Value:
    result = node.output.type
    if node.op is MATMUL:
        if dim.product(weights.shape[:-2]) == 1:
            weights = reshape(weights, weights.shape[-2:])
        rows = dim.product(x.shape[:-1]) if weights.rank == 2 else x.shape[-2]
        tile = Tile.choose(target, factors, rows, *weights.shape[-2:])
        return PACKED_MATMUL(x, _panels(weights, tile), type=result, tile=tile)
    window, groups, channels = node.attrs["window"], node.attrs["groups"], x.shape[-1]
    padding, none = list[Value](), ((0, 0),) * len(window.pads)
    if not isinstance(channels, int) or channels < FEW_CHANNELS:
        # With the padding in memory, a whole row of the window is one run.
        x, window = pad(x, [(0, 0), *window.pads, (0, 0)], fill), window._replace(pads=none)
    elif window.pads != none:
        length, known = channels * dim.product(window.kernel[1:]), as_array(fill)
        padding = [broadcast_to(fill, [length]) if known is None else constant(np.full(length, known))]
    depth, columns = dim.product(weights.shape[:-1]), weights.shape[-1] // groups
    tile = Tile.choose(target, factors, dim.product(result.shape[:-1]), depth, columns)
    matrices = move_axis(reshape(weights, [depth, groups, columns]), 1, 0)
    return PACKED_CONV(x, _panels(matrices, tile), *padding, type=result, tile=tile, window=window)


def _panels(matrices: Value, tile: Tile) -> Value:
    """Ordinary nodes, so that packing folds for constant weights and fuses into the producer of any others."""
    *batch, depth, columns = matrices.shape
    count, group = dim.ceil_div(columns, tile.columns), tile.factors.group
    padded = pad_axis(matrices, -1, 0, count * tile.columns - columns)
    if group == 1:
        return move_axis(reshape(padded, [*batch, depth, count, tile.columns]), -2, -3)
    split = move_axis(reshape(padded, [*batch, depth // group, group, count, tile.columns]), -2, -4)
    return reshape(move_axis(split, -2, -1), [*batch, count, depth // group, tile.columns * group])
