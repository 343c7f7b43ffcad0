"""The fused layers of transformers, and their gradients. Narrow floats compute in float32, and round once.

A normalization runs over as many last axes as its scale has. Its statistics keep those axes, with the size 1.
"""

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT8, INT32, INT64, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Value, dim
from netkiln.ir.types import format_shape
from netkiln.ops.activations import silu
from netkiln.ops.core import Axes, normalize_axis, with_size
from netkiln.ops.dynamic import checked, with_shape
from netkiln.ops.elementwise import absolute, cast, equal, minimum, where
from netkiln.ops.gradients import standardize_gradient, sum_to
from netkiln.ops.indexing import iota, take
from netkiln.ops.movement import concat, expand_dims, narrow, reshape, squeeze
from netkiln.ops.nn import rms_normalize_and_measure, sigmoid, standardize_and_measure
from netkiln.ops.quantization import store
from netkiln.ops.reduction import mean, reduce_max, reduce_sum
from netkiln.ops.rotary import rotate, rotate_half


def _wide(x: Value) -> Value:
    if not dtypes.is_float(x.dtype):
        raise ModelError(f"expected a floating point tensor, but got {x.dtype}")
    return cast(x, dtypes.arithmetic_dtype(x.dtype))


def _like(x: Value, other: Value, role: str) -> Value:
    return cast(_wide(with_shape(x, other.shape, role)), other.dtype)


class _Rows:
    """The rows of `x` that `gamma` scales."""

    def __init__(self, x: Value, gamma: Value) -> None:
        if not 0 < gamma.rank <= x.rank:
            raise ModelError(f"gamma must have the shape of the last axes of {x.type}, but is {gamma.type}")
        first = x.rank - gamma.rank
        self.x, self.axes = _wide(x), Axes(range(first, x.rank))
        self.gamma = cast(_wide(with_shape(gamma, x.shape[first:], "gamma")), self.x.dtype)
        self._kept = (*x.shape[:first], *[1] * gamma.rank)

    def statistic(self, value: Value, role: str) -> Value:
        return cast(_wide(with_shape(value, self._kept, role)), self.x.dtype)

    def residual(self, gx: Value, alpha: Value | float) -> Value:
        return self.x * alpha + _like(gx, self.x, "gx")


def deep_norm(
    x: Value, gx: Value, beta: Value, gamma: Value, alpha: Value | float, epsilon: float
) -> tuple[Value, Value, Value]:
    """The layer norm of `alpha * x + gx`, then its mean and its inverse deviation."""
    rows = _Rows(x, gamma)
    standard, average, inverse = standardize_and_measure(rows.residual(gx, alpha), axes=rows.axes, epsilon=epsilon)
    return cast(standard * rows.gamma + _like(beta, rows.gamma, "beta"), x.dtype), average, inverse


def deep_norm_gradient(
    gradient: Value, x: Value, gx: Value, gamma: Value, average: Value, inverse: Value, alpha: Value | float
) -> tuple[Value, Value, Value, Value]:
    """Of `x`, `gx`, `beta` and `gamma`. The last two stay wide."""
    rows = _Rows(x, gamma)
    gradient, inverse = _like(gradient, rows.x, "the gradient"), rows.statistic(inverse, "rstd")
    standard = (rows.residual(gx, alpha) - rows.statistic(average, "mean")) * inverse
    of_sum = standardize_gradient(gradient * rows.gamma, standard, inverse, rows.axes)
    of_beta, of_gamma = (sum_to(each, rows.gamma.shape) for each in (gradient, gradient * standard))
    return cast(of_sum * alpha, x.dtype), cast(of_sum, x.dtype), of_beta, of_gamma


def rms_norm(x: Value, gamma: Value, epsilon: float = 1e-6) -> tuple[Value, Value]:
    """The result, and the inverse of the root mean square."""
    rows = _Rows(x, gamma)
    normalized, inverse = rms_normalize_and_measure(rows.x, axes=rows.axes, epsilon=epsilon)
    return cast(normalized * rows.gamma, x.dtype), inverse


def add_rms_norm(x1: Value, x2: Value, gamma: Value, epsilon: float) -> tuple[Value, Value, Value]:
    """`rms_norm` of the sum, and then the sum."""
    total = cast(_wide(x1) + _like(x2, _wide(x1), "x2"), x1.dtype)
    return *rms_norm(total, gamma, epsilon), total


def rms_norm_gradient(gradient: Value, x: Value, gamma: Value, inverse: Value) -> tuple[Value, Value]:
    """Of `x`, and of `gamma`, which stays wide."""
    rows = _Rows(x, gamma)
    gradient, inverse = _like(gradient, rows.x, "the gradient"), rows.statistic(inverse, "rstd")
    normalized, scaled = rows.x * inverse, gradient * rows.gamma
    of_x = (scaled - normalized * mean(scaled * normalized, rows.axes)) * inverse
    return cast(of_x, x.dtype), sum_to(gradient * normalized, rows.gamma.shape)


def _even(x: Value, axis: int) -> Value:
    size = x.shape[normalize_axis(axis, x.rank)]
    message = f"axis {axis} of {format_shape(x.shape)} must have an even size"
    return checked(x, lambda needs: needs.equal(size % 2, 0, message))


def _angles(x: Value, *tables: Value) -> list[Value]:
    """They broadcast to `x`, and may not enlarge it."""
    if not x.rank or any(each.rank > x.rank for each in tables):
        raise ModelError(f"cos and sin must broadcast to x, which is {x.type}")
    shapes = [[1 if a == 1 else b for a, b in zip(each.shape[::-1], x.shape[::-1], strict=False)] for each in tables]
    return [
        cast(_wide(with_shape(each, shape[::-1], role)), x.dtype)
        for each, shape, role in zip(tables, shapes, ("cos", "sin"), strict=True)
    ]


def rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    wide = _wide(_even(x, -1))
    return cast(rotate(wide, *_angles(wide, cos, sin), interleaved=interleaved), x.dtype)


def rotary_embedding_gradient(
    gradient: Value, x: Value, cos: Value, sin: Value, interleaved: bool = False
) -> tuple[Value, Value, Value]:
    wide = _wide(_even(x, -1))
    gradient = _like(gradient, wide, "the gradient")
    wide_cos, wide_sin = _angles(wide, cos, sin)
    of_x = gradient * wide_cos - rotate_half(gradient * wide_sin, interleaved=interleaved)
    of_cos = sum_to(gradient * wide, wide_cos.shape)
    of_sin = sum_to(gradient * rotate_half(wide, interleaved=interleaved), wide_sin.shape)
    return cast(of_x, x.dtype), cast(of_cos, cos.dtype), cast(of_sin, sin.dtype)


def _halves(x: Value, axis: int) -> tuple[Value, Value]:
    x = _even(x, axis)
    half = x.shape[axis] // 2
    return _wide(narrow(x, axis, 0, half)), _wide(narrow(x, axis, half, half))


def swiglu(x: Value, axis: int) -> Value:
    """The SiLU of the first half of `axis`, times the second half."""
    gate, value = _halves(x, axis)
    return cast(silu(gate) * value, x.dtype)


def swiglu_gradient(gradient: Value, x: Value, axis: int) -> Value:
    gate, value = _halves(x, axis)
    gradient, logistic = _like(gradient, gate, "the gradient"), sigmoid(gate)
    of_gate = gradient * value * logistic * (1 + gate * (1 - logistic))
    of_value = gradient * gate * logistic
    return concat([cast(of_gate, x.dtype), cast(of_value, x.dtype)], axis)


def dynamic_quantize(x: Value, smoothing: Value | None = None, group_ends: Value | None = None) -> tuple[Value, Value]:
    """Each row of `x * smoothing` as int8, and its float32 scale, which is 0 for a row of zeros.

    With `group_ends`, the counts of rows up to the end of each group, `smoothing` has a row for each group.
    """
    if not x.rank:
        raise ModelError("x must have at least one axis")
    wide = cast(_wide(x), FLOAT32)
    if smoothing is not None:
        wide = wide * cast(_wide(_smoothing_of_rows(x, smoothing, group_ends)), FLOAT32)
    elif group_ends is not None:
        raise ModelError("group_index needs smooth_scales")
    absolute_maximum = reduce_max(absolute(wide), -1)
    scale = where(absolute_maximum < 0, 0, absolute_maximum) / 127  # an empty row has none
    return store(wide / where(equal(scale, 0), 1, scale), None, INT8), squeeze(scale, -1)


def _smoothing_of_rows(x: Value, smoothing: Value, group_ends: Value | None) -> Value:
    if group_ends is None:
        return with_shape(smoothing, x.shape[-1:], "smooth_scales")
    if group_ends.rank != 1 or not dtypes.is_integer(group_ends.dtype):
        raise ModelError(f"group_index must be a vector of integers, not {group_ends.type}")
    table, rows = with_shape(smoothing, [group_ends.size, x.shape[-1]], "smooth_scales"), dim.product(x.shape[:-1])
    passed = reduce_sum(cast(expand_dims(iota(rows), 1) >= cast(group_ends, INT64), INT64), 1, keepdims=False)
    return take(table, reshape(minimum(passed, group_ends.size - 1), x.shape[:-1]), 0)


def quantized_matmul(
    a: Value, b: Value, scale: Value, offset: Value | None, row_scale: Value | None, bias: Value | None, dtype: DType
) -> Value:
    """`(a @ b + bias) * scale * row_scale + offset` for int8 matrices, whose product is exact.

    A float `bias` is added after scaling. An int8 result rounds and saturates, and an int32 one is not scaled.
    """
    if a.dtype != INT8 or b.dtype != INT8 or min(a.rank, b.rank) < 2:
        raise ModelError(f"the operands must be int8 matrices, not {a.type} and {b.type}")
    if dtype not in (INT8, INT32) and not dtypes.is_float(dtype):
        raise ModelError(f"the result may be int8, int32 or a float, not {dtype}")
    sums, shifts = cast(a, INT32) @ cast(b, INT32), [] if offset is None else [("offset", offset)]

    def per_column(value: Value, role: str) -> Value:
        leading = value.rank > 1 and role == "bias"  # one for each matrix of a batch
        shape = with_size(sums.shape, sums.rank - 2, 1)[-value.rank :] if leading else sums.shape[-1:]
        return reshape(value, ()) if value.size == 1 else with_shape(value, shape, role)

    if bias is not None and bias.dtype == INT32:
        sums = sums + per_column(bias, "bias")
    elif bias is not None:
        shifts.append(("bias", bias))
    result = cast(sums, FLOAT32) * cast(_wide(per_column(scale, "scale")), FLOAT32)
    if dtype == INT32:
        if shifts or row_scale is not None:
            raise ModelError("an int32 result takes no offset, pertoken_scale or float bias")
        return sums
    if row_scale is not None:
        rows = with_shape(row_scale, a.shape[-1 - max(row_scale.rank, 1) : -1], "pertoken_scale")
        result = result * expand_dims(cast(_wide(rows), FLOAT32), -1)
    for role, shift in shifts:
        result = result + cast(_wide(per_column(shift, role)), FLOAT32)
    return store(result, None, INT8) if dtype == INT8 else cast(result, dtype)
