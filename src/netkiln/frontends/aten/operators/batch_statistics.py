"""The parts of synchronised batch norm, between which processes exchange their statistics."""

from netkiln import ops
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import computing
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.dynamic import with_shape
from netkiln.ops.nn import per_channel
from netkiln.ops.normalization import moments

Maybe = Value | None


def _other_axes(x: Value) -> tuple[int, ...]:
    require(x.rank >= 2, f"Expected an input of at least 2 dimensions, but got {x.type}")
    return 0, *range(2, x.rank)


def _channels(x: Value, parameter: Maybe, role: str, default: float = 1) -> Value:
    """In the arithmetic type of `x`, and ready to broadcast against it."""
    dtype = computing(x, x.dtype).dtype
    if parameter is None:
        return ops.constant(default, dtype)
    return per_channel(ops.cast(with_shape(parameter, x.shape[1:2], role), dtype), x)


@aten_op("batch_norm_stats")
def statistics(x: Value, epsilon: float) -> list[Value]:
    average, variance = moments(x, _other_axes(x))
    return [ops.reshape(each, x.shape[1:2]) for each in (average, ops.rsqrt(variance + epsilon))]


@aten_op("batch_norm_elemt")
def normalize(x: Value, weight: Maybe, bias: Maybe, average: Value, inverse: Value, epsilon: float) -> Value:
    centred = computing(x, x.dtype) - _channels(x, average, "mean")
    scale = _channels(x, inverse, "invstd") * _channels(x, weight, "weight")
    return ops.cast(centred * scale + _channels(x, bias, "bias", 0), x.dtype)


@aten_op("batch_norm_backward_reduce")
def gradient_sums(
    gradient: Value, x: Value, average: Value, inverse: Value, weight: Maybe, of_x: bool, of_weight: bool, of_bias: bool
) -> list[Maybe]:
    """The sums of the gradient, and of its product with the centred input. Then the parameters' gradients."""
    wide, axes = computing(with_shape(gradient, x.shape, "the gradient"), x.dtype), _other_axes(x)
    total = ops.reduce_sum(wide, axes)
    product = ops.reduce_sum(wide * (computing(x, x.dtype) - _channels(x, average, "mean")), axes)
    dtype = wide.dtype if weight is None else weight.dtype
    results = total, product, ops.cast(product * _channels(x, inverse, "invstd"), dtype), ops.cast(total, dtype)
    wanted = of_x, of_x, of_weight, of_bias
    return [ops.reshape(each, x.shape[1:2]) if asked else None for each, asked in zip(results, wanted, strict=True)]


@aten_op("batch_norm_backward_elemt")
def input_gradient(
    gradient: Value,
    x: Value,
    average: Value,
    inverse: Value,
    weight: Maybe,
    total: Value,
    product: Value,
    counts: Value,
) -> Value:
    wide, inverse = computing(with_shape(gradient, x.shape, "the gradient"), x.dtype), _channels(x, inverse, "invstd")
    count = ops.reduce_sum(ops.cast(counts, wide.dtype), keepdims=False)
    slope = inverse * inverse * _channels(x, product, "sum_dy_xmu") / count
    centred = computing(x, x.dtype) - _channels(x, average, "mean")
    rest = wide - _channels(x, total, "sum_dy") / count - centred * slope
    return ops.cast(rest * inverse * _channels(x, weight, "weight"), x.dtype)
