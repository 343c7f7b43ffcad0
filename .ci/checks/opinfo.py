"""Runs PyTorch's OpInfo database on the device, and compares the results with those of PyTorch's CPU.

    python .ci/checks/opinfo.py                      every sample of every entry, dense and strided
    python .ci/checks/opinfo.py 'index*' sort        some entries
    python .ci/checks/opinfo.py --samples 2 --part 1/4 --dtype int64 --gradients
    python .ci/checks/opinfo.py --errors             the inputs that PyTorch must refuse
    python .ci/checks/opinfo.py --traced compile     what the device runs, under torch.compile, or export

Prints a line for each entry, which starts with its verdict:

    equal    every sample matches
    random   every sample has the right shape and type, and passes a test of its distribution
    blank    the results are uninitialised, and have the right shape and type
    refused  every bad input raises the kind of error that it does on the CPU
    missing  a sample raises NotImplementedError, and all the others match
    absent   the CPU cannot run it in this type
    WRONG    anything else, which also fails the run
"""

import argparse
import fnmatch
import gc
import math
import random
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import torch
from interpreted import use_the_reference
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import netkiln as nk
import netkiln.torch
from netkiln.frontends.aten.translation import array_of

DEVICE = "kiln"
DRAWS = 200
VERDICTS = ("absent", "equal", "blank", "random", "refused", "missing", "WRONG")  # an entry gets its samples' last
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def mover(device):
    """Copies arguments with their strides and offsets. Those that share memory still do."""
    storages = {}

    def moved(argument):
        if isinstance(argument, torch.device) or (isinstance(argument, str) and argument == "cpu"):
            return device
        if not isinstance(argument, torch.Tensor) or argument.is_meta:
            return argument
        if argument.layout != torch.strided:
            return argument.detach().to(device)
        key = argument.untyped_storage(), argument.dtype
        if key not in storages:
            storages[key] = argument.new_empty(0).set_(key[0]).to(device, copy=True)
        copy = storages[key].as_strided(argument.shape, argument.stride(), argument.storage_offset())
        return copy.detach().requires_grad_(argument.requires_grad)

    return moved


def widened(argument):
    if isinstance(argument, torch.Tensor) and argument.dtype == torch.float32:
        return argument.detach().double().requires_grad_(argument.requires_grad)
    return torch.float64 if argument is torch.float32 else argument


def run(function, sample, change):
    """The results, and then the gradients of the arguments that require one."""
    arguments = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map(change, arguments, is_leaf=lambda each: isinstance(each, torch.Size))
    results = tree_leaves(function(*args, **kwargs))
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


def assert_same_distribution(function, sample):
    """Kolmogorov and Smirnov's test, at a level of 1e-6, on some statistics of many draws."""

    def statistics(device):
        draws = [run(function, sample, mover(device))[0].flatten().double() for _ in range(DRAWS)]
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


def judge(entry, sample, function=None):
    function = function or entry
    try:
        expected = run(function, sample, mover("cpu"))
    except Exception:
        return "absent", ""
    try:
        found = run(function, sample, mover(DEVICE))
        assert_same_form(found, expected)
        if entry.name in UNINITIALISED:
            return "blank", ""
        try:
            assert_close(entry, found, expected)
        except AssertionError as difference:
            with Watch() as watch:
                run(function, sample, mover("cpu"))
            if watch.drew:
                assert_same_distribution(function, sample)
                return "random", ""
            try:  # the rounding error may be the CPU's
                assert_close(entry, found, run(function, sample, lambda each: widened(mover("cpu")(each))))
            except Exception:
                raise difference from None
            return "equal", "to the CPU's result in float64"
    except NotImplementedError as error:
        return "missing", str(error).splitlines()[0][:120]
    except Exception as error:
        return "WRONG", describe(error, sample)
    return "equal", ""


def describe(error, sample):
    return " ".join(f"{type(error).__name__}: {str(error)[:400]} for {sample.summary()[:400]}".split())


def raised_by(entry, sample, device):
    try:
        run(entry, sample, mover(device))
    except Exception as error:
        return error
    return None


def judge_error(entry, bad):
    if not isinstance(expected := raised_by(entry, bad.sample_input, "cpu"), bad.error_type):
        return "absent", ""
    found = raised_by(entry, bad.sample_input, DEVICE)
    if isinstance(found, NotImplementedError) and not isinstance(expected, NotImplementedError):
        return "missing", str(found).splitlines()[0][:120]
    if isinstance(found, bad.error_type):
        return "refused", ""
    return "WRONG", f"got {found!r:.200}, but expected {describe(expected, bad.sample_input)}"


def judge_errors(entry):
    return [judge_error(entry, bad) for bad in entry.error_inputs("cpu")] if entry.error_inputs_func else []


def judge_writing(entry, sample):
    """The in-place and `out=` overloads must do as they do on the CPU."""

    def in_place(*args, **kwargs):
        entry.inplace_variant(*args, **kwargs)
        return args[0]

    def into_columns(*args, **kwargs):
        results = entry(*args, **kwargs)
        out = tree_map(lambda x: x.new_zeros(*x.shape, 2)[..., 1], results)
        entry(*args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out)
        return results if tree_leaves(out)[0].is_cpu else out  # some of the CPU's kernels ignore an out's strides

    ways = [way for way, exists in ((in_place, entry.inplace_variant), (into_columns, entry.supports_out)) if exists]
    return summarise(judge(entry, sample, way) for way in ways)


