import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netkiln import ops
from netkiln.ir.rewrite import rewrite
from netkiln.ir.verifier import verify
from netkiln.ops.reference import evaluate
from netkiln.passes import CLEAN_UP, optimise
from tests.compiler.random_graphs import GraphMaker
from tests.support import assert_close, graph_of, op_names, random_array, random_inputs


def weights(*shape):
    return ops.constant(random_array(np.random.default_rng(shape), shape, "float32"))


def optimised_ops(*outputs):
    graph = graph_of(*outputs)
    result, feed = optimise(graph), random_inputs(graph, {"n": 3})
    verify(result)
    assert_close(evaluate(result, feed), evaluate(graph, feed))
    return op_names(result)


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_rewrites_keep_what_a_graph_computes(seed):
    graph = GraphMaker(seed).make(steps=10)
    feed = random_inputs(graph, {"a": 2, "b": 5})
    assert_close(evaluate(optimise(graph), feed), evaluate(graph, feed), 1e-4)


def centred(x):
    return x - ops.mean(x, -1)


def exponentials(x):
    return ops.exp(x - ops.reduce_max(x, -1))


ROOT = math.sqrt(2 / math.pi)
SPELLINGS = [
    ("gelu", lambda x: x * (ops.erf(x / 1.4142135) + 1) * 0.5),
    ("gelu", lambda x: (0.5 * x) * (1 + ops.erf(math.sqrt(0.5) * x))),
    ("gelu", lambda x: x * (0.5 + ops.erf(x / math.sqrt(2)) / 2)),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + ops.tanh(ROOT * (x + 0.044715 * x**3)))),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + ops.tanh(x * ROOT * (1 + 0.044715 * x * x)))),
    ("standardize", lambda x: centred(x) / ops.sqrt(ops.mean(centred(x) ** 2, -1) + 1e-5)),
    ("standardize", lambda x: ops.rsqrt(1e-5 + ops.reduce_sum(centred(x) * centred(x), -1) / 6) * centred(x)),
    ("rms_normalize", lambda x: x * (ops.mean(x**2, -1) + 1e-6) ** -0.5),
    ("softmax_over", lambda x: exponentials(x) / ops.reduce_sum(exponentials(x), -1)),
    ("softmax_over", lambda x: (1 / ops.reduce_sum(exponentials(x), -1)) * exponentials(x)),
]


@pytest.mark.parametrize(("composite", "spelling"), SPELLINGS)
def test_recognises_a_composite_however_it_is_spelled(composite, spelling):
    assert optimised_ops(spelling(ops.placeholder("x", ["n", 6]) + weights(6))) == ["add", composite]


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: x * (ops.erf(x / 1.4) + 1) * 0.5,
        lambda x: x * (ops.erf(-x / math.sqrt(2)) + 1) * 0.5,
        lambda x: (x - ops.mean(x, 0)) / ops.sqrt(ops.mean(centred(x) ** 2, -1) + 1e-5),
        lambda x: exponentials(x) / ops.reduce_sum(exponentials(x), 0),
    ],
)
def test_leaves_a_near_miss_alone(near_miss):
    assert not {"gelu", "standardize", "softmax_over"} & set(optimised_ops(near_miss(ops.placeholder("x", ["n", 6]))))


def normalised_conv(x):
    convolved = ops.conv(x, weights(4, 4, 3, 3), pads=[(1, 1)] * 2) + weights(4, 1, 1)
    return convolved, ops.batch_norm(convolved, weights(4), weights(4) * 2, weights(4) * 3, ops.exp(weights(4)))


def test_batch_norm_folds_and_the_layout_changes_once():
    x = ops.placeholder("x", ["n", 4, 5, 6])
    first = ops.relu(normalised_conv(x)[1])
    assert optimised_ops(ops.mean(normalised_conv(first)[1] + first, [2, 3], keepdims=False)) == [
        *["transpose", "conv", "add", "maximum"],
        *["conv", "add", "add", "mean_of", "transpose", "reshape"],
    ]


def test_a_value_that_is_asked_for_is_not_computed_twice():
    assert optimised_ops(*normalised_conv(ops.placeholder("x", ["n", 4, 5, 6]))).count("conv") == 1


def test_a_duplicate_becomes_what_the_first_became():
    def decompose(node, rewriter):
        return node.op.decompose(*node.inputs, **node.attrs) if node.op.name == "mean_of" else None

    x = ops.placeholder("x", ["n", 4])
    names = op_names(rewrite(graph_of(ops.mean(x, 1) * ops.mean(x, 1)), *CLEAN_UP, decompose))
    assert (names.count("mean_of"), names.count("reduce")) == (0, 1)


def test_weights_that_fold_outside_a_loop_are_constant_inside_it():
    x, folded = ops.placeholder("x", ["n", 40]), ops.transpose(weights(40, 40), [1, 0])
    graph = graph_of(*ops.loop(3, [x], lambda trip, state: (True, [ops.tanh(state @ folded + x)], []))[0])
    (body,) = optimise(graph).nodes[-1].subgraphs
    assert [value.shape for value in body.inputs] == [(), x.shape, x.shape]
    assert optimised_ops(*graph.outputs.values()) == ["loop"]


def test_constants_fold_but_are_not_blown_up():
    x = ops.placeholder("x", [2000, 50])
    assert optimised_ops(x + ops.exp(weights(2000, 50))) == ["add"]
    assert optimised_ops(x + ops.broadcast_to(weights(50), [2000, 50])) == ["broadcast", "add"]
