"""Searching, histograms and distinct elements."""

from functools import partial

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT32, INT64
from netkiln.frontends.aten.arguments import at_least, axis_of, flat, floats_only, require
from netkiln.frontends.aten.dtypes import Operand, Scalar, computing, result_type, tensor_of
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value, dim
from netkiln.ops.dynamic import provided, read_sizes, with_shape
from netkiln.ops.indexing import along_axis
from netkiln.ops.movement import pad_axis
from netkiln.ops.numerics import is_finite
from netkiln.ops.selection import ascending, group_slices


def _bisect(rows: Value, wanted: Value, right: bool) -> Value:
    """Where `wanted` would go in the sorted `rows`, which are one vector or one for each of its rows."""
    length, padded = rows.shape[-1], pad_axis(rows, -1, 0, 1)

    def halve(_: Value, low: Value, high: Value) -> tuple[Value, list[Value], list[Value]]:
        middle = (low + high) >> 1
        found = ops.gather(padded, [middle] if rows.rank == 1 else along_axis(middle, -1))
        goes_before = (found > wanted if right else found >= wanted) | (low >= high)
        low, high = ops.where(goes_before, low, middle + 1), ops.where(goes_before, middle, high)
        return ops.reduce_max(low < high), [low, high], []

    return ops.loop(None, [ops.full(wanted.shape, end, INT64) for end in (0, length)], halve)[0][0]


@aten_op("searchsorted")
def searchsorted(
    rows: Value,
    wanted: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    require(side in (None, "right") or (side == "left" and not right), f"side is '{side}', but right is {right}")
    require(rows.rank, "the boundaries must have at least 1 dimension")
    dtype = result_type(rows, wanted)
    values = tensor_of(wanted, dtype)
    if rows.rank > 1:
        values = with_shape(values, rows.shape[:-1] + values.shape[-1:], "the input")
    if sorter is not None:
        rows = ops.gather(rows, along_axis(with_shape(sorter, rows.shape, "the sorter"), -1))
    return ops.cast(_bisect(ops.cast(rows, dtype), values, right or side == "right"), INT32 if out_int32 else INT64)


@aten_op("bucketize")
def bucketize(x: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    require(boundaries.rank == 1, f"the boundaries must have 1 dimension, but have {boundaries.rank}")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@aten_op("isin")
def isin(elements: Operand, known: Operand, *, assume_unique: bool = False, invert: bool = False) -> Value:
    dtype = result_type(elements, known)
    wanted, pool = tensor_of(elements, dtype), flat(tensor_of(known, dtype))
    if dim.bounds(pool.size)[1] <= 64:
        found = ops.reduce_max(ops.equal(wanted[..., None], pool), -1, keepdims=False)
    else:
        pool = ops.take(pool, ascending(pool), 0)
        place = _bisect(ops.where(ops.is_nan(pool), dtypes.full_range(dtype)[1], pool), wanted, right=False)
        found = (place < pool.size) & ops.equal(ops.take(pad_axis(pool, 0, 0, 1), place, 0), wanted)
    return ~found if invert else found


def _histogram(bins: Value, count: Size, weights: Value) -> Value:
    """What goes to the bin `count` is dropped."""
    return ops.narrow(ops.scatter(ops.full([count + 1], 0, weights.dtype), [bins], weights, "add"), 0, 0, count)


@aten_op("histc")
def histc(x: Value, bins: Size = 100, low: Scalar = 0, high: Scalar = 0) -> Value:
    """Integers too, as on CUDA: off the CPU, `transformers` counts each expert's tokens so."""
    floats = ops.cast(x, dtypes.FLOAT64) if dtypes.is_integer(x.dtype) else x
    floats_only(floats)
    values = at_least(computing(flat(floats), floats.dtype), bins, 1, "bins must be > 0")
    first, last = tensor_of(low, values.dtype), tensor_of(high, values.dtype)
    from_data = ops.equal(first, last) & (tensor_of(x.size) > 0)
    first = ops.where(from_data, ops.reduce_min(values, keepdims=False), first)
    last = ops.where(from_data, ops.reduce_max(values, keepdims=False), last)
    margin = ops.cast(ops.equal(first, last), values.dtype)
    first, last = first - margin, last + margin
    values = provided(values, is_finite(first) & is_finite(last), "range of [min, max] is not finite")
    values = provided(values, ~(first > last), "max must be larger than min")
    place = ops.clip(ops.cast((values - first) * bins / (last - first), INT64), 0, bins - 1)
    return ops.cast(
        _histogram(ops.where((values >= first) & (values <= last), place, bins), bins, tensor_of(1)), x.dtype
    )


@aten_op("bincount")
def bincount(x: Value, weights: Value | None = None, minlength: Size = 0) -> Value:
    message = "bincount only supports 1-d non-negative integral inputs"
    require(x.rank == 1 and dtypes.is_integer(x.dtype), message)
    bins = at_least(provided(ops.cast(x, INT64), x >= 0, message), minlength, 0, "minlength should be >= 0")
    (count,) = read_sizes(ops.maximum(ops.reduce_max(bins + 1), minlength))
    if weights is None or x.size == 0:
        return _histogram(bins, count, tensor_of(1))
    weights = with_shape(weights, x.shape, "the weights")
    return _histogram(bins, count, weights if weights.dtype == FLOAT32 else ops.cast(weights, FLOAT64))


def _distinct(x: Value, axis: int | None, sort: bool) -> tuple[Value, Value, Value]:
    """The distinct elements or slices, the group of each old one, and the groups' sizes."""
    along = 0 if axis is None else axis_of(axis, x.rank)
    source = flat(x) if axis is None else x
    groups = group_slices(source, along, sort=sort, nans_equal=False)
    inverse = ops.reshape(groups.inverse, x.shape) if axis is None else groups.inverse
    return ops.take(source, groups.firsts, along), inverse, groups.counts


def _if_asked(result: Value, asked: bool) -> Value:
    return result if asked else ops.full([0], 0, INT64)


@aten_op("_unique2")
def unique(x: Value, sorted: bool = True, inverse: bool = False, counts: bool = False) -> tuple[Value, Value, Value]:
    values, groups, sizes = _distinct(x, None, sort=True)
    return values, _if_asked(groups, inverse), _if_asked(sizes, counts)


@aten_op("_unique")
def unique_without_counts(x: Value, sorted: bool = True, inverse: bool = False) -> tuple[Value, Value]:
    return unique(x, sorted, inverse)[:2]


def unique_slices(sort: bool, x: Value, axis: int, *ignored_flags: bool) -> tuple[Value, Value, Value]:
    return _distinct(x, axis, sort)


aten_op("unique_dim")(partial(unique_slices, True))
aten_op("unique_dim_consecutive")(partial(unique_slices, False))


@aten_op("unique_consecutive")
def unique_consecutive(
    x: Value, inverse: bool = False, counts: bool = False, axis: int | None = None
) -> tuple[Value, Value, Value]:
    values, groups, sizes = _distinct(x, axis, sort=False)
    by_slices = axis is not None and (axis, x.rank) != (0, 1)
    return values, _if_asked(groups, inverse or by_slices), _if_asked(sizes, counts or by_slices)
