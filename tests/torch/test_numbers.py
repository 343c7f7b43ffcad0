"""Memory, casts and symbolic numbers under `torch.compile` and `torch.export`, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import netkiln as nk
from tests.torch.tracing import compiled, exported, fresh  # noqa: F401

FLOAT8 = [getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


def test_as_strided_reads_the_storage_of_an_input_at_any_offset():
    def function(x):
        own, absolute = x.as_strided((3, 4), (7, 3)), x[1:].as_strided((5,), (2,), 1)
        return own * 2, absolute * 2, x[1, 2:].as_strided((4,), (5,)) * 2, torch.as_strided_copy(x, (2,), (9,))

    ours, whole = compiled(function), torch.randn(4, 20)
    for x in whole[:3, :12], whole[1:, 3:15], whole[1:3], whole[:2].t(), torch.randn(9, 9):
        assert_close(ours(x), function(x))


def test_as_strided_on_results_and_in_place():
    def function(x):
        y = x * 2
        y.as_strided((3,), (4,), 2).add_(1)
        x.as_strided((2,), (1,)).mul_(3)
        gapped = torch.empty_strided((2, 3), (8, 2)).copy_(y[:2, :3])
        return y.t()[1:].as_strided((2, 2), (1, 5), 3), gapped.as_strided((2,), (10,))

    ours, theirs = torch.arange(40.0).view(5, 8), torch.arange(40.0).view(5, 8)
    assert_close((compiled(function)(ours[1:, 2:6]), ours), (function(theirs[1:, 2:6]), theirs))


def test_as_strided_after_a_write_to_an_input():
    def function(x):
        x[0].add_(1)
        return x.as_strided((4,), (3,))

    ours, theirs = torch.arange(24.0).view(3, 8), torch.arange(24.0).view(3, 8)
    assert_close(compiled(lambda x: function(x) * 2)(ours[1:, 2:6]), function(theirs[1:, 2:6]) * 2)


def test_the_gradient_of_as_strided():
    def function(x):
        return (x[1:, 1:].as_strided((3, 3), (2, 1)) ** 2).sum()

    x = torch.randn(4, 5, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x), x) for each in (compiled(function), function)))


def test_resizing_keeps_the_order_of_memory():
    def function(x):
        return (x * 2).resize_(2, 2)

    x = torch.randn(3, 4).t()
    assert_close(exported(function, x)(x), [function(x)])


def test_an_exported_program_has_only_the_elements_of_its_inputs():
    x = torch.randn(3, 20)[:, 2:14]
    assert_close(exported(lambda x: x.as_strided((3, 5), (20, 2)), x)(x), [x[:, :10:2]])
    with pytest.raises(nk.Error, match="between or before the elements"):
        exported(lambda x: x.as_strided((13,), (1,)), x)(x)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.int64])
def test_casts_to_float8(source, device):
    def function(x):
        casts = [x.to(dtype) for dtype in FLOAT8] + [torch.empty_like(x, dtype=FLOAT8[0]).copy_(x)]
        return torch.stack([each.float() for each in casts])

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2)]).to(source)
    assert_close(compiled(function)(x), function(x), **EXACTLY)
    assert_close(x.to(device).to(FLOAT8[0]).cpu().float(), function(x)[0], **EXACTLY)


def test_views_of_another_width():
    def function(x):
        views = [x.view(dtype) for dtype in (torch.uint8, torch.int16, torch.int64)]
        halves = x.view(torch.bfloat16).flip(0).view(torch.int8), x.view(torch.float64).flip(0).view(torch.float16)
        return [
            each + 1 for each in (*views, halves[0], halves[1].view(torch.int32), (x + 1)[1:, 2:].view(torch.int64))
        ]

    ours = compiled(function)
    for shape in (3, 4), (5, 6):
        x = torch.randint(-(2**31), 2**31, (*shape, 2), dtype=torch.int32).view(shape[0], -1)
        x[0, 0] = 0x7F81_7C01  # signalling NaNs
        assert_close(ours(x), function(x))
    assert_close(exported(function, x)(x), function(x))


def test_spreads_at_extreme_scales():
    def function(x):
        running = torch.stack([x, x, 1 / x]).cumprod(0)[2]
        return x.std(), x.std(0), *torch.std_mean(x, 1, correction=0), x.var(1), torch.hypot(x, x), running

    ours = compiled(function)
    for scale in 1e36, 1e19, 1e-25:
        x = torch.randn(3, 50) * scale
        assert_close(ours(x), function(x), rtol=1e-4, atol=0)


def arithmetic(n, m):
    whole = [
        n & m,
        n | 5,
        n ^ m,
        (n + 7) & ~7,
        n & 15,
        n >> 3,
        (m % 9) << 2,
        n // m,
        n % m,
        -n,
        abs(n),
        torch.sym_max(n, m),
    ]
    return [*whole, n - m, 2 ** (m % 5), torch.sym_ite(n > m, n, m), torch.sym_ite((n > 2) & (m != 3) | (n == m), 1, 7)]


def rounding(n, m):
    ratio = torch.sym_float(n) / torch.sym_float(m)
    whole = [math.floor(ratio), math.ceil(ratio), math.trunc(ratio), round(ratio), math.ceil(math.log2(abs(m)))]
    return [*whole, round(ratio, 2), abs(ratio) ** 1.5, math.sqrt(abs(n)), ratio // 0.75, torch.sym_max(ratio, 0.5)]


LARGE = [(13, 5), (-13, 2**29), (2**31 + 9, -7), (2**53 + 1, 2**53 + 3), (-(2**62) - 5, 2**47 + 1)]
ROUND = [(13, 5), (-13, 2**29), (2**40, -7)]  # PyTorch's tracing takes some integers through float32


@pytest.mark.parametrize(
    ("formula", "dtype", "pairs"), [(arithmetic, torch.int64, LARGE), (rounding, torch.float64, ROUND)]
)
@torch._dynamo.config.patch(recompile_limit=20, capture_scalar_outputs=True)
def test_operators_on_symbolic_numbers(formula, dtype, pairs):
    def function(x, n, m):
        return torch.stack([x + each for each in formula(n, m)])

    x = torch.zeros((), dtype=dtype)
    from_arguments, from_items = compiled(function, dynamic=True), compiled(lambda x, pair: function(x, *pair.tolist()))
    for n, m in pairs:
        for found in from_arguments(x, n, m), from_items(x, torch.tensor([n, m])):
            assert_close(found, function(x, n, m), rtol=1e-15 * x.is_floating_point(), atol=0)


def test_integers_that_overflow_on_the_way():
    def function(x, seed):
        following = (seed * 6364136223846793005 + 1442695040888963407) % 2**64
        return x + (following >> 33), x[: seed * seed % 3 + 2] * 2, torch.arange(seed, seed + 3), following

    ours, x = compiled(function, dynamic=True), torch.arange(9)
    for seed in 5, 2**30 + 1, 2**53 + 2, 2**62 + 3:
        found, expected = ours(x, seed), function(x, seed)
        assert_close(found[:3], expected[:3])
        assert found[3] == expected[3]


def test_an_integer_that_only_uint64_holds():
    ours, x = compiled(lambda x, n: x * n, dynamic=True), torch.randn(3)
    for n in 2**40, 2**63 + 9, 1:
        assert_close(ours(x, n), x * n)


def test_a_size_as_any_number_of_an_operator():
    def function(x):
        n = x.shape[0]
        return F.pad(x, (0, -n & 7)), x.new_ones(n | 1), x**n, F.softshrink(x * 9, n), x.var(correction=n - 2), x / n

    ours = compiled(function, dynamic=True)
    for x in torch.randn(5), torch.randn(10):
        assert_close(ours(x), function(x))


def test_sizes_that_are_read_from_tensors():
    def function(x, bounds):
        start, stop = bounds.tolist()
        part = x[start:stop]
        return part * 2, part[:, start:].sum(0), x[start] + 1, x.roll(stop, 0), x.flatten()[stop::2] ** bounds[0].item()

    x = torch.randn(6, 5)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for ours in exported(function, x, torch.tensor([1, 4])), compiled(function):
            for bounds in torch.tensor([[2, 5], [3, 1], [0, -1], [4, 2**60]]):
                assert_close(tree_leaves(ours(x, bounds)), list(function(x, bounds)))


def test_what_was_concluded_of_a_number_is_checked():
    def function(x, count):
        torch._check(count.item() == x.shape[0])
        return x * count.item()

    program = exported(function, torch.ones(3), torch.tensor(3))
    assert_close(program(torch.ones(3), torch.tensor(3)), [torch.full([3], 3.0)])
    with pytest.raises(nk.Error):
        program(torch.ones(3), torch.tensor(4))
