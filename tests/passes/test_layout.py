"""Pictures stay channels-last from the first convolution to the last."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netkiln import ops
from netkiln.ops import linear, normalization
from netkiln.ops.reference import evaluate
from netkiln.passes import optimise
from tests.support import assert_close, check, graph_of, op_names, random_inputs, weights


def regrouped(x, split, order, merged):
    return ops.reshape(ops.transpose(ops.reshape(x, split), order), merged)


def upsampled(x):
    n, c, h, w = x.shape
    return ops.reshape(ops.broadcast_to(ops.reshape(x, [n, c, h, 1, w, 1]), [n, c, h, 2, w, 2]), [n, c, 2 * h, 2 * w])


def shuffled_channels(x):
    n, c, h, w = x.shape
    return regrouped(x, [n, 2, c // 2, h, w], [0, 2, 1, 3, 4], x.shape)


def shuffled_pixels(x):
    n, c, h, w = x.shape
    return regrouped(x, [n, c // 4, 2, 2, h, w], [0, 1, 4, 2, 5, 3], [n, c // 4, 2 * h, 2 * w])


def group_norm(x):
    ones = ops.constant(np.ones(4, "float32"))
    zeros = ops.constant(np.zeros(4, "float32"))
    return ops.reshape(normalization.instance_norm(normalization.split_groups(x, 4), ones, zeros), x.shape)


@pytest.mark.parametrize(
    ("layer", "transpositions"), [(upsampled, 0), (group_norm, 0), (shuffled_channels, 1), (shuffled_pixels, 1)]
)
def test_no_layer_goes_back_to_channels_first(layer, transpositions):
    between = ops.relu(layer(ops.conv(ops.placeholder("x", ["n", 3, "h", 5]), weights([32, 3, 1, 1]))))
    graph = graph_of(ops.conv(between, weights([2, between.shape[1], 1, 1])))
    assert op_names(optimise(graph)).count("transpose") == 2 + transpositions
    check(graph, random_inputs(graph, {"n": 2, "h": 7}))


def test_a_signal_is_normalised_where_it_lies():
    signal = ops.conv(ops.placeholder("x", [2, 3, 300]), weights([64, 3, 2]))
    graph = graph_of(ops.conv(normalization.instance_norm(signal, weights([64]), weights([64])), weights([2, 64, 1])))
    assert op_names(optimise(graph)).count("transpose") == 2
    check(graph)


@settings(max_examples=200)
@given(st.lists(st.sampled_from([1, 2, 3, "n"]), min_size=2, max_size=7), st.randoms(use_true_random=False))
def test_any_reshape_of_a_transposition_keeps_its_meaning(factors, random):
    sizes = ops.placeholder("sizes", factors).shape

    def grouped():
        cuts = sorted(random.choices(range(len(sizes) + 1), k=random.randint(1, 5)))
        return [np.prod([1, *sizes[a:b]], dtype=object) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    shape = grouped()
    order = random.sample(range(len(shape)), len(shape))
    x = ops.placeholder("x", [shape[order.index(axis)] for axis in range(len(shape))])
    graph = graph_of(ops.reshape(ops.transpose(x, order), grouped()), ops.placeholder("binds", ["n"]))
    feed = random_inputs(graph, {"n": 2})
    assert_close(evaluate(optimise(graph), feed), evaluate(graph, feed))


@pytest.mark.parametrize(("dilation", "kernel"), [(1, (8, 6)), (3, (3, 2))])
def test_a_window_larger_than_its_picture_loses_the_idle_taps(dilation, kernel):
    window = linear.window([20, 20], [2, 2], [dilation] * 2, [(1, 60), (0, 61)])
    graph = graph_of(linear.pool(ops.placeholder("x", [1, 8, 7, 6]), "add", window))
    assert [node.attrs["window"].kernel for node in optimise(graph).nodes if "window" in node.attrs] == [kernel]
    check(graph)


def test_a_softmax_over_no_axes_takes_a_transposition():
    check(graph_of(ops.softmax(ops.transpose(ops.placeholder("x", [5, 4]), [1, 0]), axes=())))
