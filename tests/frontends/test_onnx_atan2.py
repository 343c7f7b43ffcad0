"""The exporters' spellings of atan2 give what atan2 does."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.frontends.onnx_models import assert_same, parse, run, run_onnxruntime

EDGES = [0.0, -0.0, 1.5, -0.25, np.inf, -np.inf]
Y, X = np.array(list(itertools.product(EDGES, EDGES))).T
TURNS = "slope = Div(y, x)  a = Atan(slope)  above = Add(a, pi)  below = Sub(a, pi)"
TORCHSCRIPT = f"""{TURNS}  up = Greater(y, zero)  turned = Where(up, above, below)
    left = Less(x, zero)  angle = Where(left, turned, a)"""
DYNAMO = TORCHSCRIPT.replace("angle =", "raw =") + "  bad = IsNaN(raw)  angle = Where(bad, zero, raw)"
REORDERED = f"""{TURNS}  down = Less(y, zero)  turned = Where(down, below, above)
    right = LessOrEqual(zero, x)  angle = Where(right, a, turned)"""


def case(nodes, dtype=np.float32, constant=()):
    arrays = {"y": Y.astype(dtype), "x": X.astype(dtype), "pi": dtype(np.pi), "zero": dtype(0)}
    model = parse(f"g () => (angle) {{ {nodes} }}")
    inputs = {name: arrays.pop(name) for name in "yx" if name not in constant}
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input.extend(helper.make_tensor_value_info(name, code, Y.shape) for name in inputs)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model, inputs


@pytest.mark.parametrize(
    ("nodes", "dtype", "constant"),
    [
        (TORCHSCRIPT, np.float32, ""),
        (TORCHSCRIPT, np.float16, ""),
        (TORCHSCRIPT, np.float32, "yx"),
        (DYNAMO, np.float32, ""),
        (DYNAMO, np.float64, "x"),
        (REORDERED, np.float32, ""),
    ],
    ids=["torchscript", "float16", "folded", "dynamo", "float64", "reordered"],
)
def test_zeros_and_infinities(nodes, dtype, constant):
    (angles,), expected = run(*case(nodes, dtype, constant)), np.arctan2(Y, X).astype(dtype)
    assert_same([angles], [expected])
    assert np.array_equal(np.signbit(angles), np.signbit(expected))


@pytest.mark.parametrize(
    "nodes",
    [
        "slope = Div(y, x)  angle = Atan(slope)",
        TORCHSCRIPT.replace("Less(x, zero)", "Less(x, pi)"),
        TORCHSCRIPT.replace("Where(up, above, below)", "Where(up, below, above)"),
        TORCHSCRIPT.replace("Greater(y, zero)", "Greater(x, zero)"),
    ],
    ids=["plain", "other bound", "other turn", "other sign"],
)
def test_other_functions_are_left_alone(nodes):
    assert_same(run(*case(nodes)), run_onnxruntime(*case(nodes)))
