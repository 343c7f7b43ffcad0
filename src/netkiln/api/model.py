"""A model that is ready to run."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from netkiln.api.hub import local_file
from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.files import PathLike
from netkiln.base.lazy import cached_property
from netkiln.base.limits import MAX_THREADS
from netkiln.base.pages import in_pieces, is_mapped, joined
from netkiln.formats import kiln
from netkiln.formats.kiln import Artifact, TensorInfo
from netkiln.runtime.edges import EdgeMapper
from netkiln.runtime.executable import Executable
from netkiln.runtime.session import Callee, Session, step_sessions


class Model:
    """What `nk.compile` and `nk.load` return. Threads may share one."""

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Each has a `name`, a `dtype`, a `shape` in which a string is a size that may vary, and `optional`."""
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        raise NotImplementedError

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the graph's order. The arrays are the caller's to keep."""
        return self._run(inputs)

    def session(self) -> Session:
        """Keeps the model's state from one run to the next. `run` on the model itself starts afresh each time."""
        return Session(self._callee())

    def step(self, sessions: Sequence[Session], inputs: Sequence[Mapping[str, Any]]) -> list[dict[str, Array]]:
        """Runs each session on its own inputs. A decoder takes them all in one call, and reads its weights once."""
        return step_sessions(self._callee(), sessions, inputs)

    def save(self, path: PathLike) -> None:
        """Writes a `.kiln` file. If that fails, a file that was there stays whole."""
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model holds native code and cannot be pickled or copied; use model.save and nk.load")

    def _run(self, inputs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """With the options of `Executable.run`."""
        return self._compiled_for(inputs)._run(inputs, **options)

    def _callee(self) -> Callee:
        raise NotImplementedError

    def _compiled_for(self, inputs: Mapping[str, Any]) -> "CompiledModel":
        raise NotImplementedError


class ArtifactModel(Model):
    """A model that is compiled already, wherever it runs."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        self.artifact, self.threads, manifest = artifact, threads, artifact.manifest
        self._edges = (
            EdgeMapper(manifest.edges, manifest.user_inputs, manifest.user_outputs) if manifest.edges else None
        )

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._edges.inputs if self._edges else self.artifact.manifest.user_inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._edges.outputs if self._edges else self.artifact.manifest.user_outputs

    def save(self, path: PathLike) -> None:
        kiln.write(self.artifact, path)


class CompiledModel(ArtifactModel):
    @cached_property
    def executable(self) -> Executable:
        """Loaded on first use, because a model for another CPU can still be saved."""
        if is_mapped(weights := self.artifact.weights):  # huge pages are quicker to read
            self.artifact = replace(self.artifact, weights=joined(in_pieces(weights), len(weights)))
        return Executable(self.artifact, self.threads)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        return self._edges.run(self.executable.run, inputs) if self._edges else self.executable.run(inputs)

    def _run(self, inputs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        if self._edges:
            return self._edges.run(self.executable.run, inputs, **options)
        return self.executable.run(inputs, **options)

    def _callee(self) -> Callee:
        return self.executable

    def _compiled_for(self, inputs: Mapping[str, Any]) -> "CompiledModel":
        return self

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(each.name for each in side) for side in (self.inputs, self.outputs))
        return f"<netkiln model for {self.artifact.manifest.target}: ({inputs}) -> ({outputs})>"


def thread_count(threads: int | None) -> int:
    if threads is None:
        return system.default_threads()
    if not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return operator.index(threads)


def load(path: PathLike, *, threads: int | None = None) -> Model:
    """Opens a `.kiln` file. It holds native code, so load only files that you trust.

    `threads` caps each call. The default is one for each core that the process may use.
    """
    model = CompiledModel(kiln.read(local_file(path)), thread_count(threads))
    _ = model.executable  # so that a model for another CPU fails here
    return model
