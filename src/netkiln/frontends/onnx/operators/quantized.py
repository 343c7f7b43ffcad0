"""Linear quantization, and the products and convolutions of quantized tensors."""

from typing import Any

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, UINT8
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.convolution import Conv
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op, with_attributes_of
from netkiln.frontends.onnx.tensors import dtype_of
from netkiln.ir import Value
from netkiln.ops.convolution import add_bias
from netkiln.ops.quantization import broadcastable, centred, dequantize, quantize, quantize_dynamically, store


@onnx_op(since=10)
@onnx_op(domain=MICROSOFT)
def QuantizeLinear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    if zero_point is not None:
        if zero_point.dtype != dtype:
            raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
        zero_point = broadcastable(zero_point, x.shape, axis, block_size)
    if precision:
        scale = ops.cast(scale, dtype_of(precision))
    elif scale.dtype.itemsize == 1 or not dtypes.is_float(scale.dtype):  # no type to divide in
        scale = ops.cast(scale, FLOAT32)
    # Floats under 8 bits have no infinity or NaN to overflow to.
    saturates = bool(saturate) or not dtype.name.startswith("float8")
    return quantize(x, broadcastable(scale, x.shape, axis, block_size), zero_point, dtype, saturate=saturates)


@onnx_op(since=10)
@onnx_op(domain=MICROSOFT)
def DequantizeLinear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if not dtypes.is_float(dtype):
        raise ModelError(f"cannot dequantize to {dtype}")
    zero_point = None if zero_point is None else broadcastable(zero_point, x.shape, axis, block_size)
    return dequantize(x, broadcastable(scale, x.shape, axis, block_size), zero_point, dtype)


onnx_op(since=11, name="DynamicQuantizeLinear")(quantize_dynamically)


def _per_row(parameter: Value) -> Value:
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    return ops.expand_dims(parameter, 1) if parameter.rank == 1 else parameter


def _per_column(parameter: Value) -> Value:
    return ops.reshape(parameter, ()) if parameter.size == 1 else parameter


def product_scale(a_scale: Value, b_scale: Value) -> Value:
    """What one step of an integer matrix product is worth."""
    return ops.cast(_per_row(a_scale), FLOAT32) * ops.cast(_per_column(b_scale), FLOAT32)


@onnx_op(since=10)
def MatMulInteger(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    left = centred(a, None if a_zero_point is None else _per_row(a_zero_point))
    return left @ centred(b, None if b_zero_point is None else _per_column(b_zero_point))


@onnx_op(since=10)
def QLinearMatMul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    factor = product_scale(a_scale, b_scale) / ops.cast(_per_row(y_scale), FLOAT32)
    if dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype):
        left = ops.cast(a, FLOAT32) - ops.cast(_per_row(a_zero_point), FLOAT32)
        sums = left @ (ops.cast(b, FLOAT32) - ops.cast(_per_column(b_zero_point), FLOAT32))
    else:
        sums = ops.cast(MatMulInteger(a, b, a_zero_point, b_zero_point), FLOAT32)
    return store(sums * factor, _per_row(y_zero_point), y_zero_point.dtype)


@onnx_op(since=10)
@with_attributes_of(Conv)
def ConvInteger(
    x: Value, w: Value, x_zero_point: Value | None = None, w_zero_point: Value | None = None, **attributes: Any
) -> Value:
    x = centred(x, None if x_zero_point is None else ops.reshape(x_zero_point, ()))
    w = centred(w, None if w_zero_point is None else broadcastable(w_zero_point, w.shape, 0))
    return Conv(x, w, **attributes)


@onnx_op(since=10)
@with_attributes_of(Conv)
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    products = ConvInteger(x, w, x_zero_point, w_zero_point, **attributes)
    sums = ops.cast(add_bias(products, bias), FLOAT32)
    factor = ops.reshape(x_scale, ()) * broadcastable(w_scale, sums.shape, 1) / ops.reshape(y_scale, ())
    return store(sums * factor, ops.reshape(y_zero_point, ()), y_zero_point.dtype)
