"""The three transforms that `torch.fft` and `torch.stft` are built on. A kernel serves one length of each axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from netkiln import ops
from netkiln.base.dtypes import FLOAT64
from netkiln.frontends.aten.arguments import axis_of, fixed, floats_only
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Size, Value
from netkiln.ops.fourier import Complex, inverse_real_transform, inverse_transform, transform

_POWERS = (0.0, 0.5, 1.0)  # of the number of samples, which PyTorch's three normalizations divide by


def _along(x: Complex, axes: Sequence[int], change: Callable[[Complex], Complex]) -> Complex:
    for axis in axes:
        changed = change(x.map(partial(ops.move_axis, source=axis, destination=-1)))
        x = changed.map(partial(ops.move_axis, source=-1, destination=axis))
    return x


def _samples(x: Value, axes: Sequence[int]) -> int:
    return math.prod(fixed(x.shape[axis_of(axis, x.rank)], "a transform's length") for axis in axes)


def _wide(x: Complex) -> Complex:
    """Matrix products have longer sums than butterflies, and in float32 would be less exact than PyTorch."""
    return x.map(partial(ops.cast, dtype=FLOAT64))


def _scaled(x: Complex, factor: float, like: Value) -> Complex:
    return x.map(lambda part: ops.cast(part * factor, like.dtype))


@aten_op("_fft_c2c")
def complex_to_complex(x: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    factor = _samples(x.real, axes) ** (int(not forward) - _POWERS[normalization])
    return _scaled(_along(_wide(x), axes, transform if forward else inverse_transform), factor, x.real)


@aten_op("_fft_r2c")
def real_to_complex(x: Value, axes: Sequence[int], normalization: int, onesided: bool) -> Complex:
    floats_only(x)
    factor, bins = _samples(x, axes) ** -_POWERS[normalization], x.shape[axes[-1]] // 2 + 1 if onesided else None
    spectrum = _along(_wide(Complex(x)), axes[-1:], partial(transform, bins=bins))
    return _scaled(_along(spectrum, axes[:-1], transform), factor, x)


@aten_op("_fft_c2r")
def complex_to_real(x: Complex, axes: Sequence[int], normalization: int, last_length: Size) -> Value:
    length = fixed(last_length, "a transform's length")
    factor = (_samples(x.real, axes[:-1]) * length) ** (1 - _POWERS[normalization])
    partly = _along(_wide(x), axes[:-1], inverse_transform)
    signal = _along(partly, axes[-1:], lambda each: Complex(inverse_real_transform(each, length)))
    return _scaled(signal, factor, x.real).real
