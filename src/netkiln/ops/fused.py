"""The fused layers of transformers, and their gradients. Narrow floats compute in float32, and round once.

A normalization runs over as many last axes as its scale has. Its statistics keep those axes, with the size 1.
"""

import operator
from collections.abc import Sequence

from netkiln.base.dtypes import INT64
from netkiln.base.errors import ModelError
from netkiln.ir import Value
from netkiln.ir.types import format_shape
from netkiln.ops.activations import activation_named, silu
from netkiln.ops.core import Axes, constant, normalize_axis
from netkiln.ops.dynamic import checked, with_shape
from netkiln.ops.elementwise import cast, clip, minimum, remainder
from netkiln.ops.gradients import standardize_gradient, sum_to
from netkiln.ops.indexing import gather, iota, take
from netkiln.ops.movement import concat, move_axis, narrow, reshape, squeeze
from netkiln.ops.nn import per_channel, rms_normalize_and_measure, sigmoid, standardize_and_measure, wide_floats
from netkiln.ops.normalization import split_groups
from netkiln.ops.quantizers import dynamic_quantize as dynamic_quantize
from netkiln.ops.quantizers import quantized_matmul as quantized_matmul
from netkiln.ops.reduction import mean
from netkiln.ops.rotary import rotate, rotate_half


def _like(x: Value, other: Value, role: str) -> Value:
    return cast(wide_floats(with_shape(x, other.shape, role)), other.dtype)


class _Rows:
    """The rows of `x` that `gamma` scales."""

    def __init__(self, x: Value, gamma: Value) -> None:
        if not 0 < gamma.rank <= x.rank:
            raise ModelError(f"gamma must have the shape of the last axes of {x.type}, but is {gamma.type}")
        first = x.rank - gamma.rank
        self.x, self.axes = wide_floats(x), Axes(range(first, x.rank))
        self.gamma = cast(wide_floats(with_shape(gamma, x.shape[first:], "gamma")), self.x.dtype)
        self._kept = (*x.shape[:first], *[1] * gamma.rank)

    def statistic(self, value: Value, role: str) -> Value:
        return cast(wide_floats(with_shape(value, self._kept, role)), self.x.dtype)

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
    total = cast(wide_floats(x1) + _like(x2, wide_floats(x1), "x2"), x1.dtype)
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
        cast(wide_floats(with_shape(each, shape[::-1], role)), x.dtype)
        for each, shape, role in zip(tables, shapes, ("cos", "sin"), strict=True)
    ]


def rotary_embedding(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    wide = wide_floats(_even(x, -1))
    return cast(rotate(wide, *_angles(wide, cos, sin), interleaved=interleaved), x.dtype)


def rotary_embedding_gradient(
    gradient: Value, x: Value, cos: Value, sin: Value, interleaved: bool = False
) -> tuple[Value, Value, Value]:
    wide = wide_floats(_even(x, -1))
    gradient = _like(gradient, wide, "the gradient")
    wide_cos, wide_sin = _angles(wide, cos, sin)
    of_x = gradient * wide_cos - rotate_half(gradient * wide_sin, interleaved=interleaved)
    of_cos = sum_to(gradient * wide, wide_cos.shape)
    of_sin = sum_to(gradient * rotate_half(wide, interleaved=interleaved), wide_sin.shape)
    return cast(of_x, x.dtype), cast(of_cos, cos.dtype), cast(of_sin, sin.dtype)


def _halves(x: Value, axis: int) -> tuple[Value, Value]:
    x = _even(x, axis)
    half = x.shape[axis] // 2
    return wide_floats(narrow(x, axis, 0, half)), wide_floats(narrow(x, axis, half, half))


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


def gated(x: Value, activation: str, axis: int = -1, gate_first: bool = True) -> Value:
    """The activation of one half of `axis`, times the other half."""
    gate, value = _halves(x, normalize_axis(axis, x.rank))[:: 1 if gate_first else -1]
    return cast(activation_named(activation)(gate) * value, x.dtype)


def clipped_swiglu(x: Value, axis: int, alpha: float, limit: float, shift: float, interleaved: bool) -> Value:
    """gpt-oss's. The gate is at most `limit`, and the value is within it and then has `shift` added."""
    axis = normalize_axis(axis, x.rank)
    gate, value = _halves(x, axis)
    if interleaved:
        gate, value = (wide_floats(narrow(_even(x, axis), axis, start, gate.shape[axis], 2)) for start in (0, 1))
    gate = minimum(gate, limit)
    return cast(gate * sigmoid(gate * alpha) * (clip(value, -limit, limit) + shift), x.dtype)


def group_norm_swish(
    x: Value, groups: int, weight: Value | None, bias: Value | None, epsilon: float, beta: float
) -> tuple[Value, Value, Value]:
    """`y * sigmoid(beta * y)` of the group norm `y`. Then each group's mean and inverse deviation."""
    standard, *statistics = standardize_and_measure(split_groups(wide_floats(x), groups), axes=(2,), epsilon=epsilon)
    y = reshape(standard, x.shape)
    for parameter, role, combine in ((weight, "weight", operator.mul), (bias, "bias", operator.add)):
        if parameter is not None:
            y = combine(y, per_channel(cast(with_shape(parameter, x.shape[1:2], role), y.dtype), y))
    y = cast(cast(y, x.dtype), y.dtype)  # as the two layers would round it
    average, inverse = (squeeze(each, 2) for each in statistics)
    return cast(y * sigmoid(y * beta), x.dtype), average, inverse


def rotary_from_table(
    x: Value, positions: Value, table: Value, interleaved: bool, sources: Sequence[int] | None
) -> Value:
    """`x` is (tokens, heads, size). A row of `table` has a position's cosines and then its sines.

    As many elements turn as the row has. With `sources`, `positions` has several rows, as in Qwen2-VL, and each
    angle takes the row that its source names.
    """
    if (x.rank, table.rank) != (3, 2):
        raise ModelError(f"x must be (tokens, heads, size) and table a matrix, not {x.type} and {table.type}")
    width, half = _even(table, 1).shape[1], table.shape[1] // 2
    angle = iota(width) / 2 if interleaved else remainder(iota(width), half)
    if sources:
        rows = take(with_shape(constant(sources, INT64), [half], "sources"), angle, 0)
        places = move_axis(gather(with_shape(positions, [positions.shape[0], x.shape[0]], "positions"), [rows]), 0, 1)
    else:
        places = with_shape(positions, x.shape[:1], "positions")[:, None]
    cos, sin = (gather(table, [places, angle + start])[:, None] for start in (0, half))
    turned = rotary_embedding(narrow(x, 2, 0, width), cos, sin, interleaved)
    return turned if width == x.shape[2] else concat([turned, narrow(x, 2, width, x.shape[2] - width)], 2)
