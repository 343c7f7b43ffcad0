"""`nk.connect`."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from netkiln.api.hub import local_file
from netkiln.api.model import ArtifactModel, Model, thread_count
from netkiln.base.errors import InputError
from netkiln.base.files import PathLike
from netkiln.formats import kiln
from netkiln.formats.kiln import Artifact
from netkiln.remote.model import RemoteModel
from netkiln.remote.program import runner_program
from netkiln.remote.protocol import BoardError
from netkiln.remote.runner import Runner
from netkiln.remote.transport import Transport
from netkiln.remote.urls import transport_for

DEFAULT_TIMEOUT = 300.0
_LONGEST_TIMEOUT = 10**6
_GRACE_SECONDS = 2  # lets the board's own account of a timeout arrive first
_LEAST_PATIENCE = 15  # a short limit on calls must not cut short a login or a transfer


class Board:
    """Another CPU. Each model that it loads has a process there, until the model or the board is closed."""

    def __init__(self, url: str, transport: Transport, timeout: float) -> None:
        self.url, self._transport, self._timeout = url, transport, timeout
        self._runners, self._is_closed = weakref.WeakSet[Runner](), False
        with self._naming_the_board():
            self._processor = transport.processor()

    @property
    def target(self) -> str:
        """What to compile for."""
        return self._processor.target

    def load(self, model: Model | PathLike, *, threads: int | None = None) -> RemoteModel:
        """Puts a compiled model or a `.kiln` file on the board. `threads` defaults to one for each of its CPUs."""
        if self._is_closed:
            raise BoardError(f"the connection to {self.url} is closed")
        artifact, threads = _artifact_of(model), None if threads is None else thread_count(threads)
        self._processor.check_runs(artifact.manifest)
        program = runner_program(artifact)
        with self._naming_the_board():
            channel, program_bytes = self._transport.start(program, _patience(self._timeout))
        runner = Runner(channel, artifact, self.url)
        self._runners.add(runner)
        return RemoteModel(artifact, runner, program_bytes + runner.set_up(threads, self._timeout))

    def close(self) -> None:
        self._is_closed = True
        for runner in list(self._runners):
            runner.close("the board was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<netkiln board {self.url}: {self.target}>"

    @contextmanager
    def _naming_the_board(self) -> Iterator[None]:
        try:
            yield
        except BoardError as error:
            raise BoardError(f"{self.url}: {error}") from None


def _patience(timeout: float) -> float:
    """The seconds to wait for any answer."""
    return max(timeout + _GRACE_SECONDS, _LEAST_PATIENCE)


def _artifact_of(model: Model | PathLike) -> Artifact:
    if isinstance(model, str | os.PathLike):
        return kiln.read(local_file(model))
    if isinstance(model, ArtifactModel):
        return model.artifact
    if isinstance(model, Model):
        raise InputError("this model compiles as it runs, so it cannot go on a board")
    raise InputError(f"a board loads a .kiln file or nk.compile(..., target=board.target), not {type(model).__name__}")


def connect(url: str, *, timeout: float = DEFAULT_TIMEOUT) -> Board:
    """Reaches `qemu://ARCH`, `ssh://[user@]host[:port][/folder]`, or `netkiln agent` at `tcp://host[:port]`.

    A call that takes over `timeout` seconds on the board is stopped. The agent's token comes from NETKILN_TOKEN.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout <= _LONGEST_TIMEOUT:
        raise InputError(f"timeout must be above 0 and at most {_LONGEST_TIMEOUT:,} seconds, not {timeout!r}")
    return Board(url, transport_for(url, _patience(timeout)), timeout)
