"""How much int8 harms a model's result, as one number: noise as a share of the result's own variation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import Array
from netkiln.ir import Value
from netkiln.quant import dispersion
from netkiln.quant.results import Kind, Result

_ELEMENTS = 1 << 17  # that are kept of each result of each sample
_LABEL_HARM = 2  # a changed label is a wrong answer, where a moved number is only a less exact one
_HUGE = 1e30  # stands for NaN and infinity


class Judge:
    """Keeps enough of the float model's results to judge other models' by."""

    def __init__(self, results: Mapping[str, Result], expected: Iterable[Mapping[str, Array]]) -> None:
        self._results = results
        self._expected = [self._excerpts(arrays) for arrays in expected]

    def harm(self, found: Iterable[Mapping[str, Array]]) -> float:
        """Of the worst result. `found` is for the same samples, or for the first few."""
        pairs = list(zip(self._expected, map(self._excerpts, found), strict=False))
        harms = [0.0]
        for name, result in self._results.items():
            comparable = [(a[name].rows, b[name].rows) for a, b in pairs if a[name].shape == b[name].shape]
            if any(rows.size for rows, _ in comparable):
                harms.append(_harm(result.kind, comparable))
        return max(harms)

    def _excerpts(self, arrays: Mapping[str, Array]) -> dict[str, "_Excerpt"]:
        return {name: _excerpt(arrays[name], result.value) for name, result in self._results.items()}


class _Excerpt(NamedTuple):
    shape: tuple[int, ...]
    rows: Array


def _excerpt(array: Array, value: Value) -> _Excerpt:
    """The last axis is taken for channels if it has a fixed size and is not the only one."""
    has_channels = value.rank > 1 and isinstance(value.shape[-1], int) and value.shape[-1] > 0
    rows = array.reshape(-1, array.shape[-1] if has_channels else 1)
    if len(rows) > (count := max(1, _ELEMENTS // rows.shape[1])):
        rows = rows[np.random.default_rng(0).choice(len(rows), count, replace=False)]
    return _Excerpt(array.shape, rows)


def _harm(kind: Kind, pairs: Sequence[tuple[Array, Array]]) -> float:
    expected, found = (np.concatenate(side) for side in zip(*pairs, strict=True))
    if kind == "labels":
        _, counts = np.unique(expected, return_counts=True)
        by_chance = 1 - float(np.square(counts / expected.size).sum())  # so a rare label's loss is not made light of
        return _harm_of_changes(int(np.sum(expected != found)), expected.size * (by_chance or 1))
    if kind == "top":
        # Neighbours in a ranking swap over next to nothing, so it is the set that counts.
        lost = sum(np.setdiff1d(before, after).size for before, after in zip(expected, found, strict=True))
        return _harm_of_changes(lost, expected.size)
    noise = _noise(expected, found, is_robust=kind == "scores")
    return noise if dtypes.is_float(expected.dtype) else min(noise, _beyond_rounding(expected, found))


def _harm_of_changes(changed: int, total: float) -> float:
    """Less a standard deviation, since among a few samples one near tie proves nothing."""
    return _LABEL_HARM * max(0, changed - math.sqrt(changed)) / total


def _beyond_rounding(expected: Array, found: Array) -> float:
    """The least noise moves some whole numbers by one."""
    difference = found.astype(np.float64) - expected
    return _noise(expected, expected + difference - np.sign(difference), is_robust=False)


def _noise(expected: Array, found: Array, *, is_robust: bool) -> float:
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    counts = np.abs(expected) < _HUGE  # which a mask's minus infinity does not
    expected = np.where(counts, expected, 0)
    noise = np.square(np.where(counts, np.nan_to_num(found, nan=_HUGE).clip(-_HUGE, _HUGE), 0) - expected)
    centre = dispersion.centre_of(expected, np.ones(expected.shape[1])) if is_robust else expected.mean(0)
    variation = np.square(expected - centre)
    if is_robust:
        for axis in (1, 0):  # rows, then channels
            powers = variation.sum(axis, keepdims=True)
            weights = dispersion.weights_under(dispersion.ceiling_of(powers), powers)
            variation, noise = variation * weights, noise * weights
    return dispersion.noise_ratio(noise.sum(), variation.sum(), len(expected) * centre @ centre)
