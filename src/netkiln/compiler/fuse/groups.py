"""Decides which values are stored. Every other value is computed inside the kernel that uses it.

The graph is walked from its outputs. A value joins the group that uses it if that group reads each of its
elements once and no other group reads it. Views cost nothing, so they join every group that uses them. A group
may take one anchor, such as a matrix product, and the rest of the group is then its epilogue.
"""

from dataclasses import dataclass, replace

from netkiln.base.dtypes import INT8, UINT8
from netkiln.compiler.fuse.fused import Fused, Group
from netkiln.compiler.fuse.views import VIEWS, behind_view, flatten, indices_for, position_of, through_view
from netkiln.compiler.lower.operators import (
    ATTENTION,
    DEPTHWISE_CONV,
    FORMULA_INPUTS,
    GEMMS,
    PACKED_WEIGHTS,
    ROUND_ROWS,
)
from netkiln.ir import Graph, Node, Value, dim
from netkiln.kernels.core.formula import lane_slope
from netkiln.lang.casts import BFLOAT16
from netkiln.ops.core import CONSTANT, PLACEHOLDER, SIZES
from netkiln.ops.custom import CustomOp
from netkiln.ops.dynamic import TRUE_POSITIONS
from netkiln.ops.elementwise import CAST, Elementwise, multiply, subtract
from netkiln.ops.indexing import GATHER, IOTA, SCATTER
from netkiln.ops.linear import POOL
from netkiln.ops.movement import CONCAT, PAD, RESHAPE, TRANSPOSE
from netkiln.ops.nn import MEASURING_COMPOSITES, ROW_COMPOSITES
from netkiln.ops.reduction import CUMULATIVE, REDUCE, TOP_INDICES
from netkiln.ops.trees import TREE_SCORES

_READ_ONCE = (REDUCE, CUMULATIVE, TOP_INDICES, TRUE_POSITIONS, ROUND_ROWS, *ROW_COMPOSITES, *MEASURING_COMPOSITES)
_ANCHORS = (*GEMMS, ATTENTION, DEPTHWISE_CONV, POOL, *FORMULA_INPUTS, *_READ_ONCE)

# These bound the size of a kernel, and so keep compile time linear.
_MOST_NODES = 64
_MOST_DEPTH = 80
_MOST_VIEWS = 8  # that a GEMM reads through
_MOST_PICKED = 8  # sizes, among which a formula picks
_MOST_PLANAR_TAPS = 12  # of a depthwise convolution, beyond which transposing its picture twice repays itself
_LEAST_TRANSPOSED = 8  # channels


@dataclass(frozen=True)
class _Reading:
    """One way in which a group reads a value."""

    group: Group
    path: object = None  # equal for readings at the same positions
    moves: tuple[Node, ...] | None = ()  # None unless each element goes to exactly one of the group's results
    repeats: bool = False

    def through(self, node: Node, *, repeats: bool = False) -> "_Reading":
        moves = (node, *self.moves) if self.moves is not None and node.op in (RESHAPE, TRANSPOSE) else None
        return _Reading(self.group, object(), moves, self.repeats or repeats)


def find_groups(graph: Graph) -> Fused:
    return _Fuser(graph).fused


def widens(node: Node, steps: int = 2) -> bool:
    """Widening or dequantizing again for each reader is cheaper than storing several times the bytes."""
    if node.op is CAST:
        return node.inputs[0].dtype in (INT8, UINT8, BFLOAT16) and node.output.dtype.itemsize >= 4
    is_step = steps > 0 and node.op in (subtract, multiply) and node.inputs[1].size == 1
    return is_step and widens(node.inputs[0].node, steps - 1)


def _wants_channels_last(node: Node) -> bool:
    """Whether its vectors must lie along its last axis, so that a transposition is best left to a kernel of its own."""
    if node.op is DEPTHWISE_CONV:
        taps = dim.bounds(dim.product(node.inputs[1].shape[:-1]))[1]
        return taps > _MOST_PLANAR_TAPS and dim.bounds(node.output.shape[-1])[1] >= _LEAST_TRANSPOSED
    return node.op in GEMMS and dim.bounds(node.output.shape[-1])[1] >= _LEAST_TRANSPOSED


