"""Pools."""

from collections.abc import Sequence
from typing import Any

from netkiln import ops
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import sizes_in
from netkiln.frontends.onnx.operators.sliding import Ints, explicit_window, is_explicit, sliding_window, spatial_shape
from netkiln.frontends.onnx.registry import onnx_op, with_attributes_of
from netkiln.ir import Shape, Value, dim
from netkiln.ops import pooling
from netkiln.ops.linear import Window
from netkiln.ops.nn import widening


def pool_window(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> tuple[Window, bool]:
    """The window, and whether it also takes a last position that is cut short."""
    window = sliding_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    return window, bool(ceil_mode) and is_explicit(auto_pad)


@onnx_op()
@with_attributes_of(pool_window)
def MaxPool(
    x: Value, *, storage_order: int = 0, outputs: Sequence[bool], **attributes: Any
) -> Value | tuple[Value, Value]:
    window, round_up = pool_window(x, **attributes)
    largest = pooling.max_pool(x, window, ceil_mode=round_up)
    if len(outputs) < 2:
        return largest
    places = pooling.max_pool_indices(x, window, ceil_mode=round_up)
    if storage_order:
        places = _column_major(places, x.shape[2:])
    channels = ops.reshape(ops.iota(x.shape[0] * x.shape[1]), [*x.shape[:2], *[1] * (x.rank - 2)])
    return largest, channels * dim.product(x.shape[2:]) + places


def _column_major(places: Value, spatial: Shape) -> Value:
    result = ops.full((), 0, places.dtype)
    for size in reversed(spatial):
        result, places = result * size + ops.remainder(places, size), places / size
    return result


@onnx_op()
@with_attributes_of(pool_window)
def AveragePool(x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    window, round_up = pool_window(x, **attributes)
    if round_up and window.spans != window.kernel:
        # ONNX's test of dilated windows counts the overhang of a last window as padding. PyTorch and ONNX Runtime
        # never do, and exported models rely on that; but PyTorch has no dilated windows, so there ONNX decides.
        window, round_up = pooling.rounding_up(window), False
    return pooling.average_pool(x, window, ceil_mode=round_up, count_padding=bool(count_include_pad))


@onnx_op()
@with_attributes_of(pool_window)
def LpPool(x: Value, *, p: float = 2, **attributes: Any) -> Value:
    window, round_up = pool_window(x, **attributes)
    return pooling.lp_pool(x, window, _order(p), ceil_mode=round_up)


def _order(p: float) -> float:
    if p <= 0:
        raise ModelError(f"p must be positive, not {p}")
    return p


@onnx_op()
def GlobalAveragePool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank))


@onnx_op()
def GlobalMaxPool(x: Value) -> Value:
    return ops.reduce_max(x, range(2, x.rank))


@onnx_op()
@widening
def GlobalLpPool(x: Value, *, p: float = 2) -> Value:
    return pooling.root(ops.reduce_sum(pooling.absolute_power(x, _order(p)), range(2, x.rank)), p)


@onnx_op(since=9)
def MaxUnpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = explicit_window(kernel_shape, strides, None, pads)
    if len(spatial_shape(x)) != len(kernel_shape):
        raise ModelError(f"a window of {len(kernel_shape)} axes cannot have pooled {x.type}")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = (*x.shape[:2], *((size - 1) * stride + kernel - sum(pair) for size, stride, kernel, pair in axes))
    if output_shape is not None:
        shape = sizes_in(output_shape, "the output's shape")
    empty = ops.full([dim.product(shape)], 0, x.dtype)
    return ops.reshape(ops.scatter(empty, [ops.reshape(indices, x.shape)], x), shape)
