"""The adapters of torch_npu's operators, against their formulas. They take CPU tensors, and so need no device."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from netkiln.compat.npu import operators, registry

npu = SimpleNamespace(**registry.OPERATORS)
TRIANGLE = torch.ones(16, 16, dtype=torch.bool).triu(1)
TO_LAYOUT = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(found, expected, tolerance=1e-4):
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


def heads(queries=3, keys=5):
    return [torch.randn(2, *shape, 8, requires_grad=True) for shape in ((4, queries), (2, keys), (2, keys))]


def attend(q, k, v, mask=None, scale=0.5):
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def band(behind, ahead, offset):
    distance = torch.arange(5) - torch.arange(3)[:, None] - offset
    return (distance >= -behind) & (distance <= ahead)


@pytest.mark.parametrize(
    ("layout", "options", "seen"),
    [
        ("BNSD", {"atten_mask": ~band(1, 1, 0), "sparse_mode": 1}, band(1, 1, 0)),
        ("BSND", {"atten_mask": TRIANGLE, "sparse_mode": 2}, band(9, 0, 0)),
        ("BSH", {"sparse_mode": 3}, None),
        ("SBH", {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, band(1, 0, 2)),
        (
            "TND",
            {"atten_mask": TRIANGLE, "sparse_mode": 3, "actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]},
            band(9, 0, 2),
        ),
    ],
)
def test_fusion_attention_and_both_its_backward_passes(layout, options, seen):
    inputs, arrange = heads(), TO_LAYOUT[layout]
    given, expected = list(map(arrange, inputs)), arrange(attend(*inputs, seen))
    y, largest, total, *_ = torch.ops.npu.npu_fusion_attention(*given, 4, layout, scale=0.5, **options)
    gradient = torch.randn_like(y)
    gradients = torch.autograd.grad(expected, inputs, gradient)
    close((y, torch.autograd.grad(y, inputs, gradient)), (expected, gradients))
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": y}
    found = npu.npu_fusion_attention_grad(*given, gradient, 4, layout, scale_value=0.5, **saved, **options)
    close(found[:3], tuple(map(arrange, gradients)))


def test_pse_is_added_before_or_after_the_scale():
    inputs, pse = heads(), torch.randn(2, 4, 3, 5)
    close(npu.npu_fusion_attention(*inputs, 4, "BNSD", pse, scale=0.5)[0], attend(*inputs, pse * 0.5))
    close(npu.npu_fusion_attention_v2(*inputs, 4, "BNSD", pse=pse, pse_type=0, scale=0.5)[0], attend(*inputs, pse))


def test_dropout_is_new_at_each_call_and_repeats_from_its_seed():
    inputs = heads()
    (y, *_, seed, offset, _), other = (npu.npu_fusion_attention(*inputs, 4, "BNSD", keep_prob=0.5) for _ in range(2))
    found = npu.npu_fusion_attention_grad(*inputs, y, 4, "BNSD", keep_prob=0.5, seed=seed, offset=offset)
    assert not torch.equal(y, other[0])
    close(found[:3], torch.autograd.grad(y, inputs, y))


@torch.no_grad()
def test_halves_of_a_ring_merge():
    q, k, v = heads(keys=10)
    halves = [
        npu.npu_fusion_attention(*map(TO_LAYOUT["SBH"], (q, k[:, :, at], v[:, :, at])), 4, "SBH", scale=0.5)[:3]
        for at in (slice(5), slice(5, 10))
    ]
    close(npu.npu_ring_attention_update(*halves[0], *halves[1])[0], TO_LAYOUT["SBH"](attend(q, k, v)))


@torch.no_grad()
def test_prompts_and_steps():
    q, k, v = heads()
    flat, sizes = list(map(TO_LAYOUT["BSH"], (q, k, v))), {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.5}
    found = npu.npu_prompt_flash_attention(*flat, atten_mask=TRIANGLE, sparse_mode=3, **sizes)
    close(found, TO_LAYOUT["BSH"](attend(q, k, v, band(9, 0, 2))))
    seen, levels, scale = (
        torch.arange(5) < torch.tensor([5, 2]).view(2, 1, 1, 1),
        (k * 20).char(),
        torch.rand(2, 2, 1, 8) / 20,
    )
    found = npu.npu_incre_flash_attention(
        q[:, :, :1], levels, levels, actual_seq_lengths=[5, 2], antiquant_scale=scale, input_layout="BNSD", **sizes
    )
    close(found, attend(q[:, :, :1], levels * scale[0], levels * scale[1], seen))
    options = {"num_query_heads": 4, "num_key_value_heads": 2, "softmax_scale": 0.5, "return_softmax_lse": True}
    y, log_sums = npu.npu_fused_infer_attention_score_v2(q, k, v, input_layout="BNSD_BSND", **options)
    close((y, log_sums), (attend(q, k, v).transpose(1, 2), (q @ k.repeat_interleave(2, 1).mT / 2).logsumexp(-1, True)))


@torch.no_grad()
def test_every_paged_form_reads_what_was_written():
    q, k, v = heads(keys=6)
    rows, table, lengths = (
        [TO_LAYOUT["TND"](x) for x in (q, k, v)],
        torch.tensor([[3, 0], [1, 2]]),
        torch.tensor([6, 6]),
    )
    slots = (table.repeat_interleave(4, 1) * 4 + torch.arange(8) % 4)[:, :6].flatten()
    caches, runs = torch.zeros(2, 4, 4, 2, 8), torch.zeros(2, 4, 4, 4, 4)
    npu._npu_reshape_and_cache(*rows[1:], *caches, slots)
    npu.npu_scatter_pa_kv_cache(*rows[1:], *runs, slots)
    close(runs.transpose(2, 3).reshape(caches.shape), caches)
    close(operators.inference.npu_paged_cache_load(*caches, table, lengths), tuple(rows[1:]))
    expected, last, out = TO_LAYOUT["TND"](attend(q, k, v)), torch.empty(2, 4, 8), torch.empty(6, 4, 8)
    npu._npu_paged_attention(q[:, :, 2], *caches, 2, 4, 0.5, table, lengths, last)
    npu._npu_paged_attention_splitfuse(
        rows[0], *caches, table, lengths, torch.zeros(6, 6), torch.tensor([3, 3]), 2, 4, 0.5, out
    )
    options = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [6, 6], "num_heads": 4, "num_key_value_heads": 2}
    fused = npu.npu_fused_infer_attention_score(
        rows[0], *caches.flatten(3), block_table=table, input_layout="TND", scale=0.5, **options
    )
    close((last, out, fused[0]), (expected[2::3], expected, expected))
    npu._npu_paged_attention_mla(q[:, :, 2], caches[0], 2, 4, 0.5, table, lengths, 3, last[..., :3])
    close(last[..., :3], attend(q, k, k[..., :3])[:, :, 2])


@torch.no_grad()
def test_joined_prompts():
    inputs, out = heads(5, 5), torch.empty(10, 4, 8)
    rows = [TO_LAYOUT["TND"](x) for x in inputs]
    npu._npu_flash_attention(*rows, TRIANGLE * -1e4, torch.tensor([5, 5]), 0.5, 4, 2, out)
    close(out, TO_LAYOUT["TND"](attend(*inputs, ~TRIANGLE[:5, :5])))
    npu._npu_flash_attention_unpad_v2(*rows, torch.tensor([5, 5]), 0.5, 4, 2, out=out)
    close(out, TO_LAYOUT["TND"](attend(*inputs)))


def rms(x):
    return functional.rms_norm(x, [8], eps=1e-6)


def turned(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def levels(x):
    return x.round().clamp(-128, 127).char()


def dynamic(x):
    scale = x.abs().amax(-1) / 127
    return levels(x / scale[:, None]), scale


def swiglu(x):
    return x[:, :4] * functional.silu(x[:, 4:])


ENDS, GROUPS, PLACES = torch.tensor([1, 4]), [0, 1, 1, 1], torch.tensor([2, 0, 3, 1])
# Each takes two matrices of (4, 8) and a row, and gives the adapter's result and the formula's.
CASES = {
    "add_layer_norm": lambda x, y, w: (
        npu.npu_add_layer_norm(x, y, w, w)[::3],
        (functional.layer_norm(x + y, [8], w, w), x + y),
    ),
    "gemma_rms_norm": lambda x, y, w: (npu.npu_gemma_rms_norm(x, w)[0], rms(x) * (1 + w)),
    "add_rms_norm_cast": lambda x, y, w: (npu.npu_add_rms_norm_cast(x, y, w)[::3], (rms(x + y) * w, x + y)),
    "add_rms_norm_v2": lambda x, y, w: ((rms(x + y) * w, x + y), (npu.npu_add_rms_norm_v2(x, y, w), x, y)[1:]),
    "group_norm_silu": lambda x, y, w: (
        npu.npu_group_norm_silu(x, w, w, 2)[0],
        functional.silu(functional.group_norm(x, 2, w, w)),
    ),
    "apply_rotary_pos_emb": lambda x, y, w: (
        (turned(x, w, -w), turned(y, w, -w)),
        npu.npu_apply_rotary_pos_emb(x, y, w, -w),
    ),
    "interleave_rope": lambda x, y, w: (
        npu.npu_interleave_rope(x, y, w),
        turned(torch.cat([x[:, ::2], x[:, 1::2]], 1), y, w),
    ),
    "mrope": lambda x, y, w: (
        npu.npu_mrope(PLACES, x, x, y, 8)[0],
        turned(x, y[PLACES, :4].repeat(1, 2), y[PLACES, 4:].repeat(1, 2)),
    ),
    "fast_gelu_backward": lambda x, y, w: (
        npu.npu_fast_gelu_backward(y, x),
        torch.func.vjp(lambda x: x * (1.702 * x).sigmoid(), x)[1](y)[0],
    ),
    "gelu_mul": lambda x, y, w: (npu.npu_gelu_mul(x), functional.gelu(x[:, :4]) * x[:, 4:]),
    "geglu": lambda x, y, w: (npu.npu_geglu(x)[0], x[:, :4] * functional.gelu(x[:, 4:], approximate="tanh")),
    "scaled_masked_softmax": lambda x, y, w: (
        npu.npu_scaled_masked_softmax(x, y > 1, 2),
        (2 * x - 1e4 * (y > 1)).softmax(-1),
    ),
    "rel_pos_bias": lambda x, y, w: (npu.npu_masked_softmax_with_rel_pos_bias(x, w, y, 2), (2 * x + w + y).softmax(-1)),
    "quantize": lambda x, y, w: (npu.npu_quantize(x, w[:4] / 9, None, torch.qint8, 0), levels(x / (w[:4, None] / 9))),
    "group_quant": lambda x, y, w: (
        npu.npu_group_quant(x, y[:2] * 9, ENDS, offset=w[:1]),
        levels(x * (y * 9)[GROUPS] + w[0]),
    ),
    "anti_quant": lambda x, y, w: (
        npu.npu_anti_quant(levels(x), w, offset=w, dst_dtype=torch.float),
        (levels(x) + w) * w,
    ),
    "per_channel": lambda x, y, w: (npu.npu_dynamic_quant(x, quant_mode="perchannel")[0], dynamic(x.T)[0].T),
    "per_tensor": lambda x, y, w: (npu.npu_dynamic_quant(x, quant_mode="pertensor")[1], dynamic(x.view(1, -1))[1]),
    "rms_norm_quant": lambda x, y, w: (
        npu.npu_rms_norm_quant(x, w, w, w[:1] / 9, w[:1]),
        levels((rms(x) * w + w) / (w[0] / 9) + w[0]),
    ),
    "add_rms_norm_quant": lambda x, y, w: (npu.npu_add_rms_norm_quant(x, y, w, w / 9, None)[0], levels(rms(x + y) * 9)),
    "norm_dynamic_quant": lambda x, y, w: (npu.npu_add_rms_norm_dynamic_quant(x, y, w)[::3], dynamic(rms(x + y) * w)),
    "gelu_quant": lambda x, y, w: (npu.npu_gelu_quant(x, input_scale=w), dynamic(functional.gelu(x) * w)),
    "swiglu_quant": lambda x, y, w: (npu.npu_swiglu_quant(x, quant_mode=1)[1], 1 / dynamic(swiglu(x))[1]),
    "dequant_swiglu_quant": lambda x, y, w: (
        npu.npu_dequant_swiglu_quant((x * 9).int(), weight_scale=y[:2], group_index=torch.tensor([1, 3]), quant_mode=1),
        dynamic(swiglu((x * 9).int() * y[GROUPS])),
    ),
    "packed_scales": lambda x, y, w: (
        npu.npu_quant_matmul(
            levels(x * 9), levels(y.T * 9), npu.npu_trans_quant_param(torch.tensor([0.25]), torch.tensor([-3.0]))
        ),
        levels(levels(x * 9).float() @ levels(y.T * 9).float() / 4 - 3),
    ),
    "int4": lambda x, y, w: (
        npu.npu_weight_quant_batchmatmul(x.T, npu.npu_convert_weight_to_int4pack(y.int()), w[None]),
        x.T @ (y.int() * w),
    ),
    "grouped_matmul": lambda x, y, w: (
        npu.npu_grouped_matmul([x], [y.T, -y.T], group_list=[1, 3], group_list_type=1, act_type=1),
        [(x[:1] @ y.T).relu(), (x[1:] @ -y.T).relu()],
    ),
    "separate_groups": lambda x, y, w: (
        npu.npu_grouped_matmul([x, y], [y.T, x.T], split_item=2),
        [torch.cat([x @ y.T, y @ x.T])],
    ),
    "groups_of_depth": lambda x, y, w: (
        npu.npu_grouped_matmul([x.T], [y], group_list=ENDS, group_type=2),
        [x[:1].T @ y[:1], x[1:].T @ y[1:]],
    ),
    "ffn": lambda x, y, w: (npu.npu_ffn(x, y.T, y, "gelu", bias2=w), functional.gelu(x @ y.T) @ y + w),
    "fused_matmul": lambda x, y, w: (npu.npu_fused_matmul(x, y.T, x3=w[:4], fused_op_type="mul"), x @ y.T * w[:4]),
    "gating": lambda x, y, w: (npu.npu_moe_gating_top_k_softmax_v2(x, k=2, renorm=1)[0], x.topk(2).values.softmax(-1)),
    "sample": lambda x, y, w: (npu.npu_top_k_top_p_sample(x, torch.full([4], 1), torch.ones(4), y)[0], x.argmax(-1)),
    "top_k": lambda x, y, w: (
        npu.npu_top_k_top_p(x, k=torch.full([4], 2)),
        x.masked_fill(x < x.topk(2).values[:, 1:], -math.inf),
    ),
    "indexing": lambda x, y, w: (npu.npu_indexing(x, [1, 0, 5], [2, 0, 0], [1, 1, 2], 0, 4, 0, 2, 1), x[1, None, 5::2]),
    "pad": lambda x, y, w: (npu.npu_pad(x, [1, 0, 2, 3]), functional.pad(x, [2, 3, 1, 0])),
    "slice": lambda x, y, w: (npu.npu_slice(x, [1, 2], [2, -1]), x[1:3, 2:]),
    "one_hot": lambda x, y, w: (npu.npu_one_hot(PLACES, 0, 5), functional.one_hot(PLACES, 5).T.float()),
    "scatter_update": lambda x, y, w: (
        npu.scatter_update(x, PLACES, y[:, :2], 1),
        x.scatter(1, PLACES[:, None] + torch.arange(2), y[:, :2]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_adapters_follow_their_formulas(name):
    close(*CASES[name](torch.randn(4, 8), torch.randn(4, 8), torch.rand(8) + 0.5))


def test_tokens_go_to_their_experts_and_back():
    x, scale = torch.randn(5, 8), torch.arange(1.0, 5)
    weights, experts, rows = npu.npu_moe_gating_top_k_softmax(torch.randn(5, 4), None, 2)
    expected = x * (weights * scale[experts]).sum(1, keepdim=True)
    moved, places, chosen = npu.npu_moe_init_routing(x, rows, experts, 5)
    moved, ends = moved * scale[chosen, None], npu.npu_moe_compute_expert_tokens(chosen, 4)
    close(npu.npu_moe_finalize_routing(moved, x, None, None, weights, places, experts), expected + x)
    close(npu.npu_moe_token_unpermute(moved, npu.npu_moe_token_permute(x, experts)[1], weights), expected)
    _, places, counted, _ = npu.npu_moe_init_routing_v2(x, experts, expert_num=4)
    close(npu.npu_moe_finalize_routing(moved, None, None, None, weights, places, None, 2), expected)
    assert counted.tolist() == ends.tolist() == torch.bincount(experts.flatten(), minlength=4).cumsum(0).tolist()
    own, places, counts, _ = npu.npu_moe_init_routing_v2(
        x, experts, active_expert_range=[1, 3], expert_tokens_num_type=1
    )
    is_active = ((experts == 1) | (experts == 2)).flatten()
    assert torch.equal(places >= 0, is_active) and counts.sum() == is_active.sum()
    close(own[places[is_active]], x.repeat_interleave(2, 0)[is_active])
