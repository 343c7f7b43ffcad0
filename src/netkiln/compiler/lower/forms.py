"""Rewrites of single operators into the form that is cheapest for their shapes and their layout."""

import math
from typing import Any

from netkiln.base.dtypes import FLOAT32, FLOAT64
from netkiln.ir import Node, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops.core import as_array
from netkiln.ops.indexing import GATHER
from netkiln.ops.linear import MATMUL, POOL, Window
from netkiln.ops.movement import TRANSPOSE, expand_dims, move_axis, reshape
from netkiln.ops.reduction import reduce_sum

_FEW_ROWS = 4  # of a product, up to which packing the other operand takes longer than multiplying by it
_LEAST_DEPTH = 16
_PASS_TAPS = 4  # storing a pool's results and reading them again costs as much as these
_LEAST_GAIN = 1.5


def thin_product(node: Node, rewriter: Rewriter) -> Replacement:
    """A product with few rows or one column is a reduction, which reads its operands where they lie."""
    if node.op is not MATMUL or node.output.dtype not in (FLOAT32, FLOAT64):
        return None
    left, right = node.inputs
    rows = dim.product(left.shape[:-1]) if dim.product(right.shape[:-2]) == 1 else left.shape[-2]
    has_few_rows = dim.bounds(rows)[1] <= _FEW_ROWS and as_array(right) is None
    if dim.bounds(left.shape[-1])[1] < _LEAST_DEPTH or not (has_few_rows or right.shape[-1] == 1):
        return None
    # The rows come last, so that a column is still in the cache for all but the first of them.
    products = expand_dims(left, -3) * expand_dims(move_axis(right, -1, -2), -2)
    return move_axis(reduce_sum(products, -1, keepdims=False), -1, -2)


def pool_planes(node: Node, rewriter: Rewriter) -> Replacement:
    """A picture that comes channels-first stays so: each plane is a picture of one channel."""
    if node.op is not POOL or (x := node.inputs[0]).op is not TRANSPOSE or x.shape[-1] == 1:
        return None
    if x.node.attrs["order"] != (0, *range(2, x.rank), 1):
        return None
    (planes,), (batch, *spatial, channels) = x.node.inputs, node.output.shape
    pooled = POOL(reshape(planes, [batch * channels, *planes.shape[2:], 1]), **node.attrs)
    return move_axis(reshape(pooled, [batch, channels, *spatial]), 1, -1)


def separate_pool(node: Node, rewriter: Rewriter) -> Replacement:
    """A large window is one along the other axes, and then one along the last."""
    if node.op is not POOL:
        return None
    window: Window = node.attrs["window"]
    others, last = math.prod(window.kernel[:-1]), window.kernel[-1]
    if others * last < _LEAST_GAIN * (others * window.strides[-1] + last + _PASS_TAPS):
        return None
    ones = (1,) * len(window.kernel)
    whole = Window(ones, ones, ones, ((0, 0),) * len(ones))
    x: Value = node.inputs[0]
    for first, second in ((window, whole), (whole, window)):
        part = Window._make(a[:-1] + b[-1:] for a, b in zip(list[Any](first), list[Any](second), strict=True))
        x = POOL(x, combine=node.attrs["combine"], window=part)
    return x


def merge_gathers(node: Node, rewriter: Rewriter) -> Replacement:
    """Picking rows and then columns, as padding and resizing do, takes one pass."""
    if node.op is not GATHER or (inner := node.inputs[0]).op is not GATHER or rewriter.is_shared(inner):
        return None
    (x, *rows), (_, *columns), axis = inner.node.inputs, node.inputs, inner.node.attrs["axis"]
    picked = inner.rank - (x.rank - len(rows))
    if [each.rank for each in columns] != [1] or node.attrs["axis"] != axis + picked:
        return None
    if dim.bounds(columns[0].size)[0] < 1 and any(as_array(each) is None for each in rows):
        return None  # with no columns, nothing would check the rows
    return GATHER(x, *(expand_dims(each, -1) for each in rows), *columns, axis=axis)
