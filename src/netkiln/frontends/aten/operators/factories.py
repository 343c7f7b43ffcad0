"""Making tensors from numbers and sizes, and converting them. Those that PyTorch leaves uninitialised hold zeros."""

from collections.abc import Sequence

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT64, INT64, DType
from netkiln.frontends.aten.arguments import at_least, require
from netkiln.frontends.aten.dtypes import (
    Operand,
    Scalar,
    Weak,
    converted,
    from_torch,
    reinterpreted,
    result_type,
    stored,
    tensor_of,
)
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Dim, Size, Value, dim
from netkiln.ops.dynamic import provided, read_sizes
from netkiln.ops.numerics import floored_quotient, is_finite


@aten_op("_to_copy", "prims::convert_element_type")
def to_copy(x: Operand, dtype: torch.dtype | None = None) -> Value:
    return converted(tensor_of(x), from_torch(dtype, result_type(x)))


@aten_op("copy")
def copy(x: Value, source: Operand) -> Value:
    return ops.broadcast_to(converted(tensor_of(source), x.dtype), x.shape)


@aten_op("view.dtype", "view_copy.dtype", "prims::view_of_dtype")
def view_as_type(x: Value, dtype: torch.dtype) -> Value:
    return reinterpreted(x, from_torch(dtype))


@aten_op("_local_scalar_dense")
def item(x: Value) -> Weak:
    wide = BOOL if x.dtype == BOOL else FLOAT64 if dtypes.is_float(x.dtype) else INT64
    return Weak(ops.cast(ops.reshape(x, ()), wide))


@aten_op("full")
def full(shape: Sequence[Size], value: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    return ops.broadcast_to(stored(value, from_torch(dtype, result_type(value))), shape)


@aten_op("new_full")
def new_full(x: Value, shape: Sequence[Size], value: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    return ops.broadcast_to(stored(value, from_torch(dtype, x.dtype)), shape)


@aten_op("full_like", "fill")
def full_like(x: Value, value: Operand, *, dtype: torch.dtype | None = None) -> Value:
    require(not tensor_of(value).rank, "fill only supports a 0-dimension value tensor")
    return ops.broadcast_to(stored(value, from_torch(dtype, x.dtype)), x.shape)


@aten_op("scalar_tensor")
def scalar_tensor(value: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    return stored(value, from_torch(dtype))


def _register_filled(value: int, by_shape: Sequence[str], by_type: Sequence[str], by_tensor: Sequence[str]) -> None:
    """The arguments after the shape are strides or an order of axes, which a graph's values lack."""

    @aten_op(*by_shape)
    def from_shape(shape: Sequence[Size], *layout: object, dtype: torch.dtype | None = None) -> Value:
        return ops.full(shape, value, from_torch(dtype))

    @aten_op(*by_type)
    def from_type(x: Value, shape: Sequence[Size], *layout: object, dtype: torch.dtype | None = None) -> Value:
        return ops.full(shape, value, from_torch(dtype, x.dtype))

    @aten_op(*by_tensor)
    def from_tensor(x: Value, *, dtype: torch.dtype | None = None) -> Value:
        return from_type(x, x.shape, dtype=dtype)


_register_filled(0, ["zeros", "_efficientzerotensor"], ["new_zeros"], ["zeros_like", "zero"])
_register_filled(1, ["ones"], ["new_ones"], ["ones_like"])
_register_filled(0, ["empty", "empty_strided", "empty_permuted"], ["new_empty", "new_empty_strided"], ["empty_like"])


@aten_op("eye")
def eye(rows: Size, columns: Size | None = None, *, dtype: torch.dtype | None = None) -> Value:
    on_diagonal = ops.equal(ops.iota(rows)[:, None], ops.iota(rows if columns is None else columns))
    return ops.cast(on_diagonal, from_torch(dtype))


@aten_op("arange.default")
def arange_from_zero(end: Scalar, *, dtype: torch.dtype | None = None) -> Value:
    return arange(0, end, dtype=dtype)


@aten_op("arange")
def arange(start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: torch.dtype | None = None) -> Value:
    target = from_torch(dtype, result_type(start, end, step, 0))
    require(target != BOOL, "arange cannot make bools")
    wide = FLOAT64 if dtypes.is_float(target) else INT64
    offsets = ops.cast(ops.iota(_range_length(start, end, step, target)), wide)
    if step != 1:
        offsets = offsets * tensor_of(step, wide)
    return ops.cast(offsets if start == 0 else offsets + tensor_of(start, wide), target)


def _range_length(start: Scalar, end: Scalar, step: Scalar, dtype: DType) -> Size:
    message = "the step must be nonzero and lead from the start to the end, which must be finite"
    if isinstance(start, int | Dim) and isinstance(end, int | Dim) and isinstance(step, int):
        span = end - start if step > 0 else start - end
        require(step and dim.bounds(span)[1] >= 0, message)
        return dim.ceil_div(span, abs(step))
    first, last, stride = (tensor_of(each, INT64 if dtype == INT64 else FLOAT64) for each in (start, end, step))
    count = ops.cast(last - first, FLOAT64) / ops.cast(stride, FLOAT64)
    if dtype == INT64:  # a quotient of floats would lose a small remainder of large integers
        count = ops.where(
            is_finite(count) & (count >= 0), ops.cast(-floored_quotient(first - last, stride), FLOAT64), -1
        )
    return read_sizes(ops.cast(ops.ceil(provided(count, is_finite(count) & (count >= 0), message)), INT64))[0]


@aten_op("prims::iota")
def iota(count: Size, *, start: Size, step: Size, dtype: torch.dtype, requires_grad: bool = False) -> Value:
    return ops.cast(ops.iota(count) * step + start, from_torch(dtype))


def _evenly(start: Operand, end: Operand, steps: Size, target: DType) -> Value:
    require(not tensor_of(start).rank and not tensor_of(end).rank, "the start and the end must be 0-dimensional")
    first, last = (ops.cast(tensor_of(each, target), FLOAT64) for each in (start, end))
    index = at_least(ops.iota(dim.maximum(steps, 0)), steps, 0, "number of steps must be non-negative")
    step = (last - first) / dim.maximum(steps - 1, 1)
    rising, falling = first + step * ops.cast(index, FLOAT64), last - step * ops.cast(steps - 1 - index, FLOAT64)
    return ops.where(index < dim.maximum(steps // 2, 1), rising, falling)


@aten_op("linspace")
def linspace(start: Operand, end: Operand, steps: Size, *, dtype: torch.dtype | None = None) -> Value:
    return ops.cast(_evenly(start, end, steps, from_torch(dtype)), from_torch(dtype))


@aten_op("logspace")
def logspace(start: Operand, end: Operand, steps: Size, base: float = 10, *, dtype: torch.dtype | None = None) -> Value:
    return ops.cast(base ** _evenly(start, end, steps, from_torch(dtype)), from_torch(dtype))
