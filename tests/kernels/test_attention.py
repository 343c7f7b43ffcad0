"""Attention as one kernel, however it is spelled."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.ops.attention import attention, band_mask, join_heads, mask_as_bias, split_heads
from netkiln.ops.reference import evaluate
from tests.support import assert_close, check, each_width, graph_of, kinds_in, random_inputs, target_of

lengths = st.sampled_from([0, 1, 2, 3, 7, 16, 17, 25, 65, 130, 400])


@each_width
def test_one_compilation_serves_every_size(width):
    query = ops.placeholder("query", ["batch", 2, "queries", "depth"])
    key = ops.placeholder("key", ["batch", 2, "keys", "depth"])
    value = ops.placeholder("value", ["batch", 2, "keys", "columns"])
    scores = query @ ops.transpose(key, [0, 1, 3, 2]) / 3 + ops.placeholder("bias", ["batch", 1, "queries", "keys"])
    graph = graph_of(ops.softmax(scores) @ value)
    model = nk.compile(graph, target=target_of(width), threads=3)
    assert kinds_in(model) == ["Attention"]

    @settings(max_examples=40)
    @given(batch=st.integers(0, 2), queries=lengths, keys=lengths, depth=st.integers(0, 40), columns=st.integers(1, 70))
    def agrees(**sizes):
        feed = random_inputs(graph, sizes)
        assert_close(model.run(feed), evaluate(graph, feed))

    agrees()


def heads(queries, own=4):
    lengths = {"query": (queries, 4), "key": (21, own), "value": (21, own)}
    return [split_heads(ops.placeholder(name, [2, n, count * 8]), count) for name, (n, count) in lengths.items()]


def with_a_causal_mask_and_shared_heads(queries):
    return attention(*heads(queries, 2), mask_as_bias(band_mask(queries, 21), np.dtype("float32")), softcap=5.0).result


def with_heads_as_the_batch(queries):
    query, key, value = (ops.reshape(each, [8, -1, 8]) for each in heads(queries))
    scores = ops.reshape(query @ ops.transpose(key, [0, 2, 1]), [2, 4, queries, 21])
    scores = ops.where(ops.placeholder("mask", [2, 1, 1, 21], "bool"), scores, -1e9)
    return ops.reshape(ops.softmax(ops.reshape(scores, [8, queries, 21])) @ value, [2, 4, queries, 8])


def with_rows_that_exclude_every_key(queries):
    query, key, value = heads(queries)
    bias = mask_as_bias(band_mask(queries, 21, -1), np.dtype("float32"))
    weights = ops.softmax(query @ ops.transpose(key, [0, 1, 3, 2]) + bias)
    return ops.where(ops.equal(weights, weights), weights, 0) @ value


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize(
    "spelling", [with_a_causal_mask_and_shared_heads, with_heads_as_the_batch, with_rows_that_exclude_every_key]
)
def test_is_found_and_leaves_no_transposition(spelling, queries):
    kinds = kinds_in(check(graph_of(join_heads(spelling(queries)))))
    assert kinds[-1] == "Attention"
    assert not {"MatMul", "Softmax", "Transpose"} & set(kinds)


def test_a_nan_reaches_only_the_queries_that_meet_it():
    graph = graph_of(attention(*heads(9)).result)
    feed = random_inputs(graph)
    feed["query"][0, 3, 0] = feed["key"][1, 20, 9] = feed["value"][0, 4, 30] = np.nan
    check(graph, feed)


def test_weights_that_are_an_output_are_not_computed_twice():
    stages = attention(*heads(9))
    assert "Attention" not in kinds_in(check(graph_of(stages.result, stages.weights)))


@pytest.mark.parametrize("keys", [1, "keys"])
def test_a_softmax_over_one_key_may_be_broadcast_afterwards(keys):
    weights = ops.softmax(ops.placeholder("query", [5, 4]) @ ops.placeholder("key", [4, keys]))
    graph = graph_of(weights * ops.placeholder("gate", [5, 7]) @ ops.placeholder("value", [7, 3]))
    check(graph, random_inputs(graph, {"keys": 1}))


def before_an_unreadable_page(array):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    copy = pages[mmap.PAGESIZE - array.nbytes : mmap.PAGESIZE].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_decoding_reads_no_scale_beyond_the_last_group_of_values():
    scales = ops.reshape(ops.broadcast_to(ops.placeholder("scales", [7, 5, 1]), [7, 5, 8]), [7, 40])
    weights = ops.softmax(ops.placeholder("query", [1, 4]) @ ops.placeholder("key", [4, 7]))
    graph = graph_of(weights @ (scales * ops.placeholder("value", [7, 40])))
    feed = {name: before_an_unreadable_page(array) for name, array in random_inputs(graph).items()}
    assert kinds_in(check(graph, feed, width="256")) == ["Attention"]
