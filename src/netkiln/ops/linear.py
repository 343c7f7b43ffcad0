"""Matrix multiplication, convolution and pooling. The primitives are channels-last."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import BOOL, Array, DType
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.ir import Needs, Operand, Shape, TensorType, Value
from netkiln.ir.node import OPERATORS
from netkiln.ir.types import format_shape
from netkiln.ops.core import Primitive, SizeLike, as_shape, as_value, same_dtype, widened
from netkiln.ops.movement import PAD, Pads, expand_dims, move_axis, squeeze, transpose
from netkiln.ops.reduction import identity_of

_FINEST_FRACTION = 256  # of a 5 by 5 binomial filter


def _number_dtype(*types: TensorType) -> DType:
    if same_dtype(*types) == BOOL:
        raise ModelError("cannot multiply bools")
    return types[0].dtype


def _matmul_type(needs: Needs, a: TensorType, b: TensorType) -> TensorType:
    shapes = f"{format_shape(a.shape)} by {format_shape(b.shape)}"
    needs.equal(a.shape[-1], b.shape[-2], f"cannot multiply {shapes}: {{0}} columns meet {{1}} rows")
    return TensorType(_number_dtype(a, b), (*needs.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


MATMUL = Primitive("matmul", _matmul_type, lambda a, b: widened(a) @ widened(b))


def matmul(a: Operand, b: Operand) -> Value:
    """NumPy's `matmul`. Integers wrap in their own type."""
    left, right = as_value(a), as_value(b)
    if not left.rank or not right.rank:
        raise ModelError("cannot take the matrix product of a scalar")
    if right.rank == 1:
        return squeeze(matmul(left, expand_dims(right, 1)), -1)
    if left.rank == 1:
        return squeeze(matmul(expand_dims(left, 0), right), -2)
    return MATMUL(left, right)


OPERATORS["matmul"] = matmul


class Window(NamedTuple):
    """A sliding window, with one entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    def taps(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.kernel))

    def slide_over(self, needs: Needs, spatial: Shape) -> Shape:
        """How many positions the window takes along each axis."""
        if len(spatial) != len(self.kernel):
            raise ModelError(f"a window of {len(self.kernel)} axes cannot slide over {len(spatial)}")
        counts = []
        for size, span, stride, (before, after) in zip(spatial, self.spans, self.strides, self.pads, strict=True):
            needs.at_least(before + size + after, span, "a padded axis of {0} is shorter than the window of {1}")
            counts.append((before + size + after - span) // stride + 1)
        return tuple(counts)


def window(
    kernel: Sequence[SizeLike],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[tuple[SizeLike, SizeLike]] | None = None,
) -> Window:
    """Checks the parts of a window and fills in those that are left out. Negative padding crops."""
    rank = len(kernel)
    parts: list[Any] = [as_shape(part) for part in (kernel, strides or [1] * rank, dilations or [1] * rank)]
    if not all(isinstance(size, int) for size in parts[0]):
        raise UnsupportedError(f"the window {format_shape(kernel)} has a symbolic size; give fixed shapes")
    pairs: Any = tuple(as_shape(pair) for pair in pads or [(0, 0)] * rank)
    if any(len(part) != rank for part in (*parts, pairs)):
        raise ModelError(f"a window of {rank} axes needs that many strides, dilations and pairs of pads")
    if any(size < 1 for part in parts for size in part):
        raise ModelError("a window's sizes, strides and dilations must be positive")
    return Window(parts[0], parts[1], parts[2], pairs)


def _under_taps(x: Array, window: Window, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap of the window, the element under it at every position."""
    counts: Any = window.slide_over(Needs(), x.shape[1:-1])
    padded = PAD.compute([x, np.array(fill, x.dtype)], {"pads": ((0, 0), *window.pads, (0, 0))}, x.dtype)
    for tap in window.taps():
        axes = zip(tap, window.dilations, window.strides, counts, strict=True)
        yield tap, padded[:, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]


def _conv_type(needs: Needs, x: TensorType, weights: TensorType, window: Window, groups: int) -> TensorType:
    if len(x.shape) != len(weights.shape) or len(x.shape) < 3 or groups < 1:
        raise ModelError(f"cannot convolve {x} with {weights} in {groups} groups")
    inputs, outputs = weights.shape[-2:]
    needs.equal(x.shape[-1], inputs * groups, "the input has {0} channels, but the weights take {1}")
    needs.nonnegative(-(outputs % groups), "{0} output channels do not split into {1} groups", outputs, groups)
    return TensorType(_number_dtype(x, weights), (x.shape[0], *window.slide_over(needs, x.shape[1:-1]), outputs))


def _conv(x: Array, weights: Array, window: Window, groups: int) -> Any:
    inputs, outputs = weights.shape[-2:]
    total: Any = 0
    for tap, under in _under_taps(widened(x), window, 0):
        positions = under.shape[:-1]
        rows = under.reshape(int(np.prod(positions)), groups, inputs).transpose(1, 0, 2)
        matrices = widened(weights[tap]).reshape(inputs, groups, outputs // groups).transpose(1, 0, 2)
        total = total + (rows @ matrices).transpose(1, 0, 2).reshape(*positions, outputs)
    return total


# x is (batch, *spatial, channels) and weights is (*kernel, channels / groups, outputs).
CONV = Primitive("conv", _conv_type, _conv)


def conv(
    x: Value,
    weights: Value,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[tuple[SizeLike, SizeLike]] | None = None,
    groups: int = 1,
) -> Value:
    """Convolves `x` (batch, channels, *spatial) with `weights` (outputs, channels / groups, *kernel)."""
    if x.rank < 3 or x.rank != weights.rank:
        raise ModelError(f"cannot convolve {x.type} with {weights.type}")
    taps_first = transpose(weights, [*range(2, weights.rank), 1, 0])
    sliding = window(weights.shape[2:], strides, dilations, pads)
    return move_axis(CONV(move_axis(x, 1, -1), taps_first, window=sliding, groups=groups), -1, 1)


def _pool_type(needs: Needs, x: TensorType, combine: str, window: Window) -> TensorType:
    return TensorType(_number_dtype(x), (x.shape[0], *window.slide_over(needs, x.shape[1:-1]), x.shape[-1]))


def _pool(x: Array, combine: Literal["add", "maximum"], window: Window) -> Any:
    fill = identity_of(combine, dtypes.arithmetic_dtype(x.dtype))
    return getattr(np, combine).reduce([under for _, under in _under_taps(widened(x), window, fill)])


POOL = Primitive("pool", _pool_type, _pool)


def pool(x: Value, combine: Literal["add", "maximum"], window: Window) -> Value:
    """Combines each window of `x` (batch, channels, *spatial). Padding takes no part."""
    return move_axis(POOL(move_axis(x, 1, -1), combine=combine, window=window), -1, 1)


def has_exact_filter(weights: Array) -> bool:
    """Whether some filter of a `CONV` is whole numbers or simple fractions, as those that count or blur are.

    Its sums of whole numbers are exact, which users rely on. So no rewrite may round its weights.
    """
    filters = weights.reshape(-1, weights.shape[-1]) if weights.size else np.zeros((0, 0))
    for taps in (slice(1), slice(None)):  # the first tap alone rules out nearly every trained filter
        with np.errstate(all="ignore"):
            scaled = filters[taps] * _FINEST_FRACTION
        filters = filters[:, (np.rint(scaled) == scaled).all(0)]
    return bool(filters.any())
