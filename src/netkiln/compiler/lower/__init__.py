"""Stage 1, graph to graph: only operators that have kernels remain, with weights packed for their microkernels."""

from functools import partial

from netkiln.base import dtypes
from netkiln.base.dtypes import DType
from netkiln.compiler.lower.attention import lower_attention, recognise_attention
from netkiln.compiler.lower.conv import lower_conv
from netkiln.compiler.lower.forms import merge_gathers, pool_planes, separate_pool, thin_product
from netkiln.compiler.lower.kv_cache import lower_kv_cache
from netkiln.compiler.lower.packing import lower_matmul, round_residual
from netkiln.compiler.lower.panels import multiply_panels
from netkiln.compiler.lower.weights import lower_weights
from netkiln.ir import Graph, Node
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.lang import Target
from netkiln.ops.attention import scaled_dot_product_attention
from netkiln.ops.core import Composite, make_node
from netkiln.ops.elementwise import BITCAST, CAST, Elementwise, cast, where
from netkiln.ops.indexing import SCATTER
from netkiln.ops.linear import CONV, MATMUL, POOL
from netkiln.ops.nn import MEASURING_COMPOSITES, ROW_COMPOSITES, softmax_over
from netkiln.ops.reduction import CUMULATIVE, REDUCE, TOP_INDICES
from netkiln.ops.weights import unpack_panels
from netkiln.passes import CLEAN_UP


def lower(graph: Graph, target: Target, precision: DType) -> Graph:
    """`precision` is that of the products of float32 values and constant weights."""
    if any(node.op in (scaled_dot_product_attention, softmax_over) or node.subgraphs for node in graph.nodes):
        # These count uses, which merging duplicates in the same rewrite would add to.
        graph = rewrite(graph, lower_attention, recognise_attention)
    if any(node.op is unpack_panels for node in graph.nodes):
        graph = rewrite(graph, partial(multiply_panels, target))
    graph = lower_weights(lower_kv_cache(graph, target), target, precision)
    forms = thin_product, pool_planes, separate_pool, merge_gathers
    products = (partial(rule, target, precision) for rule in (lower_matmul, lower_conv))
    return rewrite(graph, *CLEAN_UP, _widen_narrow_types, _decompose, *forms, *products, round_residual)


def _widen_narrow_types(node: Node, rewriter: Rewriter) -> Replacement:
    computes = (
        (isinstance(node.op, Elementwise) and node.op not in (CAST, BITCAST, where))
        or node.op in (MATMUL, CONV, POOL, REDUCE, CUMULATIVE, TOP_INDICES, *ROW_COMPOSITES)
        or (node.op is SCATTER and node.attrs["combine"] != "replace")
    )
    if not computes or not dtypes.is_narrow(node.inputs[0].dtype):
        return None
    inputs = [cast(value, dtypes.arithmetic_dtype(value.dtype)) for value in node.inputs]
    return cast(make_node(node.op, inputs, node.attrs).output, node.output.dtype)


def _decompose(node: Node, rewriter: Rewriter) -> Replacement:
    if not isinstance(node.op, Composite):
        return None
    if node.op in (*ROW_COMPOSITES, *MEASURING_COMPOSITES) and (axes := node.attrs["axes"]):
        (x,) = node.inputs
        is_row = all(size == 1 or axis in axes for axis, size in enumerate(x.shape) if axis > axes[0])
        if is_row and x.size != 0 and not dtypes.is_narrow(x.dtype):
            return None
    decomposed: Replacement = node.op.decompose(*node.inputs, **node.attrs)
    return decomposed
