"""Rewrites a float graph into the int8 graph that a calibration describes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, INT32, UINT8, Array
from netkiln.base.errors import InputError
from netkiln.formats.calibration import Activation, Calibration, Layer
from netkiln.ir import Graph, Node, Value
from netkiln.ir.dim import Symbol
from netkiln.ir.node import originating_from
from netkiln.ops.core import as_array, make_node
from netkiln.ops.elementwise import add, maximum
from netkiln.ops.linear import POOL
from netkiln.passes import optimise
from netkiln.passes.matching import as_scalar, split_constant
from netkiln.quant.affine import Affine
from netkiln.quant.sites import Site, find_sites
from netkiln.quant.weights import quantize_rows, quantize_weights

_SMALLEST_RANGE = 1e-30  # of a row, so that a row of zeros has a finite reciprocal scale
_LONGEST_SUM = 4  # terms; a longer sum is stored, so that its terms need not all stay alive


def apply(graph: Graph, calibration: Calibration) -> Graph:
    """`graph` is the float model, with any input shapes. Refuses a calibration that was made for another."""
    graph = optimise(graph)
    try:
        with np.errstate(over="raise"):
            return convert(graph, find_sites(graph), calibration)
    except FloatingPointError:
        raise InputError("the calibration's scales overflow float32 in this model. Quantize the model again.") from None


def convert(optimised: Graph, sites: list[Site], calibration: Calibration) -> Graph:
    # Fixed shapes fold some layers into constants, so either side may have layers that the other lacks.
    known = {site: calibration.layers[site.name] for site in sites if site.name in calibration.layers}
    if 2 * len(known) < max(len(sites), len(calibration.layers)):
        raise _another_model(f"its {len(calibration.layers)} layers include {len(known)} of this model's {len(sites)}")
    for site, layer in known.items():
        if layer.fingerprint != site.fingerprint:
            raise _another_model(f"the weights of '{site.name}' differ")
    chosen = {site: layer for site, layer in known.items() if not layer.kept_in_float and not site.obstacle}
    for site, layer in chosen.items():
        if not _suits(site, layer):
            raise InputError(f"the calibration of '{site.name}' does not suit that layer. Quantize the model again.")
    return Converter(optimised, chosen).run()


def _another_model(evidence: str) -> InputError:
    return InputError(f"the calibration was made for another model: {evidence}. Quantize this model to get its own.")


def _suits(site: Site, layer: Layer) -> bool:
    if site.is_table:
        return layer.activation is None
    return (
        layer.activation is not None
        and (layer.activation.mode == "static" or not site.is_convolution)
        and len(layer.activation.channel_scales) in (0, site.input_channels)
        and len(layer.bias_correction) in (0, site.operand.shape[-1])
    )


class _Stored(NamedTuple):
    steps: Value  # uint8
    zero_point: Value | None  # int32
    row_scales: Value | None = None

    def centred(self) -> Value:
        wide = ops.cast(self.steps, INT32)
        return wide if self.zero_point is None else wide - self.zero_point


class Converter:
    """Copies the graph in order. Its tables are keyed by the float graph's values."""

    def __init__(self, graph: Graph, layers: dict[Site, Layer]) -> None:
        self.graph = graph
        self.layers = {site.node: (site, layer) for site, layer in layers.items()}
        self.replaced = {
            site.source: layer.activation
            for site, layer in layers.items()
            if layer.activation and layer.activation.mode == "static" and layer.activation.replaces_float
        }
        self.more_inputs: list[Value] = []
        self.new: dict[Value, Value] = {}
        self.sums: dict[Value, Affine] = {}
        self.stored: dict[tuple[Value, Activation], _Stored] = {}

    def run(self) -> Graph:
        binders: dict[Symbol, Node] = {}
        for node in self.graph.nodes:
            with originating_from(node.origin):
                if (total := self.as_sum(node)) is None:
                    copy = node.copy([self.read(value) for value in node.inputs])
                    binders.update(dict.fromkeys(copy.binds, copy))
                    self.new.update(zip(node.outputs, copy.outputs, strict=True))
                else:
                    self.sums[node.output], self.new[node.output] = total, total.emit()
                    self.new[node.output].name = node.output.name
        return Graph(
            [*(self.new[value] for value in self.graph.inputs), *self.more_inputs],
            {name: self.new[value] for name, value in self.graph.outputs.items()},
            defaults=self.graph.defaults,
            _requirements=self.graph.requirements,
            _binders=binders,
            _traits=self.graph.traits,
        )

    def read(self, value: Value) -> Value:
        return self.dequantized(value).emit() if value in self.replaced else self.new[value]

    def read_as_sum(self, value: Value) -> Affine:
        return self.dequantized(value) if value in self.replaced else self.terms_of(value, self.graph.uses[value] == 1)

    def terms_of(self, value: Value, only_reader: bool) -> Affine:
        """Where there are other readers, taking a sum apart would compute it twice."""
        total = self.sums.get(value)
        return total if total and only_reader and len(total.terms) < _LONGEST_SUM else Affine.of(self.new[value])

    def as_sum(self, node: Node) -> Affine | None:
        if node in self.layers:
            site, layer = self.layers[node]
            return self.look_up(site) if site.is_table else self.multiply(site, layer)
        if node.op is not add or not any(value in self.sums for value in node.inputs):
            return None
        if all(value.shape == node.output.shape for value in node.inputs) and not split_constant(node.output):
            left, right = map(self.read_as_sum, node.inputs)
            return left.plus(right)
        if (parts := split_constant(node.output)) and parts[0].shape == node.output.shape:
            bias = as_array(parts[1])
            if bias is not None and all(size == 1 for size in bias.shape[:-1]):
                return self.read_as_sum(parts[0]).shifted(bias.ravel())
        return None

    def look_up(self, site: Site) -> Affine:
        steps, scales = quantize_rows(site.weights.reshape(site.weights.shape[1], -1))
        rows, row_scales = (ops.gather(ops.constant(each), [self.new[site.source]]) for each in (steps, scales))
        return Affine.of(ops.cast(rows, FLOAT32) * row_scales)

    def multiply(self, site: Site, layer: Layer) -> Affine:
        activation = layer.activation
        assert activation is not None
        channel_scales = np.array(activation.channel_scales or [1] * site.input_channels, FLOAT32)
        steps, scales = quantize_weights(site, channel_scales, layer.headroom)
        weights = ops.cast(ops.reshape(ops.constant(steps), site.operand.shape), INT32)
        stored = self.quantized(site.source, activation)
        sums = ops.cast(make_node(site.node.op, [stored.centred(), weights], site.node.attrs).output, FLOAT32)
        if stored.row_scales is None:
            total = Affine.of(sums).times(scales.ravel().astype(np.float64) * activation.scale)
        else:
            total = Affine.of(sums * stored.row_scales).times(scales.ravel())
        return total.shifted(np.array(layer.bias_correction or 0.0))

    def dequantized(self, value: Value) -> Affine:
        activation = self.replaced[value]
        steps = ops.cast(self.quantized(value, activation).steps, FLOAT32)
        return Affine.of(steps).shifted(-activation.zero_point).times(_step_of(activation))

    def quantized(self, value: Value, activation: Activation) -> _Stored:
        key = value, replace(activation, replaces_float=False)
        if key not in self.stored:
            if activation.mode == "static":
                is_replaced = value in self.replaced and value not in self.graph.outputs.values()
                only_reader = is_replaced or self.graph.uses[value] == 1
                zero_point = ops.constant(activation.zero_point, INT32) if activation.zero_point else None
                self.stored[key] = _Stored(self.static_steps(value, activation, only_reader), zero_point)
            else:
                self.stored[key] = _quantize_rows(self.new[value], activation)
        return self.stored[key]

    def static_steps(self, value: Value, activation: Activation, only_reader: bool) -> Value:
        """Quantizes as early as it can: rounding keeps the order of numbers, so it commutes with a maximum."""
        node = value.node
        if only_reader and node.op is POOL and node.attrs["combine"] == "maximum":
            (source,) = node.inputs
            return POOL(self.static_steps(source, activation, self.graph.uses[source] == 1), **node.attrs)
        if only_reader and activation.zero_point == 0 and (source := _under_relu(value)) is not value:
            return self.static_steps(source, activation, self.graph.uses[source] == 1)  # the cast saturates at 0
        scaled = self.terms_of(value, only_reader).times(1 / _step_of(activation))
        return ops.cast(ops.rint(scaled.shifted(activation.zero_point).emit()), UINT8)


