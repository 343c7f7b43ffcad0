"""Operators that pick elements by their values."""

from netkiln import ops
from netkiln.base.dtypes import BOOL
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import sizes_in
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Size, Value
from netkiln.ops.core import normalize_axis
from netkiln.ops.indexing import along_axis
from netkiln.ops.selection import Groups, ascending, group_slices, inverted, nonzero


def _top(x: Value, count: Size, axis: int, largest: bool) -> tuple[Value, Value]:
    indices = ops.top_indices(x, count, axis, largest)
    return ops.gather(x, along_axis(indices, axis)), indices


@onnx_op()
def TopK_1(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return _top(x, k, axis, largest=True)


@onnx_op(since=10)
def TopK(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    (count,) = sizes_in(k, "k")
    return _top(x, count, axis, bool(largest))


@onnx_op(since=9)
def NonZero(x: Value) -> Value:
    return nonzero(x, 0)


@onnx_op(since=9)
def Compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError(f"its condition must be a vector of bools, not {condition.type}")
    return ops.take(ops.reshape(x, [x.size]) if axis is None else x, ops.flat_nonzero(condition), axis or 0)


@onnx_op(since=11)
def Unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, Value, Value, Value]:
    if axis is None:
        x = ops.reshape(x, [x.size])
    axis = normalize_axis(axis or 0, x.rank)
    groups = group_slices(x, axis, sort=True, nans_equal=True)
    if not sorted:
        by_appearance = ascending(groups.firsts)
        groups = Groups(ops.take(groups.firsts, by_appearance, 0), ops.take(inverted(by_appearance), groups.inverse, 0))
    return ops.take(x, groups.firsts, axis), groups.firsts, groups.inverse, groups.counts
