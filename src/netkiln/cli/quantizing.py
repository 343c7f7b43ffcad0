"""The command `quantize`."""

from pathlib import Path

import netkiln as nk
from netkiln.api.compiling import target_for
from netkiln.cli.display import byte_text, node_list, note, progress, say, say_json
from netkiln.cli.outputs import check_outputs
from netkiln.cli.sources import ModelFile, calibration_beside
from netkiln.formats import calibration, texts
from netkiln.formats.kiln import TensorInfo
from netkiln.quant.pictures import Preprocessing
from netkiln.quant.quantizing import CompensatedGraph, QuantizedGraph
from netkiln.quant.samples import SampleFiles, read_texts

_MOST_NAMED = 20


def quantize_model(
    file: ModelFile,
    folder: Path,
    preprocessing: Preprocessing,
    output: Path,
    *,
    method: str,
    weights: str | None,
    target: str,
    as_json: bool,
) -> None:
    # Calibration is long, so what can fail at once does.
    cpu = target_for(target, file.precision)
    written = {"output": output} if weights else {"output": output, "calibration": calibration_beside(output)}
    check_outputs(file.path, *written.values())
    with progress(f"Reading {file.name}"):
        graph = file.graph()
    if weights and texts.TOKENIZER in graph.traits.attachments and (found := read_texts(folder)):
        quantized = nk.quantize(graph, found, weights=weights)
    else:
        quantized = _quantize_on_files(
            graph, SampleFiles(folder, _inputs_of(graph), preprocessing, note), method, weights
        )
    report = quantized.report
    with progress(f"Compiling for {cpu.name}"):
        nk.compile(quantized, target=cpu, precision=file.precision).save(output)
    if isinstance(quantized, QuantizedGraph):
        calibration.write(quantized.calibration, written["calibration"])
    if as_json:
        say_json({**report.as_dict(), **{name: str(path) for name, path in written.items()}})
        return
    say(str(report))
    beside = f" and {written['calibration']}" if "calibration" in written else ""
    say(f"Wrote {output} ({byte_text(output.stat().st_size)}){beside}")


def _quantize_on_files(
    graph: nk.Graph, samples: SampleFiles, method: str, weights: str | None
) -> QuantizedGraph | CompensatedGraph:
    for what, paths in samples.passed_over.items():
        note(f"Ignoring {what}: {node_list(list(map(str, paths)), _MOST_NAMED)}")
    if samples.pictures:
        note(str(samples.pictures))
    quantized = nk.quantize(graph, samples, method=method, weights=weights)
    if unused := [f"'{name}'" for name in sorted(samples.unused_names)]:
        note(f"Ignoring what is not an input of the model: {node_list(unused, _MOST_NAMED)}")
    return quantized


def _inputs_of(graph: nk.Graph) -> list[TensorInfo]:
    return [
        TensorInfo(
            str(value.name),
            value.dtype,
            tuple(size if isinstance(size, int) else str(size) for size in value.shape),
            value.name in graph.defaults,
        )
        for value in graph.inputs
        if value.name not in {each.input for each in graph.traits.state}
    ]
