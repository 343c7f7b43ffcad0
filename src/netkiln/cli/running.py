"""The commands `compile` and `run`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.base import dtypes
from netkiln.base.dtypes import Array
from netkiln.cli.arrays import read_inputs
from netkiln.cli.display import byte_text, progress, say, say_json
from netkiln.cli.jobs import Job
from netkiln.cli.outputs import check_outputs, write_outputs
from netkiln.cli.sources import ModelFile
from netkiln.formats.edges import element_name
from netkiln.ir.types import format_shape


def compile_model(file: ModelFile, output: Path, target: str) -> None:
    check_outputs(file.path, output)
    with progress(f"Compiling {file.name}"):
        file.compile(target).save(output)
    say(f"Wrote {output} ({byte_text(output.stat().st_size)})")


def _as_arrays(results: Mapping[str, Any]) -> dict[str, Array]:
    """Which a file can hold: a dictionary as JSON, and a sequence's tensors one by one."""
    arrays = {}
    for name, result in results.items():
        if isinstance(result, np.ndarray):
            arrays[name] = result.astype(str) if result.dtype.hasobject else result
        elif result and isinstance(result[0], dict):
            arrays[name] = np.array([json.dumps(row) for row in result])
        else:
            arrays |= _as_arrays({element_name(name, n): each for n, each in enumerate(result or ())})
    return arrays


def run_model(job: Job, output: Path | None, as_json: bool) -> None:
    check_outputs(job.file.path, output)
    model = job.open_model()
    results = _as_arrays(model.run(read_inputs(job.inputs, model.inputs)))
    if output:
        write_outputs(results, output)
    # Python's own numbers can be printed and put in JSON, whatever the dtype.
    plain = {
        name: x if x.dtype.kind == "U" else x.astype(dtypes.arithmetic_dtype(x.dtype)) for name, x in results.items()
    }
    if as_json:
        report = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in results.items()}
        for name in () if output else report:
            report[name]["values"] = plain[name].tolist()
        say_json({"outputs": report})
        return
    for name, array in results.items():
        say(f"{name}: {array.dtype} {format_shape(array.shape)}")
        if not output:
            say(np.array2string(plain[name], threshold=200, precision=5, suppress_small=True))
    if output:
        say(f"Wrote {output}")
