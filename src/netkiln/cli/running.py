"""The commands `compile` and `run`."""

from pathlib import Path

import numpy as np

from netkiln.base import dtypes
from netkiln.cli.arrays import read_inputs
from netkiln.cli.display import byte_text, progress, say, say_json
from netkiln.cli.jobs import Job
from netkiln.cli.outputs import check_outputs, write_outputs
from netkiln.cli.sources import ModelFile
from netkiln.ir.types import format_shape


def compile_model(file: ModelFile, output: Path, target: str) -> None:
    check_outputs(file.path, output)
    with progress(f"Compiling {file.name}"):
        file.compile(target).save(output)
    say(f"Wrote {output} ({byte_text(output.stat().st_size)})")


def run_model(job: Job, output: Path | None, as_json: bool) -> None:
    check_outputs(job.file.path, output)
    model = job.open_model()
    results = model.run(read_inputs(job.inputs, model.inputs))
    if output:
        write_outputs(results, output)
    # Python's own numbers can be printed and put in JSON, whatever the dtype.
    plain = {name: array.astype(dtypes.arithmetic_dtype(array.dtype)) for name, array in results.items()}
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
