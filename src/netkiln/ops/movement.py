"""Operators that move elements and compute nothing. Most end up as index arithmetic in another kernel."""

import builtins
import itertools
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from netkiln.base import dtypes
from netkiln.base.dtypes import Array
from netkiln.base.errors import ModelError
from netkiln.ir import Dim, Needs, Operand, Shape, Size, TensorType, Value, dim
from netkiln.ir.node import OPERATORS
from netkiln.ir.types import checking_indices, format_shape
from netkiln.ops.core import (
    Axes,
    Primitive,
    SizeLike,
    as_shape,
    as_value,
    normalize_axes,
    normalize_axis,
    same_dtype,
    with_size,
)

Pads = tuple[tuple[Size, Size], ...]


def _need_valid(needs: Needs, shape: Shape) -> None:
    for size in shape:
        needs.at_least(size, 0, "an axis would have the size {0}")


def _reshape_type(needs: Needs, x: TensorType, shape: Shape) -> TensorType:
    _need_valid(needs, shape)
    shapes = f"{format_shape(x.shape)} to {format_shape(shape)}"
    needs.equal(x.size, dim.product(shape), f"cannot reshape {shapes}: {{0}} elements are not {{1}}")
    return TensorType(x.dtype, shape)


def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(shape)


RESHAPE = Primitive("reshape", _reshape_type, _reshape, _reshape)


def reshape(x: Value, shape: Iterable[SizeLike]) -> Value:
    """One size may be -1, which takes what is left."""
    target = as_shape(shape)
    if target.count(-1) > 1:
        raise ModelError(f"the shape {format_shape(target)} has more than one -1")
    if -1 in target:
        target = with_size(target, target.index(-1), _left_over(x.shape, [size for size in target if size != -1]))
    return x if target == x.shape else RESHAPE(x, shape=target)


def _left_over(shape: Shape, taken: list[Size]) -> Size:
    # Cancelling equal sizes first gives the answer even where one of them is 0.
    left = list(shape)
    for size in list(taken):
        if size in left:
            left.remove(size)
            taken.remove(size)
    return dim.product(left) // (1 if 0 in taken else dim.product(taken))


def expand_dims(x: Value, axes: SupportsIndex | Sequence[SupportsIndex]) -> Value:
    """Inserts axes of size 1, at positions that count in the result."""
    rank = x.rank + (len(axes) if isinstance(axes, Sequence) else 1)
    new, old = normalize_axes(axes, rank), iter(x.shape)
    if x.rank + len(new) != rank:
        raise ModelError(f"the axes {axes} name one axis twice")
    return reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


def squeeze(x: Value, axes: SupportsIndex | Iterable[SupportsIndex]) -> Value:
    dropped = normalize_axes(axes, x.rank)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def _transpose_type(needs: Needs, x: TensorType, order: Axes) -> TensorType:
    if sorted(order) != list(range(len(x.shape))):
        raise ModelError(f"{list(order)} is not an order of {len(x.shape)} axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in order))


def _transpose(x: Array, order: Axes) -> Array:
    return x.transpose(order)


TRANSPOSE = Primitive("transpose", _transpose_type, _transpose, _transpose)


def transpose(x: Value, order: Iterable[SupportsIndex]) -> Value:
    axes = tuple(normalize_axis(axis, x.rank) for axis in order)
    return x if axes == tuple(range(x.rank)) else TRANSPOSE(x, order=axes)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    moved = order.pop(normalize_axis(source, x.rank))
    order.insert(normalize_axis(destination, x.rank), moved)
    return transpose(x, order)


def _broadcast_type(needs: Needs, x: TensorType, shape: Shape) -> TensorType:
    if len(x.shape) > len(shape):
        raise ModelError(f"the shape {format_shape(x.shape)} cannot be broadcast to {format_shape(shape)}")
    _need_valid(needs, shape)
    for size, target in zip(reversed(x.shape), reversed(shape), strict=False):
        needs.stretchable(size, target)
    return TensorType(x.dtype, shape)


def _broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(x, shape)


BROADCAST = Primitive("broadcast", _broadcast_type, _broadcast, _broadcast)


def broadcast_to(x: Value, shape: Iterable[SizeLike]) -> Value:
    target = as_shape(shape)
    return x if target == x.shape else BROADCAST(x, shape=target)


def full(shape: Iterable[SizeLike], fill: Operand, dtype: DTypeLike) -> Value:
    return broadcast_to(as_value(fill, dtypes.as_dtype(dtype)), shape)


def _slice_type(needs: Needs, x: TensorType, axis: int, start: Size, size: Size, step: Size) -> TensorType:
    _need_valid(needs, (size,))
    last, length = start + (size - 1) * step, x.shape[axis]
    for position in (start, last):
        inside = dim.minimum(position, length - 1 - position)
        message = "a slice reaches index {0} of an axis of {1}"
        with checking_indices():
            needs.nonnegative(dim.maximum(-size, inside), message, position, length)
    return TensorType(x.dtype, with_size(x.shape, axis, size))


def _slice(x: Array, axis: int, start: int, size: int, step: int) -> Array:
    return np.take(x, start + step * np.arange(size), axis)


SLICE = Primitive("slice", _slice_type, _slice, _slice)
# The same, for bounds that were clamped to the axis and so need no check.
CLAMPED_SLICE = Primitive(
    "clamped_slice",
    lambda needs, x, axis, start, size, step: TensorType(x.dtype, with_size(x.shape, axis, size)),
    _slice,
    _slice,
)


def narrow(x: Value, axis: int, start: SizeLike, size: SizeLike, step: SizeLike = 1) -> Value:
    """`size` elements along `axis`: those at `start`, `start + step`, and so on. All must exist."""
    return _sliced(SLICE, x, normalize_axis(axis, x.rank), *as_shape((start, size, step)))


def slice_axis(x: Value, axis: int, start: SizeLike | None, stop: SizeLike | None, step: SizeLike = 1) -> Value:
    """Python's `start:stop:step` along `axis`: negative bounds count from the end, and bounds are clamped."""
    axis = normalize_axis(axis, x.rank)
    (stride,), length = as_shape([step]), x.shape[axis]
    if stride == 0:
        raise ModelError("a slice has the step 0")
    stride = dim.clamp(stride, -_FAR, _FAR) if isinstance(stride, int) else stride
    backward = dim.at_least(-1, stride)

    def position(bound: SizeLike | None, forward_default: Size, backward_default: Size) -> Size:
        if bound is None:
            return dim.select(backward, backward_default, forward_default)
        (index,) = as_shape([bound])
        index = dim.clamp(index, -_FAR, _FAR) if isinstance(index, int) else index
        return dim.clamp(index + length * dim.at_least(-1, index), -backward, length - backward)

    first, end = position(start, 0, length - 1), position(stop, length, -1)
    if backward == 0 and isinstance(start, int) and 0 <= start < _FAR and isinstance(stop, int) and stop < 0:
        first = start  # where clamping would move it the slice is empty, and so crops of crops stay simple
    sign = 1 - 2 * backward
    size = dim.maximum(dim.ceil_div((end - first) * sign, stride * sign), 0)
    return _sliced(CLAMPED_SLICE, x, axis, dim.simplify(first, x.shape), dim.simplify(size, x.shape), stride)


_FAR = 2**62  # beyond every axis, and small enough to add a size to


def _sliced(op: Primitive, x: Value, axis: int, start: Size, size: Size, step: Size) -> Value:
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    return op(x, axis=axis, start=start, size=size, step=step)


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, None, None, -1)


