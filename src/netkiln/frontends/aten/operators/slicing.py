"""Taking tensors apart along an axis, and putting them together."""

import itertools
from collections.abc import Sequence

from netkiln import ops
from netkiln.frontends.aten.arguments import at_least, axis_of, fixed, require
from netkiln.frontends.aten.dtypes import converted, from_torch, promote_all
from netkiln.frontends.aten.errors import OutOfRange
from netkiln.frontends.aten.operators.shapes import view_op
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value, dim
from netkiln.ir.types import checking_indices
from netkiln.ops import movement
from netkiln.ops.core import with_size
from netkiln.ops.dynamic import checked, with_shape
from netkiln.ops.indexing import positions


def _axis(x: Value, axis: int) -> int:
    if not x.rank:
        raise OutOfRange("it cannot be applied to a 0-dim tensor")
    return axis_of(axis, x.rank)


def _from_front(index: Size, length: Size) -> Size:
    return index + length * dim.at_least(-1, index)


@view_op("slice")
def slice_of(x: Value, axis: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1) -> Value:
    x = at_least(x, step, 1, "slice step must be positive")
    return movement.slice_axis(x, _axis(x, axis), start, end, step)


@aten_op("slice_scatter")
def slice_scatter(
    x: Value, source: Value, axis: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Value:
    axis = _axis(x, axis)
    source = with_shape(converted(source, x.dtype), slice_of(x, axis, start, end, step).shape, "src")
    length, count = x.shape[axis], source.shape[axis]
    if count == length:
        return source
    first = dim.clamp(_from_front(0 if start is None else start, length), 0, length)

    def dilate(part: Value) -> Value:
        """Puts the elements in their places, with zeros between and around them."""
        spaced = movement.pad_axis(ops.expand_dims(part, axis + 1), axis + 1, 0, step - 1)
        merged = ops.reshape(spaced, with_size(part.shape, axis, count * step))
        return movement.pad_axis(merged, axis, first, length - first - count * step)

    return ops.where(dilate(ops.full(positions(source.shape, axis).shape, True, "bool")), dilate(source), x)


@aten_op("slice_backward")
def slice_backward(gradient: Value, shape: Sequence[Size], axis: int, start: Size, end: Size, step: Size) -> Value:
    return slice_scatter(ops.full(shape, 0, gradient.dtype), gradient, axis, start, end, step)


@view_op("select")
def select(x: Value, axis: int, index: Size) -> Value:
    axis = _axis(x, axis)
    length = x.shape[axis]
    if dim.bounds(dim.minimum(index + length, length - 1 - index))[1] < 0:
        raise OutOfRange(f"index {index} is out of bounds for dimension {axis} with size {length}")
    return ops.squeeze(ops.narrow(x, axis, _from_front(index, length), 1), axis)


@aten_op("select_scatter")
def select_scatter(x: Value, source: Value, axis: int, index: Size) -> Value:
    axis, replaced = _axis(x, axis), select(x, axis, index)
    source = with_shape(converted(source, x.dtype), replaced.shape, "src")
    position = _from_front(index, x.shape[axis])
    with checking_indices():
        x = at_least(x, dim.minimum(position, x.shape[axis] - 1 - position), 0, "the index is out of range")
    return ops.where(ops.equal(positions(x.shape, axis), position), ops.expand_dims(source, axis), x)


@aten_op("select_backward")
def select_backward(gradient: Value, shape: Sequence[Size], axis: int, index: Size) -> Value:
    return select_scatter(ops.full(shape, 0, gradient.dtype), gradient, axis, index)


@aten_op("narrow_copy")
def narrow_copy(x: Value, axis: int, start: Size, length: Size) -> Value:
    axis = _axis(x, axis)
    x = at_least(x, x.shape[axis], dim.maximum(start, -start), "start is out of range for a size of {0}", OutOfRange)
    return ops.narrow(x, axis, _from_front(start, x.shape[axis]), length)


@view_op("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Value, lengths: Sequence[Size], axis: int = 0) -> list[Value]:
    axis = _axis(x, axis)
    x = checked(x, lambda needs: needs.equal(sum(lengths), x.shape[axis], "the split sizes sum to {0}, not to {1}"))
    return movement.split(x, lengths, axis)


@aten_op("split.Tensor", "split_copy", "unsafe_split")
def split(x: Value, length: Size, axis: int = 0) -> list[Value]:
    total = x.shape[_axis(x, axis)]
    if total == 0:
        return [x]
    x = at_least(x, length, 1, "split_size must be positive, but is {0}")
    whole = fixed(dim.ceil_div(total, length), "the number of parts") - 1
    return split_with_sizes(x, [length] * whole + [total - length * whole], axis)


@view_op("unbind")
def unbind(x: Value, axis: int = 0) -> list[Value]:
    return [select(x, axis, index) for index in range(fixed(x.shape[_axis(x, axis)], "the number of parts"))]


@aten_op("cat", "prims::cat")
def cat(parts: Sequence[Value], axis: int = 0) -> Value:
    require(parts and all(part.rank for part in parts), "expected a non-empty list of tensors that are not 0-dim")
    dtype = promote_all(parts)
    kept = [ops.cast(part, dtype) for part in parts if part.shape != (0,)]  # those join with any shape
    return ops.concat(kept, axis_of(axis, kept[0].rank)) if kept else ops.cast(parts[0], dtype)


@aten_op("stack")
def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    require(parts, "expected a non-empty list of tensors")
    return ops.stack([ops.cast(part, promote_all(parts)) for part in parts], axis_of(axis, parts[0].rank + 1))


@aten_op("block_diag")
def block_diag(parts: Sequence[Value]) -> Value:
    require(all(part.rank <= 2 for part in parts), "Input tensors must have 2 or fewer dimensions")
    if not parts:
        return ops.full([1, 0], 0, from_torch(None))
    blocks = [ops.expand_dims(part, list(range(2 - part.rank))) for part in parts]
    ends = list(itertools.accumulate(block.shape[1] for block in blocks))
    return cat([movement.pad_axis(b, 1, end - b.shape[1], ends[-1] - end) for b, end in zip(blocks, ends, strict=True)])
