"""ONNX Runtime's mixtures of experts and its weights from bitsandbytes, against it."""

import numpy as np
import pytest

from tests.frontends.onnx_models import assert_same, check_node, floats, node_model, run, run_onnxruntime

MICROSOFT = {"domain": "com.microsoft", "atol": 1e-4}
EXPERTS, HIDDEN, INNER = 5, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}
SWIGLU |= {"swiglu_limit": 1.5}


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize("activation", [{}, {"activation_type": "gelu"}, {"activation_type": "silu"}, SWIGLU], ids=str)
def test_a_mixture(activation, normalizes):
    first = INNER * (2 if activation is SWIGLU else 1)
    layers = floats(EXPERTS, first, HIDDEN) / 8, floats(EXPERTS, first), floats(EXPERTS, HIDDEN, INNER) / 6
    inputs = floats(2, 3, HIDDEN), floats(6, EXPERTS), *layers, floats(EXPERTS, HIDDEN)
    check_node(
        "MoE", *inputs, constant=range(2, 6), k=2, normalize_routing_weights=normalizes, **activation, **MICROSOFT
    )


@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize(
    ("bits", "block", "has_zero_points"), [(4, 0, False), (8, 0, False), (4, 16, True), (4, 32, False)]
)
def test_a_quantized_mixture(bits, block, has_zero_points, normalizes):
    inputs, zero_points = [floats(7, HIDDEN), floats(7, EXPERTS)], []
    for columns, depth in (2 * INNER, HIDDEN), (HIDDEN, INNER):
        scales = np.abs(floats(EXPERTS, columns, *([depth // block] if block else []))) / 2**bits
        inputs += random_bytes(EXPERTS, columns, depth * bits // 8), scales, floats(EXPERTS, columns)
        zero_points += [random_bytes(EXPERTS, columns, -(-depth // block * bits // 8))] if has_zero_points else []
    inputs += [None] * 3 + zero_points if zero_points else []
    attributes = {"expert_weight_bits": bits, "normalize_routing_weights": normalizes} | (
        {"block_size": block} if block else {}
    )
    check_node("QMoE", *inputs, constant=range(2, len(inputs)), k=2, **attributes, **SWIGLU, **MICROSOFT)


def test_blocks_of_eight_bits_give_what_their_floats_do():
    """ONNX Runtime's own QMoE rounds the tokens for these."""
    tokens, quantized, plain, zero_points = [floats(7, HIDDEN), floats(7, EXPERTS)], [], [], []
    for shape in (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER):
        levels, scales = random_bytes(*shape), np.abs(floats(*shape[:2], shape[2] // 16)) / 256
        zero_points.append(random_bytes(*scales.shape))
        quantized += levels, scales, None
        plain += (levels.astype("f") - zero_points[-1].repeat(16, 2)) * scales.repeat(16, 2), None
    options = {"domain": "com.microsoft", "k": 2, "normalize_routing_weights": 1, **SWIGLU}
    ours = node_model(
        "QMoE", *tokens, *quantized, *[None] * 3, *zero_points, expert_weight_bits=8, constant=range(2, 13), **options
    )
    assert_same(run(*ours), run_onnxruntime(*node_model("MoE", *tokens, *plain, **options)), atol=1e-4)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_weights_from_a_table_of_sixteen(quant_type):
    weights = random_bytes(95), np.abs(floats(12))
    options = {
        "K": 21,
        "N": 9,
        "block_size": 16,
        "quant_type": quant_type,
        "constant": (1, 2),
        "domain": "com.microsoft",
    }
    check_node("MatMulBnb4", floats(3, 21), *weights, **options)
    (matrix,) = run_onnxruntime(*node_model("MatMulBnb4", np.eye(21, dtype="f"), *weights, **options))
    assert_same(run(*node_model("MatMulBnb4", floats(3, 9), *weights, transB=0, **options)), [floats(3, 9) @ matrix.T])
