"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import random
from inspect import Parameter

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import netkiln as nk
from netkiln.frontends.onnx.registry import find_converter
from tests.frontends.onnx_models import (
    assert_same,
    check_model,
    check_node,
    floats,
    ints,
    node_model,
    run,
    run_onnxruntime,
    run_reference,
)

DOMAIN = "com.microsoft"
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])


def check(op_type, *arrays, **options):
    check_node(op_type, *arrays, domain=DOMAIN, **options)


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize(
    ("op_type", "extras"),
    [("Gelu", []), ("BiasGelu", [floats(7)]), ("FastGelu", []), ("FastGelu", [floats(7)]), ("QuickGelu", [])],
)
def test_gelus(op_type, extras):
    check(op_type, floats(2, 3, 7) * 3, *extras, symbolic=True)


@pytest.mark.parametrize(
    ("op_type", "vectors"), [("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)]
)
@pytest.mark.parametrize("is_whole", [False, True])
def test_skip_norms(op_type, vectors, is_whole):
    parameters = [floats(8, seed=seed) for seed in range(vectors if is_whole else 1)]
    skip = floats(2, 3, 8, seed=1) if is_whole else floats(3, 8)
    model, inputs = node_model(op_type, floats(2, 3, 8), skip, *parameters, outputs=4, domain=DOMAIN, epsilon=1e-3)
    model.graph.node[0].output[1:3] = ["", ""]  # ONNX Runtime leaves the statistics unwritten
    del model.graph.output[1:3]
    check_model(model, inputs)


def test_simplified_layer_norm():
    check_node("SimplifiedLayerNormalization", floats(2, 3, 8), floats(8), outputs=2, symbolic=True)


@pytest.mark.parametrize("is_whole", [False, True])
def test_embed_layer_norm(is_whole):
    ids = np.int32([[1, 5, 2, 8, 0], [3, 3, 7, 0, 0]])
    segments, table, mask, places = (ids % 2, floats(2, 8), PADDING, ids % 6) if is_whole else [None] * 4
    arrays = ids, segments, floats(9, 8), floats(6, 8), table, floats(8), floats(8, seed=1), mask, places
    check("EmbedLayerNormalization", *arrays, outputs=3, symbolic=True)


@pytest.mark.parametrize("seed", range(6))
def test_fused_matmul(seed):
    pick = random.Random(seed)
    flags = {name: pick.randint(0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    check("FusedMatMul", floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1), alpha=0.3, **flags)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "Relu"},
        {"activation": "LeakyRelu", "activation_alpha": 0.2},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 1.2, "activation_gamma": 0.7},
        {"activation": "Celu", "activation_alpha": 0.5},
        {"activation": "ScaledTanh", "activation_alpha": 0.5, "activation_beta": 0.3},
        {"activation": "ParametricSoftplus", "activation_alpha": 0.5, "activation_beta": 0.3},
    ],
)
def test_fused_gemm(options):
    check("FusedGemm", floats(3, 4), floats(5, 4), floats(5), transB=1, alpha=0.5, beta=2.0, **options)


@pytest.mark.parametrize(
    ("activation", "parameters"), [("Relu", None), ("Tanh", None), ("Clip", [0.0, 6.0]), ("HardSigmoid", [0.3, 0.4])]
)
def test_fused_conv(activation, parameters):
    arrays = floats(1, 3, 5, 5), floats(4, 3, 3, 3), floats(4), floats(1, 4, 5, 5) if parameters else None
    check("FusedConv", *arrays, pads=[1] * 4, activation=activation, activation_params=parameters)


@pytest.mark.parametrize("mask", [None, np.int32([5, 2]), np.int32([5, 4, 1, 0]), PADDING, integers(np.uint8, 2, 5, 5)])
def test_attention_masks(mask):
    mask = None if mask is None else (mask % 2 if mask.ndim == 3 else mask).astype(np.int32)
    arrays = floats(2, 5, 6), floats(6, 20), floats(20), mask, None, floats(1, 2, 5, 5)
    check("Attention", *arrays, num_heads=2, qkv_hidden_sizes=[8, 8, 4], symbolic=True, constant=[1, 2])


def test_attention_with_a_past():
    arrays = floats(2, 3, 6), floats(6, 24), floats(24), PADDING, floats(2, 2, 2, 2, 4)
    check("Attention", *arrays, num_heads=2, unidirectional=1, scale=0.3, outputs=2)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("mask", [None, PADDING, np.int32([5, 3])])
