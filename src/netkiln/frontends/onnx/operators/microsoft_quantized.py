"""The quantized operators that ONNX Runtime's quantizers write."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT8, INT64, UINT8
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.deferred import known_size
from netkiln.frontends.onnx.operators.activations import LeakyRelu
from netkiln.frontends.onnx.operators.pooling import GlobalAveragePool, MaxPool, pool_window
from netkiln.frontends.onnx.operators.quantized import DequantizeLinear, MatMulInteger, QLinearConv, product_scale
from netkiln.frontends.onnx.operators.recurrent import run_lstm
from netkiln.frontends.onnx.operators.sliding import Ints, is_explicit, sliding_window
from netkiln.frontends.onnx.registry import MICROSOFT, onnx_op, with_attributes_of
from netkiln.ir import Size, Value, dim
from netkiln.ops import pooling
from netkiln.ops.core import axes_from, normalize_axis
from netkiln.ops.nn import widening
from netkiln.ops.quantization import dequantize, quantize, quantize_dynamically, store
from netkiln.ops.weights import BLOCK, block_weights, round_blocks, unpack_bits

_INT8_ACCURACY = 4  # the `accuracy_level` that lets activations be rounded to int8. The others compute in float32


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
    # Unlike MatMulInteger's zero point, a vector of `a_scale` runs along the columns: it broadcasts, as in a Mul.
    per_column = ops.expand_dims(a_scale, 0) if a_scale.rank == 1 else a_scale
    y = ops.cast(MatMulInteger(a, b, a_zero_point, b_zero_point), FLOAT32) * product_scale(per_column, b_scale)
    return ops.cast(y if bias is None else y + ops.cast(bias, FLOAT32), a_scale.dtype)


@onnx_op(domain=MICROSOFT)
def DynamicQuantizeMatMul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, a_scale, a_zero_point = quantize_dynamically(a)
    return MatMulIntegerToFloat(quantized, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(run_lstm)
def DynamicQuantizeLSTM(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    p: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    **attributes: Any,
) -> tuple[Value, ...]:
    """The whole input is quantized over its range, and so is each step's hidden state."""
    parameters = {"W": (w_scale, w_zero_point), "R": (r_scale, r_zero_point)}

    def multiply(a: Value, matrix: Value, name: str, direction: int) -> Value:
        scale, zero_point = parameters[name]
        return DynamicQuantizeMatMul(a, matrix, scale[direction], zero_point[direction])

    inputs = x, ops.transpose(w, (0, 2, 1)), ops.transpose(r, (0, 2, 1)), b, sequence_lens
    return run_lstm(inputs, [initial_h, initial_c], p, multiply, **attributes)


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
    if (y_scale is None) != (y_zero_point is None):
        raise ModelError("y_scale and y_zero_point must be given together")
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
    return unpack_bits(ops.reshape(packed, [rows, packed.size // rows]), bits)


def _in_blocks(packed: Value, rows: Size, blocks: Size, block_bytes: int) -> Value:
    if packed.dtype != UINT8:
        raise ModelError(f"packed numbers must be uint8, not {packed.dtype}")
    return ops.reshape(packed, [rows, blocks, block_bytes])


def _packed_table(data: Value, scales: Value, zero_points: Value | None, bits: int, block_size: int) -> Value:
    """Of rows in whole blocks. `zero_points` has a number in each element."""
    rows, blocks = scales.shape
    if data.dtype != UINT8:  # ONNX's 4-bit types take a byte each here
        bits, middle = 4, 8 * dtypes.is_signed(data.dtype)
        pairs = ops.reshape(ops.cast(ops.cast(data, INT8) + middle, UINT8), [rows, data.shape[1] // 2, 2])
        data = pairs[:, :, 0] | (pairs[:, :, 1] << 4)
        if zero_points is not None:
            zero_points = ops.cast(ops.cast(zero_points, INT8) + middle, UINT8)
        elif not middle:
            zero_points = ops.constant(np.zeros((rows, blocks), UINT8))
    levels = _in_blocks(data, rows, blocks, block_size * bits // 8)
    return block_weights(levels, scales, zero_points, bits=bits, depth=blocks * block_size)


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
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported")
    if weight_prepacked:
        raise UnsupportedError("'weight_prepacked' is not supported")
    if b.size == 0:  # a projection that is left out
        return ops.broadcast_to(ops.full((), 0, a.dtype) if bias is None else bias, [*a.shape[:-1], N])
    blocks = dim.ceil_div(K, block_size)
    if zero_points is not None and not dtypes.is_float(zero_points.dtype):
        zero_points = ops.narrow(_unpacked(zero_points, bits, N), 1, 0, blocks)
    scales = ops.reshape(scales, [N, blocks])
    zero_points = None if zero_points is None else ops.reshape(zero_points, [N, blocks])
    if g_idx is None:
        weights = block_weights(
            _in_blocks(b, N, blocks, block_size * bits // 8), scales, zero_points, bits=bits, depth=K
        )
        if accuracy_level == _INT8_ACCURACY:
            a = round_blocks(a, block=min(block_size, BLOCK))
    else:  # each row of the weights names its block
        zero_points = ops.full([N, blocks], 2 ** (bits - 1), UINT8) if zero_points is None else zero_points
        scales, zero_points = (ops.take(each, ops.narrow(g_idx, 0, 0, K), 1) for each in (scales, zero_points))
        weights = dequantize(ops.narrow(_unpacked(b, bits, N), 1, 0, K), scales, zero_points)
    y = a @ ops.transpose(weights, (1, 0))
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

    stored = data
    if data.dtype == UINT8:  # bytes hold several numbers; ONNX's 4-bit types are unpacked already
        if bits not in (2, 4, 8):
            raise UnsupportedError(f"numbers of {bits} bits are not supported")
        data = unpacked_last_axis(data)
        if zero_points is not None:
            zero_points = ops.narrow(unpacked_last_axis(zero_points), -1, 0, scales.shape[-1])
    block_size = block_size or known_size(data.shape[quantize_axis], "the size of the one block")
    is_table = data.rank == scales.rank == 2 and data.type.is_static and quantize_axis in (1, -1)
    is_table = is_table and stored.dtype.name in ("uint8", "int4", "uint4")
    if is_table and block_size % 8 == 0 and data.shape == (scales.shape[0], scales.shape[1] * block_size):
        real = _packed_table(stored, scales, zero_points, bits, block_size)
    else:
        if stored.dtype == UINT8 and zero_points is None:
            zero_points = ops.constant(2 ** (bits - 1), UINT8)
        real = DequantizeLinear(data, scales, zero_points, axis=quantize_axis, block_size=block_size)
    # Unlike Gather, it gives zeros for an index that is out of range.
    axis, indices = normalize_axis(gather_axis, data.rank), ops.cast(indices, INT64)
    is_inside = (indices >= -data.shape[axis]) & (indices < data.shape[axis])
    taken = ops.cast(ops.take(real, ops.where(is_inside, indices, 0), axis), scales.dtype)
    return ops.where(ops.reshape(is_inside, [*indices.shape, *[1] * (data.rank - 1 - axis)]), taken, 0)


def _real(x: Value, scale: Value, zero_point: Value | None) -> Value:
    return dequantize(x, ops.reshape(scale, ()), None if zero_point is None else ops.reshape(zero_point, ()))


def _stored(y: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    return quantize(y, ops.reshape(scale, ()), None if zero_point is None else ops.reshape(zero_point, ()), like.dtype)


def _register_unary(name: str, layer: Callable[..., Value]) -> None:
    @onnx_op(domain=MICROSOFT, name=name)
    @with_attributes_of(layer)
    def convert(
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None,
        y_scale: Value,
        y_zero_point: Value | None = None,
        **attributes: Any,
    ) -> Value:
        return _stored(layer(_real(x, x_scale, x_zero_point), **attributes), y_scale, y_zero_point, x)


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


_register_unary("QLinearLeakyRelu", LeakyRelu)
_register_unary("QLinearSigmoid", ops.sigmoid)
_register_binary("QLinearAdd", Value.__add__)
_register_binary("QLinearMul", Value.__mul__)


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


def _with_channels_first(layer: Callable[[Value], Any], x: Value, channels_last: int) -> Value:
    y: Value = layer(ops.move_axis(x, -1, 1) if channels_last else x)
    return ops.move_axis(y, 1, -1) if channels_last else y


@onnx_op(domain=MICROSOFT, name="QLinearConv")
@with_attributes_of(QLinearConv)
def qlinear_conv_in_any_layout(x: Value, *others: Value, channels_last: int = 0, **attributes: Any) -> Value:
    return _with_channels_first(lambda picture: QLinearConv(picture, *others, **attributes), x, channels_last)


@onnx_op(domain=MICROSOFT)
@with_attributes_of(pool_window)
def NhwcMaxPool(x: Value, **attributes: Any) -> Value:
    return _with_channels_first(lambda picture: MaxPool(picture, outputs=[True], **attributes), x, channels_last=1)


@onnx_op(domain=MICROSOFT)
def QLinearGlobalAveragePool(
    x: Value, x_scale: Value, x_zero_point: Value, y_scale: Value, y_zero_point: Value, *, channels_last: int = 0
) -> Value:
    y = _with_channels_first(GlobalAveragePool, _real(x, x_scale, x_zero_point), channels_last)
    return _stored(y, y_scale, y_zero_point, x)


def _average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    def pool(picture: Value) -> Value:
        window = sliding_window(picture, kernel_shape, strides, None, pads, auto_pad)
        if ceil_mode and is_explicit(auto_pad):  # unlike in AveragePool, a last window's overhang counts as padding
            window = pooling.rounding_up(window)
        return pooling.average_pool(picture, window, count_padding=bool(count_include_pad))

    return _with_channels_first(pool, x, channels_last)


_register_unary("QLinearAveragePool", _average_pool)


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
    if unknown := attributes.keys() - {"axis", "opset"}:
        raise UnsupportedError(f"the attribute '{min(unknown)}' is not supported")
    axis = normalize_axis(attributes.get("axis", -1), x.rank)
    axes = [axis] if attributes["opset"] >= 13 else axes_from(axis, x.rank)
    return _stored(ops.softmax(_real(x, x_scale, x_zero_point), axes), y_scale, y_zero_point, x)
