"""Builds the files of an export."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from netkiln.base import cpu
from netkiln.base.errors import FileError, InputError
from netkiln.formats import abi
from netkiln.formats.kiln import Artifact
from netkiln.lang import targets
from netkiln.remote import toolchain
from netkiln.remote.export.folder import write_files
from netkiln.remote.export.names import plain_word
from netkiln.remote.export.sources import Sources

_C_FOLDER = Path(__file__).parent / "c"
_WEIGHTS_MAGIC = b"netkiln weights\n"


def default_name(model: Path) -> str:
    name = plain_word(model.stem, "model")
    return f"model_{name}" if name.startswith("netkiln") else name


def export(artifact: Artifact, folder: Path, name: str) -> dict[Path, str]:
    """Writes the files, whose names and C symbols start with `name`. Gives the purpose of each."""
    if not re.fullmatch(r"(?!netkiln)[A-Za-z][A-Za-z0-9_]{0,79}", name):
        raise InputError(
            f"the name {name!r} must be a C identifier of up to 80 characters, starting with a letter but not 'netkiln'"
        )
    purposes = {
        name: "the program, which reads and writes .npy files",
        f"{name}.weights": "the weights, for the program and for the library",
        f"lib{name}.a": "the static library",
        f"{name}.h": "its header",
        f"{name}_example.c": "an example, with its build command",
    }
    _protect_other_files(folder, purposes, folder / f"{name}.weights")
    write_files(folder, _build(artifact, name), program=name)
    return {folder / file: purpose for file, purpose in purposes.items()}


def _build(artifact: Artifact, name: str) -> Mapping[str, Sequence[bytes | memoryview]]:
    manifest, sources = artifact.manifest, Sources(name, artifact.manifest)
    base = targets.resolve(cpu.architecture_of(manifest.triple))
    target, weights_header = replace(base, name=manifest.target, triple=manifest.triple), _weights_header(artifact)
    binding = sources.binding(weights_header, len(weights_header) + artifact.weights.nbytes)
    # What all models share is in members of its own, which a linker takes from the first library only.
    members = {
        "model.o": artifact.code.replace(f"{abi.ENTRY}\0".encode(), f"{sources.entry_symbol}\0".encode()),
        "binding.o": toolchain.compile_c(target, _C_FOLDER / "binding.c", text=binding),
        "library.o": toolchain.compile_c(target, _C_FOLDER / "library.c"),
        "runtime.o": toolchain.compile_c(target, toolchain.RUNTIME),
        "pool.o": artifact.pool_code,
    }
    if sources.manifest.has_state:
        members["session.o"] = toolchain.compile_c(target, _C_FOLDER / "session.c")
    main = toolchain.compile_c(target, _C_FOLDER / "program.c", sources.program_macros)
    return {
        name: [toolchain.link(target, [_C_FOLDER / "npy.c"], [main, *members.values()])],
        f"{name}.weights": [weights_header, artifact.weights.data],
        f"lib{name}.a": [toolchain.archive(members)],
        f"{name}.h": [sources.header().encode()],
        f"{name}_example.c": [sources.example([*toolchain.target_flags(target), *toolchain.LINK_FLAGS]).encode()],
    }


def _weights_header(artifact: Artifact) -> bytes:
    """Ties the file to the code, which would read another model's weights out of bounds."""
    digest = hashlib.sha256(artifact.code)
    digest.update(artifact.weights.data)
    return (_WEIGHTS_MAGIC + digest.digest()).ljust(abi.ALIGNMENT, b"\0")


def _protect_other_files(folder: Path, names: Iterable[str], weights: Path) -> None:
    """Only an earlier export may be replaced, which its weights give away."""
    is_export = False
    if os.path.isfile(weights):
        with suppress(OSError), open(weights, "rb") as file:
            is_export = file.read(len(_WEIGHTS_MAGIC)) == _WEIGHTS_MAGIC
    for path in (folder / name for name in names):
        if os.path.isdir(path) or (os.path.lexists(path) and not is_export):
            raise FileError(f"'{path}' is in the way, and is not from an export. Choose another folder or --name.")
