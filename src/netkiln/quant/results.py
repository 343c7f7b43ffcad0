"""Finds the values by which an int8 model is judged: its outputs, and the scores that they are made from.

A few samples' labels say little about the noise, and probabilities that have saturated say less. Their scores show it.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from netkiln.base import dtypes
from netkiln.ir import Graph, Value, dim
from netkiln.ops.elementwise import Elementwise, add
from netkiln.ops.indexing import GATHER
from netkiln.ops.movement import CONCAT, RESHAPE, SLICE, TRANSPOSE
from netkiln.ops.nn import softmax_over
from netkiln.ops.reduction import TOP_INDICES
from netkiln.quant.sites import Site

# "numbers" are made from scores, as probabilities are. "top" is the indices of the best few along the last axis.
Kind: TypeAlias = Literal["scores", "numbers", "labels", "top"]

_MOVES = (RESHAPE, TRANSPOSE, SLICE, CONCAT)


class Result(NamedTuple):
    value: Value
    kind: Kind


def find_results(graph: Graph, sites: Sequence[Site]) -> dict[str, Result]:
    """An output is under its own name."""
    tracer, results = _Tracer(graph, sites), dict[str, Result]()
    for name, value in graph.outputs.items():
        if value in tracer.noisy and (kind := tracer.kind_of(value)):
            results[name] = Result(value, kind)
    known = {result.value for result in results.values()}
    for position, value in enumerate(each for each in tracer.scores() if each not in known):
        name = f"scores {position}"
        while name in graph.outputs:
            name += "'"
        results[name] = Result(value, "scores")
    return results


class _Tracer:
    def __init__(self, graph: Graph, sites: Sequence[Site]) -> None:
        self.graph = graph
        self.noisy = {site.node.output for site in sites if not site.obstacle}
        self._scores: set[Value] = set()  # the noisy floats that are more than a function of other scores
        self._chosen: set[Value] = set()  # what is picked by noisy indices
        self._kinds: dict[Value, Kind] = {}  # of those that stand for a decision
        for node in graph.nodes:
            if self.noisy.intersection(node.inputs):
                self.noisy.update(node.outputs)
            for value in self.noisy.intersection(node.outputs):
                self._classify(value)

    def kind_of(self, value: Value) -> Kind | None:
        """None where a near tie reorders the whole, as with detected boxes. Then only the scores are judged."""
        if value in self._chosen or not dim.symbols_of(*value.shape) <= self.graph.input_symbols:
            return None
        return "scores" if value in self._scores else self._kinds.get(value, "numbers")

    def scores(self) -> list[Value]:
        """The last on each path to an output."""
        wanted, found = self.noisy.intersection(self.graph.outputs.values()), []
        for node in reversed(self.graph.nodes):
            for value in (each for each in node.outputs if each in wanted):
                if value in self._scores:
                    found.append(value)
                else:
                    wanted.update(self._noisy_inputs(value))
        return found

    def _noisy_inputs(self, value: Value) -> list[Value]:
        return [each for each in value.node.inputs if each in self.noisy]

    def _classify(self, value: Value) -> None:
        op, inputs = value.op, self._noisy_inputs(value)
        is_pointwise = op in _MOVES or (isinstance(op, Elementwise) and len(inputs) == 1)
        if op is GATHER and self.noisy.intersection(value.node.inputs[1:]):
            if value.node.inputs[0] in self.noisy:
                self._chosen.add(value)
            else:  # a table of the classes' own numbers
                self._kinds[value] = self._kinds.get(inputs[0], "labels")
        elif is_pointwise and self._chosen.intersection(inputs):
            self._chosen.add(value)
        elif is_pointwise and all(each in self._kinds for each in inputs):
            self._kinds[value] = self._kinds[inputs[0]]
            if op is TRANSPOSE and self._kinds[value] == "top":
                self._chosen.add(value)  # the sets no longer lie along the last axis
        elif op is TOP_INDICES:
            self._kinds[value] = "labels" if value.shape[-1] == 1 else "top"
        elif not dtypes.is_float(value.dtype):
            # Other whole numbers are rounded amounts, such as pixels.
            if value.dtype == dtypes.BOOL or value.node.subgraphs or any(each in self._kinds for each in inputs):
                self._kinds[value] = "labels"
        elif op in (add, RESHAPE) and is_pointwise and inputs[0] in self._scores:
            self._scores.add(value)  # which spares the trial model an output that would be judged alike
        elif not is_pointwise and op is not softmax_over:
            self._scores.add(value)
