"""The fused attention operators, against the formula in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from netkiln.torch import fused


def logits_of(q, k, mask=None, bias=None, scale=None, behind=None, ahead=None, from_end=False, **lengths):
    queries, keys = (
        lengths.get(name, torch.tensor([x.shape[2]])).view(-1, 1, 1, 1)
        for name, x in (("query_lengths", q), ("key_lengths", k))
    )
    logits = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (scale or q.shape[3] ** -0.5)
    row, column = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    distance = column - row - (keys - queries) * from_end
    seen = (column < keys) & (row < queries) & (True if mask is None else mask)
    seen = (
        seen
        & (distance <= (math.inf if ahead is None else ahead))
        & (-distance <= (math.inf if behind is None else behind))
    )
    return (logits + (0 if bias is None else bias)).masked_fill(~seen, -math.inf)


def attention(q, k, v, sink=None, kept=1, **options):
    powers = logits_of(q, k, **options).exp()
    sums = powers.sum(-1, keepdim=True) + (1e-300 if sink is None else sink.exp()[:, None, None])
    return (powers / sums.clamp_min(1e-100) * kept) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def operands(queries=5, keys=7, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(2, *shape).to(dtype) for shape in ((4, queries, 8), (2, keys, 8), (2, keys, 6))]


def doubled(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def close(found, expected, tolerance=2e-5):
    assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False, check_device=False)


LENGTHS = {"query_lengths": torch.tensor([5, 3]), "key_lengths": torch.tensor([2, 6])}
OPTIONS = {
    "plain": dict,
    "mask and bias": lambda: {"mask": torch.rand(2, 1, 5, 7) < 0.4, "bias": torch.randn(4, 1, 7), "scale": 0.3},
    "window": lambda: {"behind": 1, "ahead": 2},
    "causal from the end": lambda: {"ahead": 0, "from_end": True, **LENGTHS},
    "sink": lambda: {"ahead": 0, "sink": torch.randn(4)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_results_and_gradients(name):
    inputs, options = operands(), OPTIONS[name]()
    learned = [
        each.requires_grad_()
        for each in (*inputs, *options.values())
        if torch.is_tensor(each) and each.is_floating_point()
    ]
    found, expected = fused.attention(*inputs, **options), attention(*doubled(inputs), **doubled(options))
    gradient = torch.randn_like(found)
    close(found, expected)
    close(torch.autograd.grad(found, learned, gradient), torch.autograd.grad(expected, learned, gradient.double()))


@pytest.mark.parametrize("name", ["mask and bias", "causal from the end"])
def test_statistics(name):
    inputs, options = operands(), OPTIONS[name]()
    largest, total = fused.attention_statistics(*inputs, **options)
    logits = logits_of(*inputs[:2], **options)
    close((largest, largest + total.log()), (logits.amax(-1), logits.logsumexp(-1)))


def test_parts_of_the_keys_merge_and_have_their_share_of_the_gradients():
    q, k, v = (each.requires_grad_() for each in operands(keys=14))
    expected, gradient = attention(q, k, v), torch.randn(2, 4, 5, 6)
    of_q, of_k, of_v = torch.autograd.grad(expected, (q, k, v), gradient)
    with torch.no_grad():
        halves = [(q, *each) for each in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)]
        y, largest, total = fused.merge_attention(
            *(x for each in halves for x in (fused.attention(*each), *fused.attention_statistics(*each)))
        )
        first, second = (
            fused.attention_backward(gradient, *each, y=y, log_sums=largest + total.log()) for each in halves
        )
    close((y, first[0] + second[0]), (expected, of_q))
    close([torch.cat(pair, 2) for pair in zip(first[1:3], second[1:3], strict=True)], [of_k, of_v])


def test_dropout_follows_its_bits():
    inputs = [each.requires_grad_() for each in operands()]
    bits, again, other = (fused.dropout_bits(torch.tensor([3, offset]), 80_000, 0.25) for offset in (0, 0, 1))
    flags = (bits[:, None] >> torch.arange(8) & 1).flatten()
    assert torch.equal(bits, again) and not torch.equal(bits, other) and abs(flags.float().mean() - 0.75) < 0.01
    found = fused.attention(*inputs, kept_bits=bits, keep_probability=0.75)
    expected = attention(*inputs, kept=flags[:280].view(2, 4, 5, 7) / 0.75)
    close([found, *torch.autograd.grad(found.sum(), inputs)], [expected, *torch.autograd.grad(expected.sum(), inputs)])


def test_pages_are_written_in_place_and_read_through_their_table(device):
    q, k, v = operands(queries=1, keys=6, dtype=torch.bfloat16)
    table, lengths = torch.tensor([[4000, 1], [2, -7]]), torch.tensor([6, 3])
    slots = torch.where(
        torch.arange(6) < lengths[:, None], table.repeat_interleave(4, 1)[:, :6] * 4 + torch.arange(6) % 4, -1
    )
    caches = [torch.full((4096, 4, 2, x.shape[3]), math.nan, dtype=x.dtype, device=device) for x in (k, v)]
    torch.get_device_module(device).reset_peak_memory_stats()
    held = torch.get_device_module(device).memory_allocated()
    for cache, x in zip(caches, (k, v), strict=True):
        fused.write_slots_(cache, x.transpose(1, 2).flatten(0, 1).to(device), slots.flatten().to(device))
    assert torch.get_device_module(device).max_memory_allocated() - held < caches[1].nbytes
    paged = [cache.transpose(1, 2) for cache in caches]
    found = fused.attention(q.to(device), *paged, key_lengths=lengths.to(device), block_table=table.to(device))
    close(found, attention(*doubled([q, k, v]), key_lengths=lengths), 1e-2)
    with pytest.raises(IndexError, match="out of range"):
        fused.write_slots_(caches[0], caches[0][0, :2].clone(), torch.tensor([0, 4096 * 4], device=device))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=4).filter(lambda lengths: sum(lengths) > 1))
def test_sequences_are_padded_and_joined(lengths):
    x, ends = torch.randn(sum(lengths), 9, requires_grad=True), torch.tensor(lengths).cumsum(0)
    padded = fused.pad_sequences(x, ends, max(lengths))
    joined = fused.join_sequences(padded, ends, len(x))
    assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(x.split(lengths), batch_first=True))
    assert torch.equal(joined, x) and torch.equal(torch.autograd.grad(joined, x, x.detach())[0], x)


def test_it_compiles_for_any_length():
    compiled = torch.compile(
        lambda *x: fused.attention(*x, ahead=0).sum(-1), backend="netkiln", dynamic=True, fullgraph=True
    )
    for inputs in (operands(), operands(11, 13)):
        close(compiled(*inputs), attention(*inputs, ahead=0).sum(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_lengths": torch.tensor([8, 1])}, "key_lengths must be from 0"),
        ({"mask": torch.ones(3, 7, dtype=torch.bool)}, "broadcast"),
        ({"kept_bits": torch.zeros(2, dtype=torch.uint8)}, "16 bits cannot mask 280 weights"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        fused.attention(*operands(), **options)
