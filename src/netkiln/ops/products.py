"""Products with quantized weights, products for groups of rows, and the feed-forward layer that is two of them."""

from collections.abc import Callable, Sequence
from functools import partial

from netkiln.base import dtypes
from netkiln.base.dtypes import INT8, INT32, INT64, DType
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.ir import Size, Value, dim
from netkiln.ops.activations import activation_named
from netkiln.ops.control import loop
from netkiln.ops.core import same_dtype, with_size
from netkiln.ops.dynamic import read_sizes, with_shape
from netkiln.ops.elementwise import cast
from netkiln.ops.fused import gated
from netkiln.ops.indexing import gather, iota, scatter, take
from netkiln.ops.movement import broadcast_to, full, move_axis, narrow, pad_axis, reshape
from netkiln.ops.quantizers import quantized_matmul, unpack_int4

Maybe = Value | None

_GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}


def weight_levels(weight: Value, depth: Size) -> Value:
    """An int32 holds eight int4, along the depth if that would otherwise be too short, or else along the columns."""
    if weight.dtype != INT32:
        return weight
    if weight.shape[-2] == depth:
        return unpack_int4(weight)
    if weight.shape[-2] * 8 != depth and dim.symbols_of(weight.shape[-2], depth):
        raise UnsupportedError("the depth of int4 weights must be known at compile time")
    levels = move_axis(unpack_int4(move_axis(weight, -1, -2)), -1, -2)
    return with_shape(levels, [*weight.shape[:-2], depth, weight.shape[-1]], "the unpacked weight")


def weight_quantized_matmul(
    x: Value, weight: Value, scale: Maybe, offset: Maybe, bias: Maybe, group_size: Size
) -> Value:
    """`x @ ((weight + offset) * scale) + bias`, with the weights restored in the type of `x`.

    `scale` and `offset` are one number, a row, or a row for each `group_size` of the depth.
    """
    if not dtypes.is_float(x.dtype) or weight.rank < 2 or not x.rank:
        raise ModelError(f"x must be floats and weight a matrix, not {x.type} and {weight.type}")
    if scale is None:
        same_dtype(x.type, weight.type)
    else:
        weight = cast(weight_levels(weight, x.shape[-1]), x.dtype)
        if offset is not None:
            weight = weight + _spread(offset, weight, group_size)
        weight = weight * _spread(scale, weight, group_size)
    wide = dtypes.arithmetic_dtype(x.dtype)
    product = cast(x, wide) @ cast(weight, wide)
    return cast(product if bias is None else product + broadcast_to(cast(bias, wide), product.shape), x.dtype)


def _spread(parameter: Value, weight: Value, group_size: Size) -> Value:
    parameter = cast(parameter, weight.dtype)
    if parameter.rank < 2 or parameter.shape[-2] == 1:
        return broadcast_to(parameter, weight.shape)
    size = weight.shape[-2] // parameter.shape[-2] if group_size == 0 else group_size
    groups = with_size(parameter.shape, parameter.rank - 2, dim.ceil_div(weight.shape[-2], size))
    rows = take(with_shape(parameter, groups, "a scale or an offset"), iota(weight.shape[-2]) / size, -2)
    return broadcast_to(rows, weight.shape)


def by_groups(compute: Callable[..., Value], rows: Sequence[Maybe], ends: Value, own: Sequence[Maybe]) -> Value:
    """`compute` of each group's part of the `rows`, and of its `own` matrices. Rows after the last end give zeros."""
    bounds = pad_axis(cast(with_shape(ends, [ends.size], "group_ends"), INT64), 0, 1, 0)
    own = [None if x is None else with_shape(x, [ends.size, *x.shape[1:]], "a group's operand") for x in own]

    def of_group(group: Value, start: Size, count: Size) -> Value:
        parts = [None if each is None else narrow(each, 0, start, count) for each in rows]
        return compute(*parts, *(None if each is None else gather(each, [group]) for each in own))

    def trip(group: Value, result: Value) -> tuple[bool, list[Value], list[Value]]:
        start, end = read_sizes(gather(bounds, [group + iota(2)]))
        return True, [scatter(result, [iota(end - start) + start], of_group(group, start, end - start))], []

    assert rows[0] is not None
    like = of_group(bounds[0], 0, rows[0].shape[0])
    return loop(ends.size, [full(like.shape, 0, like.dtype)], trip)[0][0]


def grouped_matmul(
    x: Value,
    weight: Value,
    ends: Value,
    bias: Maybe,
    scale: Maybe,
    offset: Maybe,
    row_scale: Maybe,
    dtype: DType | None,
) -> Value:
    """Each group of rows has its own weight, bias, scale and offset, for one of the two quantized products."""
    if (x.rank, weight.rank) != (2, 3):
        raise ModelError(f"x must be (rows, depth) and weight (groups, depth, columns), not {x.type} and {weight.type}")
    if x.dtype != INT8 and row_scale is not None:
        raise ModelError("pertoken_scale is for an int8 x")

    def multiply(x: Value, row_scale: Maybe, weight: Value, bias: Maybe, scale: Maybe, offset: Maybe) -> Value:
        if x.dtype != INT8:
            return cast(weight_quantized_matmul(x, weight, scale, offset, bias, 0), dtype or x.dtype)
        factor = full([1], 1, "float32") if scale is None else scale
        return quantized_matmul(x, weight_levels(weight, x.shape[1]), factor, offset, row_scale, bias, dtype or INT8)

    return by_groups(multiply, [x, row_scale], ends, [weight, bias, scale, offset])


def feed_forward(x: Value, first: Value, second: Value, activation: str, ends: Maybe, *parameters: Maybe) -> Value:
    """`parameters` are the bias, the scale and the offset of each product. With `ends`, each expert has them all."""
    activate = partial(gated, activation=_GATES[activation]) if activation in _GATES else activation_named(activation)

    def layer(x: Value, first: Value, second: Value, *parameters: Maybe) -> Value:
        bias, scale, offset, second_bias, second_scale, second_offset = parameters
        hidden = activate(weight_quantized_matmul(x, first, scale, offset, bias, 0))
        return weight_quantized_matmul(hidden, second, second_scale, second_offset, second_bias, 0)

    if ends is None:
        return layer(x, first, second, *parameters)
    rows = by_groups(layer, [reshape(x, [dim.product(x.shape[:-1]), x.shape[-1]])], ends, [first, second, *parameters])
    return reshape(rows, [*x.shape[:-1], rows.shape[1]])
