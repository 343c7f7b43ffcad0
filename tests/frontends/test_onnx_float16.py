"""Float16 models keep float32 between their operators."""

import numpy as np
import pytest
from onnx import numpy_helper

import netkiln as nk
from netkiln.api.checking import check
from netkiln.compiler import Build
from netkiln.frontends.onnx import import_model
from netkiln.lang import targets
from netkiln.ops.reference import evaluate
from tests.frontends.onnx_models import assert_same, floats, parse, run, run_onnxruntime, run_reference

X = np.float16([300, -700, 1000, 2])  # the squares overflow float16
BRANCH = "b () => (float16[4] s) { s = Mul(x, x) }"
ROOT = "b () => (float16[4] r) { r = Sqrt(square) }"
SQUARING = "b (int64 n, bool go, float16[4] a) => (bool on, float16[4] s) { on = Identity(go)  s = Mul(a, x) }"
SCANNED = "b (float16 a) => (float16 s) { s = Mul(a, a) }"


def model_of(nodes, result="float16", **weights):
    model = parse(f"g (float16[4] x, bool flag) => ({result}[4] y) <int64 one = {{1}}> {{ {nodes} }}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


@pytest.mark.parametrize(
    "nodes",
    [
        "square = Mul(x, x)  y = Sqrt(square)",
        "square = Mul(x, x)  moved = Transpose(square)  picked = Where(flag, moved, x)  y = Sqrt(picked)",
        "square = Mul(c, c)  y = Sqrt(square)",
        f"square = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(flag)  y = Sqrt(square)",
        f"square = Mul(x, x)  y = If<then_branch = {ROOT}, else_branch = {ROOT}>(flag)",
        f"square = Loop<body = {SQUARING}>(one, flag, x)  y = Sqrt(square)",
        f"square = Scan<body = {SCANNED}, num_scan_inputs = 1>(x)  y = Sqrt(square)",
        "square = Mul(x, x)  both = SequenceConstruct(x, square)  last = SequenceAt(both, one)  y = Sqrt(last)",
    ],
    ids=["plain", "moved", "folded", "out of a branch", "into a branch", "loop", "scan", "sequence"],
)
@pytest.mark.parametrize("runner", [run, run_reference])
def test_nothing_overflows_between_operators(nodes, runner):
    assert_same(runner(model_of(nodes, c=X), {"x": X, "flag": np.array(True)}), [abs(X)], rtol=0, atol=0)


def test_a_large_constant_folds_in_float32():
    nodes = "square = Mul(c, c)  moved = Transpose(square)  most = ReduceMax<keepdims = 0>(moved)  r = Sqrt(most)"
    model = model_of(f"{nodes}  y = Add(x, r)", c=np.tile(X, (2, 600)))
    assert_same(run(model, {"x": X, "flag": np.array(True)}), [X + 1000], rtol=0, atol=0)


@pytest.mark.parametrize("cast", ["Cast<to = 10>(square)", "CastLike(square, x)"])
def test_a_cast_rounds(cast):
    model = model_of(f"square = Mul(x, x)  rounded = {cast}  y = Sqrt(rounded)")
    assert_same(run(model, {"x": X, "flag": np.array(True)}), [np.float16([np.inf, np.inf, np.inf, 2])])


def test_a_cast_to_float32_does_not_round():
    model, inputs = model_of("square = Mul(x, x)  y = Cast<to = 1>(square)", "float"), {"x": X, "flag": np.array(True)}
    assert_same(run(model, inputs), run_onnxruntime(model, inputs), rtol=0, atol=0)


def test_types_are_still_checked():
    with pytest.raises(nk.Error, match="types differ"):
        import_model(model_of("square = Mul(x, x)  y = Add(square, c)", c=floats(4)))


def test_inner_values_keep_their_names_and_types():
    model = model_of("square = Mul(x, x)  y = Sqrt(square)")
    assert "square" in import_model(model).values
    assert nk.compile(model, outputs=["square"]).outputs[0].dtype == np.float16


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(table, ids)",
        "turned = Transpose(table)  y = Gather<axis = 1>(turned, ids)",
        "twice = Add(table, table)  y = Gather(twice, ids)",
        "square = Mul(x, x)  y = Concat<axis = 0>(square, table)",
        "heads = Concat<axis = 1>(x, x)  zero = Constant<value_ints = [0]>()  rows = Unsqueeze(heads, zero)"
        "  y = com.microsoft.RotaryEmbedding(rows, zero, table, table)",
    ],
)
def test_tables_are_stored_in_float16(nodes):
    model, table = parse(f"g (float16[1, 64] x, int64[3] ids) => (y) {{ {nodes} }}"), floats(512, 64, dtype=np.float16)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    assert Build(import_model(model), targets.resolve("host")).planned.weight_bytes < 1.2 * table.nbytes


@pytest.mark.parametrize(("inner", "agrees"), [(10, True), (1, False)])
def test_check_allows_for_float16_behind_float32_outputs(inner, agrees):
    graph = import_model(parse(f"g (float[4] x) => (float[4] y) {{ h = Cast<to = {inner}>(x)  y = Cast<to = 1>(h) }}"))
    inputs = {"x": floats(4)}
    one_step_off = {"y": evaluate(graph, inputs)["y"] * np.float32(1.001)}
    verdict = check(graph, inputs, targets.resolve("host"), lambda artifact: one_step_off | {"h": one_step_off["y"]})
    assert verdict.outputs[0].agrees == agrees
