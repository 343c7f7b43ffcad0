"""Compiling graphs at each vector width, and comparing them with the reference."""

from dataclasses import replace

import numpy as np
import pytest

import netkiln as nk
from netkiln.base import dtypes
from netkiln.compiler import Build
from netkiln.ir import dim
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.microkernel import Microkernel
from netkiln.lang.targets import host
from netkiln.ops.reference import evaluate

# LLVM splits vectors that are wider than this CPU's, so every width runs everywhere.
WIDTHS = {"scalar": (0, 16), "128": (128, 32), "256": (256, 16), "512": (512, 32)}
each_width = pytest.mark.parametrize("width", WIDTHS)


def target_of(width, **changes):
    if width is not None:
        changes["vector_bits"], changes["registers"] = WIDTHS[width]
    return replace(host(), **changes)


def emulated(microkernel):
    """With its types, its tile and its layout, but portable arithmetic, so that any CPU runs it."""

    def multiply_add_steps(self, accumulator, steps):
        for left, right in steps:
            accumulator = Microkernel.multiply_add(self, accumulator, left, right)
        return accumulator

    portable = {"cpus": (), "multiply_add_steps": multiply_add_steps}
    portable |= {name: getattr(Microkernel, name) for name in ("broadcaster", "add_steps", "sums")}
    return type("Emulated", (type(microkernel),), portable)(microkernel.left, microkernel.right)


def emulate(monkeypatch, instruction):
    """Compiles as if the target had `instruction`, and no other of its kind."""
    chosen = [emulated(each) for each in micro.MICROKERNELS if each.instruction == instruction]
    monkeypatch.setattr(micro, "MICROKERNELS", [*chosen, *(each for each in micro.MICROKERNELS if not each.cpus)])


def graph_of(*outputs):
    """The graph of some values, with the placeholders that they use as its inputs."""
    named = {f"y{position}": value for position, value in enumerate(outputs)}
    return nk.Graph([node.output for node in nk.Graph([], named).nodes if node.op.name == "placeholder"], named)


def random_array(rng, shape, dtype):
    dtype = dtypes.as_dtype(dtype)
    if dtypes.is_float(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    low, high = dtypes.finite_range(dtype)
    return np.asarray(rng.integers(max(low, -100), min(high, 100), shape, endpoint=True)).astype(dtype)


def random_inputs(graph, sizes=None, seed=0):
    rng, values = np.random.default_rng(seed), {dim.as_symbol(dim.symbol(k)): v for k, v in (sizes or {}).items()}
    return {
        value.name: random_array(rng, [dim.evaluate(size, values) for size in value.shape], value.dtype)
        for value in graph.inputs
    }


def assert_close(actual, expected, tolerance=None):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if not dtypes.is_float(wanted.dtype):
            np.testing.assert_array_equal(got, wanted, err_msg=name)
            continue
        bound = tolerance or 100 * 2.0 ** -dtypes.significand_bits(wanted.dtype) / (1 if got.itemsize > 2 else 25)
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        scale = max(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound * scale, err_msg=name)


def check(graph, *feeds, width=None, tolerance=None, threads=2, **target):
    """Compiles once, and compares with the reference on each feed, or on random inputs."""
    model = nk.compile(graph, target=target_of(width, **target), threads=threads)
    for feed in feeds or [random_inputs(graph)]:
        assert_close(model.run(feed), evaluate(graph, feed), tolerance)
    return model


def kernel_kinds(graph):
    return [call.step.kind for call in Build(graph, host()).planned.calls]


def kinds_in(model):
    return [kernel.kind for kernel in model.artifact.manifest.kernels]


def weights(shape, dtype="float32", seed=1):
    return nk.ops.constant(random_array(np.random.default_rng(seed), shape, dtype))


def op_names(graph):
    return [node.op.name for node in graph.nodes if node.op.name not in ("constant", "placeholder")]
