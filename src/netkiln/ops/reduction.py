"""Operators that combine or order the elements along axes."""

from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64, Array, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Needs, Size, TensorType, Value, dim
from netkiln.ops.core import Axes, Primitive, SizeLike, as_shape, composite, normalize_axes, normalize_axis, widened
from netkiln.ops.elementwise import cast, equal, is_nan, where
from netkiln.ops.indexing import positions
from netkiln.ops.movement import move_axis, squeeze

Reducer: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]
AxesLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex] | None


def identity_of(combine: Reducer, dtype: DType) -> float:
    """What combining no elements gives."""
    low, high = dtypes.full_range(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high}[combine]


def combiner(combine: Reducer, dtype: DType) -> Reducer:
    """Bools add as `or` and multiply as `and`."""
    on_bools: dict[Reducer, Reducer] = {"add": "maximum", "multiply": "minimum"}
    return on_bools.get(combine, combine) if dtype == BOOL else combine


def _check_reducer(combine: Reducer, dtype: DType) -> None:
    if dtype == BOOL and combine in ("add", "multiply"):
        raise ModelError(f"cannot {combine} bools")


def _reduce_type(needs: Needs, x: TensorType, combine: Reducer, axes: Axes) -> TensorType:
    _check_reducer(combine, x.dtype)
    return TensorType(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _reduce(x: Array, combine: Reducer, axes: Axes) -> Any:
    wide, initial = widened(x), identity_of(combine, x.dtype)
    return getattr(np, combine).reduce(wide, axes, wide.dtype, keepdims=True, initial=initial)


def _reduce_sizes(x: Array, combine: Reducer, axes: Axes) -> Any:
    return getattr(np, combine).reduce(x, axes, keepdims=True) if combine in ("add", "multiply") else None


REDUCE = Primitive("reduce", _reduce_type, _reduce, _reduce_sizes)


def reduce(x: Value, combine: Reducer, axes: AxesLike = None, keepdims: bool = True) -> Value:
    """`axes` of None is every axis, and an empty `axes` is none."""
    reduced = normalize_axes(axes, x.rank)
    result = REDUCE(x, combine=combine, axes=reduced) if reduced else x
    return result if keepdims else squeeze(result, reduced)


def reduce_sum(x: Value, axes: AxesLike = None, keepdims: bool = True) -> Value:
    return reduce(x, "add", axes, keepdims)


def reduce_max(x: Value, axes: AxesLike = None, keepdims: bool = True) -> Value:
    return reduce(x, "maximum", axes, keepdims)


def reduce_min(x: Value, axes: AxesLike = None, keepdims: bool = True) -> Value:
    return reduce(x, "minimum", axes, keepdims)


@composite
def mean_of(x: Value, *, axes: Axes) -> Value:
    wide = cast(x, INT64 if dtypes.is_signed(x.dtype) else dtypes.arithmetic_dtype(x.dtype))
    return cast(reduce_sum(wide, axes) / dim.product(x.shape[axis] for axis in axes), x.dtype)


def mean(x: Value, axes: AxesLike = None, keepdims: bool = True) -> Value:
    reduced = normalize_axes(axes, x.rank)
    result = mean_of(x, axes=reduced) if reduced else x
    return result if keepdims else squeeze(result, reduced)


def arg_extreme(x: Value, axis: int, largest: bool = True, last: bool = False) -> Value:
    """The index of the first (or last) largest (or smallest) element, with `axis` kept. NaN beats any number."""
    is_best = equal(x, reduce_max(x, axis) if largest else reduce_min(x, axis))
    if dtypes.is_float(x.dtype):
        is_best = is_best | is_nan(x)
    index = positions(x.shape, axis)
    if last:
        return reduce_max(where(is_best, index, -1), axis)
    return reduce_min(where(is_best, index, x.shape[axis]), axis)


def _cumulative_type(needs: Needs, x: TensorType, combine: Reducer, reverse: bool) -> TensorType:
    _check_reducer(combine, x.dtype)
    return x


def _cumulative(x: Array, combine: Reducer, reverse: bool) -> Any:
    step = -1 if reverse else 1
    return getattr(np, combine).accumulate(widened(x)[..., ::step], -1)[..., ::step]


CUMULATIVE = Primitive("cumulative", _cumulative_type, _cumulative)


def cumulative(x: Value, combine: Reducer, axis: int) -> Value:
    """Each element combined with all those before it along `axis`."""
    return scan(x, combine, axis, reverse=False)


def scan(x: Value, combine: Reducer, axis: int, reverse: bool) -> Value:
    """The same, or in `reverse` with all those after it."""
    return move_axis(CUMULATIVE(move_axis(x, axis, -1), combine=combine, reverse=reverse), -1, axis)


def _top_type(needs: Needs, x: TensorType, count: Size, largest: bool) -> TensorType:
    needs.at_least(count, 0, "cannot take the top {0} elements")
    needs.at_least(x.shape[-1], count, "an axis of {0} elements has no top {1}")
    return TensorType(INT64, (*x.shape[:-1], count))


def _top(x: Array, count: int, largest: bool) -> Any:
    if not largest:
        return np.argsort(widened(x), -1, kind="stable")[..., :count]
    return x.shape[-1] - 1 - np.argsort(widened(x)[..., ::-1], -1, kind="stable")[..., ::-1][..., :count]


TOP_INDICES = Primitive("top_indices", _top_type, _top)


def top_indices(x: Value, count: SizeLike, axis: int, largest: bool = True) -> Value:
    """Where the `count` largest (or smallest) elements are, best first. Ties keep their order; NaN is largest."""
    axis = normalize_axis(axis, x.rank)
    return move_axis(TOP_INDICES(move_axis(x, axis, -1), count=as_shape([count])[0], largest=largest), -1, axis)