def compiled(entry, dynamic):
    def call(*args, **kwargs):
        torch._dynamo.reset()
        return torch.compile(lambda *a, **k: entry.op(*a, **k), backend="netkiln", dynamic=dynamic)(*args, **kwargs)

    return call


def exported(entry):
    def call(*args, **kwargs):
        leaves, form = tree_flatten((args, kwargs), is_leaf=lambda each: isinstance(each, torch.Size))
        tensors = {n: each for n, each in enumerate(leaves) if isinstance(each, torch.Tensor)}

        class Model(torch.nn.Module):
            def forward(self, *inputs):
                given = dict(zip(tensors, inputs, strict=True))
                args, kwargs = form.unflatten([given.get(n, each) for n, each in enumerate(leaves)])
                return entry.op(*args, **kwargs)

        program = torch.export.export(Model(), tuple(tensors.values()))
        model = nk.compile(program)
        found = model.run({x.name: array_of(each) for x, each in zip(model.inputs, tensors.values(), strict=True)})
        pairs = zip(found.values(), tree_leaves(entry.op(*args, **kwargs)), strict=True)
        return [torch.tensor(x) if isinstance(like, torch.Tensor) else x.item() for x, like in pairs]

    return call


def judge_traced(entry, sample, options):
    """What fails before it reaches netkiln is PyTorch's own affair."""
    if judge(entry, sample)[0] != "equal":
        return "absent", ""
    function = exported(entry) if options.traced == "export" else compiled(entry, options.traced == "dynamic")
    try:
        found = run(function, sample, mover("cpu"))
    except Exception as error:
        if not any("/netkiln/" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
            return "absent", ""
        return "missing" if isinstance(error, NotImplementedError) else "WRONG", describe(error, sample)
    try:
        expected = run(entry, sample, mover(DEVICE))
        assert_same_form(found, expected)
        assert_close(entry, found, expected)
    except AssertionError as error:
        return "WRONG", describe(error, sample)
    return "equal", ""


def is_trivial(sample):
    return isinstance(sample.input, torch.Tensor) and sample.input.numel() <= 1


def judge_samples(entry, options):
    dtype = getattr(torch, options.dtype)
    if dtype not in entry.supported_dtypes("cpu") or (options.gradients and not entry.supports_autograd):
        return []
    samples = list(entry.sample_inputs_func(entry, "cpu", dtype, options.gradients))
    chosen = [(sample, strided) for sample in samples for strided in (False, True)]
    if options.samples:
        random.Random(f"{options.seed} {entry.full_name}").shuffle(chosen)
        chosen = sorted(chosen, key=lambda each: is_trivial(each[0]))[: options.samples]
    is_about_strides = entry.name.startswith("as_strided") or "sparse" in entry.name or entry.name == "resize_"
    verdict_on = judge_writing if options.writing else judge
    verdict_on = partial(judge_traced, options=options) if options.traced else verdict_on
    return [verdict_on(entry, x.noncontiguous() if strided and not is_about_strides else x) for x, strided in chosen]


def summarise(verdicts):
    """An entry's verdict, and a remark."""
    return max(verdicts, key=lambda each: (VERDICTS.index(each[0]), bool(each[1])), default=("absent", ""))


def matches(entry, patterns):
    return any(fnmatch.fnmatchcase(entry.full_name, pattern) for pattern in patterns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="entries' names, with wildcards")
    parser.add_argument("--skip", nargs="+", default=[], help="names to leave out, with wildcards")
    parser.add_argument("--part", default="1/1", help="K/N takes every Nth entry, from the Kth")
    parser.add_argument("--samples", type=int, help="how many to draw for each entry, trivial ones last")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true", help="also compare the backward pass")
    parser.add_argument("--writing", action="store_true", help="compare the in-place and out= overloads instead")
    parser.add_argument("--errors", action="store_true", help="try the bad inputs, in place of the samples")
    parser.add_argument("--traced", choices=["compile", "dynamic", "export"], help="also run it this way")
    parser.add_argument("--reference", action="store_true", help="evaluate the graphs with NumPy")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    netkiln.torch.register(DEVICE)
    if options.reference:
        use_the_reference()
    gc.freeze()  # or each collection would walk the database
    part, parts = map(int, options.part.split("/"))
    entries = [each for each in op_db if matches(each, options.patterns) and not matches(each, options.skip)]
    tally = Counter()
    for entry in entries[part - 1 :: parts]:
        torch.manual_seed(options.seed)
        verdicts = judge_errors(entry) if options.errors else judge_samples(entry, options)
        verdict, remark = summarise(verdicts)
        tally[verdict] += 1
        print(verdict, entry.full_name, len(verdicts), remark, flush=True)
    print("total", *(f"{verdict}={tally[verdict]}" for verdict in VERDICTS))
    return bool(tally["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
