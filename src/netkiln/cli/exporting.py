"""The command `export`."""

from collections.abc import Sequence
from pathlib import Path

from netkiln.api.model import CompiledModel
from netkiln.base.cpu import architecture_of
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.cli.arrays import parse_shapes
from netkiln.cli.display import byte_text, progress, say_table
from netkiln.cli.sources import compile_file, is_compiled
from netkiln.formats import kiln
from netkiln.formats.kiln import Artifact
from netkiln.lang import targets
from netkiln.remote.export.bundle import default_name, export


def export_model(
    path: Path, folder: Path, target: str | None, shapes: Sequence[str], calibration: Path | None, name: str | None
) -> None:
    with progress(f"Exporting {path}"):
        is_ready = is_compiled(path, calibration)
        artifact = _read(path, target, shapes) if is_ready else _compile(path, target or "host", shapes, calibration)
        purposes = export(artifact, folder, default_name(path) if name is None else name)
    rows = [(file, byte_text(file.stat().st_size), purpose) for file, purpose in purposes.items()]
    say_table(["File", "Size", f"For {artifact.manifest.target}"], rows, right=["Size"])


def _compile(path: Path, target: str, shapes: Sequence[str], calibration: Path | None) -> Artifact:
    model = compile_file(path, parse_shapes(shapes), calibration, target)
    if not isinstance(model, CompiledModel):
        raise UnsupportedError(
            f"'{path}' cannot be exported: its code depends on its inputs, so it compiles as it runs. --shape may help."
        )
    return model.artifact


def _read(path: Path, target: str | None, shapes: Sequence[str]) -> Artifact:
    artifact = kiln.read(path)
    manifest = artifact.manifest
    if shapes:
        raise InputError(f"'{path}' is compiled already, so --shape cannot change it. Export the original.")
    if target is not None:
        wanted = targets.resolve(target)
        if (wanted.architecture, wanted.features) != (architecture_of(manifest.triple), manifest.features):
            raise InputError(f"'{path}' is compiled for {manifest.target}, not {wanted.name}. Export the original.")
    return artifact
