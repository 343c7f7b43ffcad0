import numpy as np
import pytest

from netkiln import ops
from netkiln.passes import optimise
from netkiln.quant.sites import find_sites
from netkiln.quant.weights import quantize_weights
from tests.support import graph_of


def site_of(weights, groups=1):
    x = ops.placeholder("x", [1, weights.shape[1] * groups, 8, 8])
    (site,) = find_sites(optimise(graph_of(ops.conv(x, ops.constant(weights, "float32"), groups=groups))))
    return site


@pytest.mark.parametrize(("inputs", "groups"), [(1, 4), (3, 1), (16, 1), (6, 2)])
def test_weights_round_to_the_nearest_step_and_no_pair_saturates(inputs, groups):
    rng = np.random.default_rng(0)
    weights = rng.uniform(-1, 1, (200, inputs, 3, 3))
    weights[0], weights[1], weights[2] = 0, 1, -1
    site = site_of(weights, groups)
    channel_scales = rng.uniform(0.5, 1, inputs * groups).astype(np.float32)
    steps, scales = quantize_weights(site, channel_scales)
    assert (np.abs(steps * scales - site.weights * site.along_inputs(channel_scales)) <= 0.501 * scales).all()
    pairs = steps[:, : inputs // 2 * 2].astype(int).reshape(9, inputs // 2, 2, 200)
    assert pairs.clip(min=0).sum(2).max(initial=0) <= 128
    assert pairs.clip(max=0).sum(2).min(initial=0) >= -128


def test_weights_of_mixed_signs_keep_the_whole_range():
    steps, _ = quantize_weights(site_of(np.reshape([1, -1], (1, 2, 1, 1))), np.ones(2, np.float32))
    assert steps.ravel().tolist() == [127, -127]


def test_headroom_keeps_four_weights_from_overflowing():
    weights = np.random.default_rng(0).uniform(-1, 1, (200, 16, 1, 1))
    weights[0], weights[1] = 1, -1
    steps, _ = quantize_weights(site_of(weights), np.ones(16, np.float32), headroom=True)
    fours = steps.astype(int).reshape(2, 2, 2, 2, 200)
    largest = np.maximum(fours.clip(min=0).sum((1, 3)), -fours.clip(max=0).sum((1, 3))).max((0, 1))
    assert 124 <= largest.min() <= largest.max() <= 128
