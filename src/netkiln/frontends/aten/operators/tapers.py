"""Window functions, and the frequencies of a Fourier transform's bins."""

import math
from collections.abc import Callable

import torch

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT64
from netkiln.frontends.aten.arguments import require
from netkiln.frontends.aten.dtypes import from_torch
from netkiln.frontends.aten.operators.bessel import modified_bessel
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value


def _register(name: str, height: Callable[..., Value]) -> None:
    """`height` takes the places from 0 to 1, and the window's own parameters."""

    @aten_op(f"{name}_window")
    def window(length: int, periodic: bool = True, *parameters: float, dtype: torch.dtype | None = None) -> Value:
        target = from_torch(dtype)
        require(length >= 0 and dtypes.is_float(target), "a window needs a float type and a length of at least 0")
        if length <= 1:
            return ops.full([length], 1, target)
        return ops.cast(height(ops.cast(ops.iota(length), FLOAT64) / (length - 1 + periodic), *parameters), target)


def _hamming(places: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return alpha - beta * ops.cos(places * math.tau)


def _kaiser(places: Value, beta: float = 12.0) -> Value:
    heights = modified_bessel(0, ops.sqrt(4 * places * (1 - places)) * beta)
    return heights / modified_bessel(0, ops.constant(beta, FLOAT64))


_register("bartlett", lambda places: 1 - ops.absolute(2 * places - 1))
_register("blackman", lambda places: _hamming(places, 0.42, 0.5) + 0.08 * ops.cos(places * 2 * math.tau))
_register("hamming", _hamming)
_register("hann", lambda places: _hamming(places, 0.5, 0.5))
_register("kaiser", _kaiser)


def _frequencies(bins: Value, duration: float, dtype: torch.dtype | None) -> Value:
    return ops.cast(ops.cast(bins, FLOAT64) / duration, from_torch(dtype))


@aten_op("fft_fftfreq")
def fft_frequencies(count: int, spacing: float = 1.0, *, dtype: torch.dtype | None = None) -> Value:
    bins = ops.iota(count)
    return _frequencies(ops.where(bins < (count + 1) // 2, bins, bins - count), count * spacing, dtype)


@aten_op("fft_rfftfreq")
def real_fft_frequencies(count: int, spacing: float = 1.0, *, dtype: torch.dtype | None = None) -> Value:
    return _frequencies(ops.iota(count // 2 + 1), count * spacing, dtype)
