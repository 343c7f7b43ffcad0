"""Gradients. That of a function which is built from simple operators follows from its graph."""

import math
from collections.abc import Callable, Sequence

from netkiln.base import dtypes
from netkiln.base.errors import UnsupportedError
from netkiln.ir import Node, Op, Shape, Value, dim
from netkiln.ir.graph import reachable
from netkiln.ir.node import next_serial
from netkiln.ops import elementwise, movement
from netkiln.ops.convolution import dilate
from netkiln.ops.core import Axes, Composite, make_node
from netkiln.ops.dynamic import CHECKED
from netkiln.ops.elementwise import CAST, cast, where
from netkiln.ops.indexing import GATHER, scatter
from netkiln.ops.linear import MATMUL, POOL
from netkiln.ops.movement import broadcast_to, full, move_axis, pad, pad_axis, reshape, transpose
from netkiln.ops.nn import softmax_over
from netkiln.ops.reduction import REDUCE, mean, mean_of, reduce_sum


def pull_back(function: Callable[..., Value], inputs: Sequence[Value], gradient: Value) -> list[Value]:
    """The gradients of the float `inputs`, given that of `function(*inputs)`."""
    return _pull_back(lambda *values: [function(*values)], inputs, [gradient])


def _pull_back(
    function: Callable[..., Sequence[Value]], inputs: Sequence[Value], gradients: Sequence[Value | None]
) -> list[Value]:
    start = next_serial()
    marked = [make_node(CHECKED, [value], {"requirements": []}).output for value in inputs]  # so that nothing folds
    results = function(*marked)
    varying, nodes = {value for value in marked if dtypes.is_float(value.dtype)}, []
    for node in reachable(results, since=start):
        if node.op not in _FLAT and not varying.isdisjoint(node.inputs):
            nodes.append(node)
            varying.update(value for value in node.outputs if dtypes.is_float(value.dtype))
    pairs = zip(results, gradients, strict=True)
    found = {result: reshape(gradient, result.shape) for result, gradient in pairs if gradient is not None}
    for node in reversed(nodes):
        if found.keys().isdisjoint(node.outputs):
            continue
        for value, part in zip(node.inputs, _through(node, list(map(found.get, node.outputs))), strict=False):
            if value in varying:
                found[value] = found[value] + sum_to(part, value.shape) if value in found else sum_to(part, value.shape)
    return [found.get(value, full(value.shape, 0, value.dtype)) for value in marked]


def _through(node: Node, gradients: Sequence[Value | None]) -> list[Value]:
    if node.op in _RULES:
        return _RULES[node.op](node, gradients[0], *node.inputs)
    if not isinstance(op := node.op, Composite):
        raise UnsupportedError(f"netkiln lacks the derivative of {node.op.name}")

    def decompose(*inputs: Value) -> Sequence[Value]:
        results = op.decompose(*inputs, **node.attrs)
        return [results] if isinstance(results, Value) else results

    return _pull_back(decompose, node.inputs, gradients)


def adjoint(linear: Callable[[Value], Value], shape: Shape, gradient: Value) -> Value:
    """The gradient of the input, of `shape`, of a linear function. Narrow floats add up in float32."""
    wide = cast(gradient, dtypes.arithmetic_dtype(gradient.dtype))
    return cast(pull_back(linear, [full(shape, 0, wide.dtype)], wide)[0], gradient.dtype)


def sum_to(x: Value, shape: Shape) -> Value:
    """The adjoint of broadcasting from `shape`."""
    aligned = (1,) * (x.rank - len(shape)) + shape
    return reshape(reduce_sum(x, [axis for axis, size in enumerate(aligned) if size == 1 != x.shape[axis]]), shape)


def softmax_gradient(gradient: Value, weights: Value, axes: Axes) -> Value:
    return weights * (gradient - reduce_sum(gradient * weights, axes))


def standardize_gradient(gradient: Value, standardized: Value, inverse_deviation: Value, axes: Axes) -> Value:
    return (gradient - mean(gradient, axes) - standardized * mean(gradient * standardized, axes)) * inverse_deviation


def _gather(node: Node, gradient: Value, x: Value, *indices: Value) -> list[Value]:
    """`scatter` selects on the leading axes, so those before the selected ones go last meanwhile."""
    axis = node.attrs["axis"]
    zeros = full((*x.shape[axis:], *x.shape[:axis]), 0, x.dtype)
    return [_rotated(scatter(zeros, indices, _rotated(gradient, axis), "add"), x.rank - axis)]