def test_multi_head_attention_with_a_past(queries, mask):
    new = [floats(2, queries, 8, seed=seed) for seed in range(3)]
    past = [floats(2, 2, 5 - queries, 4, seed=seed) for seed in range(2)]
    arrays = *new, floats(24), mask, None, *past
    check("MultiHeadAttention", *arrays, num_heads=2, unidirectional=1, outputs=3, symbolic=mask is None)


@pytest.mark.parametrize("shape", [(2, 5, 8), (2, 2, 5, 4)])
def test_cross_attention(shape):
    arrays = floats(2, 3, 8), floats(*shape), floats(*shape, seed=1), floats(24), None, floats(2, 1, 3, 5)
    check("MultiHeadAttention", *arrays, num_heads=2)


def test_causal_attention_to_more_keys_than_queries():
    check(
        "MultiHeadAttention", floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 8, seed=1), num_heads=2, unidirectional=1
    )


@pytest.mark.parametrize(
    ("shape", "ids", "options"),
    [
        ((2, 3, 16), ints(2), {}),
        ((2, 2, 3, 8), ints([0, 4, 2], [5, 1, 1]), {"interleaved": 1}),
        ((2, 3, 24), ints([0, 4, 2], [5, 1, 1]), {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 3, 16), ints([0, 4, 2], [5, 1, 1]), {"num_heads": 2, "rotary_embedding_dim": 4}),
        ((2, 2, 3, 8), ints(2), {"num_heads": 2, "rotary_embedding_dim": 6, "interleaved": 1}),
    ],
)
def test_rotary_embedding(shape, ids, options):
    check("RotaryEmbedding", floats(*shape), ids, np.cos(floats(6, 4)), np.sin(floats(6, 4)), **options)


ROTARY = {"do_rotary": 1, "local_window_size": 2}


@pytest.mark.parametrize(
    ("queries", "past", "lengths", "options"),
    [
        pytest.param(4, None, [4, 4], ROTARY, id="prompt"),
        pytest.param(4, 0, [4, 2], {}, id="padded prompt"),
        pytest.param(4, 8, [4], {"softcap": 2.0, "scale": 0.2}, id="prompt into a fixed cache"),
        pytest.param(3, 2, [5], ROTARY, id="second prompt"),
        pytest.param(1, 5, [6, 6], {"smooth_softmax": 1}, id="growing cache"),
        pytest.param(1, 8, [6, 3], ROTARY, id="fixed cache"),
    ],
)
def test_group_query_attention(queries, past, lengths, options):
    batch = len(lengths)
    new = [floats(batch, queries, 64), floats(batch, queries, 32), floats(batch, queries, 32, seed=1)]
    caches = [None if past is None else floats(batch, 2, past, 16, seed=seed) for seed in range(2)]
    angles = []
    if "do_rotary" in options:
        new, angles = [np.concatenate(new, 2), None, None], [np.cos(floats(9, 8)), np.sin(floats(9, 8))]
    arrays = *new, *caches, np.int32(lengths) - 1, np.int32(max(lengths)), *angles
    check("GroupQueryAttention", *arrays, num_heads=4, kv_num_heads=2, outputs=3, symbolic=not options, **options)


LATER_INPUTS = (
    *("position_ids", "attention_bias", "head_sink", "k_scale", "v_scale"),
    *("q_norm_weight", "k_norm_weight", "query_seqlens"),
)


def cached_attention(queries, keys, past, lengths, *, total=None, outputs=3, **options):
    """A GroupQueryAttention. `options` holds its attributes, and its later inputs by name."""
    batch = len(lengths)
    new = [floats(batch, queries, 64), floats(batch, keys, 32), floats(batch, keys, 32, seed=1)]
    caches = [floats(batch, 2, past, 16, seed=seed) for seed in range(2)]
    angles = [np.cos(floats(9, 8)), np.sin(floats(9, 8))] if "do_rotary" in options else [None, None]
    later = [options.pop(name, None) for name in LATER_INPUTS]
    arrays = *new, *caches, np.int32(lengths) - 1, np.int32(total or max(lengths)), *angles, *later
    return node_model(
        "GroupQueryAttention", *arrays, domain=DOMAIN, num_heads=4, kv_num_heads=2, outputs=outputs, **options
    )


