import random

import numpy as np
import pytest

import netkiln as nk
from netkiln.api.sources import Request, open_source
from tests.frontends.onnx_models import check_node, floats, ints, node_model, run, run_onnx_reference
from tests.support import kernel_kinds


def packed(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


@pytest.mark.parametrize("seed", range(10))
def test_attention(seed):
    pick = random.Random(seed)
    kv_heads, past = pick.choice([1, 2, 4]), pick.choice([0, 0, 3])
    arrays = [floats(2, 4, 3, 8), floats(2, kv_heads, 5, 8), floats(2, kv_heads, 5, 6)]
    options = {
        "is_causal": pick.randint(0, 1),
        "scale": pick.choice([None, 0.2]),
        "softcap": pick.choice([0.0, 1.5]),
        "left_window_size": pick.choice([-1, -1, 1]),
        "right_window_size": pick.choice([-1, -1, 1]),
        "qk_matmul_output_mode": pick.randint(1, 3),
    }
    if pick.random() < 0.5:
        arrays = list(map(packed, arrays))
        options.update(q_num_heads=4, kv_num_heads=kv_heads)
    bias = floats(*pick.choice([(3,), (2, 1, 3), (2, 4, 3)]), 5 + past - pick.randint(0, 1))
    arrays.append(pick.choice([None, bias, bias > -0.5]))
    if past:
        arrays += [floats(2, kv_heads, past, 8, seed=1), floats(2, kv_heads, past, 6, seed=1)]
    elif pick.random() < 0.5:
        arrays += [None, None, ints(4, 2)]
    check_node("Attention", *arrays, opset=25, outputs=4, symbolic=seed % 2, peer=run_onnx_reference, **options)


ALL_BUT_FIRST_QUERY = np.arange(3)[:, None] > np.zeros(4)


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        ([ALL_BUT_FIRST_QUERY], {}),
        ([np.where(ALL_BUT_FIRST_QUERY, 0, -np.inf).astype(np.float32)], {"softcap": 2.0}),
        ([np.arange(4) > np.zeros((3, 1))], {"is_causal": 1}),
        ([None, None, None, ints(2)], {"is_causal": 1}),
        ([np.arange(4) > np.ones((3, 1))], {"right_window_size": 1}),
    ],
)
def test_a_query_with_no_keys_gives_zeros(extras, attributes):
    arrays = floats(1, 2, 3, 8), floats(1, 2, 4, 8), floats(1, 2, 4, 8, seed=1), *extras
    model = node_model("Attention", *arrays, opset=25, outputs=4, qk_matmul_output_mode=3, **attributes)
    result, _, _, weights = run(*model)
    assert not result[:, :, 0].any() and not weights[:, :, 0].any()
    np.testing.assert_allclose(weights[:, :, 1:].sum(-1), 1, rtol=1e-5)


def test_a_causal_window_over_shared_heads_is_one_kernel_with_no_stored_mask():
    query, key = floats(1, 4, 300, 8), floats(1, 2, 300, 8)
    model, _ = node_model("Attention", query, key, key, opset=25, is_causal=1, left_window_size=5)
    assert kernel_kinds(open_source(model).graph(Request())) == ["Attention"]


def test_the_first_scores_are_not_capped():
    query, key = floats(1, 1, 3, 4), floats(1, 1, 5, 4)
    scores = run(*node_model("Attention", query, key, key, opset=23, outputs=4, softcap=0.5))[3]
    np.testing.assert_allclose(scores, query @ key.swapaxes(2, 3) / 2, atol=1e-5)


def test_heads_must_be_shared_evenly():
    with pytest.raises(nk.Error, match="heads"):
        run(*node_model("Attention", floats(1, 3, 2, 4), floats(1, 2, 2, 4), floats(1, 2, 2, 4), opset=23))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "turned", "has_ids"), [((2, 3, 5, 8), 0, True), ((2, 5, 24), 4, False)])
def test_rotary_embedding(interleaved, shape, turned, has_ids):
    angles = floats(*((9,) if has_ids else (2, 5)), (turned or 8) // 2)
    ids = np.random.default_rng(0).integers(0, 9, (2, 5)) if has_ids else None
    options = {"interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": 3, "symbolic": interleaved}
    check_node("RotaryEmbedding", floats(*shape), np.cos(angles), np.sin(angles), ids, opset=23, **options)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("query_heads", "value_heads"), [(4, 0), (2, 4)])
def test_linear_attention(rule, query_heads, value_heads):
    heads = value_heads or 2
    decay = -abs(floats(2, 5, heads * (3 if value_heads else 1))) if "gated" in rule else None
    beta = abs(floats(2, 5, heads if value_heads else 1)) / 4 if "delta" in rule else None
    past = floats(2, heads, 3, 4) if value_heads else None
    arrays = floats(2, 5, query_heads * 3), floats(2, 5, 6, seed=1), floats(2, 5, heads * 4), past, decay, beta
    options = {"q_num_heads": query_heads, "kv_num_heads": 2, "v_num_heads": value_heads, "update_rule": rule}
    check_node(
        "LinearAttention", *arrays, opset=29, outputs=3, symbolic=past is None, peer=run_onnx_reference, **options
    )
