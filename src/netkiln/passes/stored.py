"""Finds the constants behind a product's weights or a table, and keeps narrow ones from being folded wide."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from netkiln.base.dtypes import FLOAT32, Array
from netkiln.ir import Graph, Node, Value
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.ops.core import as_array, constant
from netkiln.ops.elementwise import CAST, cast
from netkiln.ops.indexing import GATHER
from netkiln.ops.linear import MATMUL
from netkiln.ops.movement import TRANSPOSE, move_axis
from netkiln.ops.weights import STORED_WEIGHTS, dequantize_blocks, round_blocks, widen_weights, widened_weights
from netkiln.passes.fold import capture_constants

_HALVES = ("float16", "bfloat16")
_LEAST_NARROW = 4096  # elements; a smaller constant may as well be stored wide


@dataclass(frozen=True, eq=False)
class Stored:
    """Matrices as (..., columns, depth), or as the inputs of `dequantize_blocks` if they have `scales`."""

    values: Array
    depth: int
    scales: Array | None = None
    zero_points: Array | None = None
    bits: int = 0

    @property
    def leading(self) -> tuple[int, ...]:
        """The sizes before the depth."""
        return (self.values if self.scales is None else self.scales).shape[:-1]

    @property
    def columns(self) -> int:
        return self.leading[-1]

    @property
    def identity(self) -> Hashable:
        """Equal for tied weights, which are views of the same memory."""
        views = [each for each in (self.values, self.scales) if each is not None]
        places = tuple((each.ctypes.data, each.shape, each.strides, each.dtype) for each in views)
        return places, self.depth, self.bits, None if self.zero_points is None else self.zero_points.tobytes()

    def __getitem__(self, key: tuple[int | slice, ...]) -> "Stored":
        scales, zero_points = (None if each is None else each[key] for each in (self.scales, self.zero_points))
        return replace(self, values=self.values[key], scales=scales, zero_points=zero_points)


class Weights(NamedTuple):
    """A product's right operand."""

    stored: Stored
    choice: Value | None  # which matrix each of the batch takes, as in a mixture of experts


def table_of(value: Value) -> Stored | None:
    """What `value` holds, with its last axis as the depth."""
    if value.op is dequantize_blocks:
        levels, scales, *zero_points = arrays = [as_array(each) for each in value.node.inputs]
        depth = value.shape[-1]
        if levels is None or any(each is None for each in arrays) or not isinstance(depth, int):
            return None
        return Stored(levels, depth, scales, next(iter(zero_points), None), value.node.attrs["bits"])
    array = as_array(value.node.inputs[0] if _widens(value) else value)
    if array is None or array.ndim < 2 or array.dtype.name not in ("float32", *_HALVES):
        return None
    return Stored(array, array.shape[-1])


def weights_of(product: Node) -> Weights | None:
    """Looks through transpositions, widening, and a choice among matrices."""
    value, is_transposed, choice = product.inputs[1], False, None
    while (stored := table_of(value)) is None:
        rank, attrs = value.rank, value.node.attrs
        if value.op is TRANSPOSE and attrs["order"] == (*range(rank - 2), rank - 1, rank - 2):
            is_transposed = not is_transposed
        elif value.op is GATHER and choice is None and (attrs["axis"], len(value.node.inputs)) == (0, 2):
            choice = value.node.inputs[1]
        elif not _widens(value):
            return None
        value = value.node.inputs[0]
    if value.rank != (2 if choice is None else 3) or value.size == 0:
        return None
    if is_transposed:
        return Weights(stored, choice)
    swapped = stored.values.swapaxes(-1, -2)
    return Weights(Stored(swapped, swapped.shape[-1]), choice) if stored.scales is None else None


def as_right_operand(matrices: Value, choice: Value | None) -> Value:
    """The inverse of `weights_of`, for matrices of (..., columns, depth)."""
    return move_axis(matrices if choice is None else GATHER(matrices, choice, axis=0), -1, -2)


def is_row_lookup(node: Node) -> bool:
    return node.op is GATHER and (node.attrs["axis"], len(node.inputs), node.inputs[0].rank) == (0, 2, 2)


def nodes_within(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        yield from (inner for body in node.subgraphs for inner in nodes_within(body))


def keep_narrow(graph: Graph) -> Graph:
    """Must come before folding."""
    if not any(_is_narrow_constant(value) for node in nodes_within(graph) for value in node.outputs):
        return graph
    return rewrite(graph, capture_constants, _keep_narrow)


def widen_stored(node: Node, rewriter: Rewriter) -> Replacement:
    """For the passes that want every weight as a float32 constant."""
    if node.op is round_blocks:
        return node.inputs[0]
    return next((op.decompose(*node.inputs, **node.attrs) for op in STORED_WEIGHTS if op is node.op), None)


def _keep_narrow(node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is GATHER and (table := node.inputs[0]).op is CAST and _is_narrow_constant(table.node.inputs[0]):
        return cast(GATHER(table.node.inputs[0], *node.inputs[1:], **node.attrs), table.dtype)
    if node.op is not MATMUL or as_array(node.inputs[0]) is not None or _is_kept(node.inputs[1]):
        return None
    weights = weights_of(node)
    if weights is None or not _is_narrow_constant(narrow := constant(weights.stored.values)):
        return None
    right = as_right_operand(widened_weights(narrow), weights.choice)
    return cast(MATMUL(cast(node.inputs[0], FLOAT32), right), node.output.dtype)


def _widens(value: Value) -> bool:
    is_cast = value.op is CAST and value.dtype == FLOAT32 and value.node.inputs[0].dtype.name in _HALVES
    return is_cast or value.op is widen_weights


def _is_kept(value: Value) -> bool:
    return value.op is widen_weights or (value.op in (TRANSPOSE, GATHER) and _is_kept(value.node.inputs[0]))


def _is_narrow_constant(value: Value) -> bool:
    array = as_array(value)
    return array is not None and array.size >= _LEAST_NARROW and array.dtype.name in _HALVES
