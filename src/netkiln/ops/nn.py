"""The layers of neural networks, as decompositions. Each computes narrow floats in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.ir import Value
from netkiln.ops.core import Axes, composite, normalize_axes
from netkiln.ops.elementwise import LIBM, cast, equal, erf, exp, maximum, rsqrt, sqrt, tanh, where
from netkiln.ops.movement import reshape
from netkiln.ops.reduction import AxesLike, mean, reduce_max, reduce_sum


def widening(function: Callable[..., Value]) -> Callable[..., Value]:
    """Makes `function` compute in its arithmetic type, and round once, to the type of its first argument."""

    @functools.wraps(function)
    def widened(x: Value, *arguments: Any, **keywords: Any) -> Value:
        wide = [cast(a, dtypes.arithmetic_dtype(a.dtype)) if isinstance(a, Value) else a for a in (x, *arguments)]
        return cast(function(*wide, **keywords), x.dtype)

    return widened


def wide_floats(x: Value) -> Value:
    """`x` in its arithmetic type, provided that it is floats."""
    if not dtypes.is_float(x.dtype):
        raise ModelError(f"expected a floating point tensor, but got {x.dtype}")
    return cast(x, dtypes.arithmetic_dtype(x.dtype))


def relu(x: Value) -> Value:
    return maximum(x, 0)


@widening
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@composite
@widening
def gelu(x: Value) -> Value:
    half = x * 0.5
    return half * erf(x * math.sqrt(0.5)) + half


@composite
@widening
def gelu_tanh(x: Value) -> Value:
    half, scale = x * 0.5, math.sqrt(2 / math.pi)
    return half * tanh(x * (x * x * (0.044715 * scale) + scale)) + half


@composite
def softmax_over(x: Value, *, axes: Axes) -> Value:
    weights = exp(x - reduce_max(x, axes))
    return weights / reduce_sum(weights, axes)


@widening
def softmax(x: Value, axes: AxesLike = -1) -> Value:
    return softmax_over(x, axes=normalize_axes(axes, x.rank))


@composite
def log_softmax_over(x: Value, *, axes: Axes) -> Value:
    shifted = x - reduce_max(x, axes)
    # The sum is 1 and a rest, which decides the likeliest class's result and may be too small to add to 1.
    is_largest = equal(shifted, 0)
    ties = reduce_sum(cast(is_largest, x.dtype), axes) - 1
    return shifted - LIBM["log1p"](reduce_sum(where(is_largest, 0, exp(shifted)), axes) + ties)


@widening
def log_softmax(x: Value, axes: AxesLike = -1) -> Value:
    return log_softmax_over(x, axes=normalize_axes(axes, x.rank))


@composite
def standardize(x: Value, *, axes: Axes, epsilon: float) -> Value:
    """Layer, instance and group normalization, before their scale and bias."""
    centred = x - mean(x, axes)
    centred = centred - mean(centred, axes)  # what rounding the first mean left, which a large mean makes matter
    return centred * rsqrt(mean(centred * centred, axes) + epsilon)


@composite
def rms_normalize(x: Value, *, axes: Axes, epsilon: float) -> Value:
    return x * rsqrt(mean(x * x, axes) + epsilon)


@composite
def standardize_and_measure(x: Value, *, axes: Axes, epsilon: float) -> tuple[Value, Value, Value]:
    """Also gives the mean and the inverse deviation, which a backward pass wants."""
    average = mean(x, axes)
    centred = x - average
    return standardize(x, axes=axes, epsilon=epsilon), average, rsqrt(mean(centred * centred, axes) + epsilon)


@composite
def rms_normalize_and_measure(x: Value, *, axes: Axes, epsilon: float) -> tuple[Value, Value]:
    inverse = rsqrt(mean(x * x, axes) + epsilon)
    return x * inverse, inverse


# These have kernels that take a row at a time.
ROW_COMPOSITES = (softmax_over, log_softmax_over, standardize, rms_normalize)
MEASURING_COMPOSITES = (standardize_and_measure, rms_normalize_and_measure)


@widening
def layer_norm(x: Value, scale: Value, bias: Value | None, *, axes: AxesLike = -1, epsilon: float = 1e-5) -> Value:
    scaled = standardize(x, axes=normalize_axes(axes, x.rank), epsilon=epsilon) * scale
    return scaled if bias is None else scaled + bias


def per_channel(values: Value, x: Value) -> Value:
    """One value for each channel, shaped to broadcast against `x` (batch, channels, *spatial)."""
    return reshape(values, [-1, *[1] * (x.rank - 2)])


@widening
def batch_norm(x: Value, scale: Value, bias: Value, average: Value, variance: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias, average, variance = (per_channel(cast(each, x.dtype), x) for each in (scale, bias, average, variance))
    return (x - average) * (scale / sqrt(variance + epsilon)) + bias
