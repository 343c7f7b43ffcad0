"""Batch, layer, group and weight normalization, and their gradients."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.frontends.aten.arguments import axis_of, fixed, require
from netkiln.frontends.aten.dtypes import Scalar, computing, tensor_of
from netkiln.frontends.aten.errors import Missing
from netkiln.frontends.aten.layers import Sizes, only
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Shape, Size, Value, dim
from netkiln.ops.core import Axes
from netkiln.ops.dynamic import with_shape
from netkiln.ops.gradients import standardize_gradient, sum_to
from netkiln.ops.nn import standardize
from netkiln.ops.normalization import moments, split_groups

Maybe = Value | None


class _Layer:
    """An input in its arithmetic type, with a weight and a bias of `shape` that apply before `trailing` more axes."""

    def __init__(self, x: Value, weight: Maybe, shape: Sizes, trailing: int = 0) -> None:
        self.x, self.dtype, self.shape = computing(x, x.dtype), x.dtype, tuple(shape)
        self.aligned: Shape = (*shape, *[1] * trailing)
        self.parameter_dtype = x.dtype if weight is None else weight.dtype
        self.weight = None if weight is None else self.parameter(weight, "weight")

    def parameter(self, value: Value, role: str) -> Value:
        require(value.dtype in (self.dtype, self.x.dtype), f"the input is {self.dtype}, but {role} is {value.dtype}")
        return ops.reshape(ops.cast(with_shape(value, self.shape, role), self.x.dtype), self.aligned)

    def weighted(self, value: Value) -> Value:
        return value if self.weight is None else value * self.weight

    def with_bias(self, scaled: Value, bias: Maybe) -> Value:
        return ops.cast(scaled if bias is None else scaled + self.parameter(bias, "bias"), self.dtype)

    def saved(self, statistic: Value, shape: Sizes) -> Value:
        return ops.cast(ops.reshape(statistic, shape), self.parameter_dtype)

    def gradients(self, wanted: Sequence[bool], of_input: Value, gradient: Value, standard: Value) -> list[Maybe]:
        sums = [self.saved(sum_to(each, self.aligned), self.shape) for each in (gradient * standard, gradient)]
        return only(wanted, ops.cast(of_input, self.dtype), *sums)

    def incoming(self, gradient: Value) -> Value:
        return ops.cast(with_shape(gradient, self.x.shape, "the gradient"), self.x.dtype)


def _by_channel(x: Value, weight: Maybe) -> tuple[_Layer, Axes]:
    require(x.rank >= 2, f"Expected an input of at least 2 dimensions, but got {x.type}")
    return _Layer(x, weight, x.shape[1:2], x.rank - 2), (0, *range(2, x.rank))


@aten_op("_native_batch_norm_legit_functional")
def batch_norm_and_statistics(
    x: Value,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    training: bool,
    momentum: Scalar,
    epsilon: float,
) -> list[Maybe]:
    """The result, the batch's mean and inverse deviation, and the next running mean and variance."""
    layer, axes = _by_channel(x, weight)
    named = {"running_mean": running_mean, "running_var": running_variance}
    running = [layer.parameter(value, role) for role, value in named.items() if value is not None]
    require(len(running) == 2 or (training and not running), "running_mean and running_var must both be defined")
    average, variance = moments(layer.x, axes) if training else running
    inverse = ops.rsqrt(variance + epsilon)
    result = layer.with_bias((layer.x - average) * layer.weighted(inverse), bias)
    if not training:
        return [result, *[ops.full([0], 0, layer.parameter_dtype)] * 2, running_mean, running_variance]
    count = tensor_of(dim.product(x.shape[axis] for axis in axes), variance.dtype)
    share, latest = tensor_of(momentum, variance.dtype), (average, variance * count / (count - 1))
    following: list[Maybe] = [
        ops.cast(ops.reshape(new * share + old * (1 - share), layer.shape), given.dtype)
        for new, old, given in zip(latest, running, named.values(), strict=False)
        if given is not None
    ]
    return [result, layer.saved(average, layer.shape), layer.saved(inverse, layer.shape), *(following or [None, None])]


@aten_op("native_batch_norm")
def batch_norm(
    x: Value,
    weight: Maybe,
    bias: Maybe,
    mean: Maybe,
    variance: Maybe,
    training: bool,
    momentum: Scalar,
    epsilon: float,
) -> list[Maybe]:
    if training and mean is not None:
        raise Missing("it writes to its running statistics, which takes _native_batch_norm_legit_functional")
    return batch_norm_and_statistics(x, weight, bias, mean, variance, training, momentum, epsilon)[:3]


@aten_op("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Value, weight: Maybe, bias: Maybe, training: bool, momentum: Scalar, epsilon: float
) -> list[Maybe]:
    return batch_norm(x, weight, bias, None, None, training, momentum, epsilon)


