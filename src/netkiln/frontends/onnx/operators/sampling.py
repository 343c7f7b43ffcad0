"""Operators that draw random numbers."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, INT64, DType
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.registry import onnx_op, with_attributes_of
from netkiln.frontends.onnx.tensors import dtype_of
from netkiln.ir import Shape, Value
from netkiln.ops.core import as_array
from netkiln.ops.numerics import box_muller


def _draw(shape: Shape, dtype: DType, seed: float | None) -> Value:
    """Numbers in [0, 1), in the arithmetic type of `dtype`."""
    if not dtypes.is_float(dtype):
        raise ModelError(f"it takes a float type, not {dtype}")
    bits = None if seed is None else int.from_bytes(struct.pack("<d", seed), "little")
    return ops.random_uniform(shape, dtypes.arithmetic_dtype(dtype), bits)


def _uniform(shape: Shape, dtype: DType, *, low: float = 0, high: float = 1, seed: float | None = None) -> Value:
    return ops.cast(_draw(shape, dtype, seed) * (high - low) + low, dtype)


def _normal(shape: Shape, dtype: DType, *, mean: float = 0, scale: float = 1, seed: float | None = None) -> Value:
    return ops.cast(box_muller(_draw(shape, dtype, seed), _draw(shape, dtype, seed)) * scale + mean, dtype)


def _dtype_like(x: Value, code: int | None) -> DType:
    return x.dtype if code is None else dtype_of(code)


def _register_distribution(name: str, sample: Callable[..., Value]) -> None:
    @onnx_op(name=name)
    @with_attributes_of(sample)
    def of_shape(*, shape: Sequence[int], dtype: int = TensorProto.FLOAT, **attributes: Any) -> Value:
        return sample(tuple(shape), dtype_of(dtype), **attributes)

    @onnx_op(name=f"{name}Like")
    @with_attributes_of(sample)
    def like(x: Value, *, dtype: int | None = None, **attributes: Any) -> Value:
        return sample(x.shape, _dtype_like(x, dtype), **attributes)


_register_distribution("RandomUniform", _uniform)
_register_distribution("RandomNormal", _normal)


@onnx_op(since=15)
def Bernoulli(chances: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    draws = _draw(chances.shape, chances.dtype, seed)
    return ops.cast(draws < ops.cast(chances, draws.dtype), _dtype_like(chances, dtype))


@onnx_op(since=7)
def Multinomial(
    logits: Value, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    if logits.rank != 2:
        raise ModelError(f"it takes a matrix, not {logits.type}")
    ends = ops.cumulative(ops.softmax(ops.cast(logits, dtypes.FLOAT64)), "add", 1)[:, None, :]
    draws = _draw((logits.shape[0], sample_size, 1), dtypes.FLOAT64, seed) * ends[..., -1:]
    return ops.cast(ops.reduce_sum(ops.cast(ends <= draws, INT64), 2, keepdims=False), dtype_of(dtype))


@onnx_op(since=7)
def Dropout_7(x: Value, *, ratio: float = 0.5, opset: int) -> tuple[Value, Value]:
    return x, ops.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)


@onnx_op(since=12)
def Dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    training = ops.constant(False) if training_mode is None else ops.reshape(training_mode, ())
    if as_array(training) == 0:
        return x, ops.full(x.shape, True, BOOL)
    draws = _draw(x.shape, x.dtype, seed)
    share = ops.cast(ops.constant(0.5) if ratio is None else ops.reshape(ratio, ()), draws.dtype)
    share = ops.where(training, share, 0)
    kept = draws >= share
    return ops.cast(ops.cast(x, draws.dtype) * ops.cast(kept, draws.dtype) * (1 / (1 - share)), x.dtype), kept
