"""The command `quantize`."""

from pathlib import Path

import netkiln as nk
from netkiln.api.compiling import target_for
from netkiln.cli.display import byte_text, node_list, note, progress, say, say_json
from netkiln.cli.outputs import check_outputs
from netkiln.cli.sources import ModelFile, calibration_beside
from netkiln.formats import calibration
from netkiln.formats.kiln import TensorInfo
from netkiln.quant.pictures import Preprocessing
from netkiln.quant.samples import SampleFiles

_MOST_NAMED = 20


def quantize_model(
    file: ModelFile, folder: Path, preprocessing: Preprocessing, output: Path, method: str, target: str, as_json: bool
) -> None:
    # Calibration is long, so what can fail at once does.
    cpu = target_for(target, file.precision)
    check_outputs(file.path, output)
    calibration_path = calibration_beside(output)
    check_outputs(file.path, calibration_path)
    with progress(f"Reading {file.name}"):
        graph = file.graph()
    samples = SampleFiles(folder, _inputs_of(graph), preprocessing, note)
    for what, paths in samples.passed_over.items():
        note(f"Ignoring {what}: {node_list(list(map(str, paths)), _MOST_NAMED)}")
    if samples.pictures:
        note(str(samples.pictures))
    quantized = nk.quantize(graph, samples, method=method)
    if unused := [f"'{name}'" for name in sorted(samples.unused_names)]:
        note(f"Ignoring what is not an input of the model: {node_list(unused, _MOST_NAMED)}")
    report = quantized.report
    with progress(f"Compiling for {cpu.name}"):
        nk.compile(quantized, target=cpu, precision=file.precision).save(output)
    calibration.write(quantized.calibration, calibration_path)
    if as_json:
        say_json({**report.as_dict(), "output": str(output), "calibration": str(calibration_path)})
        return
    say(str(report))
    say(f"Wrote {output} ({byte_text(output.stat().st_size)}) and {calibration_path}")


def _inputs_of(graph: nk.Graph) -> list[TensorInfo]:
    return [
        TensorInfo(
            str(value.name),
            value.dtype,
            tuple(size if isinstance(size, int) else str(size) for size in value.shape),
            value.name in graph.defaults,
        )
        for value in graph.inputs
    ]
