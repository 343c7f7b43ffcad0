"""The command `check`."""

from dataclasses import asdict, replace

from netkiln.api.checking import check
from netkiln.api.compiling import target_for
from netkiln.api.model import CompiledModel, thread_count
from netkiln.base.dtypes import Array, as_dtype
from netkiln.cli.arrays import inputs_for, tensors_for
from netkiln.cli.display import progress, say, say_json, say_table
from netkiln.cli.jobs import Job
from netkiln.formats.kiln import Artifact
from netkiln.runtime.executable import Executable
from netkiln.runtime.inputs import as_native


def check_model(job: Job, as_json: bool) -> bool:
    _ = job.file.source  # so that a .kiln file is refused before it runs
    model, precision = job.open_model(), job.file.precision
    given = inputs_for(model, job.inputs, job.file.shapes)
    with progress("Running the compiled code and the reference"):
        inputs = {each.name: as_native(each, given[each.name]) for each in model.inputs if each.name in given}

        def run(built: Artifact) -> dict[str, Array]:
            if job.board:
                return job.board.load(CompiledModel(built, 1), threads=job.threads).run(inputs, seed=0)
            return Executable(built, thread_count(job.threads)).run(inputs, seed=0)

        graph = job.graph_behind(model, inputs)
        inputs = tensors_for(model, inputs)
        graph = graph.with_traits(replace(graph.traits, edges=""))  # the numbers behind strings are compared
        verdict = check(graph, inputs, target_for(job.target, precision), run, as_dtype(precision))
    if as_json:
        say_json({"agrees": verdict.first is None, **asdict(verdict)})
        return verdict.first is None
    rows = [
        (d.value, f"{d.error:.1e}", f"{d.tolerance:.0e}", "agrees" if d.agrees else "DIFFERS") for d in verdict.outputs
    ]
    say_table(["Output", "Error", "Tolerance", ""], rows)
    if verdict.first:
        where = f"node {verdict.nodes[0]}" if len(verdict.nodes) == 1 else f"the fusion of {', '.join(verdict.nodes)}"
        say(f"\nThe first value that differs is '{verdict.first.value}', by {verdict.first.error:.1e}.")
        say(f"It comes from {where}." if verdict.nodes else "It differs only when no other value is asked for.")
    return verdict.first is None
