"""The PyTorch device against PyTorch: `python -m benchmarks.pytorch_device [deep_norm] [tiny]`.

`deep_norm` compares the fused operator with Inductor's code for its formula, and `tiny` the cost of cached eager
operators with that of PyTorch's own. The exit status is 1 if results differ.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

import netkiln.torch

DEVICE = "kiln"
ALPHA, EPSILON = 0.3, 1e-6
TINY = {
    "a + b": lambda a, b: a + b,
    "a * 2": lambda a, b: a * 2,
    "a.add_(b)": lambda a, b: a.add_(b),
    "a.relu()": lambda a, b: a.relu(),
    "a.sum()": lambda a, b: a.sum(),
    "a @ b": lambda a, b: a @ b,
    "a.softmax(1)": lambda a, b: a.softmax(1),
    "a.t()": lambda a, b: a.t(),
    "a.view(16)": lambda a, b: a.view(16),
    "a[1]": lambda a, b: a[1],
    "a.copy_(b)": lambda a, b: a.copy_(b),
    "a.zero_()": lambda a, b: a.zero_(),
    "zeros_like(a)": lambda a, b: torch.zeros_like(a),
    "cat([a, b])": lambda a, b: torch.cat([a, b]),
    "a.clone()": lambda a, b: a.clone(),
}


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    theirs: Callable[[], object]
    calls: int


def deep_norm_formula(x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
    z = ALPHA * x + gx
    mean = z.mean((1, 2), keepdim=True)
    rstd = ((z - mean).square().mean((1, 2), keepdim=True) + EPSILON).rsqrt()
    return (z - mean) * rstd * gamma + beta, mean, rstd


def deep_norm_as_layer(x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
    return torch.native_layer_norm(ALPHA * x + gx, gamma.shape, gamma, beta, EPSILON)


def deep_norm_cases() -> Iterator[Case]:
    """Inductor gets two spellings, because it makes other loops of each."""
    operands = [100 * torch.rand(*batch, 2, 12288) for batch in ([1024], [1024], [], [])]
    ours = partial(torch.ops.netkiln.deep_norm, *(each.to(DEVICE) for each in operands), ALPHA, EPSILON)
    for name, formula in (
        ("DeepNorm, written out", deep_norm_formula),
        ("DeepNorm, as layer_norm", deep_norm_as_layer),
    ):
        yield Case(name, ours, partial(torch.compile(formula, backend="inductor"), *operands), 4)


def tiny_cases() -> Iterator[Case]:
    for name, function in TINY.items():
        operands = [torch.rand(4, 4), torch.rand(4, 4)]
        yield Case(name, partial(function, *(each.to(DEVICE) for each in operands)), partial(function, *operands), 1000)


def agree(found: object, expected: object) -> bool:
    pairs = zip(*(each if isinstance(each, tuple) else [each] for each in (found, expected)), strict=True)
    return all((a.cpu() - b).abs().max() <= 1e-4 * b.abs().max() for a, b in pairs)


def microseconds_of(run: Callable[[], object], calls: int) -> float:
    time.sleep(0.03)  # the other side's threads spin for a while
    run()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return 1e6 * (time.perf_counter() - start) / calls


def main() -> None:
    groups = {"deep_norm": deep_norm_cases, "tiny": tiny_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups), help=" or ".join(groups))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    netkiln.torch.register(DEVICE)
    print(f"{'':26}{'netkiln µs':>12}{'PyTorch µs':>12}  netkiln's time over PyTorch's")
    for name, ours, theirs, calls in (case for group in options.groups for case in groups[group]()):
        if not agree(ours(), theirs()):
            sys.exit(f"{name}: the results differ")
        rounds = [(microseconds_of(ours, calls), microseconds_of(theirs, calls)) for _ in range(options.rounds)]
        ratios = [own / other for own, other in rounds]
        times = "".join(f"{median(side):12.1f}" for side in zip(*rounds, strict=True))
        print(f"{name:26}{times}  {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


if __name__ == "__main__":
    main()