def _scatters(value: Value, moves: tuple[Node, ...]) -> bool:
    """Whether those views take neighbours along its last axis apart."""
    if all(move.op is RESHAPE for move in moves) or value.size == 0:
        return False
    indices = indices_for(value.shape, "i")
    position = position_of(indices)
    for move in moves:
        position = through_view(move, position)
    slope = lane_slope(flatten(position, moves[-1].output.shape), indices[-1], _LEAST_TRANSPOSED // 2)
    return slope is not None and dim.bounds(slope)[1] > 1


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.fused = Fused(graph, set(graph.outputs.values()))
        self.readings: dict[Value, list[_Reading]] = {}
        self.depths: dict[Value, int] = {}
        self.operands = {value for node in graph.nodes for value in node.inputs}
        for node in reversed(graph.nodes):
            self.place(node)

    def place(self, node: Node) -> None:
        stored, groups = self.fused.stored, self.fused.groups
        if node.op in (PLACEHOLDER, CONSTANT, PACKED_WEIGHTS) or node.binds or node.subgraphs:
            stored.update(node.outputs, node.inputs)
            return
        if isinstance(node.op, CustomOp) or node.op is TREE_SCORES:
            stored.update(node.outputs, node.inputs)
            groups[node] = [Group()]
            return
        value, *statistics = node.outputs
        stored.update(statistics)
        readings = self.readings.get(value, [])
        # In another's group the node would run late, perhaps after what reads its statistics.
        runs_in_turn = not readings or not self.operands.isdisjoint(statistics)
        if value in stored or (statistics and runs_in_turn) or not self.can_join(node, readings):
            stored.add(value)
            self.depths[value] = 0
            groups[node] = [Group() for _ in range(len(node.inputs) if node.op is CONCAT else 1)]
            readings = [_Reading(group) for group in groups[node]]
        if node.op is CONCAT:
            for part, reading in zip(node.inputs, readings, strict=True):
                self.read(part, reading, node)
            return
        for reading in readings:
            reading.group.size += node.op not in VIEWS
            reading.group.has_gather |= node.op is GATHER
            if node.op in _ANCHORS:
                reading.group.anchor, reading.group.moves = node, reading.moves or ()
            self.read_inputs(node, reading)

    def can_join(self, node: Node, readings: list[_Reading]) -> bool:
        if node.op in (IOTA, SIZES):
            return node.op is IOTA or dim.bounds(node.output.size)[1] <= _MOST_PICKED
        if self.depths.get(node.outputs[0], 0) > _MOST_DEPTH:
            return False
        if node.op in VIEWS or widens(node):
            return True
        (reading, *others) = readings
        if others or reading.group.size >= _MOST_NODES:
            return False
        if node.op in _ANCHORS:
            if reading.moves is None or reading.group.anchor is not None:
                return False
            return not (_wants_channels_last(node) and _scatters(node.outputs[0], reading.moves))
        is_formula = isinstance(node.op, Elementwise) or node.op in (PAD, GATHER)
        return is_formula and (not reading.repeats or node.output.size == 1)

    def read(self, value: Value, reading: _Reading, reader: Node) -> None:
        readings = self.readings.setdefault(value, [])
        if reading not in readings and len(readings) < 2:  # two are as many as more
            readings.append(reading)
        self.depths[value] = max(self.depths.get(value, 0), self.depths[reader.outputs[0]] + 1)

    def read_inputs(self, node: Node, reading: _Reading) -> None:
        if node.op in GEMMS:
            self.fused.sources[node] = [self.address(value, n > 0) for n, value in enumerate(node.inputs)]
            return
        result = node.outputs[0]
        for position, value in enumerate(node.inputs):
            is_first = position == 0
            if node.op in FORMULA_INPUTS:
                self.read(value, reading.through(node), node)
                self.fused.stored.update([value] if position >= FORMULA_INPUTS[node.op] else [])
            elif (
                isinstance(node.op, Elementwise) or (node.op is SCATTER and is_first)
            ) and value.shape == result.shape:
                self.read(value, replace(reading, moves=None) if node.op is SCATTER else reading, node)
            elif node.op is SCATTER:
                self.read(value, _Reading(Group(), moves=None, repeats=value.size != node.inputs[1].size), node)
            elif node.op is ATTENTION:
                is_shared = position > 2 or dim.product(value.shape[:-2]) != dim.product(result.shape[:-2])
                self.read(value, reading.through(node, repeats=is_shared), node)
            elif node.op in (DEPTHWISE_CONV, POOL) or (node.op is GATHER and is_first):
                self.read(value, reading.through(node, repeats=True), node)
                if (
                    _wants_channels_last(node)
                    and value.op is TRANSPOSE
                    and _scatters(value.node.inputs[0], (value.node,))
                ):
                    self.fused.stored.add(value)
            else:
                shrinks = is_first and (node.op in (PAD, *_READ_ONCE) or "step" in node.attrs)
                self.read(value, reading.through(node, repeats=not shrinks and value.size != result.size), node)

    def address(self, value: Value, dense: bool) -> Value:
        """Stores what `value` is a view of, if its rows (or all of it, if `dense`) are contiguous there, or itself."""
        indices = indices_for(value.shape, "i")
        source, position = value, position_of(indices)
        for _ in range(_MOST_VIEWS):
            if source.op in VIEWS:
                source, position = source.node.inputs[0], behind_view(source.node, position)
        offset = flatten(position, source.shape)
        if dense:
            suits = offset == flatten(position_of(indices), value.shape)
        else:
            by_last = dim.linear_in(offset, indices[-1])
            suits = value.shape[-1] == 1 or (by_last is not None and by_last[1] == 1)
        source = source if suits else value
        self.fused.stored.add(source)
        return source
