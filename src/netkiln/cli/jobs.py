"""What `run`, `check` and `bench` share: a model, its inputs, and the place where it runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import netkiln as nk
from netkiln.base.dtypes import Array
from netkiln.cli.arrays import InputFiles
from netkiln.cli.boards import board_at
from netkiln.cli.display import progress
from netkiln.cli.options import Compiling, Running
from netkiln.cli.parsing import parse_preprocessing
from netkiln.cli.sources import ModelFile

if TYPE_CHECKING:
    from netkiln.remote.board import Board


@dataclass(frozen=True)
class Job:
    file: ModelFile
    inputs: InputFiles
    threads: int | None
    board: "Board | None"

    @property
    def target(self) -> str:
        return self.board.target if self.board else "host"

    def open_model(self) -> nk.Model:
        file = self.file
        if self.board:
            with progress(f"Compiling {file.name} for {self.target}"):
                model = file.path if file.is_compiled else file.compile(self.target)
            # No spinner here: ssh may ask for a password.
            return self.board.load(model, threads=self.threads)
        if file.is_compiled:
            return nk.load(file.path, threads=self.threads)
        with progress(f"Compiling {file.name}"):
            return file.compile(threads=self.threads)

    def graph_behind(self, model: nk.Model, inputs: Mapping[str, Array]) -> nk.Graph:
        """The graph that `model` has run on these inputs."""
        from netkiln.api.on_demand import OnDemandModel

        return self.file.graph(model.request_for(inputs) if isinstance(model, OnDemandModel) else None)


@contextmanager
def open_job(model: Path, compiling: Compiling, running: Running) -> Iterator[Job]:
    texts = [*(running.inputs or []), *(running.more_inputs or [])]
    inputs = InputFiles(texts, parse_preprocessing(*running.pictures))
    file = ModelFile(model, compiling)
    with board_at(running.on, running.timeout) as board:
        yield Job(file, inputs, running.threads, board)
