"""Local rewrites into a cheaper or a more usual form. None changes a result by more than rounding."""

import math
from collections.abc import Callable

import numpy as np

from netkiln.base import dtypes
from netkiln.ir import Node, Op, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops import elementwise
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import CHECKED
from netkiln.ops.elementwise import sqrt
from netkiln.ops.linear import CONV, POOL
from netkiln.ops.movement import BROADCAST, CONCAT, PAD, RESHAPE, TRANSPOSE, broadcast_to, concat, reshape, transpose
from netkiln.passes.matching import as_scalar, split_constant


def simplify(node: Node, rewriter: Rewriter) -> Replacement:
    rule = _RULES.get(node.op)
    found = rule(node.output, *node.inputs) if rule else None
    return found if found is not None and found.type == node.output.type else None


def _reshape(result: Value, x: Value) -> Value | None:
    return reshape(x.node.inputs[0], result.shape) if x.op is RESHAPE else None


def _transpose(result: Value, x: Value) -> Value | None:
    order = result.node.attrs["order"]
    if x.op is TRANSPOSE:
        return transpose(x.node.inputs[0], [x.node.attrs["order"][axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, result.shape) if len(moved) <= 1 else None


def _broadcast(result: Value, x: Value) -> Value | None:
    if x.op is BROADCAST:
        return broadcast_to(x.node.inputs[0], result.shape)
    return reshape(x, result.shape) if (1,) * (result.rank - x.rank) + x.shape == result.shape else None


def _multiply(result: Value, a: Value, b: Value) -> Value | None:
    parts = split_constant(result)
    return parts[0] if parts and as_scalar(parts[1]) == 1 else None


def _divide(result: Value, x: Value, divisor: Value) -> Value | None:
    """Only a power of two has an exact reciprocal."""
    number = as_scalar(divisor)
    if number is None or x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    mantissa, exponent = math.frexp(number)
    return x * (1 / number) if abs(mantissa) == 0.5 and abs(exponent) < 100 else None


_POWERS: dict[float | None, Callable[[Value], Value]] = {
    -2: lambda x: (1 / x) * (1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / sqrt(x),
    0.5: sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def _power(result: Value, x: Value, exponent: Value) -> Value | None:
    expansion = _POWERS.get(as_scalar(exponent))
    return expansion(x) if expansion and x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) else None


def _where(result: Value, condition: Value, a: Value, b: Value) -> Value | None:
    known = as_array(condition.node.inputs[0] if condition.op is BROADCAST else condition)
    if known is None or (known.any() and not known.all()):
        return None
    return broadcast_to(a if known.all() else b, result.shape)


def _concat(result: Value, *parts: Value) -> Value | None:
    axis = result.node.attrs["axis"]
    filled = [part for part in parts if part.shape[axis] != 0]
    return concat(filled, axis) if 0 < len(filled) < len(parts) else None


def _conv(result: Value, x: Value, weights: Value) -> Value | None:
    """Takes over padding with zeros."""
    if x.op is not PAD:
        return None
    (source, fill), (batch, *spatial, channels) = x.node.inputs, x.node.attrs["pads"]
    window = result.node.attrs["window"]
    amounts = np.array([spatial, window.pads], object)
    if as_scalar(fill) != 0 or not batch == channels == (0, 0) or not all(map(dim.is_nonnegative, amounts.flat)):
        return None
    merged = window._replace(pads=tuple(map(tuple, amounts.sum(0))))
    return CONV(source, weights, window=merged, groups=result.node.attrs["groups"])


def _pool(result: Value, x: Value) -> Value | None:
    """Drops the last taps if they never leave the padding, as when a window is larger than its picture."""
    window, kernel, pads = result.node.attrs["window"], [], []
    axes = zip(x.shape[1:-1], window.kernel, window.dilations, window.pads, strict=True)
    for size, taps, dilation, (before, after) in axes:
        spare = dim.minimum(taps - dim.maximum(dim.ceil_div(before + size, dilation), 1), after // dilation)
        idle = max(spare, 0) if isinstance(spare, int) else 0
        kernel.append(taps - idle)
        pads.append((before, after - idle * dilation))
    shorter = window._replace(kernel=tuple(kernel), pads=tuple(pads))
    return None if shorter == window else POOL(x, combine=result.node.attrs["combine"], window=shorter)


_RULES: dict[Op, Callable[..., Value | None]] = {
    CHECKED: lambda result, x: x,  # the graph keeps its requirements
    RESHAPE: _reshape,
    TRANSPOSE: _transpose,
    BROADCAST: _broadcast,
    CONCAT: _concat,
    CONV: _conv,
    POOL: _pool,
    elementwise.multiply: _multiply,
    elementwise.divide: _divide,
    elementwise.power: _power,
    elementwise.where: _where,
}
