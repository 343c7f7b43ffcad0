"""Changes of element type."""

import math

import numpy as np

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, FLOAT64, UINT8, DType
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.operators.choices import choose
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.frontends.onnx.tensors import bit_width, dtype_of
from netkiln.ir import Value

_POWER_OF_TWO = dtypes.as_dtype("float8_e8m0fnu")


def _cast(x: Value, dtype: DType, saturate: bool, round_mode: str, opset: int) -> Value:
    """ONNX's Cast. With `saturate`, what lies beyond an 8-bit float's range becomes its largest value."""
    if opset < 24 and dtype.name.endswith("fnuz") and dtypes.is_float(x.dtype):
        wide = ops.cast(x, dtypes.arithmetic_dtype(x.dtype))
        x = ops.where(ops.absolute(wide) < math.inf, wide, math.nan)  # infinities did not saturate to these types yet
    if dtype == x.dtype and dtype.name != "float8_e5m2":  # the one whose own infinities saturate
        return x
    if dtype == _POWER_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and dtypes.is_float(dtype) and bit_width(dtype) == 8:
        x = ops.clip(ops.cast(x, FLOAT32), *dtypes.finite_range(dtype))
    elif dtype.name in dtypes.NARROW_INTEGERS and dtypes.is_float(x.dtype):
        # What is out of range is undefined. ONNX's reference does as ml_dtypes does, which wraps it or, later, gives 0.
        low, high = dtypes.finite_range(dtype)
        wide = ops.cast(x, dtypes.arithmetic_dtype(x.dtype))
        wraps = bool(np.float32(high + 2).astype(dtype))
        x = ops.cast(wide, dtypes.INT32) if wraps else ops.where((wide > low - 1) & (wide < high + 1), wide, 0)
    return ops.cast(x, dtype)


def _to_power_of_two(x: Value, saturate: bool, round_mode: str) -> Value:
    """The type holds a biased exponent and nothing else; 255 is NaN. In float64, its least value is still normal."""
    fraction_bits, bias_difference = 52, 1023 - 127
    carry = choose(
        "round_mode", round_mode, {"down": 0, "nearest": 2 ** (fraction_bits - 1), "up": 2**fraction_bits - 1}
    )
    magnitude = ops.absolute(ops.cast(x, FLOAT64))
    exponent = ((ops.bitcast(magnitude, dtypes.INT64) + carry) >> fraction_bits) - bias_difference
    is_valid = magnitude <= math.inf
    if not saturate:
        is_valid = is_valid & (exponent >= 0) & (exponent <= 254)
    return ops.bitcast(ops.cast(ops.where(is_valid, ops.clip(exponent, 0, 254), 255), UINT8), _POWER_OF_TWO)


@onnx_op(since=6)
def Cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> Value:
    return _cast(x, dtype_of(to), bool(saturate), round_mode, opset)


@onnx_op(since=15)
def CastLike(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", opset: int) -> Value:
    return _cast(x, like.dtype, bool(saturate), round_mode, opset)


@onnx_op(since=26)
def BitCast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if bit_width(dtype) != bit_width(x.dtype):
        raise ModelError(f"the bits of {x.dtype} cannot be read as {dtype}, which has another width")
    return ops.bitcast(x, dtype)
