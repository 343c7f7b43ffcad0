"""What quantizing cost and what it gained."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from netkiln.api.compiling import compile
from netkiln.api.model import Model
from netkiln.formats.calibration import Layer
from netkiln.ir import Graph
from netkiln.quant.agreement import Agreement
from netkiln.quant.calibrate import MOST_HARM, Trial
from netkiln.quant.probe import Inputs

_TIMING_ROUNDS = 7


@dataclass(frozen=True)
class LayerReport:
    name: str
    precision: str  # "float", "int8 table", or "int8" and the activations' mode
    error: float | None  # that int8 adds, or would add, to the layer's own result
    reason: str  # for staying in float


@dataclass(frozen=True)
class Report:
    method: str
    samples: int
    layers: Sequence[LayerReport]
    compared_samples: int
    agreement: Mapping[str, Agreement]
    float_bytes: int
    int8_bytes: int
    float_seconds: float
    int8_seconds: float
    warnings: Sequence[str]
    harm: float  # to the worst output, or to the scores behind it

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        count = sum(layer.precision != "float" for layer in self.layers)
        lines = [
            *self._table(),
            f"{count} of {len(self.layers)} layers are int8, by {self.method} on {self.samples} samples.",
            f"Against float, on {self.compared_samples} of those samples:",
            *(f"  {name}: {describe(agreement)}" for name, agreement in self.agreement.items()),
            f"Harm: {self.harm:.1%} of the results' variation, where {MOST_HARM:.0%} is allowed.",
            f"Size: {self.int8_bytes / 1e6:.3g} MB, {self.int8_bytes / self.float_bytes:.0%} of float's "
            f"{self.float_bytes / 1e6:.3g} MB.",
            f"Speed: {self.int8_seconds * 1e3:.4g} ms on this CPU, {self.float_seconds / self.int8_seconds:.2f} times "
            f"as fast as float's {self.float_seconds * 1e3:.4g} ms.",
            *(f"Warning: {warning}" for warning in self.warnings),
        ]
        return "\n".join(lines)

    def _table(self) -> list[str]:
        if not self.layers:
            return []
        width = max(len("Layer"), *(len(layer.name) for layer in self.layers))
        rows = [f"{'Layer':{width}}   Error  Precision"]
        for layer in self.layers:
            error = "" if layer.error is None else f"{layer.error:.1%}"
            reason = f": {layer.reason}" if layer.reason else ""
            rows.append(f"{layer.name:{width}}  {error:>6}  {layer.precision}{reason}")
        return [*rows, ""]


def make_report(float_graph: Graph, trial: Trial) -> Report:
    """Compiles both models, to weigh them and time them."""
    calibration, models = trial.calibration, (compile(float_graph), compile(trial.graph))
    inputs = max((each.inputs for each in trial.samples), key=lambda arrays: sum(a.size for a in arrays.values()))
    float_bytes, int8_bytes = (size_of(model, inputs) for model in models)
    rounds = [[_seconds(model, inputs) for model in models] for _ in range(_TIMING_ROUNDS)]
    float_seconds, int8_seconds = map(min, zip(*rounds, strict=True))
    return Report(
        method=calibration.method,
        samples=calibration.samples,
        layers=[layer_report(name, layer) for name, layer in calibration.layers.items()],
        compared_samples=len(trial.samples),
        agreement=trial.agreement,
        float_bytes=float_bytes,
        int8_bytes=int8_bytes,
        float_seconds=float_seconds,
        int8_seconds=int8_seconds,
        warnings=warnings_about(trial),
        harm=trial.harm,
    )


def warnings_about(trial: Trial) -> list[str]:
    warnings = []
    if trial.harm > MOST_HARM:
        warnings.append(f"the outputs are {trial.harm:.0%} off the float model's. Check the accuracy on your task.")
    if all(layer.kept_in_float for layer in trial.calibration.layers.values()):
        warnings.append("no layer was quantized.")
    if any(node.subgraphs for node in trial.graph.nodes):
        warnings.append("layers inside branches and loops stay in float, and are not listed.")
    return warnings


def layer_report(name: str, layer: Layer) -> LayerReport:
    if layer.kept_in_float:
        return LayerReport(name, "float", layer.error or None, layer.kept_in_float)
    return LayerReport(name, f"int8 {layer.activation.mode if layer.activation else 'table'}", layer.error, "")


def describe(agreement: Agreement) -> str:
    measures = [
        ("error {:.1%}", agreement.error),
        ("cosine {:.4f}", agreement.cosine),
        ("same top choice {:.1%}" if agreement.cosine is not None else "equal {:.1%}", agreement.same_choice),
    ]
    return ", ".join(form.format(number) for form, number in measures if number is not None) or "empty"


def size_of(model: Model, inputs: Inputs) -> int:
    artifact = model._compiled_for(inputs).artifact
    return len(artifact.weights) + len(artifact.code)


def _seconds(model: Model, inputs: Inputs) -> float:
    start = time.perf_counter()
    model.run(inputs)
    return time.perf_counter() - start
