"""Inputs whose sizes share a name have to be equal only where the graph needs that."""

import numpy as np
import pytest

import netkiln as nk
from netkiln.frontends.onnx import import_model
from tests.frontends.onnx_models import assert_same, floats, parse, run_onnxruntime

JOIN = parse("g (float[batch, n] past, float[batch, n] new) => (y) { y = Concat<axis = 1>(past, new) }")
UNEQUAL = {"past": floats(2, 5), "new": floats(2, 3)}


def test_sizes_that_the_graph_does_not_tie_may_differ(tmp_path):
    nk.compile(JOIN).save(tmp_path / "join.kiln")
    model = nk.load(tmp_path / "join.kiln")
    assert [each.shape for each in model.inputs] == [("batch", "n"), ("batch", "n")]
    assert_same(list(model.run(UNEQUAL).values()), run_onnxruntime(JOIN, UNEQUAL))
    with pytest.raises(nk.Error, match="'batch' is 2 in input 'past', but 1 in input 'new'"):
        model.run({**UNEQUAL, "new": floats(1, 3)})


def test_they_may_be_fixed_apart():
    model = nk.compile(JOIN, shapes={name: array.shape for name, array in UNEQUAL.items()})
    assert np.array_equal(model.run(UNEQUAL)["y"], np.hstack(list(UNEQUAL.values())))


def test_they_may_differ_in_a_model_that_compiles_as_it_runs():
    model = parse("g (float[n] a, float[n] b) => (y) { s = Squeeze(a)  y = Concat<axis = 0>(s, b) }")
    inputs = {"a": floats(3), "b": floats(2)}
    assert np.array_equal(nk.compile(model).run(inputs)["y"], np.hstack(list(inputs.values())))


def test_a_name_from_the_user_binds():
    with pytest.raises(nk.Error, match="'n' is 5 in input 'past', but 3 in input 'new'"):
        nk.compile(JOIN, shapes=dict.fromkeys(UNEQUAL, ("batch", "n"))).run(UNEQUAL)


ZERO = "zero = Constant<value_ints = [0]>()"
BRANCH = "b () => (s) { s = Add(a, b) }"


@pytest.mark.parametrize(
    ("inputs", "nodes", "names"),
    [
        ("float[n] a, float[n] b", "y = Add(a, b)", "n n"),
        ("float[n] a, float[n] b, float[n] c", "s = Mul(b, c)  y = Concat<axis = 0>(a, s)", "n n~2 n~2"),
        ("float[n] a, float[n] b, float[n] c", "y = Concat<axis = 0>(a, b, c)", "n n~2 n~3"),
        ("float[n, n] a", "y = Relu(a)", "n n~2"),
        ("float[n, n] a", "y = MatMul(a, a)", "n n"),
        ("float[m, n] a, float[m, n] b", "s = Shape(b)  y = Reshape(a, s)", "m n m n"),
        ("float[n] a, float[n] b, bool c", f"y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c)", "n n"),
        ("float[n] a, float[n] b, float[all] mask", "s = Concat<axis = 0>(a, b)  y = Mul(s, mask)", "n n~2 all"),
        (
            "float[n] key, float[n] value, float[n] new",
            "k = Concat<axis = 0>(key, new)  v = Concat<axis = 0>(value, new)  y = MatMul(k, v)",
            "n n n~2",
        ),
        ("float[n] a, float[n] b", f"{ZERO}  s = Shape(b)  part = Slice(a, zero, s)  y = Add(part, b)", "n n~2"),
        (
            "float[past] first, float[past] second, float[n] new",
            f"""{ZERO}  mask = Concat<axis = 0>(first, new)  k = Concat<axis = 0>(second, new)
                s = Shape(k)  part = Slice(mask, zero, s)  y = Add(part, k)""",
            "past past n",
        ),
    ],
)
def test_which_sizes_are_tied(inputs, nodes, names):
    graph = import_model(parse(f"g ({inputs}) => (y) {{ {nodes} }}"))
    assert [str(size) for value in graph.inputs for size in value.shape] == names.split()
