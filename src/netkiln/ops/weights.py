"""Weights that are stored narrower than they are computed: 16-bit floats, and integers in blocks with a scale each.

These composites never fold. A product or a table takes their inputs as they are, and any other reader decomposes them.
"""

from netkiln.base.dtypes import FLOAT32, UINT8
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import composite, constant, make_node
from netkiln.ops.elementwise import absolute, cast, rint, where
from netkiln.ops.movement import expand_dims, move_axis, narrow, pad_axis, reshape, transpose
from netkiln.ops.reduction import reduce_max

BLOCK = 32  # activations that share a scale, and the weights that do where netkiln chooses
LARGEST_LEVEL = 127.0  # of an activation
LEAST_RANGE = 1e-30  # a block of smaller activations counts as zeros, as its inverse could overflow


@composite
def widen_weights(weights: Value) -> Value:
    return cast(weights, FLOAT32)


@composite
def dequantize_blocks(
    levels: Value, scales: Value, zero_points: Value | None = None, *, bits: int, depth: Size
) -> Value:
    """Rows of `depth` float32 from `levels`, which is (..., blocks, bytes) as in ONNX Runtime's MatMulNBits.

    The others are (..., blocks). A weight is `(level - zero_point) * scale`, and the default zero point is the middle.
    """
    numbers = cast(unpack_bits(levels, bits), FLOAT32)
    zero = 2.0 ** (bits - 1) if zero_points is None else expand_dims(cast(zero_points, FLOAT32), -1)
    return _joined((numbers - zero) * expand_dims(cast(scales, FLOAT32), -1), depth)


@composite
def round_blocks(x: Value, *, block: int) -> Value:
    """Each `block` of a row rounded to int8 with its own scale, as ggml's Q8_0. A product can then use integers."""
    *rows, depth = x.shape
    blocks = dim.ceil_div(depth, block)
    split = reshape(pad_axis(x, -1, 0, blocks * block - depth), [*rows, blocks, block])
    largest = reduce_max(absolute(split), -1)
    levels = rint(split * where(largest > LEAST_RANGE, LARGEST_LEVEL / largest, 0))
    return _joined(levels * (largest / LARGEST_LEVEL), depth)


def pack_panels(matrices: Value, width: int, step_depth: int) -> Value:
    """(..., depth, columns) as a GEMM reads them: (..., panels, steps, `width` columns, `step_depth` of each)."""
    *batch, depth, columns = matrices.shape
    panels, steps = dim.ceil_div(columns, width), depth // step_depth
    padded = pad_axis(matrices, -1, 0, panels * width - columns)
    split = move_axis(reshape(padded, [*batch, steps, step_depth, panels, width]), -2, -4)
    return move_axis(split, -2, -1)


@composite
def unpack_panels(panels: Value, *, depth: int, columns: int) -> Value:
    """The matrix that a caller has packed. A product reads the panels as they are."""
    count, steps, width, step_depth = panels.shape
    padded = reshape(transpose(panels, [1, 3, 0, 2]), [steps * step_depth, count * width])
    return narrow(narrow(padded, 0, 0, depth), 1, 0, columns)


STORED_WEIGHTS = (widen_weights, dequantize_blocks)


def widened_weights(weights: Value) -> Value:
    return make_node(widen_weights, [weights], {}).output


def block_weights(levels: Value, scales: Value, zero_points: Value | None, *, bits: int, depth: Size) -> Value:
    """`dequantize_blocks`, even of constants."""
    inputs = [levels, scales] if zero_points is None else [levels, scales, zero_points]
    return make_node(dequantize_blocks, inputs, {"bits": bits, "depth": depth}).output


def unpack_bits(packed: Value, bits: int) -> Value:
    """The numbers in the bytes of the last axis, lowest bits first."""
    numbers = (expand_dims(packed, -1) >> constant(range(0, 8, bits), UINT8)) & (2**bits - 1)
    return reshape(numbers, [*packed.shape[:-1], packed.shape[-1] * (8 // bits)])


def _joined(blocks: Value, depth: Size) -> Value:
    *rows, count, size = blocks.shape
    return narrow(reshape(blocks, [*rows, count * size]), -1, 0, depth)
