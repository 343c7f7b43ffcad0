"""Chooses one layout for the graph.

Convolution and pooling are channels-last, with a transposition on either side. Moving each transposition past
the operators that do not care makes it meet and cancel the next one.
"""

from collections import Counter

from netkiln.ir import Node, Value
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops import nn
from netkiln.ops.core import Axes, as_array, make_node
from netkiln.ops.elementwise import Elementwise
from netkiln.ops.indexing import GATHER
from netkiln.ops.linear import CONV
from netkiln.ops.movement import (
    BROADCAST,
    CLAMPED_SLICE,
    CONCAT,
    PAD,
    SLICE,
    TRANSPOSE,
    inverse_order,
    reshape,
    transpose,
)
from netkiln.ops.reduction import REDUCE, mean_of

_MOVES = (BROADCAST, PAD, SLICE, CLAMPED_SLICE, GATHER)
_ON_FIRST_INPUT = (*_MOVES, REDUCE, mean_of, nn.gelu, nn.gelu_tanh, *nn.ROW_COMPOSITES)


def sink_transposes(node: Node, rewriter: Rewriter) -> Replacement:
    if isinstance(node.op, Elementwise):
        moved = len(node.inputs)
        voters = [value for value in node.inputs if value.shape == node.output.shape]
    elif node.op is CONCAT or node.op in _ON_FIRST_INPUT:
        moved = len(node.inputs) if node.op is CONCAT else 1
        voters = list(node.inputs[:moved])
    else:
        return None
    order = _majority_order(voters)
    if order is None or not _suits(node, order):
        return None
    undo = inverse_order(order)
    attrs = dict(node.attrs)
    if "axis" in attrs:
        attrs["axis"] = order[attrs["axis"]]
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(order[axis] for axis in attrs["axes"]))
    for name in attrs.keys() & {"pads", "shape"}:
        attrs[name] = tuple(attrs[name][axis] for axis in undo)
    inputs = [*(_untransposed(value, undo) for value in node.inputs[:moved]), *node.inputs[moved:]]
    result = transpose(make_node(node.op, inputs, attrs).output, order)
    return result if result.type == node.output.type else None


def _majority_order(values: list[Value]) -> Axes | None:
    """A strict majority cannot swing back, so the rewriting ends."""
    orders = Counter(
        value.node.attrs["order"] if value.op is TRANSPOSE else None for value in values if as_array(value) is None
    )
    return next((order for order, votes in orders.items() if 2 * votes > orders.total()), None)


def _suits(node: Node, order: Axes) -> bool:
    if node.op is GATHER:
        return [index.rank for index in node.inputs[1:]] == [1]
    if node.op is BROADCAST:
        return node.output.rank == len(order)
    if node.op in nn.ROW_COMPOSITES:
        # Their kernels want the last axis. Over a picture or a signal they are worth decomposing to keep the layout.
        axes = node.attrs["axes"]
        return len(axes) != 1 or order[axes[0]] == len(order) - 1 or _is_convolved(node.inputs[0].node.inputs[0])
    return True


def _is_convolved(value: Value, steps: int = 3) -> bool:
    is_step = steps > 0 and isinstance(value.op, Elementwise)
    return value.op is CONV or (is_step and any(_is_convolved(each, steps - 1) for each in value.node.inputs))


def _untransposed(value: Value, undo: Axes) -> Value:
    if value.size == 1 and value.rank < len(undo):
        return reshape(value, ())
    return transpose(reshape(value, (1,) * (len(undo) - value.rank) + value.shape), undo)
