"""A model that runs on a board."""

import os
import secrets
import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln import params
from netkiln.api.model import ArtifactModel
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.files import PathLike
from netkiln.formats.kiln import Artifact, Manifest
from netkiln.remote.runner import Arrays, BoardMemory, Runner
from netkiln.runtime.inputs import check_inputs
from netkiln.runtime.session import Callee, step_sessions, whole_inputs

_BATCH_SECONDS = 0.1  # of calls that one request times
_MOST_CALLS = 10_000


class _BoardCallee:
    """The model's process on the board lasts as long as this, which the model and its sessions hold."""

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self.manifest, self._runner, self.bound = manifest, runner, dict[str, Array]()
        weakref.finalize(self, runner.close)

    def call(
        self, inputs: Mapping[str, Array], reused: Mapping[str, Array], seed: int | None = None
    ) -> dict[str, Array]:
        seed = secrets.randbits(64) if seed is None else seed
        return self._runner.run(self.in_order(inputs), self.in_order(self.bound), seed)

    def in_order(self, inputs: Mapping[str, Array]) -> Arrays:
        return [inputs.get(each.name) for each in self.manifest.inputs]

    def allocate(self, nbytes: int) -> BoardMemory:
        return self._runner.allocate(nbytes)

    def copy_memory(self, destination: int, source: int, nbytes: int) -> None:
        self._runner.copy_memory(destination, source, nbytes)


class RemoteModel(ArtifactModel):
    """What `board.load` returns. Threads may share one, and their calls take turns."""

    def __init__(self, artifact: Artifact, runner: Runner, bytes_sent: int) -> None:
        super().__init__(artifact, runner.threads)
        self.bytes_sent = bytes_sent  # of the program and the weights: 0 if the board had both
        self._runner, self._on_board = runner, _BoardCallee(artifact.manifest, runner)

    def bind(self, inputs: Mapping[str, Any] | PathLike) -> None:
        """Gives inputs, from a dict or a parameter file, the values that they have when a run leaves them out.

        They are copied now, and cross to the board once.
        """
        given = params.load(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        arrays = check_inputs([each._replace(optional=True) for each in self.inputs], given)
        self._on_board.bound = self._on_board.bound | {name: array.copy() for name, array in arrays.items()}

    def run(self, inputs: Mapping[str, Any], *, seed: int | None = None) -> dict[str, Array]:
        """With a `seed`, random operators draw as the reference does."""

        def run_code(tensors: Mapping[str, Any]) -> dict[str, Array]:
            return step_sessions(self._on_board, [self.session()], [tensors], seed=seed)[0]

        return self._edges.run(run_code, inputs) if self._edges else run_code(inputs)

    def time(self, inputs: Mapping[str, Any], seconds: float = 1.0) -> list[float]:
        """The milliseconds of each call in about `seconds`, by the board's clock, after one that warms up."""
        if not isinstance(seconds, int | float) or not 0 <= seconds < np.inf:
            raise InputError(f"seconds must be a number from 0 up, not {seconds!r}")
        arrays, _pages = self._to_repeat(inputs)
        latest = self._runner.time(arrays, arrays, 1)[0, 0]
        times, deadline = list[float](), time.monotonic() + seconds
        while len(times) < 3 or time.monotonic() < deadline:
            calls = int(np.clip(1e9 * _BATCH_SECONDS / max(latest, 1), 1, _MOST_CALLS))
            nanoseconds = self._runner.time(arrays, arrays, calls)[:, 0]
            times += (nanoseconds / 1e6).tolist()
            latest = nanoseconds.mean()
        return times

    def close(self) -> None:
        """Ends the model's process on the board. So does closing the board, or dropping the model."""
        self._runner.close()

    def _kernel_timers(self, inputs: Mapping[str, Any], runs: int) -> Array:
        arrays, _pages = self._to_repeat(inputs)
        rows = [self._runner.time(arrays, arrays, 1, of_kernels=True)[0, 1:] for _ in range(runs)]
        return np.reshape(rows, (runs, len(self.artifact.manifest.kernels), 2))

    def _to_repeat(self, inputs: Mapping[str, Any]) -> tuple[Arrays, object]:
        """New views, which cross once if they are given as bound, and what holds a KV cache for them."""
        arrays, owner = whole_inputs(self.session(), inputs)
        return self._on_board.in_order({name: array.view() for name, array in arrays.items()}), owner

    def _callee(self) -> Callee:
        return self._on_board

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(each.name for each in side) for side in (self.inputs, self.outputs))
        return f"<netkiln model on a board, for {self.artifact.manifest.target}: ({inputs}) -> ({outputs})>"
