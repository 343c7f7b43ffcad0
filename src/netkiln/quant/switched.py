"""Measures which layers harm the result, on one model in which each can be switched between float and int8."""

from collections.abc import Collection, Sequence

import numpy as np

from netkiln import ops
from netkiln.api.compiling import compile
from netkiln.formats.calibration import Layer
from netkiln.ir import Graph, Node
from netkiln.quant.affine import Affine
from netkiln.quant.apply import Converter
from netkiln.quant.harm import Judge
from netkiln.quant.probe import Sample
from netkiln.quant.sites import Site


class SwitchedModel:
    def __init__(self, graph: Graph, layers: dict[Site, Layer], judge: Judge) -> None:
        """No layer's uint8 input may replace the float one."""
        self._sites, self._judge = list(layers), judge
        self._switches = "switches"
        while any(value.name == self._switches for value in graph.inputs):
            self._switches += "'"
        self._model = compile(_SwitchingConverter(graph, layers, self._switches).run(), cache=False)

    def harm(self, in_int8: Collection[Site], samples: Sequence[Sample]) -> float:
        switches = {self._switches: np.array([site in in_int8 for site in self._sites])}
        return self._judge.harm(self._model.run({**sample.inputs, **switches}) for sample in samples)


class _SwitchingConverter(Converter):
    def __init__(self, graph: Graph, layers: dict[Site, Layer], name: str) -> None:
        super().__init__(graph, layers)
        switches = ops.placeholder(name, [len(layers)], "bool")
        self.more_inputs.append(switches)
        self._switches = {site.node: switches[position] for position, site in enumerate(layers)}

    def as_sum(self, node: Node) -> Affine | None:
        if node not in self.layers or (quantized := super().as_sum(node)) is None:
            return None
        exact = node.copy([self.read(value) for value in node.inputs]).output
        return Affine.of(ops.where(self._switches[node], quantized.emit(), exact))
