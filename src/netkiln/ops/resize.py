"""Resizing, one axis at a time. Positions and weights depend only on sizes, so with fixed sizes they fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT32, FLOAT64, INT64
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import as_array, as_value, with_size
from netkiln.ops.dynamic import read_sizes
from netkiln.ops.elementwise import absolute, cast, ceil, clip, floor, maximum, minimum, rint, where
from netkiln.ops.indexing import iota, take
from netkiln.ops.movement import broadcast_to, expand_dims, reshape
from netkiln.ops.reduction import reduce_sum

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Alignment: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "ceil_if_shrinking"]


class Target(NamedTuple):
    """What becomes of one axis. `scale` is a scalar that replaces the ratio of the sizes.

    `region` is the part of the axis to use, from 0 to 1, for the alignment that crops.
    """

    axis: int
    size: Size
    scale: Value | None = None
    region: tuple[Value, Value] | None = None


@dataclass(frozen=True)
class Method:
    mode: Mode = "nearest"
    alignment: Alignment = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    outside_value: float = 0.0


def scaled_size(size: Size, scale: Value) -> Size:
    """`floor(size * scale)` in float32. It stays an expression of `size` where the product does not round."""
    known = as_array(scale)
    if known is not None and 0 < known <= 1024:
        numerator, denominator = float(known).as_integer_ratio()
        if denominator <= 64:
            return size * numerator // denominator
    return read_sizes(cast(floor(cast(scale, FLOAT32) * as_value(size, FLOAT32)), INT64))[0]


def resize(x: Value, targets: Sequence[Target], method: Method) -> Value:
    changing = [target for target in targets if not _changes_nothing(x, target)]
    # Later axes go first, while the tensor is small, as their elements are gathered one by one.
    changing.sort(key=lambda target: -target.axis)
    exact = method.mode == "nearest" or not changing
    y = x if exact else cast(x, FLOAT64 if x.dtype.itemsize > 4 or x.dtype in _WIDE_INTEGERS else FLOAT32)
    for target in changing:
        y = _nearest(y, target, method) if exact else _interpolate(y, target, method)
    for target in changing:
        if target.region:
            source = _source_positions(x.shape[target.axis], target, method)
            outside = _along((source < 0) | (source > x.shape[target.axis] - 1), target.axis, y)
            y = where(outside, cast(as_value(method.outside_value), y.dtype), y)
    return cast(y if exact or dtypes.is_float(x.dtype) else rint(y), x.dtype)


_WIDE_INTEGERS = (dtypes.INT32, dtypes.UINT32)


def cubic_weight(distance: Value, a: float) -> Value:
    """The kernel of Keys, for a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _changes_nothing(x: Value, target: Target) -> bool:
    ends = [as_array(end) for end in target.region] if target.region else [0, 1]
    return _whole_factor(x, target) == 1 and ends == [0, 1]


def _whole_factor(x: Value, target: Target) -> int | None:
    """How many times longer the axis gets, if that is known to be a whole number."""
    length = x.shape[target.axis]
    factor = 1 if target.size == length else target.size // length
    if not isinstance(factor, int) or factor * length != target.size:
        return None
    return factor if target.scale is None or as_array(target.scale) == factor else None


def _scale(length: Size, target: Target) -> Value:
    return as_value(target.size, FLOAT64) / length if target.scale is None else cast(target.scale, FLOAT64)


