"""The machine's multiply-add peak, and how much of that work a model has."""

from pathlib import Path

import numpy as np


def flops_per_second(threads: int) -> float:
    from netkiln.report import peaks

    return peaks.flops_per_second(threads)


def flops_of(path: Path, inputs: dict[str, np.ndarray]) -> float:
    """Twice the multiply-adds of the model's products and convolutions, or NaN if that depends on data."""
    from netkiln.frontends.onnx import import_model, read_model

    graph = import_model(read_model(path), folder=path.parent, shapes={name: x.shape for name, x in inputs.items()})
    total = 0
    for node in graph.nodes:
        if node.op.name == "matmul":
            total += node.output.size * node.inputs[0].shape[-1]
        elif node.op.name == "conv":
            total += node.output.size * node.inputs[1].size // node.inputs[1].shape[-1]
    return 2 * total if isinstance(total, int) else np.nan
