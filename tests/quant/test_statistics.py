import numpy as np
import pytest

from netkiln.quant.ranges import METHODS
from netkiln.quant.statistics import Histogram, Moments, Reservoir


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.add(np.asarray(part, np.float32))
    return histogram


def test_a_histogram_keeps_its_counts_as_it_grows():
    rng = np.random.default_rng(0)
    parts = [rng.standard_normal(5000) * deviation for deviation in (1e-3, 1, 30)]
    histogram = histogram_of(*parts)
    assert histogram.counts.sum() == 15000
    for share in (0.05, 0.3, 0.95):
        expected = np.quantile(np.concatenate(parts), share, method="inverted_cdf")
        assert histogram.quantile(share) == pytest.approx(expected, abs=2 * histogram.width)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("low", "high", "zero_point"), [(0, 6, 0), (-1, 3, 64), (-5e-9, 0, 255), (2e9, 3e9, 0)])
def test_a_range_covers_even_data_and_zero(method, low, high, zero_point):
    scale, found = METHODS[method](histogram_of(np.linspace(low, high, 10_000)))
    assert scale == pytest.approx((high - min(low, 0)) / 255, rel=0.02)
    assert found == zero_point


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("number", [0, 2.5, -2.5])
def test_a_constant_survives(method, number):
    scale, zero_point = METHODS[method](histogram_of([number] * 9))
    assert (np.clip(round(number / scale) + zero_point, 0, 255) - zero_point) * scale == pytest.approx(number)


def test_only_minmax_follows_a_lone_outlier():
    histogram = histogram_of(np.linspace(0, 1, 2_000_000), [50])
    tops = {name: method(histogram)[0] * 255 for name, method in METHODS.items()}
    assert tops["minmax"] == pytest.approx(50)
    assert max(tops["ifmr"], tops["percentile"]) < 1.5


def test_moments_are_by_channel():
    moments = Moments(2)
    moments.add(np.float32([[1, -4]]))
    moments.add(np.float32([[3, 0], [2, 1]]))
    assert (moments.means.tolist(), moments.peaks.tolist()) == ([2, -1], [3, 4])


def test_a_reservoir_draws_from_the_whole_stream():
    reservoir = Reservoir(32)
    for item in range(1000):
        reservoir.add(item)
    assert len(reservoir.items) == 32
    assert 350 < np.mean(reservoir.items) < 650
