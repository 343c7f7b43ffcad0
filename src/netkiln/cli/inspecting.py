"""The command `inspect`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netkiln.api.model import CompiledModel, thread_count
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.cli.arrays import NO_FILES, inputs_for
from netkiln.cli.display import byte_text, node_list, progress, say, say_json, say_table
from netkiln.cli.outputs import check_outputs
from netkiln.cli.sources import ModelFile
from netkiln.cli.timing import Measurement, measure
from netkiln.formats import kiln
from netkiln.formats.kiln import Manifest, TensorInfo
from netkiln.ir.types import format_shape
from netkiln.runtime.loader import check_runs_here

if TYPE_CHECKING:
    from netkiln.compiler import Build

_STAGES = ("imported", "optimised", "lowered", "fused", "selected", "planned", "emitted")
_MEASURING_SECONDS = 0.3


def inspect_model(file: ModelFile, target: str, stage: str | None, html: Path | None, as_json: bool) -> None:
    if stage not in (None, *_STAGES):
        raise InputError(f"--graph takes {', '.join(_STAGES)}, not '{stage}'")
    check_outputs(file.path, html)
    show = say_json if as_json else _say_report
    if stage is None and file.is_compiled:
        artifact = kiln.read(file.path)
        build, manifest = None, artifact.manifest
        show(_report(manifest, artifact.weights.nbytes, None))
    else:
        with progress(f"Reading {file.name}"):
            build = file.build(graph := file.graph(), target)
        manifest = build.manifest()
        if stage:
            say(str(graph if stage == "imported" else getattr(build, stage)))
        else:
            show(_report(manifest, build.planned.weight_bytes, file.source.operators()))
    if html:
        from netkiln.cli.pages import save_page

        save_page(html, file, build, manifest, _try_running(file, build))


def _try_running(file: ModelFile, build: "Build | None") -> Measurement | str:
    """On made-up inputs. Gives the reason if that cannot be done."""
    if build is None:
        return "inspect does not run the code in a .kiln file; netkiln bench --html does."
    try:
        check_runs_here(build.manifest())
        with progress(f"Compiling {file.name}"):
            model = CompiledModel(build.artifact(), thread_count(None))
        inputs = inputs_for(model, NO_FILES, file.shapes)
        return measure(model, inputs, _MEASURING_SECONDS, is_local=True, profile=True)
    except (InputError, UnsupportedError) as error:
        return f"{error} netkiln bench --html takes --input and --on."


def _report(manifest: Manifest, weight_bytes: int, operators: Counter[str] | None) -> dict[str, Any]:
    def describe(tensor: TensorInfo) -> dict[str, Any]:
        return {**tensor._asdict(), "dtype": tensor.dtype.name}

    return {
        "target": manifest.target,
        "inputs": list(map(describe, manifest.user_inputs)),
        "outputs": list(map(describe, manifest.user_outputs)),
        "operators": None if operators is None else dict(operators.most_common()),
        "kernels": [kernel._asdict() for kernel in manifest.kernels],
        "memory": {"weight_bytes": weight_bytes, "arena_bytes": manifest.arena_bytes},
    }


def _say_report(report: dict[str, Any]) -> None:
    for side in ("input", "output"):
        rows = [
            (each["name"], each["dtype"], format_shape(each["shape"]) + " optional" * each["optional"])
            for each in report[f"{side}s"]
        ]
        say_table([side.title(), "Type", "Shape"], rows)
        say()
    if report["operators"]:
        say("Operators: " + ", ".join(f"{name} {count}" for name, count in report["operators"].items()) + "\n")
    kernels = [(each["kind"], each["result_type"], node_list(each["nodes"])) for each in report["kernels"]]
    say_table(["Kernel", "Result", "Fused nodes"], kernels)
    memory = report["memory"]
    arena = "depends on the shapes" if memory["arena_bytes"] is None else byte_text(memory["arena_bytes"])
    say(f"\nTarget: {report['target']}. Kernels: {len(kernels)}.")
    say(f"Weights: {byte_text(memory['weight_bytes'])}. Arena: {arena}.")
