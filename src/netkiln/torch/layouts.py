"""Strided tensors as views of dense ones, which fuse into the kernel that reads them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from netkiln import ops
from netkiln.ir import Size, Value
from netkiln.ops.indexing import positions
from netkiln.torch.memory import span

Ints: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """Where the elements of a tensor of `shape` are in a dense one of the shape `stored`.

    `axes` has, for each axis, the stored axis that it is the start of, or None if it does not move through memory. If
    the axes overlap or interleave, `stored` is flat and `strides` stands in place of `axes`.
    """

    shape: tuple[Size, ...]
    stored: tuple[Size, ...]
    axes: tuple[int | None, ...] = ()
    strides: tuple[Size, ...] = ()

    def with_sizes(self, change: Callable[[Size], Size]) -> "Layout":
        shape, stored, strides = (tuple(map(change, sizes)) for sizes in (self.shape, self.stored, self.strides))
        return Layout(shape, stored, self.axes, strides)

    def view(self, stored: Value) -> Value:
        if self.strides:
            offsets = [positions(self.shape, axis) * stride for axis, stride in enumerate(self.strides)]
            return ops.gather(stored, [sum(offsets[1:], offsets[0])])
        if self.shape == self.stored and self.axes == tuple(range(stored.rank)):
            return stored
        sizes = {axis: size for axis, size in zip(self.axes, self.shape, strict=True) if axis is not None}
        for axis in range(stored.rank):
            stored = ops.narrow(stored, axis, 0, sizes.get(axis, 1))
        ordered = ops.transpose(stored, [*sizes, *range(len(sizes), stored.rank)])
        moving = ops.reshape(ordered, [1 if axis is None else sizes[axis] for axis in self.axes])
        return ops.broadcast_to(moving, self.shape)


def layout_of(shape: Ints, strides: Ints) -> Layout:
    if is_dense(shape, strides, range(len(shape))):
        return Layout(shape, shape, tuple(range(len(shape))))
    moving = [axis for axis in memory_order(strides) if shape[axis] > 1 and strides[axis]]
    stored = [shape[axis] for axis in moving[:1]]
    for outer, inner in pairwise(moving):
        pitch, rest = divmod(strides[outer], strides[inner])
        if rest or pitch < shape[inner]:
            return Layout(shape, (span(shape, strides),), strides=strides)
        stored.append(pitch)
    stored += [strides[axis] for axis in moving[-1:] if strides[axis] > 1]
    return Layout(shape, tuple(stored), tuple(moving.index(a) if a in moving else None for a in range(len(shape))))


def memory_order(strides: Ints) -> Ints:
    """The axes, from the outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def dense_strides(shape: Ints, order: Sequence[int]) -> Ints:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Ints, strides: Ints, order: Sequence[int]) -> bool:
    axes = zip(shape, strides, dense_strides(shape, order), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in axes)


def dense_order(shape: Ints, strides: Ints) -> Ints | None:
    """The order of axes in which a tensor is dense, if there is one."""
    orders = tuple(range(len(shape))), memory_order(strides)
    return next((order for order in orders if is_dense(shape, strides, order)), None)


def broadcast_strides(own: Ints, strides: Ints, shape: Ints) -> Ints:
    return (0,) * (len(shape) - len(own)) + tuple(0 if n == 1 else s for n, s in zip(own, strides, strict=True))


def merge_axes(shape: Ints, order: Ints, operands: Sequence[Ints]) -> tuple[Ints, list[Ints]]:
    """The fewest axes that walk `shape` in `order`, and each operand's strides along them. One axis always stays.

    An element-wise operator thus needs one kernel for dense tensors, whatever their rank.
    """
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in (each for each in order if shape[each] != 1):
        column = [strides[axis] for strides in operands]
        if columns and columns[-1] == [stride * shape[axis] for stride in column]:
            sizes[-1], columns[-1] = sizes[-1] * shape[axis], column
        else:
            sizes.append(shape[axis])
            columns.append(column)
    return (tuple(sizes), list(zip(*columns, strict=True))) if sizes else ((1,), [(1,)] * len(operands))
