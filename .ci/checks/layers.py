"""Runs every layer of `torch.nn` on the device, under `torch.compile` and exported, and compares with PyTorch's CPU.

    python .ci/checks/layers.py                          all of them
    python .ci/checks/layers.py 'Conv*' --ways compile   some
    python .ci/checks/layers.py --reference --part 1/4   with NumPy in place of generated code, which is quicker

Each runs at two sizes, in training and then in evaluation. Results, buffers and gradients are compared. An exported
program has no backward pass. Prints a line for each layer and way, which starts with its verdict:

    equal    everything matches. Random results match in shape and type
    absent   PyTorch itself cannot do it, whatever the back end
    missing  netkiln refuses it
    WRONG    anything else, which also fails the run
"""

import argparse
import fnmatch
import gc
import logging
import os
import sys
import warnings
from collections import Counter

import torch
from interpreted import use_the_reference
from layer_cases import CASES
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import netkiln as nk
import netkiln.torch
from netkiln.base.errors import UnsupportedError

SIZES = (2, 6), (3, 9)
VERDICTS = "equal", "absent", "missing", "WRONG"


class Absent(Exception):
    pass


def split(inputs):
    return (inputs[:-1], inputs[-1]) if isinstance(inputs[-1], dict) else (inputs, {})


def made(case, training):
    torch.manual_seed(0)
    layer, (args, kwargs) = case.make(), split(case.inputs(*SIZES[0]))
    with torch.no_grad():
        layer(*args, **kwargs)  # makes the lazy weights, and moves the statistics
        for each in layer.parameters():
            each += torch.rand_like(each) * 0.2
    return layer.train(training)


def outcome(layer, call, inputs, device, backward):
    """The results, the gradients of the inputs and weights, and the buffers."""
    copies = {}  # attention's fast path wants the same tensor three times

    def copied(x):
        return copies.setdefault(id(x), x.to(device, copy=True).requires_grad_(backward and x.is_floating_point()))

    args, kwargs = split(tree_map_only(torch.Tensor, copied, inputs))
    if type(layer).__name__.endswith("Loss"):  # PyTorch has no gradient for some targets
        args = (args[0], *tree_map_only(torch.Tensor, torch.detach, args[1:]))
    with torch.set_grad_enabled(backward):
        results = [each for each in tree_leaves(call(*args, **kwargs)) if each is not None]
    targets = [each for each in results if each.requires_grad]
    if backward and targets:
        sources = [each for each in (*copies.values(), *layer.parameters()) if each.requires_grad]
        weights = [torch.arange(x.numel()).cos().reshape(x.shape).to(device) for x in targets]
        results += torch.autograd.grad(targets, sources, weights, materialize_grads=True)
    return [each.detach().cpu() for each in (*results, *layer.buffers())]


def assert_match(found, expected, is_random):
    if is_random:
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
        assert all(x.isfinite().all() for x in found)
        return
    for ours, theirs in zip(found, expected, strict=True):
        largest = float(theirs.abs().max()) if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * max(largest, 1))


def compare(case, training, device, wrap):
    """A layer that reads its mode also has its backward pass tried in evaluation."""
    twin, layer = made(case, training), made(case, training).to(device)
    call = wrap(layer)
    has_modes = case.is_random or list(layer.buffers())
    for backward in [True] if training else [False, True] if has_modes else [False]:
        for size in SIZES:
            inputs = case.inputs(*size)
            expected = outcome(twin, twin, inputs, "cpu", backward)
            assert_match(outcome(layer, call, inputs, device, backward), expected, case.is_random and training)


def on_device(case, training):
    compare(case, training, "kiln", lambda layer: layer)


def compiled(case, training):
    def attempt(backend):
        torch._dynamo.reset()
        # Through a function, since PyTorch leaves some stock layers alone when they are compiled directly.
        compare(case, training, "cpu", lambda layer: torch.compile(lambda *a, **k: layer(*a, **k), backend=backend))

    try:
        attempt("netkiln")
    except Exception:
        try:
            attempt("aot_eager")
        except Exception as error:
            raise Absent(error) from None
        raise


def exported(case, training):
    """One program serves both sizes, if PyTorch can export such a one."""

    def export(inputs, sizes):
        args, kwargs = split(inputs)
        args = tree_map_only(torch.Tensor, torch.clone, args)  # or PyTorch would take equal ones for one
        return torch.export.export(made(case, training), args, kwargs, dynamic_shapes=sizes)

    def varying(first, second):
        if not isinstance(first, torch.Tensor):
            return None
        return {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(first.shape) if size != second.shape[axis]}

    samples = [case.inputs(*size) for size in SIZES]
    flat = [(*args, *kwargs.values()) for args, kwargs in map(split, samples)]
    try:
        programs = [export(samples[0], tree_map(varying, *flat))] * 2
        programs[0].module()(*split(samples[1])[0], **split(samples[1])[1])
    except Exception:
        try:
            programs = [export(each, None) for each in samples]
        except Exception as error:
            raise Absent(error) from None
    try:
        models = {program: nk.compile(program) for program in dict.fromkeys(programs)}
    except UnsupportedError as error:
        raise Absent(error) if "PyTorch cannot decompose" in str(error) else error from None
    for program, inputs in zip(programs, samples, strict=True):
        (args, kwargs), model = split(inputs), models[program]
        expected = [x.detach() for x in tree_leaves(made(case, training)(*args, **kwargs)) if x is not None]
        arrays = [each.numpy() for each in tree_leaves(inputs) if isinstance(each, torch.Tensor)]
        found = model.run({each.name: array for each, array in zip(model.inputs, arrays, strict=True)})
        assert_match([torch.tensor(each) for each in found.values()], expected, case.is_random and training)


WAYS = {"device": on_device, "compile": compiled, "export": exported}


def judge(way, case, training):
    try:
        way(case, training)
    except Exception as error:
        if os.environ.get("TRACEBACK"):
            logging.exception("")
        is_refusal = isinstance(error, UnsupportedError | NotImplementedError)
        verdict = "absent" if isinstance(error, Absent) else "missing" if is_refusal else "WRONG"
        return verdict, " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return "equal", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases' names, with wildcards")
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS)
    parser.add_argument("--part", default="1/1", help="K/N takes every Nth case, from the Kth")
    parser.add_argument("--reference", action="store_true", help="evaluate the graphs with NumPy")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    netkiln.torch.register()
    torch._dynamo.config.allow_rnn = True
    if options.reference:
        use_the_reference()
    part, parts = map(int, options.part.split("/"))
    names = [name for name in CASES if any(fnmatch.fnmatchcase(name, each) for each in options.patterns)]
    tally = Counter()
    for name in names[part - 1 :: parts]:
        for way in options.ways:
            for mode in "train", "eval":
                verdict, remark = judge(WAYS[way], CASES[name], mode == "train")
                tally[verdict] += 1
                print(verdict, way, mode, name, remark, sep=" | ", flush=True)
        gc.freeze()  # or each collection would walk all that PyTorch keeps
    print("total", *(f"{verdict}={tally[verdict]}" for verdict in VERDICTS))
    return bool(tally["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
