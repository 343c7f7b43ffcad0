"""Normalizations. Narrow floats are computed in float32, whatever `stash_type` asks for."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op
from netkiln.frontends.onnx.tensors import dtype_of
from netkiln.ir import Value
from netkiln.ops import normalization
from netkiln.ops.core import axes_from, normalize_axes
from netkiln.ops.nn import widening
from netkiln.ops.pooling import absolute_power, root


def _stashed(x: Value, stash_type: int) -> Value:
    return ops.cast(x, dtypes.FLOAT64) if dtype_of(stash_type) == dtypes.FLOAT64 else x


@onnx_op()
def LayerNormalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: Sequence[bool],
) -> tuple[Value, ...]:
    """Standard from opset 17. ONNX Runtime's optimiser writes it into older files, perhaps with a Cast folded in."""
    axes, dtype = axes_from(axis, x.rank), scale.dtype
    wide = _stashed(ops.cast(x, dtypes.arithmetic_dtype(x.dtype)), stash_type)
    scale, bias = ops.cast(scale, wide.dtype), None if bias is None else ops.cast(bias, wide.dtype)
    y = ops.cast(ops.broadcast_to(ops.layer_norm(wide, scale, bias, axes=axes, epsilon=epsilon), x.shape), dtype)
    if len(outputs) < 2:
        return (y,)
    average, variance = normalization.moments(wide, axes)
    stash = dtype_of(stash_type)
    return y, ops.cast(average, stash), ops.cast(ops.rsqrt(variance + epsilon), stash)


@onnx_op(since=23)
def RMSNormalization(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    y = normalization.rms_norm(_stashed(x, stash_type), scale, axes=axes_from(axis, x.rank), epsilon=epsilon)
    return ops.cast(ops.broadcast_to(y, x.shape), scale.dtype)


@onnx_op()
@onnx_op(domain=MICROSOFT)
def SimplifiedLayerNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    """ONNX Runtime's forerunner of RMSNormalization, which it put in the standard domain."""
    wide = ops.cast(x, dtypes.arithmetic_dtype(x.dtype))
    inverse = ops.rsqrt(ops.mean(wide * wide, axes_from(axis, x.rank)) + epsilon)
    y = RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, ops.cast(inverse, dtype_of(stash_type))


@onnx_op(since=7)
def BatchNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    outputs: Sequence[bool],
) -> tuple[Value, ...]:
    shape = x.shape
    if x.rank == 1:
        x = ops.expand_dims(x, 1)
    elif not spatial:  # every element of a sample has statistics of its own
        x = ops.reshape(x, [*shape[:1], -1])
    x = normalization.with_channels_of(x, scale, bias, average, variance)
    if not (training_mode if opset >= 14 else any(outputs[1:])):
        return (ops.reshape(ops.batch_norm(x, scale, bias, average, variance, epsilon=epsilon), shape),)

    def moving_average(running: Value, current: Value) -> Value:
        kept = ops.cast(running, current.dtype) * momentum
        return ops.cast(kept + ops.reshape(current, running.shape) * (1 - momentum), running.dtype)

    current = normalization.moments(x, (0, *range(2, x.rank)))
    y = ops.reshape(ops.batch_norm(x, scale, bias, *current, epsilon=epsilon), shape)
    saved = [ops.cast(ops.reshape(each, average.shape), x.dtype) for each in current] if opset < 14 else []
    return y, moving_average(average, current[0]), moving_average(variance, current[1]), *saved


onnx_op(since=6, name="InstanceNormalization")(normalization.instance_norm)


@onnx_op(since=18)
def GroupNormalization_18(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """Here each group has one scale and one bias."""
    grouped = normalization.split_groups(x, num_groups)
    return ops.reshape(normalization.instance_norm(grouped, scale, bias, epsilon=epsilon), x.shape)


@onnx_op(since=21)
def GroupNormalization_21(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = normalization.group_norm(_stashed(x, stash_type), scale, bias, groups=num_groups, epsilon=epsilon)
    return ops.cast(y, x.dtype)


@onnx_op()
@widening
def LpNormalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    norm = root(ops.reduce_sum(absolute_power(x, p), axis), p)
    return ops.where(ops.equal(norm, 0), norm, x / norm)


@onnx_op(since=9)
@widening
def MeanVarianceNormalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    average, variance = normalization.moments(x, normalize_axes(axes or None, x.rank))
    return (x - average) / (ops.sqrt(variance) + epsilon)


@onnx_op()
def LRN(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return normalization.local_response_norm(x, size=size, alpha=alpha, beta=beta, bias=bias)
