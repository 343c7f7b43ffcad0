"""Keeps the channels last through the reshapes of upsampling, shuffling and group normalization."""

import itertools
import operator

from netkiln.ir import Node, Shape, Size, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter
from netkiln.ops import nn
from netkiln.ops.movement import RESHAPE, TRANSPOSE, reshape, transpose


def sink_through_reshapes(node: Node, rewriter: Rewriter) -> Replacement:
    if node.op is nn.standardize:
        return _group_norm(node)
    if node.op is not RESHAPE or (x := node.inputs[0]).op is not TRANSPOSE or x.size == 0:
        return None
    order, shape = x.node.attrs["order"], node.output.shape
    groups = _groups(x.shape, shape)
    if any(min(len(before), len(after)) != 1 for before, after in groups):
        return None
    groups.sort(key=lambda group: min(order[axis] for axis in group[0]))
    stored = [order[axis] for before, _ in groups for axis in before]
    placed = [axis for _, after in groups for axis in after]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        placed.insert(placed.index(axis - 1) + 1 if axis else 0, axis)
    source = x.node.inputs[0]
    if stored != sorted(stored):  # elements must move, which is worth it only to keep a picture's layout
        if len(shape) < 4 or placed != [0, *range(2, len(shape)), 1]:
            return None
        source = transpose(source, [*(axis for axis in range(source.rank) if axis not in stored), *stored])
    elif placed == sorted(placed) or not _moves_the_last_axis(x):
        return None
    undo = [placed.index(axis) for axis in range(len(shape))]
    return transpose(reshape(source, [shape[axis] for axis in placed]), undo)


def _moves_the_last_axis(x: Value) -> bool:
    order = [x.node.attrs["order"][axis] for axis, size in enumerate(x.shape) if size != 1] if x.op is TRANSPOSE else []
    return bool(order) and order[-1] != max(order)


def _groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes, but those of size 1, that hold the same elements in both shapes."""

    def ends(shape: Shape) -> dict[Size, int]:
        counts = itertools.accumulate(shape, operator.mul)
        return {count: axis + 1 for axis, count in enumerate(counts) if shape[axis] != 1}

    def axes(shape: Shape, start: int, stop: int) -> list[int]:
        return [axis for axis in range(start, stop) if shape[axis] != 1]

    first, second = ends(before), ends(after)
    cuts = [(0, 0), *((first[count], second[count]) for count in first if count in second)]
    if dim.product(before) != dim.product(after):  # equal only by a requirement
        cuts = [(0, 0), (len(before), len(after))]
    return [(axes(before, a, c), axes(after, b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def _group_norm(node: Node) -> Value | None:
    """Leaves a group's channels and pixels as axes of their own."""
    (x,) = node.inputs
    if x.op is not RESHAPE or x.rank != 3 or node.attrs["axes"] != (2,) or not _moves_the_last_axis(x.node.inputs[0]):
        return None
    picture, groups = x.node.inputs[0], x.shape[1]
    batch, channels, *pixels = picture.shape
    if batch != x.shape[0] or not isinstance(groups, int) or not groups or channels % groups != 0 or not pixels:
        return None
    split = reshape(picture, [batch, groups, channels // groups, *pixels])
    return reshape(nn.standardize(split, axes=tuple(range(2, split.rank)), epsilon=node.attrs["epsilon"]), x.shape)
