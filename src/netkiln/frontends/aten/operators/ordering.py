"""Sorting, order statistics and running totals."""

import math
from collections.abc import Callable

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import INT64
from netkiln.frontends.aten.arguments import at_least, at_least_1d, axis_of, flat, floats_only
from netkiln.frontends.aten.dtypes import computing, tensor_of
from netkiln.frontends.aten.operators.functions import log_add_exp
from netkiln.frontends.aten.operators.reductions import not_empty, total_type
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import with_size
from netkiln.ops.indexing import along_axis, positions
from netkiln.ops.movement import pad_axis
from netkiln.ops.reduction import Reducer, arg_extreme, combiner


def _at(x: Value, index: Value, axis: int) -> Value:
    return ops.gather(x, along_axis(index, axis))


@aten_op("topk")
def topk(x: Value, count: Size, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    axis, rows = axis_of(axis, x.rank), at_least_1d(x)
    index = ops.top_indices(rows, count, axis, largest)
    return (_at(rows, index, axis), index) if x.rank else (x, ops.constant(0, INT64))


@aten_op("sort.default")
def sort(x: Value, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    return topk(x, at_least_1d(x).shape[axis_of(axis, x.rank)], axis, descending)


@aten_op("sort.stable")
def stable_sort(x: Value, *, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    return sort(x, dim, descending)


def _ranked(x: Value, axis: int, keepdim: bool, rank_in: Callable[[Value, int], Value]) -> tuple[Value, Value]:
    """The element of each row, and its index, whose place in the sorted row `rank_in` finds."""
    axis = axis_of(axis, x.rank)
    values, order = sort(not_empty(at_least_1d(x), axis), axis)
    rank = ops.broadcast_to(rank_in(values, axis), with_size(values.shape, axis, 1))
    value, index = _at(values, rank, axis), _at(order, rank, axis)
    return (value, index) if keepdim and x.rank else (ops.squeeze(value, axis), ops.squeeze(index, axis))


@aten_op("kthvalue")
def kthvalue(x: Value, k: Size, axis: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    def rank_in(values: Value, axis: int) -> Value:
        margin = dim.minimum(k - 1, values.shape[axis] - k)
        return at_least(tensor_of(k - 1), margin, 0, "selected number k out of range")

    return _ranked(x, axis, keepdim, rank_in)


def _register_median(name: str, skips_nan: bool) -> None:
    def rank_in(values: Value, axis: int) -> Value:
        numbers = ops.reduce_sum(ops.cast(~ops.is_nan(values), INT64), axis)  # NaN sorts last
        middle = (numbers - 1) / 2
        return middle if skips_nan else ops.where(numbers < values.shape[axis], numbers, middle)

    @aten_op(f"{name}.dim")
    def along(x: Value, axis: int, keepdim: bool = False) -> tuple[Value, Value]:
        return _ranked(x, axis, keepdim, rank_in)

    @aten_op(f"{name}.default")
    def of_all(x: Value) -> Value:
        nothing = math.nan if dtypes.is_float(x.dtype) else dtypes.finite_range(x.dtype)[0]
        return along(pad_axis(flat(x), 0, 0, dim.equals(x.size, 0), nothing), 0)[0]


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


@aten_op("mode")
def mode(x: Value, axis: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    def end_of_longest_run(values: Value, axis: int) -> Value:
        index = positions(values.shape, axis)
        continues = ops.equal(values, pad_axis(values, axis, 1, -1))
        return arg_extreme(index - ops.cumulative(ops.where(continues, 0, index), "maximum", axis), axis)

    return _ranked(x, axis, keepdim, end_of_longest_run)


def _register_running_total(name: str, combine: Reducer) -> None:
    @aten_op(name)
    def lowering(x: Value, axis: int, *, dtype: torch.dtype | None = None) -> Value:
        target = total_type(x, dtype)
        terms = computing(at_least_1d(x), target)
        if combine == "multiply" and target == dtypes.FLOAT32:  # as on the CPU, it may leave float32's range and return
            terms = ops.cast(terms, dtypes.FLOAT64)
        totals = ops.cumulative(terms, combiner(combine, target), axis_of(axis, x.rank))
        return ops.reshape(ops.cast(totals, target), x.shape)


def _register_running_extreme(name: str, combine: Reducer) -> None:
    @aten_op(name)
    def lowering(x: Value, axis: int) -> tuple[Value, Value]:
        axis, rows = axis_of(axis, x.rank), at_least_1d(x)
        best = ops.cumulative(rows, combine, axis)
        records = ops.where(ops.equal(rows, best) | ops.is_nan(rows), positions(rows.shape, axis), 0)
        return ops.reshape(best, x.shape), ops.reshape(ops.cumulative(records, "maximum", axis), x.shape)


_register_running_total("cumsum", "add")
_register_running_total("cumprod", "multiply")
_register_running_extreme("cummax", "maximum")
_register_running_extreme("cummin", "minimum")


@aten_op("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Value, axis: int) -> Value:
    """By doubling. Shifting by the row's largest element would lose the early, smaller ones."""
    floats_only(x)
    axis, rows = axis_of(axis, x.rank), ops.cast(at_least_1d(x), dtypes.FLOAT64)
    length = rows.shape[axis]

    def double(_: Value, sums: Value, reach: Value) -> tuple[Value, list[Value], list[Value]]:
        earlier = ops.take(sums, ops.maximum(ops.iota(length) - reach, 0), axis)
        merged = ops.where(positions(rows.shape, axis) < reach, sums, log_add_exp(sums, earlier))
        return reach * 2 < length, [merged, reach * 2], []

    (sums, _), _ = ops.loop(None, [rows, tensor_of(1)], double)
    return ops.reshape(ops.cast(sums, x.dtype), x.shape)
