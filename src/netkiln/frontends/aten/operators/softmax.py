"""Softmax and dropout, and their gradients."""

import math

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.arguments import axes_of, require
from netkiln.frontends.aten.dtypes import computing, from_torch
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.gradients import softmax_gradient
from netkiln.ops.nn import widening


@aten_op("_softmax")
def softmax(x: Value, axis: int, to_float: bool) -> Value:
    return ops.softmax(ops.cast(x, dtypes.FLOAT32) if to_float else x, axes_of(axis, x.rank))


@aten_op("_safe_softmax")
def safe_softmax(x: Value, axis: int, dtype: torch.dtype | None = None) -> Value:
    x, axes = ops.cast(x, from_torch(dtype, x.dtype)), axes_of(axis, x.rank)
    return ops.where(ops.equal(ops.reduce_max(x, axes), -math.inf), 0, ops.softmax(x, axes))


@aten_op("_log_softmax")
def log_softmax(x: Value, axis: int, to_float: bool) -> Value:
    return ops.log_softmax(ops.cast(x, dtypes.FLOAT32) if to_float else x, axes_of(axis, x.rank))


@aten_op("_softmax_backward_data")
def softmax_backward(gradient: Value, result: Value, axis: int, dtype: torch.dtype) -> Value:
    return ops.cast(widening(softmax_gradient)(gradient, result, axes_of(axis, result.rank)), from_torch(dtype))


@aten_op("_log_softmax_backward_data")
def log_softmax_backward(gradient: Value, result: Value, axis: int, dtype: torch.dtype) -> Value:
    wide = computing(gradient, gradient.dtype)
    total = ops.reduce_sum(wide, axes_of(axis, result.rank))
    return ops.cast(wide - ops.exp(ops.cast(result, wide.dtype)) * total, from_torch(dtype))


@aten_op("native_dropout")
def dropout(x: Value, probability: float, train: bool | None) -> tuple[Value, Value]:
    require(0 <= probability <= 1, f"dropout probability has to be between 0 and 1, but got {probability}")
    if train is False:
        return x, ops.full(x.shape, True, dtypes.BOOL)
    kept = ops.random_uniform(x.shape, dtypes.FLOAT32) < 1 - probability  # as `bernoulli_`, which `inplace` takes
    return dropout_backward(x, kept, 0 if probability == 1 else 1 / (1 - probability)), kept


@aten_op("native_dropout_backward")
@widening
def dropout_backward(gradient: Value, kept: Value, scale: float) -> Value:
    return gradient * ops.cast(kept, gradient.dtype) * scale
