"""Symmetric int8 weights, with a scale for each output channel."""

from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.ops.quantization import largest_short_sums
from netkiln.quant.sites import Site

# AVX2 adds the products of two neighbouring inputs in 16 bits, which is exact if their weights of one sign sum to
# at most 128. Two numbers that sum to less than 128 still do after rounding.
_LARGEST_PAIR = 127.99
_LARGEST_FOUR = 126.99  # where it adds two such pairs before widening them
_TINY = 1e-30


class Quantized(NamedTuple):
    steps: Array  # int8
    scales: Array  # float32, which broadcasts against the steps


def quantize_weights(site: Site, channel_scales: Array, headroom: bool = False) -> Quantized:
    """The weights take on the scales of the source's channels, so that the kernel need not know of them.

    With `headroom` the steps are somewhat coarser, and CPUs without VNNI need a quarter fewer multiplications.
    """
    weights = site.weights * site.along_inputs(channel_scales)
    scales = np.abs(weights).max((0, 1)) / np.float32(127)
    if paired := weights.shape[1] // 2 * 2:
        # A pair of mixed signs sums to less than its larger weight, which is within bounds already.
        pairs = np.abs(weights[:, 0:paired:2] + weights[:, 1:paired:2])
        scales = np.maximum(scales, pairs.max((0, 1)) / np.float32(_LARGEST_PAIR))
    if headroom:
        sums = largest_short_sums(weights.reshape(*weights.shape[:2], -1), 2).reshape(scales.shape)
        scales = np.maximum(scales, sums / np.float32(_LARGEST_FOUR))
    return _rounded(weights, scales)


def quantize_rows(table: Array) -> Quantized:
    return _rounded(table, np.abs(table).max(-1, keepdims=True) / np.float32(127))


def _rounded(weights: Array, scales: Array) -> Quantized:
    scales = np.maximum(scales, np.float32(_TINY))
    return Quantized(np.rint(weights / scales).astype(np.int8), scales)
