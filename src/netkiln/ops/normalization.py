"""The normalizations beside layer and batch norm. Those with channels take (batch, channels, *spatial)."""

from netkiln.base import dtypes
from netkiln.base.errors import ModelError
from netkiln.ir import Value, dim
from netkiln.ops.core import Axes, as_array, normalize_axes
from netkiln.ops.dynamic import checked
from netkiln.ops.elementwise import cast, exp, log
from netkiln.ops.linear import pool, window
from netkiln.ops.movement import reshape
from netkiln.ops.nn import per_channel, rms_normalize, standardize, widening
from netkiln.ops.reduction import AxesLike, mean


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, in the arithmetic type, with `axes` kept."""
    wide = cast(x, dtypes.arithmetic_dtype(x.dtype))
    average = mean(wide, axes)
    centred = wide - average
    return average, mean(centred * centred, axes)


def with_channels_of(x: Value, *parameters: Value) -> Value:
    """`x`, provided that each parameter has one element for each of its channels."""
    if x.rank < 2:
        raise ModelError(f"its input must be (batch, channels, ...), not {x.type}")
    message = "a parameter has {0} elements, but there are {1} channels"
    return checked(x, lambda needs: [needs.equal(each.size, x.shape[1], message) for each in parameters])


@widening
def rms_norm(x: Value, scale: Value, *, axes: AxesLike = -1, epsilon: float = 1e-5) -> Value:
    return rms_normalize(x, axes=normalize_axes(axes, x.rank), epsilon=epsilon) * cast(scale, x.dtype)


def _scale_channels(x: Value, scale: Value, bias: Value) -> Value:
    return x * per_channel(cast(scale, x.dtype), x) + per_channel(cast(bias, x.dtype), x)


@widening
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    x = with_channels_of(x, scale, bias)
    standardized = standardize(x, axes=tuple(range(2, x.rank)), epsilon=epsilon)
    # Exporters spell group normalization with ones and zeros here.
    is_plain = all((known := as_array(each)) is not None and (known == n).all() for each, n in ((scale, 1), (bias, 0)))
    return standardized if is_plain else _scale_channels(standardized, scale, bias)


def split_groups(x: Value, groups: int) -> Value:
    """(batch, groups, the elements of a group)."""
    x = with_channels_of(x)
    if groups < 1 or dim.bounds(x.shape[1] % groups)[0] > 0:
        raise ModelError(f"{x.shape[1]} channels do not split into {groups} groups")
    return reshape(x, [x.shape[0], groups, x.shape[1] // groups * dim.product(x.shape[2:])])


@widening
def group_norm(x: Value, scale: Value, bias: Value, *, groups: int, epsilon: float = 1e-5) -> Value:
    x = with_channels_of(x, scale, bias)
    standardized = standardize(split_groups(x, groups), axes=(2,), epsilon=epsilon)
    return _scale_channels(reshape(standardized, x.shape), scale, bias)


@widening
def local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Divides by a power of the squares of `size` neighbouring channels; an even `size` reaches further up."""
    x = with_channels_of(x)
    across_channels = window([size, 1], pads=[((size - 1) // 2, size // 2), (0, 0)])
    squares = reshape(x * x, [x.shape[0], 1, x.shape[1], dim.product(x.shape[2:])])
    base = reshape(pool(squares, "add", across_channels), x.shape) * (alpha / size) + bias
    # exp and log are vector code and a power is not, but they need a positive base.
    return x * exp(log(base) * -beta) if bias > 0 and alpha >= 0 else x / base**beta
