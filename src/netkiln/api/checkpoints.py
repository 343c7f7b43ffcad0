"""A `transformers` checkpoint as a source. PyTorch takes seconds to import, so a cached one does without."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from netkiln.base.errors import FileError
from netkiln.base.extras import missing_extra
from netkiln.base.lazy import cached_property
from netkiln.base.pages import release_free_memory
from netkiln.frontends.aten import TRACING
from netkiln.ir import Graph
from netkiln.passes.specialise import specialise

if TYPE_CHECKING:
    from netkiln.api.sources import Request

_READ = ("*.json", "*.jinja", "*.txt", "*.model")


@dataclass(frozen=True)
class CheckpointSource:
    folder: Path

    def __post_init__(self) -> None:
        if not (self.folder / "config.json").is_file() and not (self.folder / "modules.json").is_file():
            raise FileError(f"'{self.folder}' is a folder, but not a checkpoint: it has no config.json")

    @cached_property
    def digest(self) -> list[str]:
        """Hashing the weights would take as long as loading them, so their files' identities stand for them."""
        parts = _versions()
        try:
            for path in self._files(_READ):
                parts += [str(path.relative_to(self.folder)), hashlib.sha256(path.read_bytes()).hexdigest()]
            for path in self._files(["*.safetensors"]):
                status = path.stat()
                parts.append(
                    str((path.resolve(), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
                )
        except OSError as error:
            raise FileError(f"cannot read '{error.filename}': {error.strerror}") from None
        return parts

    def _files(self, patterns: "list[str] | tuple[str, ...]") -> list[Path]:
        return sorted(path for each in patterns for depth in ("", "*/") for path in self.folder.glob(depth + each))

    @cached_property
    def _graph(self) -> Graph:
        _versions()
        with TRACING:
            from netkiln.frontends.checkpoint import import_checkpoint

            graph = import_checkpoint(self.folder)
        release_free_memory()  # of the trace
        return graph

    def graph(self, request: "Request") -> Graph:
        return specialise(self._graph, request.shapes, request.outputs)

    def operators(self) -> Counter[str]:
        return Counter(node.op.name for node in self._graph.nodes)


def _versions() -> list[str]:
    try:
        return [metadata.version(name) for name in ("torch", "transformers")]
    except metadata.PackageNotFoundError:
        raise missing_extra("checkpoints", "compiling a checkpoint") from None