EXTRAS = {"attention_bias": floats(1, 4, 3, 5), "head_sink": floats(4), "softcap": 1.5, "local_window_size": 2}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param((1, 1, 5, [6]), {"k_quant_type": "NONE", "v_quant_type": "NONE"}, id="not quantized"),
        pytest.param((3, 0, 6, [6]), {"do_rotary": 1}, id="borrowed cache"),
        pytest.param((1, 0, 8, [6, 4]), {}, id="borrowed fixed cache"),
        pytest.param((3, 3, 0, [3, 3]), {"do_rotary": 1, "position_ids": ints([2, 7, 1], [5, 0, 0])}, id="first ids"),
        pytest.param((3, 3, 2, [5]), {"do_rotary": 1, "position_ids": ints([2, 7, 1])}, id="later ids"),
        pytest.param((3, 3, 0, [3, 2]), {"causal": 0}, id="not causal"),
        pytest.param((3, 3, 2, [5]), {"local_window_size": 0}, id="empty window"),
        pytest.param((3, 3, 2, [5]), {**EXTRAS, "qk_output": 1, "outputs": 4}, id="scores"),
        pytest.param((3, 3, 2, [5]), {**EXTRAS, "qk_output": 2, "outputs": 4}, id="weights"),
    ],
)
def test_options_of_group_query_attention(sizes, options):
    check_model(*cached_attention(*sizes, **options), runner=run_reference)


def test_a_borrowed_cache_of_any_size():
    model, inputs = cached_attention(2, 0, 6, [6], do_rotary=1)
    for info, name in zip(model.graph.input, ["new", "own", "own", "past", "past"], strict=False):
        info.type.tensor_type.shape.dim[-2].dim_param = name
    check_model(model, inputs)


def test_padded_chunks():
    case = cached_attention(3, 3, 8, [5, 4], total=8, do_rotary=1, query_seqlens=np.int32([3, 1]))

    def specified(y, key, value):
        return [y[0], y[1, :1], key[0, :, :5], key[1, :, :4], value[0, :, :5], value[1, :, :4]]

    assert_same(specified(*run_reference(*case)), specified(*run_onnxruntime(*case)))


def test_queries_and_keys_are_normalized_before_they_turn():
    weights = {"q_norm_weight": floats(16), "k_norm_weight": floats(16, seed=1)}
    fused = cached_attention(3, 3, 2, [5], do_rotary=1, qk_norm_epsilon=0.1, k_norm_epsilon=0.5, **weights)
    plain, inputs = cached_attention(3, 3, 2, [5], do_rotary=1)  # ONNX Runtime's CPU lacks the norms
    for name, weight, epsilon in zip(("x0", "x1"), weights.values(), (0.1, 0.5), strict=True):
        heads = inputs[name].reshape(1, 3, -1, 16)
        inputs[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weight).reshape(1, 3, -1)
    assert_same(run_reference(*fused), run_onnxruntime(plain, inputs))


@pytest.mark.parametrize(
    "option", [{"k_quant_type": "PER_TENSOR"}, {"v_scale": floats(1)}, {"sliding_window_cache": 1}], ids=min
)
def test_other_kinds_of_cache_are_refused_by_name(option):
    with pytest.raises(nk.Error, match=f"'{min(option)}' is not supported"):
        run(*cached_attention(1, 1, 5, [6], **option))


def test_the_domain_needs_no_import():
    model, inputs = node_model("Gelu", floats(3), domain=DOMAIN)
    del model.opset_import[1]
    check_model(model, inputs)


def test_every_attribute_and_input_of_the_schemas_has_a_parameter():
    for schema in get_all_operator_schema():
        if schema.domain == DOMAIN and (converter := find_converter(DOMAIN, schema.name, 1)):
            parameters = converter.signature.parameters
            kinds = [each.kind for each in parameters.values()]
            assert Parameter.VAR_KEYWORD in kinds or parameters.keys() >= schema.attributes.keys(), schema.name
            inputs = kinds.count(Parameter.POSITIONAL_OR_KEYWORD)
            assert Parameter.VAR_POSITIONAL in kinds or inputs == len(schema.inputs), schema.name


def test_a_feature_that_is_missing_is_refused_by_name():
    with pytest.raises(nk.Error, match="rotary_embedding_dim needs num_heads"):
        check("RotaryEmbedding", floats(1, 2, 8), ints(0), floats(4, 2), floats(4, 2), rotary_embedding_dim=4)
    with pytest.raises(nk.Error, match="do_rotary"):
        run(*node_model("Attention", floats(1, 2, 4), floats(4, 12), domain=DOMAIN, num_heads=2, do_rotary=1))


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, integers(np.uint8, 5, 2)), (4, floats(5, 3)), (8, integers(np.uint8, 5, 3))],
)
def test_matmul_nbits(bits, zero_points):
    arrays = floats(2, 3, 40), integers(np.uint8, 5, 3, 2 * bits), floats(5, 3) / 2**bits, zero_points, None, floats(5)
    check("MatMulNBits", *arrays, K=40, N=5, bits=bits, block_size=16, constant=[1, 2, 3])


