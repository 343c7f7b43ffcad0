"""The command `bench`."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from netkiln.api.model import ArtifactModel, CompiledModel, Model
from netkiln.base.dtypes import Array
from netkiln.cli.arrays import inputs_for
from netkiln.cli.display import node_list, note, progress, say, say_json, say_table
from netkiln.cli.jobs import Job
from netkiln.cli.outputs import check_outputs
from netkiln.cli.rates import is_decoder, token_rates
from netkiln.formats.kiln import Manifest
from netkiln.ir.types import format_shape
from netkiln.report.profile import median_times
from netkiln.report.trace import write_trace

if TYPE_CHECKING:
    from netkiln.remote.model import RemoteModel

_MOST_PROFILED_RUNS = 200


@dataclass(frozen=True)
class Measurement:
    manifest: Manifest
    shapes: dict[str, tuple[int, ...]]
    threads: int
    is_local: bool
    times: list[float]
    timers: Array  # for each profiled run and each kernel: nanoseconds and operations

    @property
    def milliseconds(self) -> dict[str, float]:
        return dict(zip(("min", "median", "p90"), np.percentile(self.times, [0, 50, 90]).tolist(), strict=True))


def milliseconds_of(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call in about `seconds`, after one that warms up."""
    call()
    times, deadline = list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def measure(model: Model, inputs: Mapping[str, Array], seconds: float, *, is_local: bool, profile: bool) -> Measurement:
    ready = model._compiled_for(inputs) if is_local else cast("RemoteModel", model)
    with progress("Measuring"):
        if isinstance(ready, CompiledModel):
            times = milliseconds_of(lambda: model.run(inputs), seconds)
        else:
            times = ready.time(inputs, seconds)
        timers = _kernel_timers(ready, inputs, min(len(times), _MOST_PROFILED_RUNS) if profile else 0)
    shapes = {name: array.shape for name, array in inputs.items()}
    return Measurement(ready.artifact.manifest, shapes, ready.threads, is_local, times, timers)


def _kernel_timers(model: "CompiledModel | RemoteModel", inputs: Mapping[str, Array], runs: int) -> Array:
    if not isinstance(model, CompiledModel):
        return model._kernel_timers(inputs, runs)
    timers = np.zeros((runs, len(model.artifact.manifest.kernels), 2), np.int64)
    for row in timers:
        model._run(inputs, timers=row)
    return timers


def bench_model(job: Job, seconds: float, profile: bool, html: Path | None, trace: Path | None, as_json: bool) -> None:
    check_outputs(job.file.path, html, trace)
    model = job.open_model()
    inputs = inputs_for(model, job.inputs, job.file.shapes)
    run = measure(model, inputs, seconds, is_local=not job.board, profile=bool(profile or html or trace))
    report = {"shapes": run.shapes, "threads": run.threads, "runs": len(run.times), "milliseconds": run.milliseconds}
    if isinstance(model, ArtifactModel) and is_decoder(run.manifest):
        with progress("Measuring prompts and steps"):
            report["decoder"] = token_rates(model, seconds)
    if profile:
        kernels = zip(run.manifest.kernels, median_times(run.timers), strict=True)
        report["kernels"] = [{**kernel._asdict(), **time._asdict()} for kernel, time in kernels]
    (say_json if as_json else _say_report)(report)
    if trace:
        write_trace(job.file.name, run.manifest.kernels, run.timers, trace)
        note(f"Wrote {trace}")
    if html:
        from netkiln.cli.pages import save_page

        with progress("Tracing the graph"):
            build = None if job.file.is_compiled else job.file.build(job.graph_behind(model, inputs), job.target)
        save_page(html, job.file, build, run.manifest, run)


def _say_report(report: dict[str, Any]) -> None:
    if kernels := report.get("kernels"):
        total = sum(each["milliseconds"] for each in kernels) or 1
        rows = [
            (
                f"{each['milliseconds']:.3f}",
                f"{each['milliseconds'] / total:.1%}",
                f"{each['gflops']:.1f}" if each["gflops"] else "",
                each["kind"],
                each["result_type"],
                node_list(each["nodes"], 3),
            )
            for each in kernels
        ]
        say_table(["ms", "Share", "GFLOP/s", "Kernel", "Result", "Nodes"], rows, right=["ms", "Share", "GFLOP/s"])
        say()
    say("Inputs: " + ", ".join(f"{name} {format_shape(shape)}" for name, shape in report["shapes"].items()))
    times = ", ".join(f"{name} {value:.3f} ms" for name, value in report["milliseconds"].items())
    say(f"Latency: {times} ({report['runs']} runs, threads: {report['threads']})")
    if rates := report.get("decoder"):
        say(f"Prompt: {rates['prompt_per_second']:.1f} tokens/s, for {rates['prompt_tokens']} tokens")
        say(f"Step: {rates['steps_per_second']:.1f} tokens/s, after {rates['step_after']} tokens")
