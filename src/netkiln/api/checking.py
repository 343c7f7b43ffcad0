"""Compares compiled code with the NumPy reference, and finds where they first part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT16, FLOAT32, Array, DType
from netkiln.compiler import Build
from netkiln.formats.kiln import Artifact
from netkiln.ir import Graph
from netkiln.lang import Target
from netkiln.lang.casts import BFLOAT16
from netkiln.ops.core import CONSTANT, PLACEHOLDER
from netkiln.ops.reference import evaluate

# Runs an artifact on the inputs under test, drawing random numbers as the reference does.
Runner = Callable[[Artifact], Mapping[str, Array]]


@dataclass(frozen=True)
class Difference:
    value: str
    error: float  # the largest difference, relative to the largest magnitude in the reference
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verdict:
    outputs: list[Difference]
    first: Difference | None = None  # the first value that differs
    nodes: tuple[str, ...] = ()  # its node, or all those of its kernel if it differs only when they are fused


def compare(name: str, actual: Array, expected: Array, precision: DType) -> Difference:
    tolerance = 0.0
    if dtypes.is_float(expected.dtype):
        tolerance = max(1e-4, 8 * 2.0 ** -min(map(dtypes.significand_bits, (expected.dtype, precision))))
    if actual.shape != expected.shape:
        return Difference(name, np.inf, tolerance)
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        same = (actual == expected) | (np.isnan(ours) & np.isnan(theirs))
        if same.all():
            return Difference(name, 0.0, tolerance)
        error = np.abs(ours - theirs)[~same].max() / np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    # Integers beyond 2**53 can differ by less than a float64 shows.
    return Difference(name, np.inf if np.isnan(error) else max(float(error), 1e-300), tolerance)


def _coarsest_type(graph: Graph, precision: DType) -> DType:
    """Rounding to 16 bits anywhere can turn a last-place difference into a whole step, whatever the outputs' type."""
    types = {value.dtype for node in graph.nodes if node.op is not CONSTANT for value in node.outputs}
    inner = [_coarsest_type(each, precision) for node in graph.nodes for each in node.subgraphs]
    return min([precision, *inner, *(types & {FLOAT16, BFLOAT16})], key=dtypes.significand_bits)


def check(
    graph: Graph, inputs: Mapping[str, Array], target: Target, run: Runner, precision: DType = FLOAT32
) -> Verdict:
    artifact = Build(graph, target, precision).artifact()
    actual, expected = run(artifact), evaluate(graph, inputs)
    coarsest = _coarsest_type(graph, precision)
    outputs = [compare(name, actual[name], expected[name], coarsest) for name in graph.outputs]
    if all(each.agrees for each in outputs):
        return Verdict(outputs)

    values = {**graph.values, **graph.outputs}
    values = {name: value for name, value in values.items() if value.op not in (CONSTANT, PLACEHOLDER)}
    expected = evaluate(graph.with_outputs(values), inputs)

    def first_among(names: list[str]) -> Difference | None:
        actual = run(Build(graph.with_outputs({name: values[name] for name in names}), target, precision).artifact())
        differences = (compare(name, actual[name], expected[name], coarsest) for name in names)
        return next((each for each in differences if not each.agrees), None)

    if first := first_among(list(values)):
        node = values[first.value].node
        return Verdict(outputs, first, (node.origin or node.op.name,))
    # Asking for every value undid the fusions. Asking for those that are stored anyway keeps them.
    result_of = {value.node.origin: name for name, value in values.items()}
    finisher = {node: kernel for kernel in artifact.manifest.kernels for node in kernel.nodes}
    kernels = {
        name: kernel.nodes
        for node, kernel in finisher.items()
        if node == kernel.nodes[-1] and (name := kernel.result or result_of.get(node, "")) in values
    }
    first = first_among([name for name in values if name in kernels or name in graph.outputs])
    first = first or next(each for each in outputs if not each.agrees)
    return Verdict(outputs, first, kernels.get(first.value, ()))
