"""The fused activations, products, quantizers and routers, against their formulas in PyTorch's own operators."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from netkiln.torch import fused

ENDS = torch.tensor([2, 2, 6])
GROUPS = torch.tensor([0, 0, 2, 2, 2, 2])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def clipped_swiglu(x):
    gate, value = x[:, ::2].clamp(max=1), x[:, 1::2].clamp(-1, 1)
    return gate * (gate * 1.702).sigmoid() * (value + 1)


def rotary(x, cos, sin):
    a, b = x[..., :2], x[..., 2:4]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., 4:]], -1)


def by_rows(x, table):
    places = torch.tensor([[3, 1], [0, 2], [4, 4]])
    return rotary(x, *(table[places, torch.arange(2) + start][:, None] for start in (0, 2)))


def route(x):
    weights = x.softmax(-1).topk(2).values
    return weights / weights.sum(-1, keepdim=True) * 2


EXPERTS = torch.tensor([[2, 0], [1, 0], [0, 2]])
ORDER = EXPERTS.flatten().argsort(stable=True)
PLACES = torch.tensor([[4, 0], [-1, 1], [2, 5]])
LAYERS = {
    "activation": (
        lambda x: fused.activation(x * 60, "quick_gelu"),
        lambda x: x * 60 * (x * 102.12).sigmoid(),
        [(3, 8)],
    ),
    "gated": (lambda x: fused.gated(x, "gelu", 0, False), lambda x: x[:2] * functional.gelu(x[2:]), [(4, 5)]),
    "clipped_swiglu": (lambda x: fused.clipped_swiglu(x, limit=1), clipped_swiglu, [(3, 8)]),
    "group_norm_swish": (
        lambda x, w, b: fused.group_norm_swish(x, 2, w, b)[0],
        lambda x, w, b: functional.silu(functional.group_norm(x, 2, w, b)),
        [(3, 4, 5), (4,), (4,)],
    ),
    "rotary_from_table": (
        lambda x, table: fused.rotary_from_table(x, torch.tensor([[3, 0, 4], [1, 2, 4]]), table, False, [0, 1]),
        by_rows,
        [(3, 2, 6), (5, 4)],
    ),
    "feed_forward": (
        lambda x, a, b, shift: fused.feed_forward(x, a, b, "swiglu", bias2=shift),
        lambda x, a, b, shift: (functional.silu(x @ a[:, :3]) * (x @ a[:, 3:])) @ b + shift,
        [(2, 5, 4), (4, 6), (3, 7), (7,)],
    ),
    "route_tokens": (lambda x: fused.route_tokens(x, 2, epsilon=0.0, factor=2)[0], route, [(3, 6)]),
    "permute_tokens": (lambda x: fused.permute_tokens(x, EXPERTS)[0], lambda x: x[ORDER // 2], [(3, 5)]),
    "unpermute_tokens": (
        lambda rows, weights: fused.unpermute_tokens(rows, PLACES, weights),
        lambda rows, weights: (rows[PLACES] * (weights * (PLACES >= 0))[..., None]).sum(1),
        [(6, 5), (3, 2)],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients(name):
    ours, formula, shapes = LAYERS[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = ours(*inputs), formula(*(each.double() for each in inputs)).float()
    gradient = torch.randn_like(found)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert_close(*(torch.autograd.grad(each, inputs, gradient) for each in (found, expected)), rtol=1e-4, atol=1e-4)


def test_a_fused_layer_trains_under_torch_compile():
    ours, formula, shapes = LAYERS["feed_forward"]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    results = [torch.compile(ours, backend="netkiln", fullgraph=True)(*inputs), formula(*inputs)]
    assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in results), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("packing", [lambda w: w.char(), fused.pack_int4, lambda w: fused.pack_int4(w.T).T])
def test_weights_of_int8_and_int4_in_groups(packing):
    x, levels, scale, offset = torch.randn(3, 24), torch.randint(-8, 8, (24, 16)), torch.rand(2, 16), torch.rand(16)
    expected = x @ ((levels + offset) * scale.repeat_interleave(16, 0)[:24]) + offset
    assert_close(
        fused.weight_quant_matmul(x, packing(levels), scale, offset, offset, 16), expected, rtol=1e-4, atol=1e-4
    )


def test_each_group_has_its_own_weights():
    x, first, second, bias = torch.randn(7, 4), torch.randn(3, 4, 5), torch.randn(3, 5, 2), torch.randn(3, 5)
    hidden = (x[:6, None] @ first[GROUPS])[:, 0] + bias[GROUPS]
    assert_close(fused.grouped_matmul(x, first, ENDS, bias), functional.pad(hidden, [0, 0, 0, 1]))
    expected = (hidden.relu()[:, None] @ second[GROUPS])[:, 0]
    assert_close(fused.feed_forward(x[:6], first, second, "relu", ENDS, bias), expected)
    with pytest.raises((RuntimeError, IndexError), match="grouped_matmul"):
        fused.grouped_matmul(x, first, torch.tensor([2, 9, 9]))


def test_groups_of_int8_are_exact():
    x, weight = torch.randint(-128, 128, (6, 40)), torch.randint(-128, 128, (3, 40, 5))
    scale, row_scale = torch.rand(3, 5), torch.rand(6)
    found = fused.grouped_matmul(x.char(), weight.char(), ENDS, None, scale, None, row_scale, torch.float32)
    assert_close(found, (x[:, None] @ weight[GROUPS])[:, 0] * scale[GROUPS] * row_scale[:, None])


def test_quantizing_rounds_and_saturates():
    x, scale, offset = torch.randn(6, 8) * 100, torch.rand(3, 8) + 0.5, torch.tensor([3.0, 0.0, -2.0])
    levels = (x * scale[GROUPS] + offset[GROUPS, None]).round().clamp(-128, 127)
    assert torch.equal(fused.quantize(x, scale, offset, ENDS, False), levels.char())
    packed = fused.quantize(x, torch.tensor(20.0), int4=True)
    assert packed.dtype == torch.int32 and packed.shape == (6, 1)
    assert_close(fused.dequantize(packed, scale[0], scale[1]), ((x / 20).round().clamp(-8, 7) + scale[1]) * scale[0])
    assert_close(
        fused.quantize(x, scale[0], dtype=torch.float8_e5m2).float(), (x / scale[0]).to(torch.float8_e5m2).float()
    )


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(-1e4, 1e4, width=32).filter(lambda x: not 0 < abs(x) < 1e-6), min_size=8, max_size=8),
    st.booleans(),
)
def test_rows_come_back_within_half_a_step(row, asymmetric):
    x = torch.tensor([row, [0.0] * 8, [2.0] * 8])
    levels, scale, offset = fused.quantize_rows(x, asymmetric=asymmetric)
    error = ((levels - offset[:, None]) * scale[:, None] - x).abs().amax(1)
    assert (error <= scale / 2 + 1e-6 * x.abs().amax(1)).all()
    assert (
        scale[0]
        <= (x[0].abs().max() / 127 if not asymmetric or len(set(row)) == 1 else (max(row) - min(row)) / 255) * 1.001
    )


def test_experts_are_chosen_among_the_best_groups():
    x, bias = torch.randn(5, 12), torch.randn(12)
    weights, experts, scores = fused.route_tokens(x, 3, "sigmoid", bias, 4, 2, 2)
    ranks = (x.sigmoid() + bias).view(5, 4, 3)
    left_out = ranks.topk(2).values.sum(-1).topk(2, largest=False).indices
    expected = ranks.scatter(1, left_out[..., None].expand(5, 2, 3), -math.inf).flatten(1).topk(3).indices
    assert_close((weights, experts, scores), (x.sigmoid().gather(1, expected), expected.int(), x.sigmoid()))


def test_places_and_counts():
    _, places, order = fused.permute_tokens(torch.randn(3, 5), EXPERTS)
    assert_close((places, order), (ORDER.argsort().int(), ORDER.int()))
    assert fused.count_tokens(torch.tensor([2, 0, 2, 7, -1]), 4).tolist() == [1, 0, 2, 0]


def test_top_k_and_top_p():
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(4, 4)
    kept = fused.top_k_top_p(logits, torch.tensor([2, 0, 3, 4]), torch.tensor([1.0, 0.75, 0.75, 0.0]))
    assert kept.isfinite().int().tolist() == [[0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0]]
    assert torch.equal(kept[kept.isfinite()], logits[kept.isfinite()])
