"""Models whose means, outliers or outputs hide the harm that int8 does. Each is judged on new inputs."""

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.ops.reduction import arg_extreme, top_indices
from netkiln.ops.reference import evaluate
from netkiln.passes import optimise
from netkiln.quant.harm import Judge
from netkiln.quant.results import Result, find_results
from netkiln.quant.sites import find_sites
from tests.support import graph_of

WIDTH = 32


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def dense(x, seed, outputs=WIDTH):
    return x @ (noise(x.shape[-1], outputs, seed=seed) / np.float32(4))


def rows():
    return ops.placeholder("x", ["rows", WIDTH])


def cancelling(x):
    """Its layer's result is nearly all one loud term, which is then taken away. So its own error looks small."""
    loud = ops.reduce_sum(x, -1) * 20
    weights = noise(WIDTH, WIDTH, seed=9) / np.float32(4)
    return (x + loud) @ weights - loud * weights.sum(0)


def quantized(graph, samples=None, shape=(16, WIDTH)):
    result = nk.quantize(graph, [{"x": x} for x in samples or noise(12, *shape, seed=1)], method="minmax")
    return result, [bool(layer.kept_in_float) for layer in result.calibration.layers.values()]


def both(graph, int8, x=None):
    return [evaluate(each, {"x": noise(500, WIDTH, seed=2) if x is None else x})["y0"] for each in (graph, int8)]


def error_of(expected, found):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))


@pytest.mark.parametrize("offset", [30, 5000])
def test_a_layers_error_is_against_the_variation_and_not_the_mean(offset):
    graph = graph_of(dense(ops.relu(dense(rows(), 1)) + offset, 2))
    int8, in_float = quantized(graph)
    assert in_float == [False, offset > 30]
    if offset == 30:
        ratings = [layer.error for layer in int8.calibration.layers.values()]
        assert np.hypot(*ratings) == pytest.approx(error_of(*both(graph, int8)), rel=0.3)
    assert error_of(*both(graph, int8)) < 0.1


def test_an_outlier_does_not_hide_what_a_convolution_does_to_the_rest():
    graph = graph_of(ops.conv(ops.placeholder("x", [1, 8, 6, 6]), ops.constant(noise(8, 8, 3, 3))))
    samples = list(noise(40, 1, 8, 6, 6, seed=1))
    samples[3] = samples[3] * 1000
    int8, _ = quantized(graph, samples)
    assert int8.calibration.layers["conv"].kept_in_float == "its error is over 15%"


def test_rows_beside_an_outlier_get_scales_of_their_own_and_no_bias_from_it():
    graph, samples = graph_of(dense(rows(), 1)), list(noise(40, 16, WIDTH, seed=1))
    samples[20][0] *= 1e6
    int8, in_float = quantized(graph, samples)
    assert in_float == [False]
    assert error_of(*both(graph, int8)) < 0.03


def test_the_channels_are_not_balanced_for_one_loud_sample():
    graph, samples = graph_of(dense(ops.relu(dense(rows(), 1)), 2)), list(noise(40, 1, WIDTH, seed=1))
    samples[0] = samples[0] * 1e4
    int8, in_float = quantized(graph, samples)
    assert in_float == [False, False]
    assert error_of(*both(graph, int8)) < 0.03


def test_a_table_with_a_large_mean_stays_in_float():
    graph = graph_of(ops.take(ops.constant(noise(4096, 64) + 300), ops.placeholder("x", ["count"], "int64"), 0))
    assert quantized(graph, [np.arange(9)])[1] == [True]


ENDINGS = {
    "offsets": lambda y: y + 1e4 * noise(10),
    "probabilities": lambda y: ops.softmax(y * 0.01),
    "label": lambda y: arg_extreme(y, 1),
    "rare alarms": lambda y: y > 4,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_harmful_layer_stays_in_float_whatever_the_output(ending):
    graph = graph_of(ENDINGS[ending](dense(ops.relu(cancelling(dense(rows(), 1))), 2, 10)))
    int8, in_float = quantized(graph)
    assert in_float == [False, True, False]
    expected, found = both(graph, int8)
    assert error_of(expected, found) < 0.06 if expected.dtype.kind == "f" else np.mean(expected == found) > 0.95


def test_random_outputs_are_warned_of(caplog):
    y = dense(rows(), 1)
    _, in_float = quantized(graph_of(y + ops.random_uniform(y.shape, y.dtype) * 100))
    assert in_float == [False]
    assert "off the float model's" in caplog.text


@pytest.mark.parametrize(
    ("ending", "kinds"),
    [
        (lambda y: y + 1, ["scores"]),
        (lambda y: ops.sigmoid(y), ["numbers", "scores"]),
        (lambda y: ops.cast(ops.rint(y * 40), "uint8"), ["numbers", "scores"]),
        (lambda y: ops.cast(top_indices(ops.softmax(y), 1, 1), "float32"), ["labels", "scores"]),
        (lambda y: ops.take(ops.constant(noise(WIDTH)), top_indices(y, 5, 1), 0), ["top", "scores"]),
        (lambda y: ops.concat([y * 640, ops.sigmoid(dense(y, 2))], 1), ["numbers", "scores", "scores"]),
        (lambda y: ops.take(y, top_indices(y[:, 0], 1, 0), 0) * 2, ["scores"]),
    ],
)
def test_outputs_are_traced_to_their_scores(ending, kinds):
    graph = optimise(graph_of(ending(dense(rows(), 1))))
    assert [result.kind for result in find_results(graph, find_sites(graph)).values()] == kinds


def harm_of(kind, expected, found):
    value = ops.placeholder("y", ["rows", *expected.shape[1:]], expected.dtype)
    return Judge({"y": Result(value, kind)}, [{"y": expected}]).harm([{"y": found}])


@pytest.mark.parametrize("loud", [np.s_[7], np.s_[:, 3]], ids=["row", "channel"])
def test_a_loud_part_of_the_scores_does_not_hide_the_noise(loud):
    scores = noise(200, 20)
    scores[loud] *= 1e4
    assert harm_of("scores", scores, scores + noise(200, 20, seed=1) / 5) == pytest.approx(0.2, rel=0.2)


def test_what_is_no_harm():
    ranking, pixels = np.tile(np.arange(5), (100, 1)), np.arange(1000, dtype=np.uint8) % 4
    masked = np.where(np.eye(9, dtype=bool), -np.inf, noise(9, 9))
    assert harm_of("top", ranking, ranking[:, ::-1]) == 0
    assert harm_of("numbers", pixels, pixels + 1) == 0
    assert harm_of("labels", np.arange(8), np.array([1, *range(1, 8)])) == 0
    assert harm_of("scores", masked, masked) == 0


def test_what_is_harm():
    ranking, alarms, scores = np.tile(np.arange(5), (100, 1)), np.arange(1000) < 10, noise(50, 4)
    assert harm_of("top", ranking, ranking + 1) > 0.3
    assert harm_of("labels", alarms, np.zeros(1000, bool)) > 0.5
    assert harm_of("scores", scores, np.where(scores > 2, np.nan, scores)) > 1
