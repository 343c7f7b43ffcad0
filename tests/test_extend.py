"""A user's own operators."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import netkiln as nk
from netkiln import extend, ops
from netkiln.frontends.onnx import registry
from tests.cli.conftest import netkiln  # noqa: F401
from tests.frontends.onnx_models import floats, make_model
from tests.support import check, each_width, graph_of, kinds_in, target_of, weights

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_operators.py"
X = floats(3)


@pytest.fixture(autouse=True)
def forget_operators():
    yield
    registry.USERS_CONVERTERS.clear()


def model_of(op_type, domain="com.example", **attributes):
    node = helper.make_node(op_type, ["x"], ["y"], domain=domain, **attributes)
    return make_model([node], {"x": X}, ["y"], domains=[domain] if domain else [])


def result_of(model):
    return nk.compile(model).run({"x": X})["y"]


@extend.kernel(
    reference=lambda a, b, *, scale: scale * np.outer(a, b).astype(np.float64),
    result=lambda a, b, scale: ([a.shape[0], b.shape[0]], "float64"),
    units=lambda a, b, scale: a.shape[0],
)
def outer(k, row, result, a, b, *, scale):
    with k.loop(b.size) as column:
        result[row * b.size + column] = (a[row] * b[column]).to(result.dtype) * scale


def test_the_example_agrees_with_numpy_and_serves_the_commands(netkiln, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr("sys.path", list(sys.path))
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
    registry.USERS_CONVERTERS.clear()
    assert "com.example.Snake" in netkiln("check", "smoother.onnx").status
    assert "agrees" in netkiln("check", "smoother.onnx", "--operators", EXAMPLE).out
    assert "No such file" in netkiln("check", "smoother.onnx", "--operators", "missing.py").status
    with pytest.raises(nk.Error, match=r"node 'y' \(MovingAverage\): it takes float32"):
        nk.compile(model_of("MovingAverage"))


@each_width
def test_the_examples_kernel_suits_any_sizes(width):
    example = runpy.run_path(EXAMPLE)
    graph = graph_of(example["moving_average"](ops.placeholder("x", ["a", "b", "c"]), decay=0.5))
    model = nk.compile(graph, target=target_of(width), threads=2)

    @settings(max_examples=20)
    @given(st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 7, 400]), st.integers(0, 40)))
    def agrees(shape):
        expected = example["moving_average_in_numpy"](x := floats(*shape), decay=0.5)
        np.testing.assert_allclose(model.run({"x": x})["y0"], expected, atol=1e-5)

    agrees()


def test_a_kernel_takes_views_constants_and_one_value_twice():
    x = ops.placeholder("x", ["n", 6])
    column = ops.relu(x)[:, 1]
    results = outer(column, column, scale=2.0), -outer(column, weights([5]), scale=3.0)
    model = check(
        graph_of(*results, outer(column, np.float32([4]), scale=1.0)), {"x": floats(7, 6)}, {"x": floats(0, 6)}
    )
    assert kinds_in(model).count("Custom") == 3


def test_a_kernel_runs_in_a_branch_and_folds_on_constants():
    x, flag = ops.placeholder("x", [3]), ops.placeholder("flag", [], "bool")
    folded = outer(weights([3]), weights([3]), scale=1.0)
    chosen = ops.cond(flag, lambda: [outer(x, x, scale=2.0)], lambda: [folded])
    model = check(graph_of(*chosen), *({"x": X, "flag": np.array(each)} for each in (True, False)))
    assert kinds_in(model).count("Custom") == 1


def test_an_attribute_that_is_an_array_is_refused():
    with pytest.raises(nk.Error, match="Pass an array as an input"):
        outer(weights([3]), weights([3]), scale=np.ones(3))


def test_the_cache_never_returns_an_earlier_definition():
    settings = {"factor": 2}
    extend.onnx_op(domain="com.example", name="Scale")(lambda x: x * settings["factor"])
    np.testing.assert_array_equal(result_of(model_of("Scale")), 2 * X)
    settings["factor"] = 3
    np.testing.assert_array_equal(result_of(model_of("Scale")), 3 * X)
    extend.onnx_op(domain="com.example", name="Scale")(lambda x: x * 4)
    np.testing.assert_array_equal(result_of(model_of("Scale")), 4 * X)


def test_replacing_a_standard_operator_neither_reads_nor_spoils_the_cache():
    np.testing.assert_array_equal(result_of(model_of("Neg", "")), -X)
    extend.onnx_op(domain="ai.onnx", name="Neg")(lambda x: x + 1)
    np.testing.assert_array_equal(result_of(model_of("Neg", "")), X + 1)
    registry.USERS_CONVERTERS.clear()
    np.testing.assert_array_equal(result_of(model_of("Neg", "")), -X)


def test_models_of_other_domains_are_still_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_DIR", str(tmp_path))
    extend.onnx_op(domain="com.example", name="Scale")(lambda x: x * 2)
    nk.compile(model_of("Abs", ""))
    assert len(list(tmp_path.glob("*.kiln"))) == 1


def test_versions_and_attributes_are_checked():
    extend.onnx_op(domain="com.example", name="Late", since=2)(lambda x: x)
    extend.onnx_op(domain="com.example", name="Plain")(lambda x: x)
    with pytest.raises(nk.Error, match=r"com\.example\.Late in opset 1"):
        nk.compile(model_of("Late"))
    with pytest.raises(nk.Error, match="attribute 'colour'"):
        nk.compile(model_of("Plain", colour=1))
