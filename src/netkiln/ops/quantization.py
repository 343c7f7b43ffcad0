"""Linear quantization: a real number is `(stored - zero_point) * scale`. Scales and zero points broadcast."""

from functools import reduce

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT32, UINT8, Array, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Shape, Value, dim
from netkiln.ops.core import normalize_axis, with_size
from netkiln.ops.dynamic import checked
from netkiln.ops.elementwise import cast, clip, equal, maximum, minimum, rint, where
from netkiln.ops.movement import broadcast_to, expand_dims, narrow, reshape
from netkiln.ops.reduction import reduce_max, reduce_min


def broadcastable(parameter: Value, shape: Shape, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole tensor, each index of `axis` or each block, made to broadcast to `shape`."""
    if parameter.size == 1:
        return reshape(parameter, ())
    axis = normalize_axis(axis, len(shape))
    if block_size == 0 and parameter.rank == 1:
        return reshape(broadcast_to(parameter, [shape[axis]]), [shape[axis], *[1] * (len(shape) - 1 - axis)])
    if block_size < 1 or parameter.rank != len(shape):
        raise ModelError(f"a scale or zero point of {parameter.type} does not suit a block size of {block_size}")
    blocks = dim.ceil_div(shape[axis], block_size)
    message = "the scale or zero point has {0} blocks, but the tensor has {1}"
    single = expand_dims(
        checked(parameter, lambda needs: needs.equal(parameter.shape[axis], blocks, message)), axis + 1
    )
    length = dim.minimum(block_size, shape[axis]) if isinstance(shape[axis], int) else block_size
    repeated = broadcast_to(single, with_size(single.shape, axis + 1, length))
    merged = reshape(repeated, with_size(parameter.shape, axis, blocks * length))
    return broadcast_to(narrow(merged, axis, 0, shape[axis]), shape)


def store(scaled: Value, zero_point: Value | None, dtype: DType, *, saturate: bool = True) -> Value:
    """Quantizes numbers that are divided by their scale already. Integers round to even and always saturate."""
    scaled = cast(scaled, dtypes.arithmetic_dtype(scaled.dtype))
    if dtypes.is_integer(dtype):
        scaled, saturate = rint(scaled), True
    if zero_point is not None:
        shift = cast(zero_point, scaled.dtype)
        # Adding 0 would turn -0 into 0, which the narrow floats tell apart.
        scaled = scaled + shift if dtypes.is_integer(dtype) else where(equal(shift, 0), scaled, scaled + shift)
    return cast(clip(scaled, *dtypes.finite_range(dtype)) if saturate else scaled, dtype)


def quantize(x: Value, scale: Value, zero_point: Value | None, dtype: DType, *, saturate: bool = True) -> Value:
    """The division has the precision of `scale`."""
    return store(cast(x, scale.dtype) / scale, zero_point, dtype, saturate=saturate)


def dequantize(x: Value, scale: Value, zero_point: Value | None, dtype: DType = FLOAT32) -> Value:
    wide = dtypes.arithmetic_dtype(dtype)
    steps = cast(x, wide) if zero_point is None else cast(x, wide) - cast(zero_point, wide)
    return cast(steps * cast(scale, wide), dtype)


def centred(x: Value, zero_point: Value | None) -> Value:
    """The steps from the zero point as int32, in which sums of their products do not saturate."""
    if not dtypes.is_integer(x.dtype):
        raise ModelError(f"quantized operands must be integers, not {x.dtype}")
    return cast(x, INT32) if zero_point is None else broadcast_to(cast(x, INT32) - cast(zero_point, INT32), x.shape)


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """`x` as uint8 over its own range and 0, then the scale and the zero point."""
    low, high = minimum(reduce_min(x, keepdims=False), 0), maximum(reduce_max(x, keepdims=False), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero_point = store(-low / scale, None, UINT8)
    return quantize(x, scale, zero_point, UINT8), scale, zero_point


def largest_short_sums(weights: Array, steps: int) -> Array:
    """For each column, the most that weights of one sign add up to within one of x86's 16-bit sums of byte products.

    Such a sum takes two neighbours along the depth from each of `steps` runs of four. Up to 128, none can overflow.
    """
    *batch, depth, columns = weights.shape
    if spare := -depth % (4 * steps):
        weights = np.pad(weights, [*[(0, 0)] * len(batch), (0, spare), (0, 0)])
    runs = weights.reshape(weights.size // max(4 * steps * columns, 1), steps, 2, 2, columns)
    terms = [runs[:, step, :, neighbour] for step in range(steps) for neighbour in (0, 1)]
    net, gross = reduce(np.add, terms), reduce(np.add, map(np.abs, terms))
    return np.asarray((abs(net) + gross).max((0, 1), initial=0) / 2)