def _source_positions(length: Size, target: Target, method: Method) -> Value:
    """Where in the source each element of the result lies, as float64."""
    index, steps = cast(iota(target.size), FLOAT64), dim.maximum(target.size - 1, 1)
    is_single = as_value(target.size, INT64) <= 1

    def unscale(position: Value) -> Value:
        if target.scale is None:
            return position * length / target.size
        quotient = position / cast(target.scale, FLOAT64)
        # A scale of 0.6 is a little more than that, and rounding as it was rounded lets 3 / 0.6 pick element 5.
        return cast(cast(quotient, target.scale.dtype), FLOAT64) if method.mode == "nearest" else quotient

    if target.region:
        start, end = (cast(each, FLOAT64) * (length - 1) for each in target.region)
        return where(is_single, index + (start + end) / 2, start + index * (end - start) / steps)
    match method.alignment:
        case "align_corners" | "tf_crop_and_resize":
            return index * (length - 1) / steps
        case "asymmetric":
            return unscale(index)
        case "tf_half_pixel_for_nn":
            return unscale(index + 0.5)
        case "pytorch_half_pixel":
            return where(is_single, index, unscale(index + 0.5) - 0.5)
        case "half_pixel_symmetric":
            return unscale(index + 0.5 - as_value(target.size, FLOAT64) / 2) + as_value(length - 1, FLOAT64) / 2
        case "half_pixel":
            return unscale(index + 0.5) - 0.5


def _along(values: Value, axis: int, x: Value) -> Value:
    """`values` with its last axis lined up with `axis` of `x`."""
    return reshape(values, [*values.shape, *[1] * (x.rank - 1 - axis)])


def _take_clamped(x: Value, positions: Value, axis: int) -> Value:
    return take(x, clip(cast(positions, INT64), 0, x.shape[axis] - 1), axis)


def _nearest(x: Value, target: Target, method: Method) -> Value:
    axis, length = target.axis, x.shape[target.axis]
    factor = _whole_factor(x, target)
    if factor and _repeats_elements(method):
        expanded = expand_dims(x, axis + 1)
        repeated = broadcast_to(expanded, with_size(expanded.shape, axis + 1, factor))
        return reshape(repeated, with_size(x.shape, axis, target.size))
    roundings: dict[Rounding, Callable[[Value], Value]] = {
        "floor": floor,
        "ceil": ceil,
        "round_prefer_floor": lambda position: ceil(position - 0.5),
        "round_prefer_ceil": lambda position: floor(position + 0.5),
        "ceil_if_shrinking": lambda position: where(_scale(length, target) < 1, ceil(position), floor(position)),
    }
    return _take_clamped(x, roundings[method.rounding](_source_positions(length, target, method)), axis)


def _repeats_elements(method: Method) -> bool:
    """Whether enlarging by a whole factor gives each element that many times."""
    if method.rounding.startswith("round"):
        return method.alignment in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    return method.rounding != "ceil" and method.alignment in ("asymmetric", "tf_half_pixel_for_nn")


def _interpolate(x: Value, target: Target, method: Method) -> Value:
    axis, length = target.axis, x.shape[target.axis]
    source = _source_positions(length, target, method)
    if method.mode == "linear" and not method.antialias:
        source = clip(source, 0, length - 1)
        fraction = source - floor(source)
        lower = _take_clamped(x, floor(source), axis) * _along(cast(1 - fraction, x.dtype), axis, x)
        return lower + _take_clamped(x, ceil(source), axis) * _along(cast(fraction, x.dtype), axis, x)

    reach: Size = 1 if method.mode == "linear" else 2
    shrink = as_value(1, FLOAT64)
    if method.antialias:
        # Below the lower bound the result is empty, and the filter could have any width.
        shrink = maximum(minimum(_scale(length, target), 1), 0.5 / as_value(length + 1, FLOAT64))
        (reach,) = read_sizes(cast(ceil(reach / shrink), INT64))
    taps = floor(source) + expand_dims(cast(iota(2 * reach) + (1 - reach), FLOAT64), 1)
    distance = absolute(taps - source) * shrink
    weights = maximum(1 - distance, 0) if method.mode == "linear" else cubic_weight(distance, method.cubic_coefficient)
    if method.exclude_outside:
        weights = where((taps >= 0) & (taps < length), weights, 0)
    weights = cast(weights / reduce_sum(weights, 0), x.dtype)
    return reduce_sum(_take_clamped(x, taps, axis) * _along(weights, axis, x), axis, keepdims=False)
