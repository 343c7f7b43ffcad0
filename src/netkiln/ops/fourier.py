"""The discrete Fourier transform along the last axis, as matrix products.

A short one is a single product. A long one splits into two shorter ones, and a length that cannot be split, or is
not known, becomes a convolution of a length that can.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from netkiln.base.dtypes import FLOAT64, INT64, DType
from netkiln.ir import Size, Value, dim
from netkiln.ops.core import as_value
from netkiln.ops.dynamic import read_sizes
from netkiln.ops.elementwise import cast, ceil, cos, equal, minimum, remainder, sin, sqrt, where
from netkiln.ops.indexing import iota, take
from netkiln.ops.movement import expand_dims, full, move_axis, narrow, pad_axis, reshape

_LONGEST_DIRECT, _LONGEST_UNSPLIT = 128, 512  # of a length that has good factors, and of any other
_LEAST_FACTOR = 8


class Complex(NamedTuple):
    """`imaginary` is None for real numbers."""

    real: Value
    imaginary: Value | None = None

    @property
    def parts(self) -> tuple[Value, Value]:
        return self.real, full(self.real.shape, 0, self.real.dtype) if self.imaginary is None else self.imaginary

    def map(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), None if self.imaginary is None else change(self.imaginary))

    def conjugate(self) -> Complex:
        return Complex(self.real, None if self.imaginary is None else -self.imaginary)

    def times(self, other: Complex, product: Callable[[Value, Value], Value] = Value.__mul__) -> Complex:
        c, d = other.parts
        if self.imaginary is None:
            return Complex(product(self.real, c), product(self.real, d))
        a, b = self.parts
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))


def transform(x: Complex, bins: Size | None = None) -> Complex:
    """The first `bins` frequencies, or all."""
    length = x.real.shape[-1]
    bins = length if bins is None else bins
    if not isinstance(length, int):
        spectrum = _bluestein(x)
    else:
        rows = next((each for each in range(math.isqrt(length), 0, -1) if length % each == 0), 1)
        if length <= (_LONGEST_DIRECT if rows >= _LEAST_FACTOR else _LONGEST_UNSPLIT):
            return _directly(x, bins)
        spectrum = _cooley_tukey(x, rows, length // rows, transform) if rows > 1 else _bluestein(x)
    return spectrum.map(lambda part: narrow(part, -1, 0, bins))


def inverse_transform(x: Complex) -> Complex:
    return transform(x.conjugate()).conjugate().map(lambda part: part / x.real.shape[-1])


def inverse_real_transform(x: Complex, length: Size) -> Value:
    """The real signal of `length` samples whose first frequencies are `x`."""
    bins = length // 2 + 1
    index = iota(bins)
    has_mirror_image = (index > 0) & (index * 2 < length)
    counts = cast(has_mirror_image, x.real.dtype) + 1
    return inverse_transform(x.map(lambda part: with_length(with_length(part, bins) * counts, length))).real


def with_length(x: Value, length: Size) -> Value:
    """Cuts the last axis short, or adds zeros to it."""
    return pad_axis(x, -1, 0, length - x.shape[-1])


def _twiddle_factors(steps: Value, length: Size, dtype: DType) -> Complex:
    """`exp(-2πi * steps / length)`, exact where that lies on an axis."""
    turn = remainder(steps, length)
    angle = cast(turn, FLOAT64) * (-2 * math.pi) / length
    real = where(equal(remainder(turn * 4, 2 * length), length), 0, cos(angle))
    imaginary = where(equal(turn * 2, length), 0, sin(angle))
    return Complex(cast(real, dtype), cast(imaginary, dtype))


def _directly(x: Complex, bins: Size | None = None) -> Complex:
    length = x.real.shape[-1]
    steps = expand_dims(iota(length), 1) * iota(length if bins is None else bins)
    roots = _twiddle_factors(iota(length), length, x.real.dtype)
    return x.times(roots.map(lambda part: take(part, remainder(steps, length), 0)), Value.__matmul__)


def _cooley_tukey(x: Complex, rows: Size, columns: Size, step: Callable[[Complex], Complex]) -> Complex:
    """Cooley and Tukey's method: transforms the columns of the samples laid out as a matrix, and then its rows."""
    shape = x.real.shape

    def swap(part: Value) -> Value:
        return move_axis(part, -1, -2)

    by_column = step(x.map(lambda part: swap(reshape(part, [*shape[:-1], rows, columns]))))
    twiddles = _twiddle_factors(expand_dims(iota(columns), 1) * iota(rows), rows * columns, x.real.dtype)
    return step(by_column.times(twiddles).map(swap)).map(lambda part: reshape(swap(part), shape))


def _bluestein(x: Complex) -> Complex:
    """Bluestein's method, with a circular convolution whose length is a square."""
    length, dtype = x.real.shape[-1], x.real.dtype
    (side,) = read_sizes(cast(ceil(sqrt(as_value(2 * length, FLOAT64))), INT64))
    padded = side * side

    def chirp(index: Value) -> Complex:
        return _twiddle_factors(index * index, 2 * length, dtype)

    def square_transform(signal: Complex) -> Complex:
        return _cooley_tukey(signal, side, side, _directly)

    signal = x.times(chirp(iota(length))).map(lambda part: with_length(part, padded))
    response = chirp(minimum(iota(padded), padded - iota(padded))).conjugate()
    product = square_transform(signal).times(square_transform(response))
    convolved = square_transform(product.conjugate()).conjugate()
    return convolved.map(lambda part: with_length(part, length) / dim.maximum(padded, 1)).times(chirp(iota(length)))
