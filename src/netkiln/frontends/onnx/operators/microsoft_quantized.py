"""The quantized operators that ONNX Runtime's quantizers write."""

import functools
from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, UINT8
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.onnx.operators.pooling import AveragePool, GlobalAveragePool
from netkiln.frontends.onnx.operators.quantized import DequantizeLinear, MatMulInteger, product_scale
from netkiln.frontends.onnx.operators.sliding import Ints
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op
from netkiln.ir import Size, Value, dim
from netkiln.ops.activations import leaky_relu
from netkiln.ops.core import normalize_axis
from netkiln.ops.nn import widening
from netkiln.ops.quantization import dequantize, quantize, quantize_dynamically, store


@onnx_op(domain=MICROSOFT)
def MatMulIntegerToFloat(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = ops.cast(MatMulInteger(a, b, a_zero_point, b_zero_point), FLOAT32) * product_scale(a_scale, b_scale)
    return ops.cast(y if bias is None else y + ops.cast(bias, FLOAT32), a_scale.dtype)


@onnx_op(domain=MICROSOFT)
def DynamicQuantizeMatMul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, a_scale, a_zero_point = quantize_dynamically(a)
    return MatMulIntegerToFloat(quantized, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@onnx_op(domain=MICROSOFT)
def QGemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = ops.transpose(a, (1, 0) if transA else (0, 1)), ops.transpose(b, (1, 0) if transB else (0, 1))
    products = MatMulInteger(a, b, a_zero_point, b_zero_point)
    sums, factor = ops.cast(products if c is None else products + c, FLOAT32), product_scale(a_scale * alpha, b_scale)
    if y_scale is None or y_zero_point is None:
        return sums * factor
    return store(sums * (factor / ops.reshape(y_scale, ())), ops.reshape(y_zero_point, ()), y_zero_point.dtype)


def _unpacked(packed: Value, bits: int, rows: Size) -> Value:
    """The numbers in each row of bytes, lowest bits first."""
    if packed.dtype != UINT8:
        raise ModelError(f"packed numbers must be uint8, not {packed.dtype}")
    width = packed.size // rows
    numbers = ops.reshape(packed, [rows, width, 1]) >> ops.constant(range(0, 8, bits), UINT8)
    return ops.reshape(numbers & (2**bits - 1), [rows, width * (8 // bits)])


@onnx_op(domain=MICROSOFT)
@widening
def MatMulNBits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    if bits not in (2, 4, 8) or weight_prepacked or g_idx is not None:
        raise UnsupportedError("only weights of 2, 4 or 8 bits are supported, without g_idx or prepacking")
    blocks = dim.ceil_div(K, block_size)
    if zero_points is None:
        zero_points = ops.full([N, blocks], 2 ** (bits - 1), UINT8)
    elif not dtypes.is_float(zero_points.dtype):
        zero_points = ops.narrow(_unpacked(zero_points, bits, N), 1, 0, blocks)
    levels = ops.reshape(_unpacked(b, bits, N), [N, blocks, block_size])
    weights = dequantize(levels, ops.reshape(scales, [N, blocks, 1]), ops.reshape(zero_points, [N, blocks, 1]))
    y = a @ ops.transpose(ops.narrow(ops.reshape(weights, [N, blocks * block_size]), 1, 0, K), (1, 0))
    return y if bias is None else y + bias


@onnx_op(domain=MICROSOFT)
def GatherBlockQuantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    def unpacked_last_axis(packed: Value) -> Value:
        numbers = _unpacked(packed, bits, dim.product(packed.shape[:-1]))
        return ops.reshape(numbers, [*packed.shape[:-1], numbers.shape[1]])

    if data.dtype == UINT8:  # bytes hold several numbers; ONNX's 4-bit types are unpacked already
        if bits not in (2, 4, 8):
            raise UnsupportedError(f"numbers of {bits} bits are not supported")
        data = unpacked_last_axis(data)
        if zero_points is None:
            zero_points = ops.constant(2 ** (bits - 1), UINT8)
        else:
            zero_points = ops.narrow(unpacked_last_axis(zero_points), -1, 0, scales.shape[-1])
    real = DequantizeLinear(data, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return ops.take(real, indices, gather_axis)


def _real(x: Value, scale: Value, zero_point: Value | None) -> Value:
    return dequantize(x, ops.reshape(scale, ()), None if zero_point is None else ops.reshape(zero_point, ()))


def _stored(y: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    return quantize(y, ops.reshape(scale, ()), None if zero_point is None else ops.reshape(zero_point, ()), like.dtype)


def _register_binary(name: str, combine: Callable[[Value, Value], Value]) -> None:
    @onnx_op(domain=MICROSOFT, name=name)
    def convert(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
    ) -> Value:
        y = combine(_real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point))
        return _stored(y, y_scale, y_zero_point, a)


_register_binary("QLinearAdd", Value.__add__)
_register_binary("QLinearMul", Value.__mul__)


@onnx_op(domain=MICROSOFT)
def QLinearSigmoid(
    x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value, y_zero_point: Value | None = None
) -> Value:
    return _stored(ops.sigmoid(_real(x, x_scale, x_zero_point)), y_scale, y_zero_point, x)


@onnx_op(domain=MICROSOFT)
def QLinearLeakyRelu(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _stored(leaky_relu(_real(x, x_scale, x_zero_point), alpha), y_scale, y_zero_point, x)


@onnx_op(domain=MICROSOFT)
def QLinearConcat(y_scale: Value, y_zero_point: Value, *triples: Value, axis: int) -> Value:
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return ops.concat([_stored(part, y_scale, y_zero_point, y_zero_point) for part in parts], axis)


@onnx_op(domain=MICROSOFT)
def QLinearWhere(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    chosen = ops.where(condition, _real(x, x_scale, x_zero_point), _real(y, y_scale, y_zero_point))
    return _stored(chosen, z_scale, z_zero_point, x)


def _with_channels_first(pool: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return ops.move_axis(pool(ops.move_axis(x, -1, 1)), 1, -1) if channels_last else pool(x)


@onnx_op(domain=MICROSOFT)
def QLinearGlobalAveragePool(
    x: Value, x_scale: Value, x_zero_point: Value, y_scale: Value, y_zero_point: Value, *, channels_last: int = 0
) -> Value:
    y = _with_channels_first(GlobalAveragePool, _real(x, x_scale, x_zero_point), channels_last)
    return _stored(y, y_scale, y_zero_point, x)


@onnx_op(domain=MICROSOFT)
def QLinearAveragePool(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    pool = functools.partial(
        AveragePool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _stored(_with_channels_first(pool, _real(x, x_scale, x_zero_point), channels_last), y_scale, y_zero_point, x)


@onnx_op(domain=MICROSOFT)
def QLinearSoftmax(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None,
    y_scale: Value,
    y_zero_point: Value,
    **attributes: int,
) -> Value:
    # Its attribute `opset` is that of the Softmax it replaced. As a keyword, that name would ask for the model's.
    axis = normalize_axis(attributes.get("axis", -1), x.rank)
    axes = [axis] if attributes["opset"] >= 13 else range(axis, x.rank)
    return _stored(ops.softmax(_real(x, x_scale, x_zero_point), axes), y_scale, y_zero_point, x)
