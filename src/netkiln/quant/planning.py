"""Decides how the layers that read one tensor are quantized, from the noise that each way adds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.formats.calibration import Activation, Layer, Mode, rounded
from netkiln.quant.sites import Site
from netkiln.quant.statistics import Histogram, Moments
from netkiln.quant.weights import quantize_rows, quantize_weights

MOST_LAYER_ERROR = 0.15
_MOST_TABLE_ERROR = 0.02
_NEGLIGIBLE_ERROR = 0.01
_WORTH_THE_TIME = 1.25  # a slower mode must divide the error by this much
_WORTH_THE_HEADROOM = 1.2  # and so must finer weights


class _Rounding(NamedTuple):
    """What int8 does to a layer's weights. The powers are by input channel."""

    gains: Array
    noise: Array
    bias_correction: tuple[float, ...]


class Source:
    """A tensor that layers read, and what the samples have shown of it."""

    def __init__(self, sites: Sequence[Site], channel_scales: Array) -> None:
        self.sites, self.channel_scales = sites, channel_scales
        self.histogram, self.moments = Histogram(), Moments(len(channel_scales))
        self.scale, self.zero_point = 1.0, 0
        # A window spans several rows, which must then share a scale.
        self._is_convolved = any(site.is_convolution for site in sites)
        modes: list[Mode] = ["static"] if self._is_convolved else ["static", "dynamic", "dynamic-offset"]
        self._noise = {mode: np.zeros(len(channel_scales)) for mode in modes}
        self._tried_rows = 0
        self._rounding = cache(self._round)

    def observe(self, rows: Array) -> None:
        self.moments.add(rows)
        self.histogram.add(rows / self.channel_scales)

    def try_modes(self, rows: Array) -> None:
        """Measures each mode's noise, once the static range is set."""
        balanced = rows / self.channel_scales
        self._tried_rows += len(rows)
        for mode, noise in self._noise.items():
            scale, zero_point = self._range(mode, balanced)
            error = np.clip(np.rint(balanced / scale), -zero_point, 255 - zero_point) * scale - balanced
            noise += np.einsum("rc,rc->c", error, error) * self.channel_scales**2

    def plan(self, *, cautious: bool) -> dict[str, Layer]:
        """A `cautious` plan takes the most exact mode, and leaves the float tensor to its other readers."""
        errors = {mode: max(self._error(site, mode) for site in self.sites) for mode in self._noise}
        least = min(errors.values())
        enough = least if cautious else max(least * _WORTH_THE_TIME, _NEGLIGIBLE_ERROR)
        mode = next(mode for mode, error in errors.items() if error <= enough)
        activation = Activation(mode, channel_scales=rounded(self.channel_scales) if self._is_balanced else ())
        if mode == "static":
            # Between convolutions, moving memory is much of the time. Elsewhere a float residual is worth keeping.
            replaces = self._is_convolved and not cautious and errors[mode] <= MOST_LAYER_ERROR
            activation = replace(activation, scale=self.scale, zero_point=self.zero_point, replaces_float=replaces)
        layers = {}
        for site in self.sites:
            allowed = min(max(self._error(site, mode) * _WORTH_THE_HEADROOM, _NEGLIGIBLE_ERROR), MOST_LAYER_ERROR)
            may_have = not cautious and site.weights.shape[1] % 8 == 0
            headroom = may_have and self._error(site, mode, headroom=True) <= allowed
            error, correction = self._error(site, mode, headroom), self._rounding(site, headroom).bias_correction
            reason = _excess(error, MOST_LAYER_ERROR)
            layers[site.name] = Layer(site.fingerprint, error, reason, activation, correction, headroom)
        return layers

    @property
    def _is_balanced(self) -> bool:
        return bool((self.channel_scales != 1).any())

    def _range(self, mode: Mode, rows: Array) -> tuple[Array | float, Array | int]:
        if mode == "static":
            return self.scale, self.zero_point
        low, high = np.minimum(rows.min(1, keepdims=True), 0), np.maximum(rows.max(1, keepdims=True), 1e-30)
        if mode == "dynamic":
            return np.maximum(high, -low) / 127, 128
        return (high - low) / 255, np.rint(low * (-255 / (high - low)))

    def _error(self, site: Site, mode: Mode, headroom: bool = False) -> float:
        """Takes the channels to be independent, which spares multiplying by the weights."""
        rounding, variances = self._rounding(site, headroom), self.moments.variances
        noise = self._noise[mode] / max(self._tried_rows, 1) @ rounding.gains + variances @ rounding.noise
        return _ratio(noise, variances @ rounding.gains)

    def _round(self, site: Site, headroom: bool) -> _Rounding:
        steps, scales = quantize_weights(site, self.channel_scales, headroom)
        lost = site.weights - steps * scales / site.along_inputs(self.channel_scales)
        correction = np.einsum("tigo,gi->go", lost, self.moments.means.astype(np.float32).reshape(site.groups, -1))
        gains, noise = site.sum_by_input(np.square(site.weights)), site.sum_by_input(np.square(lost))
        return _Rounding(gains, noise, rounded(correction))


def plan_table(site: Site) -> Layer:
    table = site.weights.reshape(site.weights.shape[1], -1)
    steps, scales = quantize_rows(table)
    error = _ratio(np.square(table - steps * scales).sum(), np.square(table).sum())
    return Layer(site.fingerprint, error, _excess(error, _MOST_TABLE_ERROR))


def _ratio(noise: Array | float, signal: Array | float) -> float:
    """Of amplitudes, from powers. Squares that overflowed count as the loss of everything."""
    ratio = (float(noise) / float(signal)) ** 0.5 if signal else 0.0
    return round(ratio, 5) if ratio < 1 else 1.0


def _excess(error: float, limit: float) -> str:
    return f"its error is over {limit:.0%}" if error > limit else ""
