"""The operators of `nnvm.sym`. Each signature has NNVM's names and defaults."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from netkiln import ops
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.compat.tvm.symbols import Learned, Symbol, symbolic
from netkiln.ir import Size, Value, dim
from netkiln.ops import convolution, pooling
from netkiln.ops.core import normalize_axes
from netkiln.ops.linear import Window

Pair = Sequence[int]
Axes = int | Sequence[int] | None
Layout = Literal["NCHW", "NHWC"]
_Function = TypeVar("_Function", bound=Callable[..., Value])

OPERATORS: dict[str, Callable[..., Symbol]] = {}


def _operator(function: _Function) -> _Function:
    OPERATORS[function.__name__] = symbolic(function.__name__, function)
    return function


def _unary(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda data: function(data)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda lhs, rhs: function(lhs, rhs)


def _with_an_axis(x: Value) -> Value:
    """NNVM has no scalars."""
    return x if x.rank else ops.reshape(x, [1])


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def reduce(data: Value, *, axis: Axes = None, keepdims: bool = False, exclude: bool = False) -> Value:
        if axis is None or axis in ((), []):
            return function(data, None, keepdims) if keepdims else ops.reshape(function(data), [1])
        named = normalize_axes(axis, data.rank)
        result = function(data, [each for each in range(data.rank) if (each in named) != exclude], keepdims)
        return _with_an_axis(result)

    return reduce


_UNARY = ("ceil", "exp", "floor", "log", "relu", "sigmoid", "sqrt", "tanh")
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_SIMPLE = {
    **{name: _unary(getattr(ops, name)) for name in _UNARY},
    **{f"{family}_{name}": _binary(each) for family in ("elemwise", "broadcast") for name, each in _ARITHMETIC.items()},
    "abs": _unary(ops.absolute),
    "copy": _unary(lambda data: data),
    "negative": _unary(operator.neg),
    "broadcast_max": _binary(ops.maximum),
    "broadcast_min": _binary(ops.minimum),
    "broadcast_pow": _binary(operator.pow),
    "max": _reduction(ops.reduce_max),
    "mean": _reduction(ops.mean),
    "min": _reduction(ops.reduce_min),
    "sum": _reduction(ops.reduce_sum),
}
OPERATORS.update({name: symbolic(name, function) for name, function in _SIMPLE.items()})


@_operator
def leaky_relu(data: Value, *, alpha: float = 0.25) -> Value:
    return ops.where(data < 0, data * alpha, data)


@_operator
def clip(data: Value, *, a_min: float, a_max: float) -> Value:
    return ops.clip(data, a_min, a_max)


@_operator
def cast(data: Value, *, dtype: str) -> Value:
    return ops.cast(data, dtype)


@_operator
def softmax(data: Value, *, axis: int = -1) -> Value:
    return ops.softmax(data, axis)


@_operator
def log_softmax(data: Value, *, axis: int = -1) -> Value:
    return ops.log_softmax(data, axis)


@_operator
def dropout(data: Value, *, rate: float = 0.5) -> Value:
    return data


@_operator
def flatten(data: Value) -> Value:
    return ops.reshape(data, [*data.shape[:1], dim.product(data.shape[1:])])


@_operator
def reshape(data: Value, *, shape: Sequence[int]) -> Value:
    """0 keeps a size, -1 takes what is left, -2 keeps the rest, -3 joins two, and -4 splits one into the next two."""
    codes, left, sizes = list(shape), list(data.shape), list[Size]()
    while codes:
        code = codes.pop(0)
        if code < -4 or len(left) < {0: 1, -3: 2, -4: 1}.get(code, 0) or (code == -4 and len(codes) < 2):
            raise ModelError(f"the shape {shape} does not suit {data.type}")
        count = {-2: len(left), -3: 2}.get(code, 1)
        taken, left = left[:count], left[count:]
        if code == -4:
            first, second = codes.pop(0), codes.pop(0)
            sizes += [taken[0] // second if first == -1 else first, taken[0] // first if second == -1 else second]
        else:
            sizes += [dim.product(taken)] if code == -3 else taken if code in (0, -2) else [code]
    return ops.reshape(data, sizes)


@_operator
def transpose(data: Value, *, axes: Sequence[int] = ()) -> Value:
    return ops.transpose(data, axes or reversed(range(data.rank)))


@_operator
def expand_dims(data: Value, *, axis: int, num_newaxis: int = 1) -> Value:
    first = axis + data.rank + 1 if axis < 0 else axis
    return ops.expand_dims(data, range(first, first + num_newaxis))


@_operator
def squeeze(data: Value, *, axis: Axes = None) -> Value:
    ones = [each for each, size in enumerate(data.shape) if size == 1]
    return _with_an_axis(ops.squeeze(data, ones if axis is None or axis in ((), []) else axis))


@_operator
def concatenate(*data: Value, axis: int = 1) -> Value:
    return ops.concat(data, axis)


@_operator
def matmul(lhs: Value, rhs: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    if lhs.rank != 2 or rhs.rank != 2:
        raise UnsupportedError("netkiln compat provides matmul only for matrices")
    return (transpose(lhs) if transpose_a else lhs) @ (transpose(rhs) if transpose_b else rhs)


@_operator
def dense(data: Value, weight: Learned, bias: Learned | None = None, *, units: int, use_bias: bool = True) -> Value:
    product = data @ transpose(weight(units, *data.shape[-1:]))
    return product + bias(units) if bias else product


@_operator
def batch_norm(
    data: Value,
    gamma: Learned,
    beta: Learned,
    moving_mean: Learned,
    moving_var: Learned,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    center: bool = True,
    scale: bool = True,
) -> Value:
    x = ops.move_axis(data, axis, 1)
    factor, offset, mean, variance = (each(x.shape[1]) for each in (gamma, beta, moving_mean, moving_var))
    factor = factor if scale else ops.full(factor.shape, 1, x.dtype)
    offset = offset if center else ops.full(offset.shape, 0, x.dtype)
    return ops.move_axis(ops.batch_norm(x, factor, offset, mean, variance, epsilon=epsilon), 1, axis)


def _in_layout(layout: Layout, data: Value, channels_first: Callable[[Value], Value]) -> Value:
    if layout not in ("NCHW", "NHWC"):
        raise UnsupportedError(f"the layout {layout!r} is not provided; NCHW and NHWC are")
    if data.rank != 4:
        raise ModelError(f"the data has {data.rank} axes, but the layout {layout} has 4")
    channels = layout.index("C")
    return ops.move_axis(channels_first(ops.move_axis(data, channels, 1)), 1, channels)


def _pads(padding: Sequence[int]) -> list[tuple[int, int]]:
    """From one number for all sides, from (height, width), or from (top, left, bottom, right)."""
    if len(padding) not in (1, 2, 4):
        raise ModelError(f"the padding {padding} must have 1, 2 or 4 numbers")
    top, left, bottom, right = [*padding] * (4 // len(padding))
    return [(top, bottom), (left, right)]


@_operator
def conv2d(
    data: Value,
    weight: Learned,
    bias: Learned | None = None,
    *,
    channels: int,
    kernel_size: Pair,
    strides: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
    layout: Layout = "NCHW",
    kernel_layout: str = "OIHW",
    use_bias: bool = True,
) -> Value:
    if sorted(kernel_layout) != sorted("OIHW"):
        raise UnsupportedError(f"the kernel layout {kernel_layout!r} is not provided; the orders of OIHW are")
    if len(kernel_size) != 2 or groups < 1:
        raise ModelError(f"cannot convolve with a kernel of size {kernel_size} in {groups} groups")

    def convolve(x: Value) -> Value:
        sizes: dict[str, Any] = {"O": channels, "I": x.shape[1] // groups, "H": kernel_size[0], "W": kernel_size[1]}
        kernel = ops.transpose(weight(*map(sizes.get, kernel_layout)), map(kernel_layout.index, "OIHW"))
        y = ops.conv(x, kernel, strides=strides, dilations=dilation, pads=_pads(padding), groups=groups)
        return convolution.add_bias(y, bias(channels) if bias else None)

    return _in_layout(layout, data, convolve)


def _window(pool_size: Pair, strides: Pair, padding: Pair, ceil_mode: bool) -> Window:
    """NNVM rounds up by padding more. Unlike ONNX and PyTorch, it keeps a last window that has only padding."""
    pads = zip(_pads(padding), strides, strict=False)
    return ops.window(pool_size, strides, None, [(a, b + (stride - 1) * ceil_mode) for (a, b), stride in pads])


@_operator
def max_pool2d(
    data: Value,
    *,
    pool_size: Pair,
    strides: Pair = (1, 1),
    padding: Pair = (0, 0),
    layout: Layout = "NCHW",
    ceil_mode: bool = False,
) -> Value:
    window = _window(pool_size, strides, padding, ceil_mode)
    return _in_layout(layout, data, lambda x: pooling.max_pool(x, window))


@_operator
def avg_pool2d(
    data: Value,
    *,
    pool_size: Pair,
    strides: Pair = (1, 1),
    padding: Pair = (0, 0),
    layout: Layout = "NCHW",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Value:
    window = _window(pool_size, strides, padding, ceil_mode)

    def average(x: Value) -> Value:
        counts = ops.maximum(ops.pool(ops.full([1, 1, *x.shape[2:]], 1, x.dtype), "add", window), 1)
        return ops.pool(x, "add", window) / (dim.product(window.kernel) if count_include_pad else counts)

    return _in_layout(layout, data, average)


@_operator
def global_max_pool2d(data: Value, *, layout: Layout = "NCHW") -> Value:
    return _in_layout(layout, data, lambda x: ops.reduce_max(x, (2, 3)))


@_operator
def global_avg_pool2d(data: Value, *, layout: Layout = "NCHW") -> Value:
    return _in_layout(layout, data, lambda x: ops.mean(x, (2, 3)))
