"""Operators that combine the elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, FLOAT64, INT64, UINT8, DType
from netkiln.base.errors import ModelError
from netkiln.frontends.aten.arguments import at_least, at_least_1d, axes_of, axis_of, flat, floats_only, require
from netkiln.frontends.aten.dtypes import computing, float_type, from_torch, tensor_of
from netkiln.frontends.aten.errors import Invalid, OutOfRange
from netkiln.frontends.aten.operators.arithmetic import raised, sub
from netkiln.frontends.aten.operators.shapes import diagonal
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value, dim
from netkiln.ops.core import Axes
from netkiln.ops.numerics import log_sum_exp
from netkiln.ops.reduction import Reducer, arg_extreme, combiner

Dims: TypeAlias = int | Sequence[int] | None


def _reduced(reduction: Callable[[Value, Axes], Value], x: Value, dims: Dims, keepdim: bool, dtype: DType) -> Value:
    axes = axes_of(dims, x.rank)
    result = ops.cast(reduction(computing(ops.cast(x, dtype), dtype), axes), dtype)
    return result if keepdim else ops.squeeze(result, axes)


def total_type(x: Value, dtype: torch.dtype | None) -> DType:
    return from_torch(dtype, x.dtype if dtypes.is_float(x.dtype) else INT64)


@aten_op("sum")
def total(x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return _reduced(
        lambda x, axes: ops.reduce(x, combiner("add", x.dtype), axes), x, dims, keepdim, total_type(x, dtype)
    )


@aten_op("nansum")
def nansum(x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return total(ops.where(ops.is_nan(x), 0, x), dims, keepdim, dtype=dtype)


@aten_op("prod")
def prod(x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    target = total_type(x, dtype)
    return _reduced(lambda x, axes: ops.reduce(x, combiner("multiply", target), axes), x, dims, keepdim, target)


@aten_op("mean")
def mean(x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    x = ops.cast(x, from_torch(dtype, x.dtype))
    floats_only(x)
    return _reduced(ops.mean, x, dims, keepdim, x.dtype)


@aten_op("count_nonzero")
def count_nonzero(x: Value, dims: Dims = None) -> Value:
    return total(ops.cast(x, BOOL), dims)


@aten_op("trace")
def trace(x: Value) -> Value:
    require(x.rank == 2, f"expected a matrix, but got a tensor with dim {x.rank}")
    return total(diagonal(x))


@aten_op("logsumexp")
def logsumexp(x: Value, dims: Dims, keepdim: bool = False) -> Value:
    return _reduced(log_sum_exp, x, dims, keepdim, float_type(x))


def _register_truth(name: str, combine: Reducer) -> None:
    @aten_op(name)
    def lowering(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        axes = () if isinstance(dims, Sequence) and not dims else axes_of(dims, x.rank)
        return ops.cast(ops.reduce(ops.cast(x, BOOL), combine, axes, keepdim), UINT8 if x.dtype == UINT8 else BOOL)


_register_truth("all", "minimum")
_register_truth("any", "maximum")
_register_truth("_is_all_true", "minimum")
_register_truth("_is_any_true", "maximum")


def not_empty(x: Value, dims: Dims) -> Value:
    """For reductions that have no identity."""
    error: type[ModelError] = OutOfRange if isinstance(dims, int) or dims else Invalid
    count = dim.minimum(1, *(x.shape[axis] for axis in axes_of(dims, x.rank)))
    return at_least(x, count, 1, "Expected the reduced dimensions to have non-zero size", error)


def _register_extreme(name: str, combine: Reducer) -> Callable[..., Value]:
    @aten_op(f"a{name}", f"{name}.default")
    def extreme(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        return ops.reduce(not_empty(x, dims), combine, axes_of(dims, x.rank), keepdim)

    @aten_op(f"arg{name}")
    def position(x: Value, axis: int | None = None, keepdim: bool = False) -> Value:
        if axis is None:
            return ops.reshape(position(flat(x), 0), [1] * x.rank if keepdim else [])
        index = arg_extreme(not_empty(at_least_1d(x), axis), axis_of(axis, x.rank), largest=combine == "maximum")
        return index if keepdim and x.rank else ops.squeeze(index, axis)

    @aten_op(f"{name}.dim")
    def extreme_and_position(x: Value, axis: int, keepdim: bool = False) -> tuple[Value, Value]:
        return extreme(x, axis, keepdim), position(x, axis, keepdim)

    return extreme


amax, amin = _register_extreme("max", "maximum"), _register_extreme("min", "minimum")


@aten_op("aminmax")
def aminmax(x: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _variance(x: Value, axes: Axes, correction: float | None) -> Value:
    """In float64, as on PyTorch's CPU, since the squares of float32 numbers may not fit float32."""
    wide = ops.cast(x, FLOAT64)
    centred = wide - ops.mean(wide, axes)
    if x.dtype == FLOAT64:
        centred = centred - ops.mean(centred, axes)  # what rounding the first mean left
    count = tensor_of(dim.product(x.shape[axis] for axis in axes), FLOAT64)
    return ops.reduce_sum(centred * centred, axes) / ops.relu(count - (1 if correction is None else correction))


def _register_dispersion(name: str, from_variance: Callable[[Value], Value]) -> None:
    @aten_op(f"{name}.correction")
    def dispersion(x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Value:
        floats_only(x)
        return _reduced(lambda x, axes: from_variance(_variance(x, axes, correction)), x, dims, keepdim, x.dtype)

    @aten_op(f"{name}_mean.correction")
    def dispersion_and_mean(
        x: Value, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> tuple[Value, Value]:
        average = ops.cast(mean(x, dims, keepdim, dtype=torch.float64), x.dtype)
        return dispersion(x, dims, correction=correction, keepdim=keepdim), average


_register_dispersion("var", lambda variance: variance)
_register_dispersion("std", ops.sqrt)


def norm_over(x: Value, axes: Axes, order: float) -> Value:
    size = ops.absolute(x)
    if math.isinf(order):
        return ops.relu(ops.reduce_max(size, axes)) if order > 0 else ops.reduce_min(size, axes)
    if order == 0:
        return ops.reduce_sum(ops.cast(ops.cast(x, BOOL), x.dtype), axes)
    if all(x.shape[axis] == 1 for axis in axes):
        return size
    return raised(ops.reduce_sum(raised(size, order), axes), 1 / order)


@aten_op("linalg_vector_norm", "norm")
def vector_norm(
    x: Value, order: float | None = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    floats_only(x)
    power = 2 if order is None else order
    if power < 0 or power == math.inf:
        x = not_empty(x, dims)
    return _reduced(lambda x, axes: norm_over(x, axes, power), x, dims, keepdim, from_torch(dtype, x.dtype))


@aten_op("dist")
def dist(a: Value, b: Value, order: float = 2) -> Value:
    difference = sub(a, b)
    return _reduced(lambda x, axes: norm_over(x, axes, order), difference, None, False, difference.dtype)


@aten_op("renorm")
def renorm(x: Value, order: float, axis: int, limit: float) -> Value:
    require(order > 0 and limit >= 0 and x.rank > 1, "expected p > 0, maxnorm >= 0 and at least 2 dimensions")
    return with_limited_norms(x, order, axis, limit)


def with_limited_norms(x: Value, order: float, axis: int, limit: float) -> Value:
    wide = computing(x, x.dtype)
    norms = vector_norm(wide, order, [each for each in range(x.rank) if each != axis_of(axis, x.rank)], True)
    return ops.cast(wide * ops.where(norms > limit, limit / (norms + 1e-7), 1), x.dtype)
