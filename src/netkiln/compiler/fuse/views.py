"""Where an element of a value lies in the values that it is a view of."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import TypeAlias

from netkiln.ir import Node, Shape, Size, dim
from netkiln.kernels.core.formula import Index, index
from netkiln.ops.movement import BROADCAST, CLAMPED_SLICE, RESHAPE, SLICE, TRANSPOSE

Position: TypeAlias = tuple[Size, ...]

VIEWS = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, CLAMPED_SLICE)


def indices_for(shape: Sequence[Size], prefix: str) -> tuple[Index, ...]:
    return tuple(index(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def position_of(indices: Sequence[Index]) -> Position:
    return tuple(each.at for each in indices)


def flatten(position: Sequence[Size], shape: Shape) -> Size:
    offset: Size = 0
    for coordinate, size in zip(position, shape, strict=True):
        offset = offset * size + coordinate
    return offset


def unflatten(offset: Size, shape: Shape) -> Position:
    if all(size == 1 for size in shape) or 0 in shape:
        return (0,) * len(shape)
    if all(size == 1 for size in shape[:-1]):
        return (*(0,) * len(shape[:-1]), offset)
    outer = offset // shape[-1]
    return (*unflatten(outer, shape[:-1]), offset - outer * shape[-1])


def reshaped(position: Position, shape: Shape, other: Shape) -> Position:
    """The same element's position in the shape `other`. Axes that keep apart in both shapes are not mixed."""
    ends = {size: end for end, size in enumerate(accumulate(other, mul), 1)}
    result: list[Size] = []
    start = 0
    for end, size in enumerate(accumulate(shape[:-1], mul), 1):
        if len(result) < ends.get(size, 0) < len(other):
            result += unflatten(flatten(position[start:end], shape[start:end]), other[len(result) : ends[size]])
            start = end
    return (*result, *unflatten(flatten(position[start:], shape[start:]), other[len(result) :]))


def broadcast_position(position: Position, shape: Shape, source: Shape) -> Position:
    """The position in `source` that is broadcast to `position` in `shape`."""
    skipped = len(shape) - len(source)
    axes = zip(position[skipped:], shape[skipped:], source, strict=True)
    return tuple(at if size == own else at * dim.at_least(own, 2) for at, size, own in axes)


def behind_view(view: Node, position: Position) -> Position:
    shape, source = view.output.shape, view.inputs[0].shape
    if view.op is RESHAPE:
        return reshaped(position, shape, source)
    if view.op is TRANSPOSE:
        return tuple(position[view.attrs["order"].index(axis)] for axis in range(len(shape)))
    if view.op is BROADCAST:
        return broadcast_position(position, shape, source)
    axis = view.attrs["axis"]
    return (*position[:axis], view.attrs["start"] + position[axis] * view.attrs["step"], *position[axis + 1 :])


def through_view(view: Node, position: Position) -> Position:
    """The inverse of `behind_view`, for a reshape or a transposition."""
    if view.op is RESHAPE:
        return reshaped(position, view.inputs[0].shape, view.output.shape)
    return tuple(position[axis] for axis in view.attrs["order"])
