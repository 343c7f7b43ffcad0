"""The forms that an operator takes for some shapes and layouts alone, each against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln import ops
from netkiln.ops.reduction import scan, top_indices
from netkiln.ops.reference import evaluate
from tests.support import check, each_width, graph_of, kinds_in, weights


@each_width
def test_columns_are_swept_a_few_rows_at_a_time(width):
    x, tall = ops.placeholder("x", [3, 301, 2100]), ops.placeholder("tall", [77, 2, 131], "int32")
    sums = [scan(x, "add", 1, reverse) for reverse in (False, True)]
    others = ops.reduce_sum(x, 1), ops.reduce_max(x, [0, 1]), ops.cumulative(tall, "maximum", 0)
    model = check(graph_of(*sums, *others, scan(tall, "add", 2, reverse=True)), width=width)
    assert {"ReduceColumns", "CumulativeColumns"} <= set(kinds_in(model))


def test_a_long_sum_down_columns_loses_no_digits_and_keeps_infinities():
    x = np.full((100_000, 16), 0.1, np.float32)
    x[5, 1], x[5, 2], x[5:7, 3], x[5, 4] = np.inf, np.nan, (np.inf, -np.inf), 1e9
    model = nk.compile(graph_of(ops.cumulative(ops.placeholder("x", x.shape), "add", 0)))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(model.run({"x": x})["y0"], np.cumsum(x, 0, np.float64), rtol=2e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8", "int16"])
def test_the_top_of_any_row_comes_in_order_with_ties_and_nans(dtype):
    x, count = ops.placeholder("x", [2, "n"], dtype), ops.placeholder("count", ["k"])
    graph = nk.Graph([x, count], {f"y{n}": top_indices(x, count.shape[0], 1, bool(n)) for n in range(2)})
    model = nk.compile(graph)

    @settings(max_examples=60)
    @given(
        st.sampled_from([0, 1, 7, 47, 49, 300, 5000]), st.floats(0, 1), st.sampled_from([2, 100, 10**9]), st.booleans()
    )
    def agrees(n, share, spread, is_sorted):
        rng = np.random.default_rng([n, spread])
        values = rng.integers(-spread, spread, (2, n)).astype(dtype)
        if "float" in dtype:
            values = np.where(rng.random((2, n)) < 0.1, rng.choice([np.nan, np.inf, -np.inf, -0.0], (2, n)), values / 7)
        feed = {"x": (np.sort(values) if is_sorted else values).astype(dtype)}
        feed["count"] = np.zeros(int(share**3 * n), np.float32)
        np.testing.assert_equal(model.run(feed), evaluate(graph, feed))

    agrees()


@each_width
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 300, 517), (4, 33, 130), (70, 1000, 1), (3, 16, 5)])
def test_a_thin_product_packs_nothing(rows, depth, columns, width):
    a, b = ops.placeholder("a", [2, rows, depth]), ops.placeholder("b", [2, depth, columns])
    assert "MatMul" not in kinds_in(check(graph_of(a @ b), width=width))


@each_width
@pytest.mark.parametrize(("group", "stride"), [(2, 1), (4, 2), (8, 1)])
def test_narrow_groups(group, stride, width):
    x = ops.placeholder("x", [2, 40, 9, 13])
    y = ops.conv(x, weights([40, group, 3, 3]), strides=[stride] * 2, pads=[(1, 1)] * 2, groups=40 // group)
    check(graph_of(y), width=width)


@each_width
def test_a_dilated_window_that_lies_mostly_in_the_padding(width):
    x = ops.placeholder("x", [1, 16, 13, 15])
    check(graph_of(ops.conv(x, weights([20, 16, 3, 3]), dilations=[12, 9], pads=[(12, 12), (9, 9)])), width=width)


@each_width
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
def test_short_strides_repeats_and_runs(dtype, width):
    x = ops.placeholder("x", [3, 5, 131], dtype)
    mirrored, wrapped = np.pad(np.arange(131), 3, "reflect"), np.pad(np.arange(131), 9, "wrap")
    picked = [ops.take(x, ops.constant(each), 2) for each in (mirrored, wrapped, mirrored - 131, np.arange(262) // 2)]
    check(graph_of(*picked, *(x[..., start::step] for start, step in [(0, 2), (1, 3), (2, 4), (130, -1)])), width=width)
