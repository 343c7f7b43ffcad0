"""In-place and `out=` overloads, and the operators that the device has to treat apart, against PyTorch's CPU."""

import pytest
import torch
from torch.nn import functional


def split_at_a_tensor(x):
    x.requires_grad_()
    parts = x.tensor_split(torch.tensor([1, 4], device=x.device))
    return [*parts, *torch.autograd.grad(parts[1], x, parts[1].detach())]


def batch_norm_into_outs(x):
    mean, variance, outs = x.new_zeros(2), x.new_ones(2), [x.new_empty(0) for _ in range(3)]
    torch._native_batch_norm_legit(x.view(3, 2), None, None, mean, variance, True, 0.5, 1e-5, out=outs)
    return [mean, variance, *outs]


def embedding_with_a_largest_norm(x):
    return [functional.embedding(torch.tensor([2, 0, 2], device=x.device), x.view(3, 2), max_norm=2), x]


def dropout_at_the_default_rate(x):
    return functional.dropout2d(x.new_ones(1, 100, 1, 1)).aminmax()[:]


def nonzero_of_scalars(x):
    return [x[0].nonzero(), x[1].nonzero()]


@pytest.mark.parametrize(
    "function",
    [
        split_at_a_tensor,
        batch_norm_into_outs,
        embedding_with_a_largest_norm,
        dropout_at_the_default_rate,
        nonzero_of_scalars,
    ],
)
def test_results_are_the_cpus(function, device):
    found, expected = (function(torch.arange(6.0).to(each)) for each in (device, "cpu"))
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x[1:].add_(x[:-1]), "single memory location"),
        (lambda x: torch.cat([x[:2], x[4:]], out=x[1:5]), "single memory location"),
        (lambda x: torch.amax(x, out=x.new_empty((), dtype=torch.float64)), "[Ee]xpected .*dtype"),
    ],
)
def test_outputs_that_the_cpu_refuses_are_refused(misuse, message, device):
    for each in ("cpu", device):
        x = torch.arange(6.0).to(each)
        with pytest.raises(RuntimeError, match=message):
            misuse(x)
        assert x.tolist() == [0, 1, 2, 3, 4, 5]
