"""Fusion, the memory plan, checks in generated code, and large graphs."""

import re
import subprocess
import sys

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.compiler import Build
from netkiln.ir import dim
from netkiln.ir.node import originating_from
from netkiln.lang.targets import host
from netkiln.ops.dynamic import read_sizes
from tests.support import check, graph_of, kernel_kinds, random_inputs


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0]


def test_bias_activation_and_residual_fuse_into_the_product():
    x = ops.placeholder("x", ["batch", "length", 32])
    assert kernel_kinds(graph_of(ops.gelu(x @ weights(32, 32) + weights(32)) + x)) == ["MatMul"]


def test_views_and_element_wise_chains_fuse_into_a_reduction():
    x = ops.placeholder("x", ["n", 4, 6])
    chain = ops.exp(ops.reshape(ops.transpose(x, [0, 2, 1]), [-1, 24])[:, 1:] * 2)
    assert kernel_kinds(graph_of(ops.log(ops.reduce_sum(chain, 1)) + 1)) == ["Reduce"]


def test_a_deep_network_reuses_its_arena_and_its_kernels():
    x = ops.placeholder("x", [64, 64])
    for layer in range(30):
        x = ops.tanh(x @ (weights(64, 64) + layer / 1000))
    build = Build(graph_of(x), host())
    assert len(build.planned.calls) == 30
    assert len({call.step.kernel for call in build.planned.calls}) == 1
    assert build.manifest().arena_bytes < 3 * 64 * 64 * 4


def test_weights_stay_out_of_the_code():
    artifact = Build(graph_of(ops.placeholder("x", [1, 600]) @ weights(600, 600)), host()).artifact()
    assert len(artifact.code) < 30_000 < 600 * 600 * 4 <= artifact.weights.nbytes


def test_sizes_with_other_names_broadcast_at_run_time():
    graph = graph_of(ops.placeholder("x", ["a", "b"]) + ops.placeholder("y", ["c", "d"]))
    sizes = [(2, 20, 2, 20), (1, 20, 3, 1), (3, 1, 1, 9), (1, 1, 0, 5)]
    model = check(graph, *(random_inputs(graph, dict(zip("abcd", each, strict=True))) for each in sizes))
    with pytest.raises(nk.Error, match="size 3 cannot be broadcast to size 2"):
        model.run(random_inputs(graph, {"a": 1, "b": 2, "c": 1, "d": 3}))


@pytest.mark.parametrize("wrong", [10, -11, 2**62, -(2**63)])
@pytest.mark.parametrize("shape", [(10,), (10, 40)])
def test_an_index_out_of_range_names_its_node(shape, wrong):
    table, ids = ops.placeholder("table", shape), ops.placeholder("ids", [21], "int64")
    with originating_from("'reader'"):
        taken = ops.take(table, ids, 0)
    with originating_from("'writer'"):
        written = ops.scatter(table, [ids], ops.constant(1, "float32"))
    for result, name in ((taken, "reader"), (written, "writer")):
        model, feed = nk.compile(graph_of(result)), {"table": np.zeros(shape, np.float32), "ids": np.arange(21) % 10}
        with pytest.raises(nk.Error, match=f"node '{name}': index {wrong} is out of range for an axis of size 10"):
            model.run({**feed, "ids": np.where(np.arange(21) == 19, wrong, feed["ids"])})
        assert model.run(feed)["y0"].shape == result.shape


@pytest.mark.parametrize(
    ("sizes", "words"),
    [([-1, 2], "size -1"), ([2**40, 2**40], "overflows"), ([2**22, 2**22], "does not fit in memory")],
)
def test_a_size_from_data_is_checked(sizes, words):
    model = nk.compile(graph_of(ops.full(read_sizes(ops.placeholder("sizes", [2], "int64")), 1, "float32")))
    with pytest.raises(nk.Error, match=words):
        model.run({"sizes": np.array(sizes)})
    assert model.run({"sizes": np.array([2, 3])})["y0"].tolist() == [[1, 1, 1]] * 2


def test_a_loop_may_swap_grow_and_stop_early():
    x, limit = ops.placeholder("x", ["n"]), ops.placeholder("limit", [], "int64")

    def body(trip, a, b, grown):
        return trip < limit, [b, a, ops.concat([grown, a], 0)], [a * 2]

    carried, stacks = ops.loop(40_000, [x, -x, x], body)
    feeds = [{"x": np.float32([1, 2, 3]), "limit": np.array(limit)} for limit in (0, 1, 300)]
    check(graph_of(*carried, *stacks), *feeds)


def test_a_chain_of_20000_nodes_compiles():
    x = ops.placeholder("x", ["n", 4])
    for _ in range(3400):
        x = ops.transpose(ops.tanh(ops.transpose(x, [1, 0]) + 0.1), [1, 0])[::-1] @ np.eye(4, dtype=np.float32)
    graph = graph_of(x)
    assert len(graph.nodes) > 20_000
    check(graph, random_inputs(graph, {"n": 3}))


def test_nested_sizes_are_computed_once():
    def lines_of_code(stages):
        x = ops.placeholder("x", ["n", 4])
        for stage in range(stages):  # pads to whole windows, as Swin does
            x = ops.softmax(ops.pad(x, [(0, dim.maximum(-x.shape[0] % (3 + stage), 1)), (0, 0)]), 1)
        graph = graph_of(x)
        check(graph, random_inputs(graph, {"n": 11}))
        return str(Build(graph, host()).emitted).count("\n")

    assert lines_of_code(12) < 2.5 * lines_of_code(6)


def test_a_model_is_planned_without_loading_llvm():
    script = """
import sys, numpy as np, netkiln as nk
from netkiln import ops
from netkiln.compiler import Build
from netkiln.lang.target import NAMED
x = ops.placeholder("x", ["n", 64, 28, 28])
y = ops.conv(x, ops.constant(np.random.default_rng(0).standard_normal((64, 64, 3, 3), "f")))
print(Build(nk.Graph([x], {"y": ops.softmax(y, 1)}), NAMED["aarch64"]).planned)
assert "llvmlite.binding" not in sys.modules and "libllvmlite" not in open("/proc/self/maps").read()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"call (\w+)", done.stdout) == ["Transpose", "WinogradInput", "WinogradProduct", "Softmax"]