def _step_of(activation: Activation) -> Array:
    return np.asarray(activation.scale * np.array(activation.channel_scales or 1.0))


def _under_relu(value: Value) -> Value:
    parts = split_constant(value) if value.op is maximum else None
    return parts[0] if parts and as_scalar(parts[1]) == 0 and parts[0].shape == value.shape else value


def _quantize_rows(x: Value, activation: Activation) -> _Stored:
    def balanced(value: Value) -> Value:
        return Affine.of(value).times(1 / np.array(activation.channel_scales or 1.0)).emit()

    if activation.mode == "dynamic":
        peak = ops.maximum(ops.reduce_max(balanced(ops.absolute(x)), -1), _SMALLEST_RANGE)
        steps = ops.cast(ops.rint(balanced(x) * (127 / peak) + 128), UINT8)
        return _Stored(steps, ops.constant(128, INT32), peak * (1 / 127))
    x = balanced(x)
    low = ops.minimum(ops.reduce_min(x, -1), 0)
    span = ops.maximum(ops.reduce_max(x, -1), _SMALLEST_RANGE) - low
    zero_point = ops.rint(low * (-255 / span))
    steps = ops.cast(ops.rint(x * (255 / span) + zero_point), UINT8)
    return _Stored(steps, ops.cast(zero_point, INT32), span * (1 / 255))
