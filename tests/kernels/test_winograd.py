"""Winograd's convolution against the direct sums of the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.kernels.conv.cook_toom import Transform
from netkiln.lang.tuning import Tuning
from netkiln.ops.reference import evaluate
from tests.support import check, each_width, graph_of, kernel_kinds, kinds_in, random_inputs, target_of, weights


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


def padded_conv(filters, side=18):
    x = ops.placeholder("x", [1, filters.shape[1], side, side])
    return ops.conv(x, ops.constant(filters), pads=[(size // 2, size // 2) for size in filters.shape[2:]])


@pytest.mark.parametrize("kernel, width", [(3, "256"), (3, "scalar"), (5, "512")])
def test_a_huge_value_or_a_hole_changes_only_the_windows_that_hold_it(kernel, width):
    rng = np.random.default_rng(0)
    filters = rng.standard_normal((64, 67, kernel, kernel), np.float32)
    graph = graph_of(padded_conv(filters))
    model, absolute = nk.compile(graph, target=target_of(width)), graph_of(padded_conv(np.ones_like(filters)))
    assert "WinogradProduct" in kinds_in(model)
    for number, huge in enumerate([1e3, -1e4, 1e7, 1e12, -1e20, 1e36]):
        x = rng.standard_normal((1, 67, 18, 18), np.float32)
        x[0, 13 * number, number, 17 - 2 * number] = huge
        x[..., 10:, number : number + 7] *= 1e-9 * (number % 2)
        error = abs(model.run({"x": x})["y0"] - evaluate(graph, {"x": x})["y0"])
        assert (error <= 1e-5 * evaluate(absolute, {"x": abs(x)})["y0"]).all()


@pytest.mark.parametrize("unit", [1, 1 / 16])
def test_whole_numbers_are_exact_before_they_are_scaled(unit):
    rng = np.random.default_rng(0)
    filters = (rng.integers(-5, 6, (64, 64, 3, 3)) * unit).astype(np.float32)
    graph, feed = graph_of(padded_conv(filters) * 0.1), {"x": rng.integers(0, 256, (1, 64, 18, 18)).astype(np.float32)}
    np.testing.assert_array_equal(nk.compile(graph).run(feed)["y0"], evaluate(graph, feed)["y0"])


@pytest.mark.parametrize("shape", [("n", 64, "h", "w"), (2, 64, 101, 90)])
def test_a_large_picture_goes_in_bands(shape):
    x = ops.placeholder("x", shape)
    residual = ops.tanh(x)
    graph = graph_of(ops.conv(x, weights([64, 64, 3, 3]), pads=[(1, 1), (1, 1)]) + residual, ops.reduce_sum(residual))
    feed = random_inputs(graph, {"n": 2, "h": 101, "w": 90})
    feed["x"][1, 3, 99, 50] = np.inf
    assert "WinogradProduct" in kinds_in(check(graph, feed))


def test_a_masked_tap_passes_nothing_on():
    filters = np.random.default_rng(0).standard_normal((64, 64, 5, 5), np.float32)
    filters[..., 2, 2:] = filters[..., 3:, :] = 0  # causal, as in PixelCNN
    model, x = nk.compile(graph_of(padded_conv(filters))), np.zeros((1, 64, 18, 18), np.float32)
    x[..., 8, 8] = 1e20
    assert not model.run({"x": x})["y0"][..., 8, :9].any()


def test_bands_in_a_loop_over_a_residual_and_into_a_concatenation():
    def layer(picture):
        convolved = ops.conv(ops.move_axis(picture, 3, 1), weights([32, 32, 3, 3]) * 0.1, pads=[(1, 1), (1, 1)])
        return ops.move_axis(convolved, 1, 3)

    def trip(number, state):
        return True, [ops.softmax(layer(state) + ops.softmax(state, (3,)), (3,))], []

    x = ops.placeholder("x", ["n", 18, "w", 32])
    (last,), _ = ops.loop(2, [x], trip)
    graph = graph_of(ops.concat([layer(last), x], 3))
    feeds = [random_inputs(graph, {"n": n, "w": w}) for n, w in [(2, 19), (0, 5), (1, 1)]]
    small_bands = Tuning(winograd_band_bytes=1, winograd_least_band=5)
    model = check(graph, *feeds, width="256", threads=3, tuning=small_bands)
    assert kinds_in(model).count("WinogradProduct") == 2
