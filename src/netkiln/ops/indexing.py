"""Operators that read or write at positions that data gives.

A negative index counts from the end. One that is out of range makes the run fail with an error.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import INT64, Array
from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Shape, Size, TensorType, Value, dim
from netkiln.ir.types import checking_indices
from netkiln.ops.core import Primitive, SizeLike, as_shape, as_sizes, normalize_axis, same_dtype
from netkiln.ops.elementwise import cast
from netkiln.ops.movement import broadcast_to, expand_dims, narrow, reshape

Combine = Literal["replace", "add", "multiply", "maximum", "minimum"]

OUT_OF_RANGE = "index {0} is out of range for an axis of size {1}"


def _iota_type(needs: Needs, size: Size) -> TensorType:
    needs.at_least(size, 0, "a range would have {0} elements")
    return TensorType(INT64, (size,))


IOTA = Primitive("iota", _iota_type, lambda size: np.arange(size))


def iota(size: SizeLike) -> Value:
    """0, 1, ..., `size - 1`, as int64."""
    return IOTA(size=as_shape([size])[0])


def positions(shape: Shape, axis: int) -> Value:
    """Each element's index along `axis`, in a shape that broadcasts to `shape`."""
    axis = normalize_axis(axis, len(shape))
    return reshape(iota(shape[axis]), [size if each == axis else 1 for each, size in enumerate(shape)])


def _indexed_shape(needs: Needs, x: TensorType, indices: Sequence[TensorType]) -> Shape:
    if not 0 < len(indices) <= len(x.shape):
        raise ModelError(f"a tensor of rank {len(x.shape)} cannot take {len(indices)} indices")
    if any(index.dtype != INT64 for index in indices):
        raise ModelError("indices must be integers")
    common = needs.broadcast(*(index.shape for index in indices))
    for size in x.shape[: len(indices)]:
        with checking_indices():
            needs.nonnegative(dim.maximum(size - 1, -dim.product(common)), "cannot index an axis of size {0}", size)
    return common + x.shape[len(indices) :]


def _checked(shape: tuple[int, ...], indices: Sequence[Array]) -> tuple[Array, ...]:
    for index, size in zip(np.broadcast_arrays(*indices), shape, strict=False):
        wrong = index[(index < -size) | (index >= size)]
        if wrong.size:
            raise IndexError(OUT_OF_RANGE.format(wrong.flat[0], size))
    return tuple(indices)


def _gather_type(needs: Needs, x: TensorType, *indices: TensorType, axis: int) -> TensorType:
    return TensorType(x.dtype, x.shape[:axis] + _indexed_shape(needs, TensorType(x.dtype, x.shape[axis:]), indices))


def _gather(x: Array, *indices: Array, axis: int) -> Array:
    return np.asarray(x[(slice(None),) * axis + _checked(x.shape[axis:], indices)], x.dtype)


def _gather_sizes(x: Array, *indices: Array, axis: int) -> Array | None:
    if all(isinstance(entry, int) for index in indices for entry in index.flat):
        try:
            return _gather(x, *(index.astype(np.int64) for index in indices), axis=axis)
        except IndexError:
            pass  # an error only if this node ever runs
    return None


# The indices select on consecutive axes from `axis` on, and their common shape takes those axes' place.
GATHER = Primitive("gather", _gather_type, _gather, _gather_sizes)


def _as_indices(indices: Sequence[Value]) -> list[Value]:
    return [cast(index, INT64) if dtypes.is_integer(index.dtype) else index for index in indices]


def gather(x: Value, indices: Sequence[Value]) -> Value:
    """NumPy's `x[indices[0], indices[1], ...]`: the indices broadcast together and select on the leading axes."""
    return GATHER(x, *_as_indices(indices), axis=0)


def take(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take`."""
    axis = normalize_axis(axis, x.rank)
    entries = as_sizes(indices)
    if entries is not None and entries.size == 1 and as_sizes(x) is None:
        (index,) = entries.flat
        start = index + x.shape[axis] * dim.at_least(-1, index)
        if dim.bounds(dim.minimum(start, x.shape[axis] - 1 - start))[1] >= 0:
            return reshape(narrow(x, axis, start, 1), x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return GATHER(x, *_as_indices([indices]), axis=axis)


def along_axis(indices: Value, axis: int) -> list[Value]:
    """Indices for `gather` or `scatter` that are `indices` on `axis`, and each element's own on the others."""
    axis = normalize_axis(axis, indices.rank)
    return [indices if each == axis else positions(indices.shape, each) for each in range(indices.rank)]


def _scatter_type(needs: Needs, x: TensorType, updates: TensorType, *indices: TensorType, combine: str) -> TensorType:
    if _indexed_shape(needs, x, indices) != updates.shape:
        raise ModelError(f"updates of type {updates} do not fit the indices")
    return TensorType(same_dtype(x, updates), x.shape)


def _scatter(x: Array, updates: Array, *indices: Array, combine: Combine) -> Array:
    result = x.copy()
    if combine == "replace":
        result[_checked(x.shape, indices)] = updates
    else:
        getattr(np, combine).at(result, _checked(x.shape, indices), updates)
    return result


SCATTER = Primitive("scatter", _scatter_type, _scatter)


def scatter(x: Value, indices: Sequence[Value], updates: Value, combine: Combine = "replace") -> Value:
    """A copy of `x` with `updates` combined, in order, into the elements that `gather` would read."""
    indices = _as_indices(indices)
    shape = _indexed_shape(Needs(), x.type, [index.type for index in indices])
    return SCATTER(x, broadcast_to(updates, shape), *indices, combine=combine)


def windows(x: Value, axis: int, count: SizeLike, size: SizeLike, stride: Size = 1, dilation: Size = 1) -> Value:
    """Replaces `axis` by two: `count` windows, `stride` apart, of `size` elements, `dilation` apart."""
    return take(x, expand_dims(iota(count) * stride, 1) + iota(size) * dilation, axis)