@aten_op("_native_batch_norm_legit_no_training")
def batch_norm_in_inference(
    x: Value, weight: Maybe, bias: Maybe, mean: Value, variance: Value, momentum: Scalar, epsilon: float
) -> list[Maybe]:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, epsilon)


@aten_op("native_batch_norm_backward")
def batch_norm_backward(
    gradient: Value,
    x: Value,
    weight: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    saved_mean: Maybe,
    saved_inverse: Maybe,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> list[Maybe]:
    layer, axes = _by_channel(x, weight)
    given = (saved_mean, saved_inverse) if training else (running_mean, running_variance)
    statistics = [layer.parameter(each, "a statistic") for each in given if each is not None]
    require(len(statistics) == 2, "the statistics that the forward pass used must be given")
    inverse = statistics[1] if training else ops.rsqrt(statistics[1] + epsilon)
    gradient, standard, scale = layer.incoming(gradient), (layer.x - statistics[0]) * inverse, layer.weighted(inverse)
    of_input = standardize_gradient(gradient, standard, scale, axes) if training else gradient * scale
    return layer.gradients(wanted, of_input, gradient, standard)


def _by_row(x: Value, weight: Maybe, shape: Sizes) -> tuple[_Layer, Axes]:
    expected = f"expected input with shape [*, {str(list(shape))[1:]}, but got input of size{list(x.shape)}"
    require(0 < len(shape) <= x.rank, f"Given normalized_shape={list(shape)}, {expected}")
    first = x.rank - len(shape)
    return _Layer(with_shape(x, [*x.shape[:first], *shape], "the input"), weight, shape), tuple(range(first, x.rank))


@aten_op("native_layer_norm")
def layer_norm(x: Value, shape: Sizes, weight: Maybe, bias: Maybe, epsilon: float) -> list[Value]:
    layer, axes = _by_row(x, weight, shape)
    average, variance = moments(layer.x, axes)
    statistics = [ops.full(average.shape, 0, average.dtype) if 0 in shape else average, ops.rsqrt(variance + epsilon)]
    result = layer.with_bias(layer.weighted(standardize(layer.x, axes=axes, epsilon=epsilon)), bias)
    return [result, *(layer.saved(each, average.shape) for each in statistics)]


@aten_op("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Value,
    x: Value,
    shape: Sizes,
    average: Value,
    inverse: Value,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> list[Maybe]:
    layer, axes = _by_row(x, weight, shape)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    average, inverse = (ops.reshape(ops.cast(each, layer.x.dtype), kept) for each in (average, inverse))
    gradient, standard = layer.incoming(gradient), (layer.x - average) * inverse
    of_input = standardize_gradient(layer.weighted(gradient), standard, inverse, axes)
    return layer.gradients(wanted, of_input, gradient, standard)


@aten_op("native_group_norm")
def group_norm(
    x: Value, weight: Maybe, bias: Maybe, batch: Size, channels: Size, pixels: Size, groups: Size, epsilon: float
) -> list[Value]:
    layer, _ = _by_channel(x, weight)
    grouped = split_groups(layer.x, fixed(groups, "the number of groups"))
    average, variance = moments(grouped, (2,))
    standard = ops.reshape(standardize(grouped, axes=(2,), epsilon=epsilon), x.shape)
    statistics = [layer.saved(each, grouped.shape[:2]) for each in (average, ops.rsqrt(variance + epsilon))]
    return [layer.with_bias(layer.weighted(standard), bias), *statistics]


@aten_op("native_group_norm_backward")
def group_norm_backward(
    gradient: Value,
    x: Value,
    average: Value,
    inverse: Value,
    weight: Maybe,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: Size,
    wanted: Sequence[bool],
) -> list[Maybe]:
    layer, _ = _by_channel(x, weight)
    grouped, gradient = split_groups(layer.x, fixed(groups, "the number of groups")), layer.incoming(gradient)
    average, inverse = (
        ops.reshape(ops.cast(each, grouped.dtype), [x.shape[0], groups, 1]) for each in (average, inverse)
    )
    standard = (grouped - average) * inverse
    of_input = standardize_gradient(ops.reshape(layer.weighted(gradient), grouped.shape), standard, inverse, (2,))
    return layer.gradients(wanted, ops.reshape(of_input, x.shape), gradient, ops.reshape(standard, x.shape))


@aten_op("_weight_norm_interface_backward")
def weight_norm_backward(gradient: Value, direction: Value, length: Value, norms: Value, axis: int) -> list[Value]:
    dtype, axis = direction.dtype, axis_of(axis, direction.rank)
    gradient, direction = computing(gradient, dtype), computing(direction, dtype)
    along = ops.reduce_sum(gradient * direction, [each for each in range(direction.rank) if each != axis])
    scale, norms = (ops.reshape(ops.cast(each, along.dtype), along.shape) for each in (length, norms))
    of_direction = (gradient - direction * (along / norms / norms)) * (scale / norms)
    return [ops.cast(of_direction, dtype), ops.cast(ops.reshape(along / norms, length.shape), length.dtype)]
