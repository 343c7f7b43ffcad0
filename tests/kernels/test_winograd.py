"""Winograd's convolution against the direct sums of the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netkiln import ops
from netkiln.kernels.cook_toom import Transform
from tests.support import check, each_width, graph_of, kernel_kinds, kinds_in, random_inputs, weights


@pytest.mark.parametrize("transform", [each for taps in range(1, 6) for each in Transform.choices(taps)], ids=str)
def test_the_matrices_convolve(transform):
    rng = np.random.default_rng(0)
    x, window = rng.standard_normal(transform.points), rng.standard_normal(transform.taps)
    found = transform.of_sums @ ((transform.of_weights @ window) * (transform.of_inputs @ x))
    np.testing.assert_allclose(found, np.correlate(x, window), atol=1e-12)


@each_width
def test_one_compilation_serves_every_picture(width):
    x = ops.placeholder("x", ["n", 61, "h", "w"])
    graph = graph_of(ops.relu(ops.conv(x, weights([61, 61, 3, 3]), pads=[(1, 1), (1, 1)]) + weights([61, 1, 1]) + x))
    sizes = [(1, 1, 1), (2, 4, 4), (0, 5, 5), (1, 7, 10), (3, 13, 6), (1, 37, 41)]
    feeds = [random_inputs(graph, dict(zip("nhw", size, strict=True))) for size in sizes]
    assert "WinogradProduct" in kinds_in(check(graph, *feeds, width=width))


@settings(max_examples=8)
@given(
    kernel=st.sampled_from([(3, 3), (5, 5), (2, 2), (3, 1), (1, 3), (4, 3)]),
    pads=st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 3)), min_size=2, max_size=2),
    side=st.integers(18, 23),
    channels=st.sampled_from([(160, 136), (131, 150)]),
)
def test_any_small_window(kernel, pads, side, channels):
    x = ops.placeholder("x", [1, channels[0], side, side])
    graph = graph_of(ops.conv(x, weights([*channels[::-1], *kernel]), pads=pads))
    assert "WinogradProduct" in kinds_in(check(graph, width="256", tolerance=1e-5))


def test_an_infinity_or_a_nan_reaches_only_the_windows_that_hold_it():
    graph = graph_of(ops.conv(ops.placeholder("x", [1, 64, 18, 18]), weights([72, 64, 3, 3]), pads=[(1, 1), (1, 1)]))
    feeds = [random_inputs(graph) for _ in range(6)]
    for offset, feed in enumerate(feeds):
        feed["x"][0, 5, offset, 5 - offset], feed["x"][0, 9, 12 + offset, 12 + offset] = np.inf, np.nan
    assert "WinogradProduct" in kinds_in(check(graph, *feeds))


@pytest.mark.parametrize(
    "channels, side, options",
    [(3, 64, {}), (64, 32, {"strides": (2, 2)}), (64, 32, {"dilations": (2, 2)}), (256, 3, {})],
)
def test_is_not_used_where_it_would_lose(channels, side, options):
    x = ops.placeholder("x", [1, channels, side, side])
    assert "WinogradProduct" not in kernel_kinds(graph_of(ops.conv(x, weights([64, channels, 3, 3]), **options)))
