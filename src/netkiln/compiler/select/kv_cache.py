"""Describes the operators of cached attention to their kernels."""

from netkiln.compiler.fuse.views import indices_for, position_of
from netkiln.compiler.select.builder import StepBuilder
from netkiln.ir import Node
from netkiln.kernels.core.formula import index
from netkiln.kernels.paged_attention import AppendKV, Cache, MergeParts, PagedAttention
from netkiln.ops.kv_cache import SPAN


def append(step: StepBuilder, node: Node) -> AppendKV:
    keys, values, *_ = node.inputs
    token, kv_head, depth = indices_for(keys.shape, "i")
    column = index("column", values.shape[2])
    step.operands.place(step.result, 0)  # which only puts the attention after this
    return AppendKV(
        cache=_cache(step, node),
        token=token,
        kv_head=kv_head,
        depth=depth,
        column=column,
        keys=step.source(keys, position_of((token, kv_head, depth))),
        values=step.source(values, position_of((token, kv_head, column))),
    )


def attend(step: StepBuilder, node: Node) -> PagedAttention:
    queries, appended, *_ = node.inputs
    token, head, depth = indices = indices_for(queries.shape, "i")
    step.operands.place(appended, 0)
    return PagedAttention(
        cache=_cache(step, node),
        token=token,
        head=head,
        depth=depth,
        parts=node.output.shape[2],
        queries=step.source(queries, position_of(indices)),
        scoring=node.attrs["scoring"],
        result=step.operands.place(step.result, 0)[0],
    )


def merge(step: StepBuilder, node: Node) -> MergeParts:
    parts, *sinks = node.inputs
    token, head, column = indices = indices_for(node.output.shape, "i")
    return MergeParts(
        layout=node.attrs["layout"],
        token=token,
        head=head,
        column=column,
        parts=parts.shape[2],
        source=step.operands.place(parts, 0)[0],
        sinks=step.source(sinks[0], (head.at,)) if sinks else None,
        epilogue=step.epilogue(position_of(indices)),
    )


def _cache(step: StepBuilder, node: Node) -> Cache:
    spans, sessions, offset = (step.operands.place(value, 0)[0] for value in node.inputs[2:])
    sequences, columns = node.inputs[3].shape
    return Cache(node.attrs["layout"], sequences, columns - SPAN, spans, sessions, offset)
