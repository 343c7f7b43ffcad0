"""Gives each cached attention its place in a page, and makes it the three operators that have kernels."""

from dataclasses import replace

from netkiln.base.dtypes import FLOAT32, INT64, UINT8
from netkiln.base.state import PAGE_POSITIONS
from netkiln.compiler.lower.operators import APPEND_KV, MERGE_PARTS, PAGED_ATTENTION
from netkiln.formats.abi import ALIGNMENT
from netkiln.ir import Graph, Node, TensorType, dim
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.tile import choose_tile
from netkiln.kernels.paged_attention import PageLayout
from netkiln.lang import Target
from netkiln.ops.core import constant
from netkiln.ops.kv_cache import CACHED_ATTENTION, SPAN

_MANY = dim.symbol("rows")


def lower_kv_cache(graph: Graph, target: Target) -> Graph:
    used = 0

    def lower(node: Node, rewriter: Rewriter) -> Replacement:
        nonlocal used
        if node.op is not CACHED_ATTENTION:
            return None
        query, key, value, spans, sessions, *sinks = node.inputs
        layout, tokens = _layout(node, target), query.shape[0]
        place = spans, sessions, constant([used], INT64)
        used += layout.nbytes
        appended = APPEND_KV(key, value, *place, type=TensorType(UINT8, (1,)), layout=layout)
        count = layout.parts(tokens, sessions.shape[0], sessions.shape[1] - SPAN)
        type = TensorType(FLOAT32, (tokens, layout.heads, count, layout.part_size))
        parts = PAGED_ATTENTION(query, appended, *place, type=type, layout=layout, scoring=node.attrs["scoring"])
        return MERGE_PARTS(parts, *sinks, type=node.output.type, layout=layout)

    return rewrite(graph, lower) if any(node.op is CACHED_ATTENTION for node in graph.nodes) else graph


def page_bytes(lowered: Graph) -> int:
    """Not 0 while there are sessions to describe, even if no output needs their attention."""
    nbytes = sum(node.attrs["layout"].nbytes for node in lowered.nodes if node.op is APPEND_KV)
    return int(nbytes or ALIGNMENT * bool(lowered.traits.sequence_input))


def _layout(node: Node, target: Target) -> PageLayout:
    query, _, value, *_ = node.inputs
    heads, depth, kv_heads, columns = (dim.evaluate(size, {}) for size in (*query.shape[1:], *value.shape[1:]))
    microkernel = micro.cheapest(target, lambda each: (each.left, each.right) == (FLOAT32, node.attrs["dtype"]))
    assert microkernel
    key_tile = choose_tile(target, microkernel, rows=_MANY, depth=depth, columns=PAGE_POSITIONS)
    if PAGE_POSITIONS % key_tile.columns:
        key_tile = replace(key_tile, vectors=2)
    value_tile = choose_tile(target, microkernel, rows=_MANY, depth=PAGE_POSITIONS, columns=columns)
    return PageLayout(heads, kv_heads, depth, columns, key_tile, value_tile)