def _rotated(x: Value, first: int) -> Value:
    return transpose(x, [*range(first, x.rank), *range(first)])


def _slice(node: Node, gradient: Value, x: Value) -> list[Value]:
    axis, start = node.attrs["axis"], node.attrs["start"]
    gradient = dilate(gradient, axis, node.attrs["step"])
    return [pad_axis(gradient, axis, start, x.shape[axis] - start - gradient.shape[axis])]


def _concat(node: Node, gradient: Value, *parts: Value) -> list[Value]:
    axis = node.attrs["axis"]
    return movement.split(gradient, [part.shape[axis] for part in parts], axis)


def _pool(node: Node, gradient: Value, x: Value) -> list[Value]:
    """Each element is in the windows that start within a span before it."""
    assert node.attrs["combine"] == "add"
    window, pads = node.attrs["window"], []
    for axis, (stride, span, (before, _)) in enumerate(zip(window.strides, window.spans, window.pads, strict=True), 1):
        gradient = dilate(gradient, axis, stride)
        pads.append((span - 1 - before, x.shape[axis] + before - gradient.shape[axis]))
    return [POOL(gradient, combine="add", window=window._replace(strides=(1,) * len(pads), pads=tuple(pads)))]


def _sum(node: Node, gradient: Value, x: Value) -> list[Value]:
    assert node.attrs.get("combine", "add") == "add"
    return [broadcast_to(gradient, x.shape)]


def _exp(node: Node, gradient: Value, x: Value) -> list[Value]:
    """Where a sigmoid's exponential has overflowed, its gradient is 0, and must stay so."""
    return [where(elementwise.equal(gradient, 0), 0, gradient * node.output)]


def _chosen(first: Value, gradient: Value) -> list[Value]:
    return [where(first, gradient, 0), where(first, 0, gradient)]


_FLAT = (elementwise.floor, elementwise.ceil, elementwise.rint)

# Each gives the gradients of a node's inputs, which may still be broadcast. Those that nothing needs are never run.
_RULES: dict[Op, Callable[..., list[Value]]] = {
    elementwise.add: lambda node, gradient, a, b: [gradient, gradient],
    elementwise.subtract: lambda node, gradient, a, b: [gradient, -gradient],
    elementwise.multiply: lambda node, gradient, a, b: [gradient * b, gradient * a],
    elementwise.divide: lambda node, gradient, a, b: [gradient / b, -gradient * node.output / b],
    elementwise.negative: lambda node, gradient, x: [-gradient],
    elementwise.exp: _exp,
    elementwise.sqrt: lambda node, gradient, x: [gradient / node.output / 2],
    elementwise.tanh: lambda node, gradient, x: [gradient * (1 - node.output * node.output)],
    elementwise.erf: lambda node, gradient, x: [gradient * elementwise.exp(-x * x) * (2 / math.sqrt(math.pi))],
    elementwise.log: lambda node, gradient, x: [gradient / x],
    softmax_over: lambda node, gradient, x: [softmax_gradient(gradient, node.output, node.attrs["axes"])],
    movement.CONCAT: _concat,
    elementwise.absolute: lambda node, gradient, x: [where(x < 0, -gradient, gradient)],
    elementwise.maximum: lambda node, gradient, a, b: _chosen(a > b, gradient),
    elementwise.minimum: lambda node, gradient, a, b: _chosen(a < b, gradient),
    where: lambda node, gradient, condition, a, b: [condition, *_chosen(condition, gradient)],
    CAST: lambda node, gradient, x: [cast(gradient, x.dtype)],
    CHECKED: lambda node, gradient, x: [gradient],
    movement.BROADCAST: lambda node, gradient, x: [gradient],
    movement.RESHAPE: lambda node, gradient, x: [reshape(gradient, x.shape)],
    movement.TRANSPOSE: lambda node, gradient, x: [transpose(gradient, map(node.attrs["order"].index, range(x.rank)))],
    movement.PAD: lambda node, gradient, x, fill: [
        pad(gradient, [(-before, -after) for before, after in node.attrs["pads"]])
    ],
    MATMUL: lambda node, gradient, a, b: [gradient @ move_axis(b, -1, -2), move_axis(a, -1, -2) @ gradient],
    mean_of: lambda node, gradient, x: _sum(node, gradient / dim.product(x.shape[a] for a in node.attrs["axes"]), x),
    REDUCE: _sum,
    movement.SLICE: _slice,
    GATHER: _gather,
    POOL: _pool,
}
