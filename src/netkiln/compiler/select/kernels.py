"""Chooses a group's kernel by its anchor. A group without one is a formula for each element."""

from collections.abc import Callable, Iterator

from netkiln.compiler.fuse.fused import Fused, Group
from netkiln.compiler.fuse.views import flatten, indices_for, position_of
from netkiln.compiler.lower.operators import (
    APPEND_KV,
    ATTENTION,
    DEPTHWISE_CONV,
    MERGE_PARTS,
    PACKED_CONV,
    PACKED_MATMUL,
    PAGED_ATTENTION,
    ROUND_ROWS,
    WINOGRAD_CONV,
)
from netkiln.compiler.select import gemm, kv_cache
from netkiln.compiler.select.attention import attention
from netkiln.compiler.select.builder import StepBuilder
from netkiln.compiler.select.reductions import reduction, row_kernel, true_positions
from netkiln.compiler.select.steps import Bands, Carry, Step
from netkiln.compiler.select.tracing import Tracer
from netkiln.compiler.select.windows import sliding_window
from netkiln.compiler.select.winograd import winograd
from netkiln.ir import Graph, Node, Op, Size, dim
from netkiln.kernels.core.formula import SizeOf, index
from netkiln.kernels.core.launch import KernelSpec
from netkiln.kernels.custom import Custom
from netkiln.kernels.elements import DrawRandomState, Map, Scatter
from netkiln.kernels.trees import TreeScores
from netkiln.lang import Target
from netkiln.ops.custom import CustomOp
from netkiln.ops.dynamic import RANDOM_STATE, TRUE_POSITIONS
from netkiln.ops.indexing import SCATTER
from netkiln.ops.linear import POOL
from netkiln.ops.movement import CONCAT
from netkiln.ops.reduction import REDUCE
from netkiln.ops.trees import TREE_SCORES


def steps_for(node: Node, fused: Fused, target: Target) -> Iterator[Step | Bands | Carry]:
    """The steps that compute the stored result of `node`."""
    result = node.outputs[0]
    if result.size == 0:
        return
    is_state = _updates_state(node, fused.graph)
    if node.op is CONCAT:
        start: Size = 0
        for number, (part, group) in enumerate(zip(node.inputs, fused.groups[node], strict=True)):
            if is_state and not number:
                yield Carry(part, result)
            elif part.size != 0:
                yield _compute(StepBuilder(result, part, group, fused, target, start))
            start += part.shape[node.attrs["axis"]]
    elif node.op is SCATTER:
        if is_state:
            if node.inputs[1].size != 0:  # an index out of range must fail before anything is written
                yield _scatter(StepBuilder(result, result, Group(), fused, target), node, writes=False)
            yield Carry(node.inputs[0], result)
        else:
            yield _compute(StepBuilder(result, node.inputs[0], Group(), fused, target))
        if node.inputs[1].size != 0:
            yield _scatter(StepBuilder(result, result, Group(), fused, target), node)
    else:
        yield _compute(StepBuilder(result, result, fused.groups[node][0], fused, target))


def _updates_state(node: Node, graph: Graph) -> bool:
    """Whether its result feeds its own first input, and starts with that input's bytes."""
    if node.op is not SCATTER and not (node.op is CONCAT and node.attrs["axis"] == 0):
        return False
    past = node.inputs[0]
    feeds = any((each.input, graph.outputs[each.output]) == (past.name, node.output) for each in graph.traits.state)
    return feeds and past in graph.inputs


def _compute(step: StepBuilder) -> Step | Bands:
    if step.result.op is RANDOM_STATE:
        step.operands.place(step.result, 0)
        return step.build(DrawRandomState())
    if isinstance(op := step.result.op, CustomOp):
        return step.build(_custom(step, op, step.result.node))
    if op is TREE_SCORES:
        return step.build(_trees(step, step.result.node))
    if anchor := step.group.anchor:
        if anchor.op is WINOGRAD_CONV:
            return winograd(step, anchor)
        return step.build(_KERNELS.get(anchor.op, row_kernel)(step, anchor))
    indices = indices_for(step.part.shape, "i")
    return step.build(Map.plan(indices, step.epilogue(position_of(indices)), step.part.dtype, step.target))


def _custom(step: StepBuilder, op: CustomOp, node: Node) -> Custom:
    operands = tuple((step.operands.place(value, 0)[0], value.type) for value in (node.output, *node.inputs))
    units = op.units(*(value.type for value in node.inputs), **node.attrs)
    return Custom(op, operands, tuple(node.attrs.items()), units)


def _trees(step: StepBuilder, node: Node) -> TreeScores:
    (x, _, roots, scores, _), width = node.inputs, dim.evaluate(node.inputs[3].shape[1], {})
    operands = tuple(step.operands.place(value, 0)[0] for value in (node.output, *node.inputs))
    (rows, features), (parts, trees) = x.shape, roots.shape
    return TreeScores(operands, scores.dtype, rows, features, parts, trees, width, **node.attrs)


def _scatter(step: StepBuilder, node: Node, *, writes: bool = True) -> Step:
    (x, updates, *selectors), tracer = node.inputs, Tracer(step.operands)
    indices = indices_for(updates.shape, "i")
    position = position_of(indices)
    destination = tracer.indexed(node, x, selectors, updates, position)
    if not writes:
        tracer.add(SizeOf(flatten(destination, x.shape)))
        selecting = indices[: len(indices) - (x.rank - len(selectors))]
        return step.build(
            Scatter(
                selecting or (index("only", 1),),
                tracer.formula().substitute(dict.fromkeys(indices[len(selecting) :], 0)),
                1,
            )
        )
    formula = tracer.store(step.result, destination, tracer.read(updates, position), node.attrs["combine"])
    return step.build(Scatter.plan(indices, formula, step.target))


_KERNELS: dict[Op, Callable[[StepBuilder, Node], KernelSpec]] = {
    PACKED_MATMUL: gemm.matmul,
    PACKED_CONV: gemm.conv,
    ROUND_ROWS: gemm.round_rows,
    ATTENTION: attention,
    APPEND_KV: kv_cache.append,
    PAGED_ATTENTION: kv_cache.attend,
    MERGE_PARTS: kv_cache.merge,
    DEPTHWISE_CONV: sliding_window,
    POOL: sliding_window,
    REDUCE: reduction,
    TRUE_POSITIONS: true_positions,
}
