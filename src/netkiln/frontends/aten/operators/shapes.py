"""Views, and other operators that change a shape. In a graph a view and its `_copy` are the same."""

from collections.abc import Callable, Sequence

import torch

from netkiln import ops
from netkiln.base.dtypes import INT64
from netkiln.frontends.aten.arguments import at_least, at_least_1d, axes_of, axis_of, flat, require
from netkiln.frontends.aten.dtypes import Weak, from_torch, tensor_of
from netkiln.frontends.aten.registry import Lowering, aten_op
from netkiln.ir import Size, Value, dim
from netkiln.ops.dynamic import with_shape
from netkiln.ops.indexing import positions, windows
from netkiln.ops.movement import inverse_order, tile
from netkiln.ops.numerics import floored_remainder
from netkiln.ops.selection import nonzero


def view_op(name: str, *others: str) -> Callable[[Lowering], Lowering]:
    return aten_op(name, f"{name}_copy", *others)


@view_op("alias", "detach", "detach_copy", "lift", "lift_fresh", "lift_fresh_copy", "clone", "_lazy_clone")
@aten_op("_conj", "_conj_physical", "prims::view_of", "prims::clone")
def identity(x: Value) -> Value:
    return x


@aten_op("view.default", "view_copy.default", "_unsafe_view", "reshape", "_reshape_copy", "prims::reshape")
def view(x: Value, shape: Sequence[Size]) -> Value:
    require(not (-1 in shape and 0 in shape), f"cannot reshape to {list(shape)}: the -1 could be any size")
    return ops.reshape(x, shape)


@view_op("_reshape_alias")
def reshape_alias(x: Value, shape: Sequence[Size], strides: Sequence[Size]) -> Value:
    return ops.reshape(x, shape)


@view_op("expand")
def expand(x: Value, shape: Sequence[Size], *, implicit: bool = False) -> Value:
    require(len(shape) >= x.rank, f"cannot expand {x.type} to {len(shape)} dimensions")
    old = (-1,) * (len(shape) - x.rank) + x.shape
    return ops.broadcast_to(x, [kept if size == -1 else size for kept, size in zip(old, shape, strict=True)])


