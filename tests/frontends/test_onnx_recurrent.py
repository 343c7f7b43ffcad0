import random

import numpy as np
import pytest

import netkiln as nk
from netkiln.frontends.onnx import import_model
from netkiln.ops.core import CONSTANT
from netkiln.ops.linear import MATMUL
from netkiln.passes import optimise
from tests.frontends.onnx_models import check_node, floats, node_model, run, run_onnx_reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 6


def weights(op_type, directions=1):
    rows = GATES[op_type] * HIDDEN
    return floats(directions, rows, FEATURES) / 2, floats(directions, rows, HIDDEN) / 3, floats(directions, 2 * rows)


def check(op_type, *arrays, **options):
    check_node(op_type, *arrays, hidden_size=HIDDEN, outputs=3 if op_type == "LSTM" else 2, atol=1e-4, **options)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("seed", range(4))
def test_inputs_and_attributes(op_type, seed):
    pick = random.Random(seed)
    direction = ["forward", "reverse", "bidirectional"][seed % 3]
    count = 2 if direction == "bidirectional" else 1
    w, r, bias = weights(op_type, count)
    optional = [bias, np.int32([5, 0, 3]), floats(count, BATCH, HIDDEN)]
    options = {"direction": direction, "clip": pick.choice([None, 0.7]), "opset": pick.choice([7, 14, 22])}
    if op_type == "LSTM":
        optional += [floats(count, BATCH, HIDDEN, seed=1), floats(count, 3 * HIDDEN)]
        options["input_forget"] = pick.randint(0, 1)
    if op_type == "GRU":
        options["linear_before_reset"] = seed // 2 % 2
    given = [pick.choice([None, array, array]) for array in optional]
    constant = pick.choice([(), (1, 2, 3)])
    check(op_type, floats(STEPS, BATCH, FEATURES), w, r, *given, symbolic=seed % 2, constant=constant, **options)


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first_layout(op_type):
    arrays = floats(BATCH, STEPS, FEATURES), *weights(op_type), None, floats(BATCH, 1, HIDDEN)
    check(op_type, *arrays, layout=1, symbolic=True, peer=run_onnx_reference)


@pytest.mark.parametrize(
    ("activations", "alphas", "betas"),
    [
        (["HardSigmoid", "Softsign", "ScaledTanh"], [0.3, 0.8], [0.4, 1.2]),
        (["Sigmoid", "LeakyRelu", "Affine"], [0.1, 0.5], [0.2]),
        (["Sigmoid", "Elu", "ThresholdedRelu"], [0.7, 0.1], None),
        (["Sigmoid", "Softplus", "Relu"], None, None),
    ],
)
def test_activations(activations, alphas, betas):
    options = {"activations": activations, "activation_alpha": alphas, "activation_beta": betas}
    check("LSTM", floats(STEPS, BATCH, FEATURES), *weights("LSTM"), **options)


@pytest.mark.parametrize("op_type", GATES)
def test_the_loop_multiplies_only_the_state_and_by_constants(op_type):
    w, r = floats(1, GATES[op_type] * 40, FEATURES), floats(1, GATES[op_type] * 40, 40)
    model, _ = node_model(op_type, floats(STEPS, BATCH, FEATURES), w, r, constant=[1, 2])
    (body,) = [graph for node in optimise(import_model(model)).nodes for graph in node.subgraphs]
    matrices = [node.inputs[1] for node in body.nodes if node.op is MATMUL]
    assert {(matrix.op, matrix.shape[0]) for matrix in matrices} == {(CONSTANT, 40)}


@pytest.mark.parametrize("symbolic", [False, True])
def test_an_empty_sequence_gives_the_initial_state(symbolic):
    initial = floats(1, BATCH, HIDDEN)
    arrays = floats(0, BATCH, FEATURES), *weights("GRU"), None, initial
    y, last = run(*node_model("GRU", *arrays, outputs=2, symbolic=symbolic))
    assert y.shape == (0, 1, BATCH, HIDDEN)
    np.testing.assert_array_equal(last, initial)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "bidirectional"}, "W has the shape"),
        ({"direction": "sideways"}, "sideways"),
        ({"hidden_size": 5}, "W has the shape"),
        ({"activations": ["Sigmoid"]}, "2 activations"),
        ({"activations": ["Sigmoid", "Gelu"]}, "Gelu"),
        ({"dropout": 0.5}, "dropout"),
    ],
)
def test_malformed_nodes_are_refused(attributes, message):
    with pytest.raises(nk.Error, match=message):
        run(*node_model("GRU", floats(STEPS, BATCH, FEATURES), *weights("GRU"), **attributes))
