"""Each kernel against the reference, over random shapes with odd tails and size 0, at each vector width."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.compiler import Build
from netkiln.lang.targets import resolve
from netkiln.ops import nn
from netkiln.ops.reference import evaluate
from tests.support import assert_close, check, each_width, graph_of, random_inputs, target_of, weights

sizes = st.sampled_from([0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67, 130])
number_types = st.sampled_from(["float32", "float32", "float64", "int32", "int64", "int8", "uint16", "float16"])


def symbolic_kernels(dtype):
    x, y = ops.placeholder("x", ["a", "b", "c"], dtype), ops.placeholder("y", ["a", "c", "d"], dtype)
    yield from (x @ y, ops.maximum(x * x[:, :1], 3), ops.transpose(x, [2, 0, 1]), ops.pad(x, [(0, 0), (1, 0), (2, 3)]))
    yield from (ops.reduce_sum(x, 2), ops.reduce_sum(x, 1), ops.reduce_max(x, [0, 2]), ops.cumulative(x, "add", 1))
    if "float" in dtype:
        yield from (ops.softmax(x), nn.standardize(x, axes=(2,), epsilon=0.1))
        yield nn.rms_normalize(x, axes=(1, 2), epsilon=0.1)


@each_width
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int8"])
def test_one_compilation_serves_every_size(dtype, width):
    graph = graph_of(*symbolic_kernels(dtype))
    model = nk.compile(graph, target=target_of(width), threads=2)

    @settings(max_examples=40)
    @given(st.integers(0, 3), sizes, sizes, sizes)
    def agrees(a, b, c, d):
        feed = random_inputs(graph, {"a": a, "b": b, "c": c, "d": d})
        assert_close(model.run(feed), evaluate(graph, feed))

    agrees()


@each_width
@settings(max_examples=12)
@given(rows=sizes, depth=sizes, columns=sizes, dtype=number_types)
def test_a_product_with_a_fused_store(width, rows, depth, columns, dtype):
    x, residual = ops.placeholder("x", [rows, depth], dtype), ops.placeholder("residual", [rows, columns], dtype)
    check(graph_of(ops.relu(x @ weights([depth, columns], dtype) + weights([columns], dtype) + residual)), width=width)


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))
    kernel, strides, dilations = (draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (3, 3, 2))
    window = ops.window(kernel, strides, dilations, draw(st.tuples(*[st.tuples(*[st.integers(0, 2)] * 2)] * rank)))
    return window, [span + draw(st.integers(0, 12 // rank)) for span in window.spans]


@each_width
@settings(max_examples=15)
@given(
    sliding=windows(),
    batch=st.integers(0, 2),
    groups=st.sampled_from([1, 1, 2, 19]),
    inputs=st.sampled_from([0, 1, 1, 3, 17]),
    outputs=st.sampled_from([1, 1, 2, 20]),
)
def test_convolution_and_pooling(width, sliding, batch, groups, inputs, outputs):
    window, spatial = sliding
    x, kernel = (
        ops.placeholder("x", [batch, groups * inputs, *spatial]),
        weights([groups * outputs, inputs, *window.kernel]),
    )
    convolved = ops.conv(x, kernel, strides=window.strides, dilations=window.dilations, pads=window.pads, groups=groups)
    check(graph_of(convolved, ops.pool(x, "maximum", window), ops.pool(x, "add", window)), width=width)


@each_width
def test_top_indices_keep_ties_in_order_and_nan_largest(width):
    x = ops.placeholder("x", [3, "n"])
    graph = graph_of(ops.top_indices(x, x.shape[1], 1), ops.top_indices(x, x.shape[1] // 3, 1, largest=False))
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.choice(np.float32([0, 1, 2, -3, np.nan, np.inf]), (3, n))} for n in (0, 1, 2, 7, 100)]
    check(graph, *feeds, width=width)


def test_long_sums_stay_accurate():
    x = ops.placeholder("x", [2, "n"])
    graph = graph_of(ops.reduce_sum(x), ops.reduce_sum(x[:, ::2], 1), ops.cumulative(x, "add", 1), x @ x[0])
    check(graph, {"x": np.full((2, 1_000_000), 0.1, np.float32)}, tolerance=1e-4)


def test_nan_and_infinity_pass_through_row_kernels():
    x = ops.placeholder("x", [5, 11])
    rows = np.ones((5, 11), np.float32)
    rows[0, 9], rows[1, 0], rows[2, 3:], rows[3] = np.nan, np.inf, -np.inf, -np.inf
    graph = graph_of(ops.softmax(x), nn.standardize(x, axes=(1,), epsilon=1e-5), ops.reduce_max(x, 1), ops.relu(x))
    check(graph, {"x": rows})


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("x86-64-v3", r"vfmadd231ps\s.*%ymm"), ("x86-64-v4", r"vfmadd231ps\s.*%zmm"), ("aarch64", r"fmla\sv\d+\.4s")],
)
def test_the_tile_multiplies_in_full_registers(target, instruction):
    x = ops.placeholder("x", [120, 256])
    assembly = str(Build(graph_of(x @ weights([256, 256])), resolve(target)).emitted)
    tile = assembly[assembly.index("\nmultiply_tile") :].split(".Lfunc_end")[0]
    assert len(re.findall(instruction, tile)) >= 48
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|str\sq\d+, \[sp", tile), "vectors are spilled"


def test_a_reduction_of_a_gather_whose_table_also_makes_its_indices():
    table, ids = ops.constant(np.array([1])), ops.placeholder("ids", ["n"], "int64")
    check(graph_of(ops.reduce_sum(ops.take(table, ids - table, 0), 0)), {"ids": np.ones(19, np.int64)})


@pytest.mark.parametrize("crop", [slice(2, None), slice(1, -1), "last"])
def test_sizes_stay_simple_through_residuals_that_are_cropped(crop):
    x = ops.placeholder("x", [1, 2, "n"])
    for _ in range(4):
        y = ops.conv(x, ops.constant(np.full((2, 2, 3), 0.1, np.float32)))
        x = x[..., slice(-y.shape[2], None) if crop == "last" else crop] + y
    assert str(x.shape[2]) == "n - 8"
    graph = graph_of(x)
    check(graph, *(random_inputs(graph, {"n": n}) for n in (9, 10, 50)))


def test_crops_of_crops_keep_a_simple_size():
    x = ops.placeholder("x", ["n"])
    for _ in range(120):
        x = x[1:-1]
    graph = graph_of(x)
    check(graph, *(random_inputs(graph, {"n": n}) for n in (0, 1, 240, 300)))


@each_width
def test_positions_of_true_elements(width):
    x = ops.placeholder("x", ["n", "m"])
    graph = graph_of(ops.flat_nonzero(ops.transpose(x, [1, 0]) > 0.5) * 2, ops.flat_nonzero(x < 9))
    check(graph, *(random_inputs(graph, {"n": n, "m": m}) for n, m in [(0, 3), (1, 1), (4, 8), (13, 29)]), width=width)
