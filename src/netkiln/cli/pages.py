"""The option `--html`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from netkiln.cli.display import byte_text, note, progress
from netkiln.cli.sources import ModelFile, calibration_beside
from netkiln.formats import calibration
from netkiln.formats.kiln import Manifest
from netkiln.ir.types import format_shape
from netkiln.quant.report import layer_report
from netkiln.report.flow import flow_of
from netkiln.report.page import write_page
from netkiln.report.peaks import measure_peaks
from netkiln.report.profile import Profile, median_times

if TYPE_CHECKING:
    from netkiln.cli.timing import Measurement
    from netkiln.compiler import Build


def save_page(path: Path, file: ModelFile, build: "Build | None", manifest: Manifest, run: "Measurement | str") -> None:
    """`run` may be the reason why there was none."""
    facts = {"Target": manifest.target, "Kernels": str(len(manifest.kernels))}
    remarks = [] if build else ["A .kiln file holds no graph. Give the original model to see edges and a roofline."]
    if build:
        facts["Precision"] = f"int8 and {file.precision}" if file.options.calibration else file.precision
        facts["Weights"] = byte_text(build.planned.weight_bytes)
    times, peaks, shapes = [], None, {}
    if isinstance(run, str):
        remarks.append(f"Nothing was timed: {run}")
    else:
        times, shapes = median_times(run.timers), run.shapes
        facts["Inputs"] = ", ".join(f"{name} {format_shape(shape)}" for name, shape in shapes.items()) or "none"
        facts["Latency"] = f"{run.milliseconds['median']:.3f} ms, the median of {len(run.times)} runs"
        facts["Threads"] = str(run.threads)
        if build and run.is_local:
            with progress("Measuring this machine's limits"):
                peaks = measure_peaks(run.threads)
        elif build:
            remarks.append("The roofline has no limits, because a board's are not measured.")
    layers = []
    if calibration_path := _calibration_of(file, manifest):
        facts["Calibration"] = str(calibration_path)
        layers = [layer_report(*each) for each in calibration.read(calibration_path).layers.items()]
    flow = flow_of(build, shapes) if build else None
    write_page(Profile(file.name, manifest, facts, remarks, flow, times, peaks, layers), path)
    note(f"Wrote {path}")


def _calibration_of(file: ModelFile, manifest: Manifest) -> Path | None:
    if not file.is_compiled:
        return file.options.calibration
    # A float model may since have been compiled to the same name.
    has_bytes = any(kernel.result_type.startswith("uint8") for kernel in manifest.kernels)
    beside = calibration_beside(file.path)
    return beside if has_bytes and os.path.isfile(beside) else None
