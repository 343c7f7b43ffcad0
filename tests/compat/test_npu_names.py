"""torch_npu's older names, and the lesser forms of its fused operators, against their formulas."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from netkiln.compat.npu import operators, registry  # noqa: F401  (`operators` fills the table)

npu = SimpleNamespace(**registry.OPERATORS)
ROWS, PAIRS = torch.tensor([2, 0, 1, 2]), torch.tensor([[3, 1], [0, 7]])


def after(write, target):
    write(target)
    return target


def gradient(function, x, of_result):
    return torch.func.vjp(function, x)[1](of_result)[0]


def rms(x):
    return (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def levels(x):
    return x.round().clamp(-128, 127).to(torch.int8)


def turned(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def scattered(x, y):
    x = x.clone()
    x[3, 1], x[0, 7] = y[0, :2]
    return x


def picture(x, axes=2):
    return x.view(2, 2, *{2: (2, 4), 3: (2, 2, 2)}[axes])


def synchronised(x):
    sums = map(torch.stack, zip(*(npu.batch_norm_reduce(part, 0.0) for part in x.split([1, 3])), strict=True))
    return npu.batch_norm_gather_stats_update(x, *sums, None, None, 0.1, 0.5, torch.tensor([1, 3]))


def restored(x):
    found, scale, offset = npu.npu_dynamic_quant_asymmetric(x)
    assert (found.amin(1).tolist(), found.amax(1).tolist()) == ([-128] * 4, [127] * 4)
    return ((found - offset[:, None] - x / scale[:, None]).abs() <= 0.501).all().item()


def best(scores, count):
    values, experts = scores.topk(count)
    return values / values.sum(1, keepdim=True), experts.int(), scores


# Each takes two matrices of 4 by 8 and a positive row, and gives what was found and what is expected.
CASES = {
    "cast": lambda x, y, w: (npu.npu_dtype_cast(x, torch.half), x.half()),
    "fills": lambda x, y, w: ((npu.copy_memory_(x.clone(), y), npu.one_(x)), (y, torch.ones(4, 8))),
    "views": lambda x, y, w: (
        (npu.npu_transpose(x, [1, 0]), npu.npu_reshape(x, [2, 16]), npu.npu_broadcast(w, [3, 8])),
        (x.T, x.view(2, 16), w.repeat(3, 1)),
    ),
    "confusion": lambda x, y, w: (
        [npu.npu_confusion_transpose(x, [1, 0], [2, 16], is_first) for is_first in (True, False)],
        [x.T.reshape(2, 16), x.view(2, 16).T],
    ),
    "gather": lambda x, y, w: (npu.npu_gather_sparse_index(x, ROWS), x[ROWS]),
    "scatter_nd": lambda x, y, w: (
        [each(x.clone(), PAIRS, y[0, :2]) for each in (npu.npu_scatter_nd_update, npu.npu_scatter_nd_update_)],
        [scattered(x, y)] * 2,
    ),
    "order": lambda x, y, w: (
        (*npu.npu_max(x, 1), *npu.npu_min(x, 0), npu.npu_sort_v2(x, 1, True)),
        (x.amax(1), x.argmax(1).int(), x.amin(0), x.argmin(0).int(), x.topk(8).values),
    ),
    "products": lambda x, y, w: (
        (npu.npu_linear(x, y, w[:4]), npu.npu_bmmV2(x, y.T, [16])),
        (x @ y.T + w[:4], (x @ y.T).flatten()),
    ),
    "conv2d": lambda x, y, w: (
        npu.npu_conv2d(picture(x), picture(y), w[:2], [1, 2], [1, 3], [1, 1], 1),
        functional.conv2d(picture(x), picture(y), w[:2], [1, 2], [1, 3]),
    ),
    "conv3d": lambda x, y, w: (
        npu.npu_conv3d(picture(x, 3), picture(y, 3), None, [1] * 3, [1] * 3, [2] * 3, 1),
        functional.conv3d(picture(x, 3), picture(y, 3), padding=1, dilation=2),
    ),
    "conv_transpose": lambda x, y, w: (
        npu.npu_conv_transpose2d(picture(x), picture(y), None, [0, 1], [1, 0], [2, 3], [1, 1], 1),
        functional.conv_transpose2d(picture(x), picture(y), None, [2, 3], [0, 1], [1, 0]),
    ),
    "activations": lambda x, y, w: (
        (npu.npu_silu_(x.clone()), npu.npu_mish(x), npu.npu_gelu(x), npu.fast_gelu(x)),
        (x * x.sigmoid(), x * x.exp().log1p().tanh(), x * torch.special.ndtr(x), x * (1.702 * x).sigmoid()),
    ),
    "gelu_backward": lambda x, y, w: (npu.npu_gelu_backward(y, x), gradient(functional.gelu, x, y)),
    "clipped_swiglu": lambda x, y, w: (
        npu.npu_clipped_swiglu(x, alpha=1.0, limit=0.5, bias=2.0),
        functional.silu(x[:, ::2].clamp(max=0.5)) * (x[:, 1::2].clamp(-0.5, 0.5) + 2),
    ),
    "cross_entropy": lambda x, y, w: (
        npu.npu_softmax_cross_entropy_with_logits(x, y.softmax(1)),
        functional.cross_entropy(x, y.softmax(1), reduction="none"),
    ),
    "add_softmax": lambda x, y, w: (
        npu.npu_dropout_with_add_softmax(x, y, 0.5, 0.0, 1)[1:],
        ((0.5 * x + y).softmax(1),) * 2,
    ),
    "attn_softmax": lambda x, y, w: (
        npu.npu_attn_softmax_backward_(npu.npu_attn_softmax_(x.clone()), y[:, :4], y.T),
        gradient(lambda x: x.softmax(1) @ y.T, x, y[:, :4]),
    ),
    "batch_norm": lambda x, y, w: (synchronised(x), (x.mean(0), (x.var(0, correction=0) + 0.5).rsqrt())),
    "layer_norm": lambda x, y, w: (
        npu.npu_layer_norm_eval(x, [8], w, y[0], 0.0),
        (x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True) * w + y[0],
    ),
    "add_rms_norm": lambda x, y, w: (
        npu.npu_add_rms_norm_v2_functional(x, y, w),
        (rms(x + y), (x + y) * rms(x + y) * w, x + y),
    ),
    "group_norm_swish": lambda x, y, w: (
        npu.npu_group_norm_swish(x, 2, w, y[0])[0],
        functional.silu(functional.group_norm(x, 2, w, y[0])),
    ),
    "rotary_embedding": lambda x, y, w: (
        after(lambda q: npu._npu_rotary_embedding(ROWS, q, x.clone(), 8, y, True), x.clone()),
        turned(x, y[ROWS, :4].repeat(1, 2), y[ROWS, 4:].repeat(1, 2)),
    ),
    "gating": lambda x, y, w: (npu.npu_moe_gating_top_k(x, 3, norm_type=1), best(x.sigmoid(), 3)),
    "routing_quant": lambda x, y, w: (
        npu.npu_moe_init_routing_quant(x, ROWS[:, None].int(), expert_num=3)[0],
        levels(x / x.abs().amax(1, keepdim=True) * 127)[[1, 2, 0, 3]],
    ),
    "per_tensor": lambda x, y, w: (
        after(lambda out: npu._npu_quantize_per_tensor(x, w[:1] / 64, levels(w[1:2]), out), levels(y)),
        levels(x / w[0] * 64 + w[1].round()),
    ),
    "quant_scatter": lambda x, y, w: (
        npu.npu_quant_scatter(levels(x[None]), ROWS[:1], y[None, :2], w / 64),
        levels(torch.cat([x[:2], y[:2] / w * 64]))[None],
    ),
    "asymmetric": lambda x, y, w: (restored(x), True),
    "matmul_add": lambda x, y, w: (after(lambda c: npu._npu_matmul_add_fp32(x, y, c), w.diag()), x.T @ y + w.diag()),
    "lora": lambda x, y, w: (
        npu.npu_batch_gather_matmul(torch.ones(4, 1), x, y[:, None, None], ROWS - 1, scale=2.0)[:, 0],
        1 + 2 * (x * y[ROWS - 1]).sum(1) * (ROWS > 0),
    ),
    "cache_in_runs": lambda x, y, w: (
        after(lambda cache: npu._npu_reshape_and_cache_siso(x[:, None], cache, torch.arange(4)), y.view(1, 4, 4, 2)),
        x.view(1, 4, 4, 2).transpose(1, 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_name_follows_its_formula(name):
    torch.manual_seed(0)
    assert_close(*CASES[name](torch.randn(4, 8), torch.randn(4, 8), torch.rand(8) + 0.5), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pse_type", [0, 1])
def test_the_second_backward_pass_of_attention_is_autograds(pse_type):
    torch.manual_seed(0)
    *operands, pse, dy = (torch.randn(1, 2, 4, 4, requires_grad=True) for _ in range(5))
    y = functional.scaled_dot_product_attention(*operands, pse * (0.3 if pse_type else 1), scale=0.3)
    found = npu.npu_fusion_attention_grad_v2(*operands, dy, 2, "BNSD", pse=pse, pse_type=pse_type, scale_value=0.3)
    assert_close(found[:4], torch.autograd.grad(y, [*operands, pse], dy))