@aten_op("prims::broadcast_in_dim")
def broadcast_in_dim(x: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
    return ops.broadcast_to(ops.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)


@view_op("permute", "prims::transpose")
def permute(x: Value, order: Sequence[int]) -> Value:
    return ops.transpose(x, [axis_of(axis, x.rank) for axis in order])


@view_op("transpose")
def transpose(x: Value, first: int, second: int) -> Value:
    first, second = axis_of(first, x.rank), axis_of(second, x.rank)
    return ops.transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


@view_op("t")
def t(x: Value) -> Value:
    require(x.rank <= 2, f"t() expects a tensor with <= 2 dimensions, but self is {x.rank}D")
    return transpose(x, 0, -1)


@view_op("squeeze", "prims::squeeze")
def squeeze(x: Value, axes: int | Sequence[int] | None = None) -> Value:
    """A symbolic size stays: PyTorch traces with symbols only for sizes that are not 1."""
    named = () if isinstance(axes, Sequence) and not axes else axes_of(axes, x.rank)
    return ops.squeeze(x, [axis for axis in named if x.shape[axis] == 1])


@view_op("unsqueeze")
def unsqueeze(x: Value, axis: int) -> Value:
    return ops.expand_dims(x, axis_of(axis, x.rank + 1))


@view_op("unfold")
def unfold(x: Value, axis: int, size: Size, step: int) -> Value:
    require(step > 0, f"step is {step} but must be > 0")
    axis, rows = axis_of(axis, x.rank), at_least_1d(x)
    rows = at_least(rows, rows.shape[axis], size, "maximum size for tensor at that dimension is {0} but size is {1}")
    result = ops.move_axis(windows(rows, axis, (rows.shape[axis] - size) // step + 1, size, step), axis + 1, -1)
    return result if x.rank else result[0]


@aten_op("unfold_backward")
def unfold_backward(gradient: Value, shape: Sequence[Size], axis: int, size: Size, step: int) -> Value:
    if not shape:
        return ops.reduce_sum(gradient, keepdims=False)
    axis = axis_of(axis, len(shape))
    updates = ops.move_axis(ops.move_axis(gradient, axis, 0), -1, 1)
    targets = ops.expand_dims(ops.iota(updates.shape[0]) * step, 1) + ops.iota(size)
    zeros = ops.move_axis(ops.full(shape, 0, gradient.dtype), axis, 0)
    return ops.move_axis(ops.scatter(zeros, [targets], updates, "add"), 0, axis)


@aten_op("repeat")
def repeat(x: Value, counts: Sequence[Size]) -> Value:
    require(len(counts) >= x.rank, "Number of dimensions of repeat dims can not be smaller than that of the tensor")
    return tile(ops.expand_dims(x, range(len(counts) - x.rank)), counts)


@aten_op("flip", "prims::rev")
def flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes_of(axes, x.rank) if axes else ():
        x = ops.flip(x, axis)
    return x


@aten_op("roll")
def roll(x: Value, shifts: Sequence[Size | Weak], axes: Sequence[int] = ()) -> Value:
    require(shifts and len(shifts) == (len(axes) or 1), "shifts and dimensions must align")
    if not axes:
        return ops.reshape(roll(flat(x), shifts, [0]), x.shape)
    rows = at_least_1d(x)
    for shift, axis in zip(shifts, (axis_of(axis, x.rank) for axis in axes), strict=True):
        length, period = rows.shape[axis], dim.maximum(rows.shape[axis], 1)
        steps = floored_remainder(shift.value, tensor_of(period)) if isinstance(shift, Weak) else shift % period
        rows = ops.take(rows, ops.iota(length) - steps, axis)
    return ops.reshape(rows, x.shape)


def _register_triangle(name: str, is_kept: Callable[[Value, Size], Value]) -> None:
    """`is_kept` compares the diagonal that an element is on with the one at the triangle's edge."""

    @aten_op(name)
    def triangle(x: Value, diagonal: Size = 0) -> Value:
        require(x.rank >= 2, "the input tensor must have at least 2 dimensions")
        return ops.where(is_kept(positions(x.shape, -1) - positions(x.shape, -2), diagonal), x, 0)

    @aten_op(f"{name}_indices")
    def indices(rows: Size, columns: Size, offset: int = 0, *, dtype: torch.dtype | None = None) -> Value:
        kept = is_kept(ops.iota(columns) - ops.iota(rows)[:, None], offset)
        return ops.cast(nonzero(kept, 0), from_torch(dtype, INT64))


_register_triangle("tril", lambda offset, edge: offset <= edge)
_register_triangle("triu", lambda offset, edge: offset >= edge)


def _diagonal_axes(rank: int, first: int, second: int) -> list[int]:
    """The order that puts the two axes in front."""
    pair = [axis_of(first, rank), axis_of(second, rank)]
    require(pair[0] != pair[1], f"diagonal dimensions cannot be identical {first}, {second}")
    return pair + [axis for axis in range(rank) if axis not in pair]


def _diagonal_indices(rows: Size, columns: Size, offset: int) -> list[Value]:
    down, across = max(-offset, 0), max(offset, 0)
    steps = ops.iota(dim.maximum(dim.minimum(rows - down, columns - across), 0))
    return [steps + down, steps + across]


@view_op("diagonal")
def diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    front = ops.transpose(x, _diagonal_axes(x.rank, first, second))
    return ops.move_axis(ops.gather(front, _diagonal_indices(front.shape[0], front.shape[1], offset)), 0, -1)


@aten_op("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    order = _diagonal_axes(x.rank, first, second)
    front = ops.transpose(x, order)
    indices = _diagonal_indices(front.shape[0], front.shape[1], offset)
    source = with_shape(ops.cast(source, x.dtype), (*front.shape[2:], indices[0].size), "src")
    written = ops.scatter(front, indices, ops.move_axis(source, -1, 0))
    return ops.transpose(written, inverse_order(order))


@aten_op("diagonal_backward")
def diagonal_backward(gradient: Value, shape: Sequence[Size], offset: int, first: int, second: int) -> Value:
    return diagonal_scatter(ops.full(shape, 0, gradient.dtype), gradient, offset, first, second)


@aten_op("diag_embed")
def diag_embed(x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    require(x.rank, "diag_embed takes a tensor of at least 1 dimension")
    order, side = _diagonal_axes(x.rank + 1, first, second), x.shape[-1] + abs(offset)
    sizes = dict(zip(order, (side, side, *x.shape[:-1]), strict=True))
    return diagonal_backward(x, [sizes[axis] for axis in sorted(sizes)], offset, first, second)
