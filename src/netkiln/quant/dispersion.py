"""How much a tensor varies, which is what noise must be weighed against.

A mean tells nothing about the input, and a few outliers tell nothing about the rest. Either can hold nearly all of a
tensor's power, and make any noise look small. So the mean is taken away, and no outlier counts for much more than
an ordinary row or channel.
"""

import numpy as np

from netkiln.base.dtypes import Array

_ORDINARY = 0.75  # the quantile of the powers that stands for the loudest of the ordinary
_LOUDEST = 9  # times that power, beyond which an outlier is turned down
_FLOAT32_JITTER = 1e-13  # of the mean's power: less variation than that is rounding


def ceiling_of(powers: Array) -> float:
    """The most that one of `powers` may count. Those of padding and dead channels, which are zero, have no say."""
    live = powers[powers > 0]
    return _LOUDEST * float(np.quantile(live, _ORDINARY, method="lower")) if live.size else np.inf


def weights_under(ceiling: float, powers: Array) -> Array:
    """The factors that bring `powers` down to the ceiling."""
    return np.divide(ceiling, powers, out=np.ones(powers.shape), where=powers > ceiling)


def centre_of(rows: Array, gains: Array) -> Array:
    """The mean row, with outliers turned down. `gains` says how much each channel's power counts."""
    powers = np.square(rows - np.median(rows, 0), dtype=np.float64) @ gains
    weights = weights_under(ceiling_of(powers), powers)
    centre: Array = weights @ rows / weights.sum()
    return centre


def noise_ratio(noise: Array | float, variation: Array | float, mean_power: Array | float) -> float:
    """Of amplitudes, from powers. Where nothing varies, as in a single row, the mean is all the signal there is."""
    signal = variation if variation > _FLOAT32_JITTER * mean_power else mean_power
    return (float(noise) / float(signal)) ** 0.5 if signal else float(noise > 0)