def test_matmul_nbits_with_a_block_for_each_row():
    """The zero points are floats, because ONNX Runtime ignores packed ones beside `g_idx`."""
    weights = integers(np.uint8, 5, 4, 8), floats(5, 4), floats(5, 4, seed=1), np.int32([0, 2, 1, 3] * 16)
    check("MatMulNBits", floats(2, 64), *weights, K=64, N=5, block_size=16, runner=run_reference)


def test_matmul_nbits_without_weights():
    arrays = floats(2, 48), integers(np.uint8, 0, 3, 8), floats(0, 3), None, None, floats(5)
    check("MatMulNBits", *arrays, K=48, N=5, block_size=16, runner=run_reference)


def test_gather_from_8_bit_floats_in_one_block():
    arrays = floats(6, 40).astype(ml_dtypes.float8_e4m3fn), ints(1, 5), floats(6, 1)
    check("GatherBlockQuantized", *arrays, block_size=0, constant=[0], runner=run_reference)


@pytest.mark.parametrize(("bits", "zero_points"), [(4, None), (4, integers(np.uint8, 6, 2)), (8, None)])
def test_gather_block_quantized(bits, zero_points):
    arrays = integers(np.uint8, 6, 6 * bits), ints([5, 0, 6], [-1, 2, -7]), floats(6, 3), zero_points
    check("GatherBlockQuantized", *arrays, bits=bits, block_size=16, constant=[0, 2, 3])


SCALE, ZERO = np.float32(0.02), np.uint8(120)


def test_products_of_integers_as_floats():
    a, b, per_column = integers(np.uint8, 2, 3, 16), integers(np.uint8, 16, 24), abs(floats(24)) / 100
    zeros, bias = integers(np.uint8, 24), floats(24)
    check("MatMulIntegerToFloat", a, b, SCALE, per_column, ZERO, zeros, bias)
    check("MatMulIntegerToFloat", a, b, per_column, SCALE, ZERO, ZERO, runner=run_reference)
    check("DynamicQuantizeMatMul", floats(2, 3, 16), b, per_column, zeros, bias)
    check("QAttention", a, b, bias, SCALE, SCALE / 10, np.int32([3, 2]), ZERO, ZERO, num_heads=2)
    check("QGemm", a[0], SCALE, ZERO, b.T, SCALE, ZERO, integers(np.int8, 24).astype(np.int32), transB=1, alpha=0.5)


X, Y = (integers(np.uint8, 2, 3, 4, 4), SCALE, ZERO), (integers(np.uint8, 2, 3, 4, 4, seed=1), SCALE * 2, ZERO + 9)
RESULT = np.float32(0.047), np.uint8(131)


@pytest.mark.parametrize(
    ("op_type", "arrays", "options"),
    [
        ("QLinearAdd", (*X, *Y, *RESULT), {}),
        ("QLinearMul", (*X, *Y, *RESULT), {}),
        ("QLinearSigmoid", (*X, *RESULT), {}),
        ("QLinearLeakyRelu", (*X, *RESULT), {"alpha": 0.2}),
        ("QLinearConcat", (*RESULT, *X, *Y), {"axis": 1}),
        ("QLinearWhere", (floats(2, 3, 4, 4) > 0, *X, *Y, *RESULT), {}),
        ("QLinearGlobalAveragePool", (*X, *RESULT), {"channels_last": 1}),
        ("QLinearAveragePool", (*X, *RESULT), {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
        (
            "QLinearAveragePool",
            (*X, *RESULT),
            {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        ),
        ("QLinearConv", (*X, integers(np.uint8, 5, 4, 2, 2), SCALE, ZERO, *RESULT), {"channels_last": 1}),
        ("NhwcMaxPool", X[:1], {"kernel_shape": [2, 3]}),
        ("QGemm", (X[0][0, 0], *X[1:], Y[0][0, 0], *Y[1:], None, *RESULT), {}),
    ],
)
def test_quantized_layers_agree_within_one_step(op_type, arrays, options):
    model = node_model(op_type, *arrays, domain=DOMAIN, **options)
    (ours,), (theirs,) = run(*model), run_onnxruntime(*model)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours.astype(int), theirs, atol=1)


@pytest.mark.parametrize("replaced_opset", [11, 13])
def test_qlinear_softmax(replaced_opset):
    model, inputs = node_model(
        "QLinearSoftmax", *X, np.float32(1 / 256), np.uint8(0), domain=DOMAIN, axis=2, constant=[1, 3]
    )
    model.graph.node[0].attribute.append(helper.make_attribute("opset", replaced_opset))
    np.testing.assert_allclose(run(model, inputs)[0].astype(int), run_onnxruntime(model, inputs)[0], atol=1)
