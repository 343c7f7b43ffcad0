"""Computes at compile time what depends on no input, and computes nothing twice."""

from collections.abc import Hashable

from netkiln.ir import Graph, Node
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.ops.attention import scaled_dot_product_attention
from netkiln.ops.control import COND
from netkiln.ops.core import CONSTANT, PLACEHOLDER, Composite, fold
from netkiln.ops.dynamic import CHECKED, RANDOM_STATE
from netkiln.ops.indexing import IOTA
from netkiln.ops.movement import BROADCAST
from netkiln.ops.weights import STORED_WEIGHTS

_SMALL = 1024
_MOST_GROWTH = 16  # beyond it, computing a tensor is cheaper than storing and reading it


def fold_constants(node: Node, rewriter: Rewriter) -> Replacement:
    if len(node.outputs) != 1 or node.op in STORED_WEIGHTS or not isinstance(size := node.output.size, int):
        return None
    given = sum(value.size for value in node.inputs if isinstance(value.size, int))
    if size > _SMALL and (node.op in (BROADCAST, IOTA) or size > _MOST_GROWTH * max(given, 4 * _SMALL)):
        return None
    if isinstance(node.op, Composite) and all(value.op is CONSTANT for value in node.inputs):
        decomposed: Replacement = node.op.decompose(*node.inputs, **node.attrs)
        return decomposed
    return fold(node)


def expose_constant_keys(node: Node, rewriter: Rewriter) -> Replacement:
    """Constant keys or values are the weights of ordinary layers, to be scaled, quantized and packed once."""
    if node.op is scaled_dot_product_attention and any(value.op is CONSTANT for value in node.inputs[1:3]):
        return scaled_dot_product_attention.decompose(*node.inputs, **node.attrs)
    return None


def capture_constants(node: Node, rewriter: Rewriter) -> Replacement:
    """Moves captured values that have become constant into the subgraphs, so that weights are packed only once."""
    if not node.subgraphs:
        return None
    own = 1 if node.op is COND else 2 + node.attrs["carried"]
    captured = node.inputs[own:]
    if not any(value.op is CONSTANT for value in captured):
        return None

    def with_constants(graph: Graph) -> Graph:
        parameters = graph.inputs[-len(captured) :]
        known = {inner: outer for inner, outer in zip(parameters, captured, strict=True) if outer.op is CONSTANT}
        return rewrite(graph, fixing=known)

    inputs = [*node.inputs[:own], *(value for value in captured if value.op is not CONSTANT)]
    return node.copy(inputs, subgraphs=tuple(map(with_constants, node.subgraphs))).outputs


def merge_duplicates(node: Node, rewriter: Rewriter) -> Replacement:
    if node.op in (PLACEHOLDER, RANDOM_STATE, CHECKED) or node.binds or node.subgraphs:
        return None
    key: Hashable
    if node.op is CONSTANT:
        array = node.attrs["array"]
        key = node.output.type, array.tobytes() if array.size <= _SMALL else id(array)
    else:
        key = node.op, node.inputs, tuple(node.attrs.items())
    first = rewriter.seen.setdefault(key, node)
    return None if first is node else rewriter.results(first)
