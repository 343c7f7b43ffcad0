"""Summaries of a stream, in memory that does not grow with it."""

import math
import random
from typing import Generic, TypeVar

import numpy as np

from netkiln.base.dtypes import Array

_Item = TypeVar("_Item")


class Histogram:
    """Its bins are centred on multiples of a width that doubles as needed. So zeros, which ReLU makes, stay exact."""

    REACH = 4095  # bins on either side of zero
    BINS = 2 * REACH + 1

    def __init__(self) -> None:
        self.width = 2.0**-80
        self.counts = np.zeros(self.BINS)
        self.low = self.high = 0.0

    @property
    def centres(self) -> Array:
        return np.arange(-self.REACH, self.REACH + 1) * self.width

    def add(self, values: Array) -> None:
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        if (needed := max(self.high, -self.low) / self.REACH) > self.width:
            old_centres, self.width = self.centres, 2.0 ** math.ceil(math.log2(needed))
            self.counts = np.bincount(self._bins_of(old_centres), self.counts, self.BINS).astype(np.float64)
        self.counts += np.bincount(self._bins_of(values), minlength=self.BINS)

    def quantile(self, share: float) -> float:
        return float(self.centres[np.searchsorted(np.cumsum(self.counts), share * self.counts.sum())])

    def _bins_of(self, values: Array) -> Array:
        positions = values.ravel() * (1 / self.width)
        positions += self.REACH + 0.5
        return positions.astype(np.intp)


class Moments:
    """Of each channel."""

    def __init__(self, channels: int) -> None:
        self.rows = 0
        self.peaks = np.zeros(channels, np.float32)
        self._sums, self._squares = np.zeros(channels), np.zeros(channels)

    def add(self, rows: Array) -> None:
        self.rows += len(rows)
        self.peaks = np.maximum(self.peaks, np.maximum(rows.max(0), -rows.min(0)))
        self._sums += rows.sum(0, dtype=np.float64)
        self._squares += np.einsum("rc,rc->c", rows, rows)

    def absorb(self, other: "Moments", factor: float) -> None:
        """Adds the other's rows, each times `factor`."""
        self.rows += other.rows
        self.peaks = np.maximum(self.peaks, other.peaks * np.float32(factor))
        self._sums += other._sums * factor
        self._squares += other._squares * factor**2

    @property
    def means(self) -> Array:
        return self._sums / max(self.rows, 1)

    @property
    def variances(self) -> Array:
        """With a little of the mean, so that a constant channel still counts as a signal."""
        variances: Array = self._squares / max(self.rows, 1) - 0.99 * self.means**2
        return variances.clip(0)


class RowDraw:
    """An even draw of rows from a stream of matrices, the same on every run."""

    def __init__(self, capacity: int, channels: int) -> None:
        self.rows = np.zeros((0, channels), np.float32)
        self._capacity, self._lots, self._random = capacity, np.zeros(0), np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        """Each row draws a lot, and the lowest stay."""
        lots = self._random.random(len(rows))
        entering = np.argsort(lots)[: self._capacity]
        lots = np.concatenate([self._lots, lots[entering]])
        staying = np.argsort(lots)[: self._capacity]
        self._lots, self.rows = lots[staying], np.concatenate([self.rows, rows[entering]])[staying]


class Reservoir(Generic[_Item]):
    """An even draw from a stream of unknown length, the same on every run."""

    def __init__(self, capacity: int) -> None:
        self.items: list[_Item] = []
        self.seen = 0
        self._capacity, self._random = capacity, random.Random(0)

    def add(self, item: _Item) -> None:
        self.seen += 1
        if len(self.items) < self._capacity:
            self.items.append(item)
        elif (place := self._random.randrange(self.seen)) < self._capacity:
            self.items[place] = item
