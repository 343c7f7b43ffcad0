"""`nk.quantize`."""

import logging

from netkiln.api.compiling import make_request
from netkiln.api.sources import ModelSource, Shapes, graph_of, open_source
from netkiln.base.files import PathLike
from netkiln.base.lazy import cached_property
from netkiln.base.spinner import spinner
from netkiln.formats import calibration as calibration_file
from netkiln.ir import Graph
from netkiln.quant.calibrate import HARMS_THE_OUTPUTS, MOST_HARM, Trial, calibrate
from netkiln.quant.probe import Samples
from netkiln.quant.report import Report, make_report


class QuantizedGraph(Graph):
    """An int8 graph, with the calibration that made it and a report of what that cost."""

    def __init__(self, float_graph: Graph, trial: Trial) -> None:
        graph = trial.graph
        super().__init__(
            graph.inputs,
            graph.outputs,
            defaults=graph.defaults,
            _requirements=graph.requirements,
            _binders=graph.binders,
            _traits=graph.traits,
        )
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
) -> QuantizedGraph:
    """Quantizes a model to int8. Pass the result to `nk.compile`, and print its `report` to see what it cost.

    `samples` are typical inputs, each a dict like those that `run` takes; they are read once. `method` chooses the
    activations' ranges: "ifmr", "minmax" or "percentile". `shapes` is as for `nk.compile`. `calibration` is where
    to write a file with which `netkiln compile` makes the same model for any target.
    """
    with spinner("Reading the model") as on_progress:
        graph = graph_of(open_source(model), make_request(shapes))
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
