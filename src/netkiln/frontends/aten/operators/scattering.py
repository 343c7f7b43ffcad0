"""Writing at positions that data gives. Updates of one element take effect in order."""

from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64
from netkiln.frontends.aten.arguments import at_least_1d, axis_of, flat, require, same_type
from netkiln.frontends.aten.dtypes import Operand, Scalar, computing, stored, tensor_of
from netkiln.frontends.aten.operators.arithmetic import floor_divide, scaled
from netkiln.frontends.aten.operators.indexing import element_indices, from_front, selection, vector
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.core import with_size
from netkiln.ops.dynamic import with_shape
from netkiln.ops.movement import inverse_order
from netkiln.ops.reduction import Reducer, combiner, identity_of

_REDUCERS: dict[str, Reducer] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "max": "maximum",
    "amin": "minimum",
    "min": "minimum",
}


def _write(x: Value, indices: Sequence[Value], updates: Value, reduce: str | None, include_self: bool = True) -> Value:
    same_type(x, updates)
    if reduce is None:
        return ops.scatter(x, indices, updates)
    require(reduce in _REDUCERS, f"the reduction '{reduce}' is not one of {', '.join(_REDUCERS)}")
    combine, wide = combiner(_REDUCERS[reduce], x.dtype), computing(x, x.dtype)
    if not include_self:
        wide = ops.scatter(wide, indices, tensor_of(identity_of(combine, wide.dtype), wide.dtype))
    result = ops.scatter(wide, indices, computing(updates, x.dtype), combine)
    if reduce == "mean":
        counts = ops.scatter(ops.full(x.shape, int(include_self), INT64), indices, tensor_of(1), "add")
        divisor = ops.maximum(counts, 1)
        result = result / ops.cast(divisor, wide.dtype) if dtypes.is_float(x.dtype) else floor_divide(result, divisor)
    return ops.cast(result, x.dtype)


@aten_op("scatter", "scatter_reduce")
def scatter(
    x: Value, axis: int, index: Value, source: Operand, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    axis, rows = axis_of(axis, x.rank), at_least_1d(x)
    if index.size == 0:
        return x
    indices = element_indices(rows, axis, index)
    if isinstance(source, Value):
        updates = at_least_1d(source)
        require(updates.rank == rows.rank, "Index tensor must have the same number of dimensions as src tensor")
        for each, size in enumerate(indices[axis].shape):
            updates = ops.narrow(updates, each, 0, size)
    else:
        updates = stored(source, x.dtype)
    return ops.reshape(_write(rows, indices, updates, reduce, include_self), x.shape)


@aten_op("scatter_add")
def scatter_add(x: Value, axis: int, index: Value, source: Value) -> Value:
    return scatter(x, axis, index, source, "add")


@aten_op("index_reduce", "index_copy")
def index_reduce(
    x: Value, axis: int, index: Value, source: Value, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    axis, rows, index = axis_of(axis, x.rank), at_least_1d(x), vector(index)
    source = with_shape(at_least_1d(source), with_size(rows.shape, axis, index.size), "the source")
    front, updates = ops.move_axis(rows, axis, 0), ops.move_axis(source, axis, 0)
    written = _write(front, [from_front(index, front.shape[0])], updates, reduce, include_self)
    return ops.reshape(ops.move_axis(written, 0, axis), x.shape)


@aten_op("index_add")
def index_add(x: Value, axis: int, index: Value, source: Value, *, alpha: Scalar = 1) -> Value:
    return index_reduce(x, axis, index, scaled(source, alpha), "add")


@aten_op("index_fill")
def index_fill(x: Value, axis: int, index: Value, value: Operand) -> Value:
    require(not tensor_of(value).rank, "index_fill only supports a 0-dimensional value tensor")
    axis = axis_of(axis, x.rank)
    written = ops.scatter(ops.move_axis(at_least_1d(x), axis, 0), [vector(index)], stored(value, x.dtype))
    return ops.reshape(ops.move_axis(written, 0, axis), x.shape)


@aten_op("put")
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    updates = with_shape(flat(source), [index.size], "the source")
    return ops.reshape(_write(flat(x), [flat(index)], updates, "add" if accumulate else None), x.shape)


@aten_op("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Value, items: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    if values.size == 1:
        values = ops.cast(ops.reshape(values, ()), x.dtype)
        mask = items[0] if len(items) == 1 else None
        if mask is not None and mask.dtype == BOOL and mask.shape == x.shape[: mask.rank] and not accumulate:
            return ops.where(ops.expand_dims(mask, range(mask.rank, x.rank)), values, x)  # no size depends on data
    chosen = selection(x, items)
    order = chosen.result_order()
    while values.rank > len(order) and values.shape[0] == 1:
        values = values[0]
    require(values.rank <= len(order), f"the values, {values.type}, cannot be broadcast to the indexing result")
    updates = ops.transpose(ops.expand_dims(values, range(len(order) - values.rank)), inverse_order(order))
    written = _write(ops.transpose(x, chosen.order), chosen.indices, updates, "add" if accumulate else None)
    return ops.transpose(written, inverse_order(chosen.order))
