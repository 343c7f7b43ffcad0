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
from netkiln.formats.kiln import Artifact
from netkiln.remote.runner import Arrays, Runner
from netkiln.runtime.inputs import check_inputs

_BATCH_SECONDS = 0.1  # of calls that one request times
_MOST_CALLS = 10_000


class RemoteModel(ArtifactModel):
    """What `board.load` returns. Threads may share one, and their calls take turns."""

    def __init__(self, artifact: Artifact, runner: Runner, bytes_sent: int) -> None:
        super().__init__(artifact, runner.threads)
        self.bytes_sent = bytes_sent  # of the program and the weights: 0 if the board had both
        self._runner, self._bound = runner, dict[str, Array]()
        weakref.finalize(self, runner.close)

    def bind(self, inputs: Mapping[str, Any] | PathLike) -> None:
        """Gives inputs, from a dict or a parameter file, the values that they have when a run leaves them out.

        They are copied now, and cross to the board once.
        """
        given = params.load(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        arrays = check_inputs([each._replace(optional=True) for each in self.inputs], given)
        self._bound = self._bound | {name: array.copy() for name, array in arrays.items()}

    def run(self, inputs: Mapping[str, Any], *, seed: int | None = None) -> dict[str, Array]:
        """With a `seed`, random operators draw as the reference does."""
        return self._runner.run(*self._arrays(inputs), secrets.randbits(64) if seed is None else seed)

    def time(self, inputs: Mapping[str, Any], seconds: float = 1.0) -> list[float]:
        """The milliseconds of each call in about `seconds`, by the board's clock, after one that warms up."""
        if not isinstance(seconds, int | float) or not 0 <= seconds < np.inf:
            raise InputError(f"seconds must be a number from 0 up, not {seconds!r}")
        arrays, bound = self._arrays(inputs)
        arrays = bound = [None if each is None else each.view() for each in arrays]  # so that they cross once
        latest = self._runner.time(arrays, bound, 1)[0, 0]
        times, deadline = list[float](), time.monotonic() + seconds
        while len(times) < 3 or time.monotonic() < deadline:
            calls = int(np.clip(1e9 * _BATCH_SECONDS / max(latest, 1), 1, _MOST_CALLS))
            nanoseconds = self._runner.time(arrays, bound, calls)[:, 0]
            times += (nanoseconds / 1e6).tolist()
            latest = nanoseconds.mean()
        return times

    def close(self) -> None:
        """Ends the model's process on the board. So does closing the board, or dropping the model."""
        self._runner.close()

    def _kernel_timers(self, inputs: Mapping[str, Any], runs: int) -> Array:
        arrays = [None if each is None else each.view() for each in self._arrays(inputs)[0]]
        rows = [self._runner.time(arrays, arrays, 1, of_kernels=True)[0, 1:] for _ in range(runs)]
        return np.reshape(rows, (runs, len(self.artifact.manifest.kernels), 2))

    def _arrays(self, inputs: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        """The checked inputs, and those that are bound."""
        bound = self._bound
        arrays = check_inputs(self.inputs, {**bound, **inputs} if isinstance(inputs, Mapping) else inputs)
        return [arrays.get(each.name) for each in self.inputs], [bound.get(each.name) for each in self.inputs]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(each.name for each in side) for side in (self.inputs, self.outputs))
        return f"<netkiln model on a board, for {self.artifact.manifest.target}: ({inputs}) -> ({outputs})>"
