"""Chooses a scale for each channel of a tensor, which the weights that read it undo.

A few loud channels would leave the others only a few of uint8's steps. Quietening them costs nothing at run time, but
makes their weights larger, and so the other weights coarser. The best trade is found from the noise that each implies.
"""

from collections.abc import Sequence

import numpy as np

from netkiln.base.dtypes import FLOAT32, Array
from netkiln.formats.calibration import rounded
from netkiln.quant import dispersion
from netkiln.quant.sites import Site
from netkiln.quant.statistics import Moments

_QUIETEST = 1 / 32  # of the loudest channel: one that is silent in a few samples may not be in others
_WORTHWHILE = 0.9  # of the noise without scales
_ACTIVATION_STEPS, _WEIGHT_STEPS = 180, 100  # from zero to the peak, typically


def choose_channel_scales(sites: Sequence[Site], by_sample: Sequence[Moments], *, has_other_readers: bool) -> Array:
    """Each recipe is made from the early samples and judged on all, so that one that fits its samples only loses."""
    # A sample that is far louder than the rest would have the channels balanced for it alone.
    powers = np.square([each.peaks.max() for each in by_sample], dtype=np.float64)
    factors = dispersion.weights_under(dispersion.ceiling_of(powers), powers) ** 0.5
    moments = Moments(sites[0].input_channels)
    for position, (each, factor) in enumerate(zip(by_sample, factors, strict=True)):
        moments.absorb(each, factor)
        if position == len(by_sample) // 4:
            early_peaks = moments.peaks
    even = np.ones_like(moments.peaks)
    readers = [_Reader(site) for site in sites]
    # To other readers, a channel may matter whose weights here are small.
    weight_peaks = None if has_other_readers else np.max([reader.input_peaks for reader in readers], 0)

    def noise(scales: Array) -> float:
        return sum(reader.noise(scales, moments) for reader in readers)

    noises = [noise(scales) for scales in _candidates(early_peaks, weight_peaks)]
    if not min(noises) < _WORTHWHILE * noise(even):
        return even
    return np.array(rounded(_candidates(moments.peaks, weight_peaks)[int(np.argmin(noises))]), FLOAT32)


def _candidates(peaks: Array, weight_peaks: Array | None) -> list[Array]:
    loudness = _relative(peaks)
    only_the_loud = np.maximum(loudness, np.median(loudness))
    candidates = [loudness, loudness**0.5, only_the_loud, only_the_loud**0.5]
    if weight_peaks is not None:
        candidates += [(each / _relative(weight_peaks)) ** 0.5 for each in (loudness, only_the_loud)]
    return candidates


def _relative(peaks: Array) -> Array:
    return np.maximum(peaks / (peaks.max() or 1), _QUIETEST)


class _Reader:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._peaks = np.abs(site.weights).max(0)
        self._gains = site.sum_by_input(np.square(site.weights))
        self.input_peaks = self._peaks.max(-1).T.ravel()

    def noise(self, scales: Array, moments: Moments) -> float:
        """In proportion to the power that rounding adds to the results."""
        site, taps = self._site, len(self._site.weights)
        step = float((moments.peaks / scales).max()) / _ACTIVATION_STEPS
        weight_steps = (self._peaks * site.along_inputs(scales)).max(0).astype(np.float64) / _WEIGHT_STEPS
        group_powers = site.along_inputs(moments.variances / scales**2).sum(0)
        return float(step**2 * (scales**2 @ self._gains) + taps * (weight_steps**2 * group_powers).sum())
