"""What quantizing the weights alone has cost."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from netkiln.api.compiling import compile
from netkiln.api.model import Model
from netkiln.formats.kiln import TOKENS
from netkiln.ir import Graph
from netkiln.quant.agreement import Agreement, Comparison
from netkiln.quant.compensation import Compensation
from netkiln.quant.probe import Sample
from netkiln.quant.report import describe, size_of

_COMPARED_SAMPLES = 16
_SCORED_TOKENS = 32  # at the end of each


@dataclass(frozen=True)
class MatrixReport:
    name: str
    bits: int
    error: float  # in the product's own result
    plain_error: float  # without compensation


@dataclass(frozen=True)
class WeightsReport:
    samples: int
    layers: Sequence[MatrixReport]
    compared_samples: int
    agreement: Mapping[str, Agreement]
    float_perplexity: float | None  # of a language model
    perplexity: float | None
    float_bytes: int
    quantized_bytes: int

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        width = max([len("Layer"), *(len(each.name) for each in self.layers)])
        lines = [
            f"{'Layer':{width}}  Bits   Error  Uncompensated",
            *(
                f"{each.name:{width}}  {each.bits:4}  {each.error:6.1%}  {each.plain_error:13.1%}"
                for each in self.layers
            ),
            "",
            f"{len(self.layers)} layers were compensated on {self.samples} samples.",
            f"Against float, on {self.compared_samples} of those samples:",
            *(f"  {name}: {describe(agreement)}" for name, agreement in self.agreement.items()),
        ]
        if self.perplexity and self.float_perplexity:
            loss = self.perplexity / self.float_perplexity - 1
            lines.append(f"  perplexity: {self.perplexity:.2f}, {loss:+.1%} on float's {self.float_perplexity:.2f}")
        share, megabytes = self.quantized_bytes / self.float_bytes, self.quantized_bytes / 1e6
        lines.append(f"Size: {megabytes:.3g} MB, {share:.0%} of float's {self.float_bytes / 1e6:.3g} MB.")
        return "\n".join(lines)


def make_weights_report(float_graph: Graph, done: Compensation) -> WeightsReport:
    """Compiles both models."""
    exact, quantized = compile(float_graph), compile(done.graph)
    samples = done.samples[:: -(-len(done.samples) // _COMPARED_SAMPLES)]
    comparison = Comparison(each.name for each in exact.outputs)
    for sample in samples:
        comparison.add(exact.run(sample.inputs), quantized.run(sample.inputs))
    is_decoder = bool(float_graph.traits.context) and "logits" in float_graph.outputs
    return WeightsReport(
        samples=len(done.samples),
        layers=[
            MatrixReport(name, each.stored.bits, each.error, each.plain_error) for name, each in done.layers.items()
        ],
        compared_samples=len(samples),
        agreement=comparison.result(),
        float_perplexity=_perplexity(exact, samples) if is_decoder else None,
        perplexity=_perplexity(quantized, samples) if is_decoder else None,
        float_bytes=size_of(exact, samples[0].inputs),
        quantized_bytes=size_of(quantized, samples[0].inputs),
    )


def _perplexity(model: Model, samples: Sequence[Sample]) -> float | None:
    losses = []
    for tokens in (sample.inputs[TOKENS] for sample in samples):
        session, start = model.session(), 0
        for stop in range(max(tokens.shape[1] - _SCORED_TOKENS, 1), tokens.shape[1]):
            logits, start = session.run({TOKENS: tokens[:, start:stop]})["logits"][0, -1], stop
            losses.append(np.logaddexp.reduce(logits.astype(np.float64)) - logits[tokens[0, stop]])
    return float(np.exp(np.mean(losses))) if losses else None
