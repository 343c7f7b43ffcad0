"""The program that serves a model on a board."""

from netkiln.base import cpu
from netkiln.formats.kiln import Artifact
from netkiln.lang.target import NAMED
from netkiln.remote.toolchain import C_FOLDER, RUNTIME, link

_SOURCES = [RUNTIME, *(C_FOLDER / f"{name}.c" for name in ("runner", "store", "watchdog", "wire"))]


def runner_program(artifact: Artifact) -> bytes:
    """It holds the model's code, but not its weights."""
    architecture = cpu.architecture_of(artifact.manifest.triple)
    base = next(each for each in NAMED.values() if each.architecture == architecture)
    return link(base, _SOURCES, [artifact.code, artifact.pool_code])
