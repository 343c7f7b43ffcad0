"""The command `export`."""

from pathlib import Path

from netkiln.api.model import CompiledModel
from netkiln.base.cpu import architecture_of
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.cli.display import byte_text, progress, say_table
from netkiln.cli.sources import ModelFile
from netkiln.formats import kiln
from netkiln.formats.kiln import Artifact
from netkiln.lang import targets
from netkiln.remote.export.bundle import default_name, export


def export_model(model: ModelFile, folder: Path, target: str | None, name: str | None) -> None:
    with progress(f"Exporting {model.name}"):
        artifact = _read(model, target) if model.is_compiled else _compile(model, target or "host")
        purposes = export(artifact, folder, default_name(model.path) if name is None else name)
    rows = [(file, byte_text(file.stat().st_size), purpose) for file, purpose in purposes.items()]
    say_table(["File", "Size", f"For {artifact.manifest.target}"], rows, right=["Size"])


def _compile(file: ModelFile, target: str) -> Artifact:
    model = file.compile(target)
    if not isinstance(model, CompiledModel):
        raise UnsupportedError(
            f"'{file.name}' cannot be exported: its code depends on its inputs, so it compiles as it runs. "
            "--shape may help."
        )
    return model.artifact


def _read(file: ModelFile, target: str | None) -> Artifact:
    artifact = kiln.read(file.path)
    manifest = artifact.manifest
    if file.shapes:
        raise InputError(f"'{file.name}' is compiled already, so --shape cannot change it. Export the original.")
    if target is not None:
        wanted = targets.resolve(target)
        # An earlier release may have given the same target fewer features, and bfloat16 gives it more.
        allowed = targets.with_bfloat16(wanted).features
        is_namesake = manifest.target == wanted.name and set(manifest.features) <= set(allowed)
        is_same = is_namesake or set(manifest.features) == set(wanted.features)
        if wanted.architecture != architecture_of(manifest.triple) or not is_same:
            raise InputError(
                f"'{file.name}' is compiled for {manifest.target}, not {wanted.name}. Export the original."
            )
    return artifact
