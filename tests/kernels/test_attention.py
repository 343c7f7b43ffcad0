"""Attention as one kernel, however it is spelled."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.ops.attention import CAUSAL, Band, attention, join_heads, mask_as_bias, split_heads
from netkiln.ops.reference import evaluate
from netkiln.passes import optimise
from tests.support import (
    assert_close,
    check,
    each_width,
    graph_of,
    kernel_kinds,
    kinds_in,
    op_names,
    random_inputs,
    target_of,
    weights,
)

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
    return attention(*heads(queries, 2), band=CAUSAL, softcap=5.0).result


def with_heads_as_the_batch(queries):
    query, key, value = (ops.reshape(each, [8, -1, 8]) for each in heads(queries))
    scores = ops.reshape(query @ ops.transpose(key, [0, 2, 1]), [2, 4, queries, 21])
    scores = ops.where(ops.placeholder("mask", [2, 1, 1, 21], "bool"), scores, -1e9)
    return ops.reshape(ops.softmax(ops.reshape(scores, [8, queries, 21])) @ value, [2, 4, queries, 8])


def with_rows_that_exclude_every_key(queries):
    query, key, value = heads(queries)
    bias = mask_as_bias(CAUSAL.mask(queries, 21, -1), np.dtype("float32"))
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


def grouped(queries="queries", keys="keys", heads=6, kv_heads=2, dtype="float32"):
    shapes = {"query": (heads, queries), "key": (kv_heads, keys), "value": (kv_heads, keys)}
    return [ops.placeholder(name, [2, *shape, 8], dtype) for name, shape in shapes.items()]


@pytest.mark.parametrize(
    ("width", "band"), [("scalar", CAUSAL), ("128", Band(behind=3)), ("256", Band(5, 2)), ("512", Band(2**63 - 1, 0))]
)
def test_the_kernel_applies_the_band_and_shares_kv_heads(width, band):
    offset, bias = ops.placeholder("offset", [2, 1, 1, 1], "int64"), ops.placeholder("bias", [2, 1, 1, "keys"])
    graph = graph_of(attention(*grouped(), bias, band=band, offset=offset, softcap=3.0).result)
    assert op_names(optimise(graph)) == ["scaled_dot_product_attention"]
    model = nk.compile(graph, target=target_of(width), threads=3)
    assert kinds_in(model) == ["Attention"]

    @settings(max_examples=25)
    @given(queries=lengths, keys=lengths, offsets=st.tuples(*[st.integers(-20, 40)] * 2), padding=st.integers(0, 20))
    def agrees(offsets, padding, **sizes):
        feed = random_inputs(graph, sizes) | {"offset": np.reshape(offsets, [2, 1, 1, 1])}
        feed["bias"][0, ..., :padding] = -np.inf
        assert_close(model.run(feed), evaluate(graph, feed))

    agrees()


@pytest.mark.parametrize("band", [CAUSAL, Band(70, 0), Band(behind=9)])
def test_keys_beyond_the_band_are_skipped_whatever_the_threads(band):
    query, key, value = grouped()
    graph = graph_of(attention(query, key, value, band=band, offset=key.shape[2] - query.shape[2]).result)
    feeds = [random_inputs(graph, {"queries": queries, "keys": 301}) for queries in (1, 290, 400)]
    alone, shared = check(graph, *feeds, threads=1), nk.compile(graph, threads=5)
    np.testing.assert_array_equal(alone.run(feeds[1])["y0"], shared.run(feeds[1])["y0"])
    unseen, far = (-1, 0) if band.ahead == 0 else (0, -1)
    feeds[1]["value"][:, :, unseen] = np.nan
    assert np.isfinite(alone.run(feeds[1])["y0"][:, :, far]).all()


def test_the_offset_and_the_heads_may_be_sizes():
    query, key, value = grouped(heads="heads", kv_heads="kv_heads")
    graph = graph_of(attention(query, key, value, band=CAUSAL, offset=key.shape[2] - query.shape[2]).result)
    sizes = [{"queries": n, "keys": 19, "heads": 6, "kv_heads": kv} for n, kv in [(1, 1), (5, 3), (30, 6)]]
    assert kinds_in(check(graph, *(random_inputs(graph, each) for each in sizes))) == ["Attention"]


@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_only_the_mask_makes_a_row_masked(zero_masked_rows):
    options = {"band": CAUSAL, "offset": -1, "zero_masked_rows": zero_masked_rows}
    graph = graph_of(attention(*grouped(4, 5), ops.placeholder("bias", [4, 5]), **options).result)
    feed = random_inputs(graph)
    feed["bias"][1, 0], feed["bias"][2] = -np.inf, np.nan
    feed["value"][0, 0, 0] = feed["key"][1, 0, 4] = np.nan
    feed["key"][1, 1, :, 0], feed["query"][1, 3:, :, 0] = -np.inf, 1
    result = check(graph, feed).run(feed)["y0"]
    np.testing.assert_array_equal(result[:, :, :2], 0 if zero_masked_rows else np.nan)
    assert np.isnan(result[:, :, 2]).all()
    assert np.isnan(result[1, :, 3]).all()


def test_float64_and_constant_keys_decompose():
    query, _, value = grouped(3, 5, kv_heads=6)
    for operands in (grouped(3, 5, dtype="float64"), (query, weights([2, 6, 5, 8]), value)):
        assert "Attention" not in kernel_kinds(graph_of(attention(*operands, band=CAUSAL).result))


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