def _getitem(x: Value, key: object) -> Value:
    """NumPy's basic indexing: integers, slices, None and the ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    if Ellipsis in items:
        at, used = items.index(Ellipsis), sum(item is not None for item in items) - 1
        items[at : at + 1] = [builtins.slice(None)] * (x.rank - used)
    axis = 0
    for item in items:
        if item is None:
            x, axis = expand_dims(x, axis), axis + 1
        elif isinstance(item, builtins.slice):
            x, axis = slice_axis(x, axis, item.start, item.stop, 1 if item.step is None else item.step), axis + 1
        elif isinstance(item, SupportsIndex | Dim):
            (index,), length = as_shape([item]), x.shape[normalize_axis(axis, x.rank)]
            x = squeeze(narrow(x, axis, index + length * dim.at_least(-1, index), 1), axis)
        else:
            raise ModelError(f"cannot index a value with {item!r}; use ops.take")
    return x


OPERATORS["getitem"] = _getitem


def _pad_type(needs: Needs, x: TensorType, fill: TensorType, pads: Pads) -> TensorType:
    if len(pads) != len(x.shape) or fill.shape:
        raise ModelError(f"padding a tensor of rank {len(x.shape)} takes that many pairs, and one fill value")
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, pads, strict=True))
    _need_valid(needs, shape)
    return TensorType(same_dtype(x, fill), shape)


def _pad(x: Array, fill: Array, pads: tuple[tuple[int, int], ...]) -> Array:
    for axis, (before, after) in enumerate(pads):
        if before == after == 0:
            continue
        source = np.arange(-before, x.shape[axis] + after)
        inside = (source >= 0) & (source < x.shape[axis])
        padded = np.full((*x.shape[:axis], len(source), *x.shape[axis + 1 :]), fill, x.dtype)
        padded[(builtins.slice(None),) * axis + (inside,)] = np.take(x, source[inside], axis)
        x = padded
    return x


PAD = Primitive("pad", _pad_type, _pad, _pad)


def pad(x: Value, pads: Iterable[tuple[SizeLike, SizeLike]], fill: Operand = 0) -> Value:
    """Adds `(before, after)` elements to each axis. A negative number removes elements."""
    pairs = tuple(as_shape(pair) for pair in pads)
    return x if pairs == ((0, 0),) * x.rank else PAD(x, as_value(fill, x.dtype), pads=pairs)


def pad_axis(x: Value, axis: int, before: SizeLike, after: SizeLike, fill: Operand = 0) -> Value:
    axis = normalize_axis(axis, x.rank)
    return pad(x, [(before, after) if each == axis else (0, 0) for each in range(x.rank)], fill)


def _concat_type(needs: Needs, *parts: TensorType, axis: int) -> TensorType:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        if len(part.shape) != len(shape):
            raise ModelError(f"cannot join tensors of ranks {len(shape)} and {len(part.shape)}")
        for each, size in enumerate(part.shape):
            message = f"cannot join tensors whose sizes on axis {each} are {{0}} and {{1}}"
            shape[each] = shape[each] + size if each == axis else needs.equal(shape[each], size, message)
    return TensorType(same_dtype(*parts), tuple(shape))


def _concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


CONCAT = Primitive("concat", _concat_type, _concat, _concat)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise ModelError("there is nothing to join")
    axis = normalize_axis(axis, parts[0].rank)
    return parts[0] if len(parts) == 1 else CONCAT(*parts, axis=axis)


def split(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def tile(x: Value, counts: Sequence[Size]) -> Value:
    """Repeats the whole of each axis."""
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1 and size == 1:
            x = broadcast_to(x, [*before, count, *after])
        elif count != 1:
            copies = broadcast_to(expand_dims(x, axis), [*before, count, size, *after])
            x = reshape(copies, [*before, count * size, *after])
    return x


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([expand_dims(part, axis) for part in parts], axis)
