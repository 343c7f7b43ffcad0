"""Quantizing activations as a model runs, and the exact product of int8 matrices."""

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, INT8, INT32, INT64, DType
from netkiln.base.errors import ModelError
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import with_size
from netkiln.ops.dynamic import checked, with_shape
from netkiln.ops.elementwise import absolute, cast, clip, equal, minimum, where
from netkiln.ops.indexing import iota, take
from netkiln.ops.movement import broadcast_to, expand_dims, full, reshape, squeeze
from netkiln.ops.nn import wide_floats
from netkiln.ops.quantization import store
from netkiln.ops.reduction import reduce_max, reduce_min, reduce_sum


def group_of_rows(ends: Value, rows: Size) -> Value:
    """`ends` has the counts of rows up to the end of each group. Rows after the last count as its own."""
    if ends.rank != 1 or not dtypes.is_integer(ends.dtype):
        raise ModelError(f"group_index must be a vector of integers, not {ends.type}")
    passed = reduce_sum(cast(expand_dims(iota(rows), 1) >= cast(ends, INT64), INT64), 1, keepdims=False)
    return minimum(passed, ends.size - 1)


def pack_int4(x: Value) -> Value:
    """Each eight of the last axis in an int32, lowest bits first."""
    x = checked(x, lambda needs: needs.equal(x.shape[-1] % 8, 0, "the last axis must be a multiple of 8"))
    eights = reshape(cast(x, INT32) & 15, [*x.shape[:-1], x.shape[-1] // 8, 8])
    return reduce_sum(eights << cast(iota(8) * 4, INT32), -1, keepdims=False)


def unpack_int4(x: Value) -> Value:
    eights = (x[..., None] << cast(28 - iota(8) * 4, INT32)) >> 28
    return cast(reshape(eights, [*x.shape[:-1], x.shape[-1] * 8]), INT8)


def _level_range(dtype: DType, is_int4: bool) -> tuple[float, float]:
    return (-8, 7) if is_int4 else dtypes.finite_range(dtype)


def _stored(levels: Value, dtype: DType, is_int4: bool) -> Value:
    return pack_int4(store(clip(levels, -8, 7), None, INT8)) if is_int4 else store(levels, None, dtype)


def _for_rows(x: Value, parameter: Value, ends: Value | None) -> Value:
    """As float32 of the shape of `x`. With `ends`, it has an entry or a row for each group of rows."""
    if ends is not None:
        table = with_shape(parameter, [ends.size, *parameter.shape[1:]], "a parameter for groups")
        groups = reshape(group_of_rows(ends, dim.product(x.shape[:-1])), x.shape[:-1])
        parameter = take(table if table.rank > 1 else table[:, None], groups, 0)
    return broadcast_to(cast(parameter, FLOAT32), x.shape)


def quantize(
    x: Value, scale: Value, offset: Value | None, ends: Value | None, divides: bool, dtype: DType | None, is_int4: bool
) -> Value:
    """`x / scale + offset`, or `x * scale + offset`, rounded and saturated."""
    wide, factor = cast(wide_floats(x), FLOAT32), _for_rows(x, scale, ends)
    levels = wide / factor if divides else wide * factor
    return _stored(levels if offset is None else levels + _for_rows(x, offset, ends), dtype or INT8, is_int4)


def dequantize(x: Value, scale: Value, offset: Value | None, dtype: DType | None) -> Value:
    """`(x + offset) * scale`. An int32 holds eight int4."""
    levels = cast(unpack_int4(x) if x.dtype == INT32 else x, FLOAT32)
    levels = levels if offset is None else levels + _for_rows(levels, offset, None)
    return cast(levels * _for_rows(levels, scale, None), dtype or FLOAT32)


def quantize_rows(
    x: Value, smoothing: Value | None, ends: Value | None, asymmetric: bool, dtype: DType | None, is_int4: bool
) -> tuple[Value, Value, Value]:
    """Each row of `x * smoothing` as `row / scale + offset`. Then its float32 scale and offset.

    A row of zeros has the scale 0. With `ends`, the counts of rows up to the end of each group, `smoothing` has a row
    for each group.
    """
    if not x.rank:
        raise ModelError("x must have at least one axis")
    wide, (least, most) = cast(wide_floats(x), FLOAT32), _level_range(dtype or INT8, is_int4)
    if smoothing is not None:
        shape = [x.shape[-1]] if ends is None else [ends.size, x.shape[-1]]
        wide = wide * _for_rows(x, wide_floats(with_shape(smoothing, shape, "smooth_scales")), ends)
    elif ends is not None:
        raise ModelError("group_index needs smooth_scales")
    largest = reduce_max(absolute(wide), -1)
    scale = where(largest < 0, 0, largest) / most  # an empty row has none
    if asymmetric:
        high = reduce_max(wide, -1)
        spread = high - reduce_min(wide, -1)
        scale = where(spread <= 0, scale, spread / (most - least))
    divisor = where(equal(scale, 0), 1, scale)
    offset = most - high / divisor if asymmetric else full(scale.shape, 0, FLOAT32)
    return _stored(wide / divisor + offset, dtype or INT8, is_int4), squeeze(scale, -1), squeeze(offset, -1)


def dynamic_quantize(x: Value, smoothing: Value | None = None, group_ends: Value | None = None) -> tuple[Value, Value]:
    """`quantize_rows` to int8, about 0."""
    return quantize_rows(x, smoothing, group_ends, False, INT8, False)[:2]


def quantized_matmul(
    a: Value, b: Value, scale: Value, offset: Value | None, row_scale: Value | None, bias: Value | None, dtype: DType
) -> Value:
    """`(a @ b + bias) * scale * row_scale + offset` for int8 matrices, whose product is exact.

    A float `bias` is added after scaling. An int8 result rounds and saturates, and an int32 one is not scaled.
    """
    if a.dtype != INT8 or b.dtype != INT8 or min(a.rank, b.rank) < 2:
        raise ModelError(f"the operands must be int8 matrices, not {a.type} and {b.type}")
    if dtype not in (INT8, INT32) and not dtypes.is_float(dtype):
        raise ModelError(f"the result may be int8, int32 or a float, not {dtype}")
    sums, shifts = cast(a, INT32) @ cast(b, INT32), [] if offset is None else [("offset", offset)]

    def per_column(value: Value, role: str) -> Value:
        leading = value.rank > 1 and role == "bias"  # one for each matrix of a batch
        shape = with_size(sums.shape, sums.rank - 2, 1)[-value.rank :] if leading else sums.shape[-1:]
        return reshape(value, ()) if value.size == 1 else with_shape(value, shape, role)

    if bias is not None and bias.dtype == INT32:
        sums = sums + per_column(bias, "bias")
    elif bias is not None:
        shifts.append(("bias", bias))
    result = cast(sums, FLOAT32) * cast(wide_floats(per_column(scale, "scale")), FLOAT32)
    if dtype == INT32:
        if shifts or row_scale is not None:
            raise ModelError("an int32 result takes no offset, pertoken_scale or float bias")
        return sums
    if row_scale is not None:
        rows = with_shape(row_scale, a.shape[-1 - max(row_scale.rank, 1) : -1], "pertoken_scale")
        result = result * expand_dims(cast(wide_floats(rows), FLOAT32), -1)
    for role, shift in shifts:
        result = result + cast(wide_floats(per_column(shift, role)), FLOAT32)
    return store(result, None, INT8) if dtype == INT8 else cast(result, dtype)
