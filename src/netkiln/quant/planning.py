"""Decides how the layers that read one tensor are quantized, from the noise that each way adds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.lazy import cached_property
from netkiln.formats.calibration import Activation, Layer, Mode, rounded
from netkiln.quant import dispersion
from netkiln.quant.sites import Site
from netkiln.quant.statistics import Histogram, Moments, RowDraw
from netkiln.quant.weights import quantize_rows, quantize_weights

MOST_LAYER_ERROR = 0.15
_MOST_TABLE_ERROR = 0.02
_TABLE_ROWS = 4096  # that give its centre
_NEGLIGIBLE_ERROR = 0.01
_WORTH_THE_TIME = 1.25  # a slower mode must divide the error by this much
_WORTH_THE_HEADROOM = 1.2  # and so must finer weights
ENOUGH_ROWS = 256  # to tell what is ordinary in a tensor
_DRAGGED_MEAN = 0.1  # of a row's power: the plain mean is no further from the centre unless outliers drag it


class _Rounding(NamedTuple):
    """What int8 does to a layer's weights. The powers are by input channel."""

    gains: Array
    noise: Array
    bias_correction: tuple[float, ...]


class _Ordinary(NamedTuple):
    """What a tensor's rows are like, outliers apart. A row's power is that of its distance from the centre."""

    centre: Array
    gains: Array  # of each channel's power, through the weights
    ceiling: float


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
        self._variation = np.zeros(len(channel_scales))
        self.tried_rows, self._tried_weight = 0, 0.0
        self._draw = RowDraw(ENOUGH_ROWS, len(channel_scales))
        self._rounding = cache(self._round)

    def observe(self, rows: Array) -> None:
        self.moments.add(rows)
        self._draw.add(rows)
        self.histogram.add(rows / self.channel_scales)

    def try_modes(self, rows: Array) -> None:
        """Measures each mode's noise, once the static range is set."""
        balanced, ordinary = rows / self.channel_scales, self._ordinary
        variation = np.square(rows - ordinary.centre)
        weights = dispersion.weights_under(ordinary.ceiling, variation @ ordinary.gains)
        self.tried_rows += len(rows)
        self._tried_weight += weights.sum()
        self._variation += weights @ variation
        for mode, noise in self._noise.items():
            scale, zero_point = self._range(mode, balanced)
            error = np.clip(np.rint(balanced / scale), -zero_point, 255 - zero_point) * scale - balanced
            noise += weights @ np.square(error, dtype=np.float64) * self.channel_scales**2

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

    @cached_property
    def _ordinary(self) -> _Ordinary:
        """Once all samples are observed."""
        gains = np.sum([site.sum_by_input(np.square(site.weights)) for site in self.sites], 0)
        rows, means = self._draw.rows, self.moments.means
        if not len(rows):
            return _Ordinary(means, gains, np.inf)
        centre = dispersion.centre_of(rows, gains)
        powers = np.square(rows - centre) @ gains
        # The plain mean has seen every row, and not only the draw.
        is_dragged = np.square(means - centre) @ gains > _DRAGGED_MEAN * np.median(powers)
        return _Ordinary(centre if is_dragged else means, gains, dispersion.ceiling_of(powers))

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
        rounding = self._rounding(site, headroom)
        noise = self._noise[mode] @ rounding.gains + self._variation @ rounding.noise
        mean_power = self._tried_weight * self._ordinary.centre**2 @ rounding.gains
        return _ratio(noise, self._variation @ rounding.gains, mean_power)

    def _round(self, site: Site, headroom: bool) -> _Rounding:
        steps, scales = quantize_weights(site, self.channel_scales, headroom)
        lost = site.weights - steps * scales / site.along_inputs(self.channel_scales)
        correction = np.einsum("tigo,gi->go", lost, self._ordinary.centre.astype(np.float32).reshape(site.groups, -1))
        gains, noise = site.sum_by_input(np.square(site.weights)), site.sum_by_input(np.square(lost))
        return _Rounding(gains, noise, rounded(correction))


def plan_table(site: Site) -> Layer:
    table = site.weights.reshape(site.weights.shape[1], -1)
    steps, scales = quantize_rows(table)
    draw = np.linspace(0, len(table) - 1, min(len(table), _TABLE_ROWS), dtype=int)
    centre = dispersion.centre_of(table[draw], np.ones(table.shape[1])).astype(table.dtype)
    variation, noise = (np.square(table - each).sum(1, dtype=np.float64) for each in (centre, steps * scales))
    weights = dispersion.weights_under(dispersion.ceiling_of(variation), variation)
    error = _ratio(weights @ noise, weights @ variation, weights.sum() * centre @ centre)
    return Layer(site.fingerprint, error, _excess(error, _MOST_TABLE_ERROR))


def _ratio(noise: Array | float, variation: Array | float, mean_power: Array | float) -> float:
    """Squares that overflowed count as the loss of everything."""
    ratio = dispersion.noise_ratio(noise, variation, mean_power)
    return round(ratio, 5) if ratio < 1 else 1.0


def _excess(error: float, limit: float) -> str:
    return f"its error is over {limit:.0%}" if error > limit else ""
