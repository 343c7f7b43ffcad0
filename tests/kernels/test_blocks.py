"""Sliding windows, alone and in blocks with the products beside them. A tiny cache makes small pictures fuse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.ops.linear import pool, window
from tests.support import check, each_width, graph_of, kinds_in, random_inputs, target_of, weights

CACHE = 8192


def channels_last(name, shape):
    return ops.transpose(ops.placeholder(name, shape), [0, 3, 1, 2])


def block(x, wide, kernel=(3, 3), **options):
    narrow = x.shape[1]
    expanded = ops.relu(ops.conv(x, weights([wide, narrow, 1, 1])) + weights([wide, 1, 1]))
    filtered = ops.relu(ops.conv(expanded, weights([wide, 1, *kernel]), groups=wide, **options))
    return expanded, filtered, ops.conv(filtered, weights([narrow, wide, 1, 1]))


@each_width
@pytest.mark.parametrize("threads", [1, 3])
def test_an_inverted_residual_block_of_any_size(width, threads):
    x = channels_last("x", ["n", "h", "w", 5])
    graph = graph_of(block(x, 27, pads=[(1, 1), (1, 1)])[2] + x)
    sizes = [(1, 1, 1), (0, 3, 3), (2, 5, 6), (1, 31, 7), (3, 26, 15), (1, 75, 40)]
    feeds = [random_inputs(graph, dict(zip("nhw", size, strict=True))) for size in sizes]
    assert kinds_in(check(graph, *feeds, width=width, threads=threads, l2_bytes=CACHE))[0] == "FusedBlock"


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=15)
@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(2, 7)),
    strides=pairs,
    dilations=pairs,
    pads=st.lists(st.tuples(st.integers(-2, 9), st.integers(-2, 9)), min_size=2, max_size=2),
    side=st.integers(23, 40),
    wide=st.sampled_from([16, 21, 40]),
)
def test_any_window(side, wide, **options):
    graph = graph_of(block(channels_last("x", [2, side, side + 3, 4]), wide, **options)[2])
    assert "FusedBlock" in kinds_in(check(graph, l2_bytes=CACHE))


def test_pooling_joins_its_convolution_and_keeps_a_nan():
    features = ops.conv(channels_last("x", [2, 45, 38, 3]), weights([16, 3, 3, 3]), strides=(2, 1))
    graph = graph_of(pool(features, "maximum", window((3, 3), (2, 2), pads=[(1, 1), (1, 1)])))
    feed = random_inputs(graph)
    feed["x"][1, 20, 20, 1] = np.nan
    assert kinds_in(check(graph, feed, l2_bytes=2 * CACHE)) == ["FusedBlock"]


@pytest.mark.parametrize("also", ["expanded", "filtered", "sum"])
def test_a_picture_that_is_needed_elsewhere_is_stored(also):
    expanded, filtered, result = block(channels_last("x", [1, 30, 30, 4]), 16, pads=[(1, 1), (1, 1)])
    outputs = {"expanded": [result, expanded], "filtered": [result, filtered], "sum": [expanded + filtered]}[also]
    check(graph_of(*(ops.transpose(each, [0, 2, 3, 1]) for each in outputs)), l2_bytes=CACHE)


def test_the_number_of_threads_changes_no_bit():
    graph = graph_of(block(channels_last("x", [1, "h", "w", 20]), 48, pads=[(1, 1), (1, 1)])[2])
    models = [nk.compile(graph, target=target_of(None, l2_bytes=4 * CACHE), threads=count) for count in (1, 2, 5)]
    assert "FusedBlock" in kinds_in(models[0])
    for side in range(25, 64):
        feed = random_inputs(graph, {"h": side, "w": side})
        assert len({model.run(feed)["y0"].tobytes() for model in models}) == 1


def test_other_kernels_may_come_between_a_blocks_members():
    x = channels_last("x", [2, 25, 19, 5])
    expanded = ops.relu(ops.conv(x, weights([24, 5, 1, 1])))
    other = ops.softmax(x, (1,))
    filtered = ops.conv(expanded, weights([24, 1, 3, 3]), groups=24, pads=[(1, 1), (1, 1)])
    residual = ops.softmax(other * x, (1,))
    graph = graph_of(ops.conv(filtered, weights([5, 24, 1, 1])) + residual)
    assert "FusedBlock" in kinds_in(check(graph, threads=3, l2_bytes=CACHE))
