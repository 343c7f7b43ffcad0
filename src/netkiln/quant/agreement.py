"""How near an int8 model's outputs are to the float model's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import Array


@dataclass(frozen=True)
class Agreement:
    """Of one output. A measure that does not suit the output's type or shape is None."""

    error: float | None  # the root of the squared differences, as a share of the float output's
    cosine: float | None  # the mean over the samples
    same_choice: float | None  # the share of equal integers, or of a matrix's rows whose largest entry did not move


class Comparison:
    def __init__(self, names: Iterable[str]) -> None:
        self._tallies = {name: _Tally() for name in names}

    def add(self, expected: Mapping[str, Array], found: Mapping[str, Array]) -> None:
        """Takes the float and the int8 outputs of one sample."""
        for name, tally in self._tallies.items():
            tally.add(expected[name], found[name])

    def result(self) -> dict[str, Agreement]:
        return {name: tally.result() for name, tally in self._tallies.items()}


class _Tally:
    def __init__(self) -> None:
        self.noise = self.signal = 0.0
        self.cosines: list[float] = []
        self.choices = self.same_choices = 0

    def add(self, expected: Array, found: Array) -> None:
        if expected.shape != found.shape:  # the size depends on data
            self.choices += max(expected.size, found.size)
        elif expected.dtype == dtypes.BOOL or dtypes.is_integer(expected.dtype):
            self._add_choices(expected, found)
        elif expected.size:
            self._add_numbers(expected.astype(np.float64), found.astype(np.float64))

    def _add_choices(self, expected: Array, found: Array) -> None:
        self.choices += expected.size
        self.same_choices += int(np.sum(expected == found))

    def _add_numbers(self, expected: Array, found: Array) -> None:
        if expected.ndim == 2 and expected.shape[1] > 1:
            self._add_choices(expected.argmax(1), found.argmax(1))
        finite = np.isfinite(expected)
        expected, found = expected[finite], np.nan_to_num(found[finite], posinf=0, neginf=0)
        signal, power = float(np.square(expected).sum()), float(np.square(found).sum())
        self.signal += signal
        self.noise += float(np.square(found - expected).sum())
        lengths = math.sqrt(signal) * math.sqrt(power)
        self.cosines.append(float((expected * found).sum()) / lengths if lengths else float(signal == power))

    def result(self) -> Agreement:
        same_choice = self.same_choices / self.choices if self.choices else None
        if not self.cosines:
            return Agreement(None, None, same_choice)
        error = math.sqrt(self.noise / self.signal) if self.signal else float(self.noise > 0)
        return Agreement(error, sum(self.cosines) / len(self.cosines), same_choice)
