"""Runs PyTorch's OpInfo database on the device, and compares the results with those of PyTorch's CPU.

    python .ci/checks/opinfo.py                      every sample of every entry; takes most of an hour
    python .ci/checks/opinfo.py 'index*' sort        some entries
    python .ci/checks/opinfo.py --samples 2 --part 1/4 --dtype int64 --gradients

Prints a line for each entry, which starts with its verdict:

    equal    every sample matches
    random   every sample has the right shape and type, and passes a test of its distribution
    blank    the results are uninitialised, and have the right shape and type
    missing  a sample raises NotImplementedError, and all the others match
    absent   the CPU cannot run it in this type
    WRONG    anything else, which also fails the run
"""

import argparse
import fnmatch
import math
import random
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import netkiln.torch

DEVICE = "kiln"
DRAWS = 200
VERDICTS = ("absent", "equal", "blank", "random", "missing", "WRONG")  # an entry gets the last of its samples'
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def moved(argument, device):
    """A copy with the same strides and offset."""
    if isinstance(argument, torch.device) or (isinstance(argument, str) and argument == "cpu"):
        return device
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.layout != torch.strided:
        return argument.detach().to(device)
    whole = argument.new_empty(0).set_(argument.untyped_storage()).to(device, copy=True)
    copy = whole.as_strided(argument.shape, argument.stride(), argument.storage_offset())
    return copy.detach().requires_grad_(argument.requires_grad)


def widened(argument):
    if isinstance(argument, torch.Tensor) and argument.dtype == torch.float32:
        return argument.detach().double().requires_grad_(argument.requires_grad)
    return torch.float64 if argument is torch.float32 else argument


def run(entry, sample, change):
    """The results, and then the gradients of the arguments that require one."""
    arguments = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map(change, arguments, is_leaf=lambda each: isinstance(each, torch.Size))
    results = tree_leaves(entry(*args, **kwargs))
    sources, targets = (
        [x for x in tree_leaves(each) if isinstance(x, torch.Tensor) and x.requires_grad]
        for each in ((args, kwargs), results)
    )
    if sources and targets:
        seeded = torch.Generator().manual_seed(0)
        weights = [torch.rand(x.shape, generator=seeded).to(x.dtype).to(x.device) for x in targets]
        results += torch.autograd.grad(targets, sources, weights, allow_unused=True)
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def tolerances(entry, dtype):
    """PyTorch's defaults, or what the entry states for its own tests that compare two ways to one result."""
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for stated in entry.decorators:
        if getattr(stated, "cls_name", None) in (None, "TestCommon"):
            for each in getattr(stated, "decorators", [stated]):
                if isinstance(each, toleranceOverride) and dtype in each.d:
                    rtol, atol = max(rtol, each.d[dtype].rtol), max(atol, each.d[dtype].atol)
                elif isinstance(each, precisionOverride) and dtype in each.d:
                    atol = max(atol, each.d[dtype])
    return {"rtol": rtol, "atol": atol}


def assert_same_form(found, expected):
    forms = [[(x.shape, x.dtype) if isinstance(x, torch.Tensor) else type(x) for x in xs] for xs in (found, expected)]
    assert forms[0] == forms[1], f"got {forms[0]}, but expected {forms[1]}"


def assert_close(entry, found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours, theirs.to(ours.dtype), equal_nan=True, **tolerances(entry, ours.dtype))
        else:
            assert ours == theirs or (ours != ours and theirs != theirs), f"got {ours}, but expected {theirs}"


def assert_same_distribution(entry, sample):
    """Kolmogorov and Smirnov's test, at a level of 1e-6, on some statistics of many draws."""

    def statistics(device):
        draws = [run(entry, sample, lambda each: moved(each, device))[0].flatten().double() for _ in range(DRAWS)]
        rows = torch.stack([torch.stack([x[0], x.mean(), x.min(), x.max()]) for x in draws])
        return rows.T.sort().values.contiguous()

    with mock.patch("torch.manual_seed"), mock.patch("torch.testing._utils.freeze_rng_state"):  # entries fix the seed
        ours, theirs = statistics(DEVICE), statistics("cpu")
    for a, b in ((ours, theirs), (theirs, ours)):
        ahead = torch.arange(1, DRAWS + 1) - torch.searchsorted(b, a + 1e-4 * (1 + a.abs()), right=True)
        assert ahead.max() / DRAWS < math.sqrt(-math.log(1e-6) / DRAWS), "the distributions differ"


class Watch(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def judge(entry, sample):
    try:
        expected = run(entry, sample, lambda each: moved(each, "cpu"))
    except Exception:
        return "absent", ""
    try:
        found = run(entry, sample, lambda each: moved(each, DEVICE))
        assert_same_form(found, expected)
        if entry.name in UNINITIALISED:
            return "blank", ""
        try:
            assert_close(entry, found, expected)
        except AssertionError as difference:
            with Watch() as watch:
                run(entry, sample, lambda each: moved(each, "cpu"))
            if watch.drew:
                assert_same_distribution(entry, sample)
                return "random", ""
            try:  # the rounding error may be the CPU's
                assert_close(entry, found, run(entry, sample, lambda each: widened(moved(each, "cpu"))))
            except Exception:
                raise difference from None
            return "equal", "to the CPU's result in float64"
    except NotImplementedError as error:
        return "missing", str(error).splitlines()[0][:120]
    except Exception as error:
        return "WRONG", " ".join(f"{type(error).__name__}: {str(error)[:400]} for {sample.summary()[:400]}".split())
    return "equal", ""


def check(entry, options):
    """The entry's verdict, the number of samples, and a remark."""
    dtype = getattr(torch, options.dtype)
    if dtype not in entry.supported_dtypes("cpu") or (options.gradients and not entry.supports_autograd):
        return "absent", 0, ""
    samples = list(entry.sample_inputs_func(entry, "cpu", dtype, options.gradients))
    chosen = [(sample, strided) for sample in samples for strided in (False, True)]
    if options.samples:
        chosen = random.Random(f"{options.seed} {entry.full_name}").sample(chosen, min(options.samples, len(chosen)))
    verdicts = [("absent", "")]
    for sample, strided in chosen:
        is_about_strides = entry.name.startswith("as_strided") or "sparse" in entry.name or entry.name == "resize_"
        verdicts.append(judge(entry, sample.noncontiguous() if strided and not is_about_strides else sample))
    verdict, remark = max(verdicts, key=lambda each: (VERDICTS.index(each[0]), bool(each[1])))
    return verdict, len(chosen), remark


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="entries' names, with wildcards")
    parser.add_argument("--part", default="1/1", help="K/N takes every Nth entry, from the Kth")
    parser.add_argument("--samples", type=int, help="how many to draw for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true", help="also compare the backward pass")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    netkiln.torch.register(DEVICE)
    part, parts = map(int, options.part.split("/"))
    entries = [each for each in op_db if any(fnmatch.fnmatchcase(each.full_name, p) for p in options.patterns)]
    tally = Counter()
    for entry in entries[part - 1 :: parts]:
        torch.manual_seed(options.seed)
        verdict, count, remark = check(entry, options)
        tally[verdict] += 1
        print(verdict, entry.full_name, count, remark, flush=True)
    print("total", *(f"{verdict}={tally[verdict]}" for verdict in VERDICTS))
    return bool(tally["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
