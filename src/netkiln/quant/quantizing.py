"""`nk.quantize`."""

import logging
from collections.abc import Mapping

from netkiln.api.compiling import make_request
from netkiln.api.sources import ModelSource, Shapes, graph_of, open_source
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.base.files import PathLike
from netkiln.base.lazy import cached_property
from netkiln.base.spinner import spinner
from netkiln.formats import calibration as calibration_file
from netkiln.ir import Graph
from netkiln.passes.block_quantize import bits_of
from netkiln.quant.calibrate import HARMS_THE_OUTPUTS, MOST_HARM, Trial, calibrate
from netkiln.quant.compensation import Compensation, quantize_with_samples
from netkiln.quant.probe import Samples
from netkiln.quant.report import Report, make_report
from netkiln.quant.weights_report import WeightsReport, make_weights_report


class _Reported(Graph):
    def __init__(self, graph: Graph) -> None:
        super().__init__(
            graph.inputs,
            graph.outputs,
            defaults=graph.defaults,
            _requirements=graph.requirements,
            _binders=graph.binders,
            _traits=graph.traits,
        )


class CompensatedGraph(_Reported):
    """A graph with weights in blocks, and a report of what they cost."""

    def __init__(self, float_graph: Graph, done: Compensation) -> None:
        super().__init__(done.graph)
        self._float_graph, self._done = float_graph, done

    @cached_property
    def report(self) -> WeightsReport:
        """Made on first use, because it compiles both models."""
        with spinner("Comparing the quantized model with the float one"):
            return make_weights_report(self._float_graph, self._done)


class QuantizedGraph(_Reported):
    """An int8 graph, with the calibration that made it and a report of what that cost."""

    def __init__(self, float_graph: Graph, trial: Trial) -> None:
        super().__init__(trial.graph)
        self.calibration = trial.calibration
        self._float_graph, self._trial = float_graph, trial

    @cached_property
    def report(self) -> Report:
        """Made on first use, because it compiles and times the float model."""
        with spinner("Timing the int8 model against the float one"):
            return make_report(self._float_graph, self._trial)


def quantize(
    model: ModelSource,
    samples: Samples,
    *,
    method: str = "ifmr",
    shapes: Shapes | None = None,
    calibration: PathLike | None = None,
    weights: str | None = None,
    state: str | Mapping[str, str] | None = None,
) -> QuantizedGraph | CompensatedGraph:
    """Quantizes a model to int8. Pass the result to `nk.compile`, and print its `report` to see what it cost.

    `samples` are typical inputs, each a dict like those that `run` takes; they are read once. `method` chooses the
    activations' ranges: "ifmr", "minmax" or "percentile". `shapes` is as for `nk.compile`. `calibration` is where
    to write a file with which `netkiln compile` makes the same model for any target.

    With `weights`, "int4" or "int8", only those are quantized, as by `nk.compile`, and the samples serve to make up for
    their rounding. A checkpoint's samples may then be strings. `state` is as for `nk.compile`.
    """
    bits = None if weights is None else bits_of(weights)
    if bits and calibration is not None:
        raise InputError("with `weights` there are no ranges to write to `calibration`. Save the compiled model.")
    with spinner("Reading the model") as on_progress:
        graph = graph_of(open_source(model), make_request(shapes, state=state))
        if bits:
            return CompensatedGraph(graph, quantize_with_samples(graph, samples, bits, on_progress))
        if graph.traits.state or graph.traits.sequence_input:
            raise UnsupportedError("a model with state takes weights='int8' or 'int4', but no ranges for activations")
        trial = calibrate(graph, samples, method=method, on_progress=on_progress)
    _warn_about(trial)
    if calibration is not None:
        calibration_file.write(trial.calibration, calibration)
    return QuantizedGraph(graph, trial)


def _warn_about(trial: Trial) -> None:
    """The report says the same, but nobody need read it."""
    reasons = [layer.kept_in_float for layer in trial.calibration.layers.values()]
    if trial.harm > MOST_HARM:
        message = "The int8 model's outputs are %.0f%% off the float model's; its report has the details."
        logging.getLogger("netkiln").warning(message, 100 * trial.harm)
    elif all(reasons) and any(reason.startswith(HARMS_THE_OUTPUTS) for reason in reasons):
        message = "No layer was quantized, because each puts the outputs too far off the float model's."
        logging.getLogger("netkiln").warning(message)
