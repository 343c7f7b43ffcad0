"""Conversions between all element types, as `ops.cast` defines them.

The narrow floats are converted with integer instructions, so they work on every CPU without a support library.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT16, FLOAT32, INT32, UINT8, UINT16, UINT32, DType
from netkiln.lang.expr import Expr, greater_of, intrinsic, lesser_of, select, through_half

BFLOAT16 = dtypes.as_dtype("bfloat16")
_EXPONENT_ONLY = dtypes.as_dtype("float8_e8m0fnu")


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype == dtype:
        return x
    if dtypes.is_narrow(x.dtype):
        return cast(_widen_float(x) if dtypes.is_float(x.dtype) else _widen_integer(x), dtype)
    if dtypes.is_narrow(dtype):
        wide = cast(x, dtypes.arithmetic_dtype(dtype))
        if dtypes.is_float(dtype):
            return _narrow_float(wide, dtype)
        return (wide & ((1 << int(dtypes.type_info(dtype).bits)) - 1)).bits_as(dtype)
    if x.is_float and dtypes.is_integer(dtype) and dtype.itemsize <= 2:  # whose bounds are exact floats
        lowest, highest = dtypes.finite_range(dtype)
        number = select(x.differs(x), 0.0, x) if lowest else x
        return lesser_of(greater_of(lowest, number), highest).to(INT32).to(dtype)
    if x.is_float and dtypes.is_integer(dtype):
        low, high = (x.k.constant(end, dtype) for end in dtypes.finite_range(dtype))
        above, below = x >= high.to(x.dtype), x <= low.to(x.dtype)
        inside = select(above | below | x.differs(x), 0.0, x)
        return select(above, high, select(below, low, inside.to(dtype)))
    return x.to(dtype)


def _widen_integer(x: Expr) -> Expr:
    spare = 8 - int(dtypes.type_info(x.dtype).bits)
    return (x.bits_as(dtypes.arithmetic_dtype(x.dtype)) << spare) >> spare


@dataclass(frozen=True)
class _Format:
    unsigned: DType
    sign: int  # the sign's bit
    mantissa_bits: int
    lowest_exponent: int  # of a normal number
    # The codes that ml_dtypes gives to these:
    largest: int
    infinity: int
    nan: int
    minus_zero: int

    @property
    def rebias(self) -> int:
        """What a normal number's code gains when its exponent takes float32's bias."""
        return (126 + self.lowest_exponent) << self.mantissa_bits


@cache
def _format(dtype: DType) -> _Format:
    info, unsigned = dtypes.type_info(dtype), np.dtype(f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        codes = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype).view(unsigned).tolist()
    return _Format(unsigned, 1 << (info.bits - 1), int(info.nmant), int(info.minexp), *codes)


def _has_half_instructions(x: Expr) -> bool:
    return "f16c" in x.k.target.features or x.k.target.architecture == "aarch64"


def _widen_float(x: Expr) -> Expr:
    if x.dtype == FLOAT16 and _has_half_instructions(x):
        return through_half(x)
    format = _format(x.dtype)
    code = x.bits_as(format.unsigned).to(INT32)
    if x.dtype == BFLOAT16:
        return (code << 16).bits_as(FLOAT32)
    if x.dtype == _EXPONENT_ONLY:
        return select(code.equals(format.nan), np.nan, select(code.equals(0), 2.0**-127, (code << 23).bits_as(FLOAT32)))
    magnitude = code & (format.sign - 1)
    normal = ((magnitude + format.rebias) << (23 - format.mantissa_bits)).bits_as(FLOAT32)
    denormal = magnitude.to(FLOAT32) * 2.0 ** (format.lowest_exponent - format.mantissa_bits)
    value = select(magnitude < (1 << format.mantissa_bits), denormal, normal)
    value = select(magnitude > format.largest, np.nan, value)
    if format.largest < format.infinity != format.nan:
        value = select(magnitude.equals(format.infinity), np.inf, value)
    if not format.minus_zero:
        value = select(code.equals(format.nan), np.nan, value)
    return select((code & format.sign).differs(0), -value, value)


def _narrow_float(x: Expr, dtype: DType) -> Expr:
    if dtype == FLOAT16 and _has_half_instructions(x):
        return through_half(x)
    if dtype == BFLOAT16:  # the upper half of a float32, denormals included
        bits = x.bits_as(UINT32)
        rounded = select(x.differs(x), (bits & (1 << 31)) | 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        return (rounded >> 16).to(UINT16).bits_as(dtype)
    format, bits = _format(dtype), abs(x).bits_as(UINT32)
    if dtype == _EXPONENT_ONLY:
        code = select(bits >= 3 << 21, (bits + (1 << 22)) >> 23, 0)
        return select((x > 0.0) & (code <= format.largest), code, format.nan).to(UINT8).bits_as(dtype)
    dropped = 23 - format.mantissa_bits
    code = ((bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped) - format.rebias
    small = abs(x) < 2.0**format.lowest_exponent
    steps = select(small, abs(x), 0.0) * 2.0 ** (format.mantissa_bits - format.lowest_exponent)
    code = select(small, intrinsic("rint", steps).to(INT32).to(UINT32), code)
    code = select(x.differs(x), format.nan, select(code > format.largest, format.infinity, code))
    negative = x.bits_as(INT32) < 0
    if not format.minus_zero:
        negative &= code.differs(0)
    return select(negative, code | format.sign, code).to(format.unsigned).bits_as(dtype)
