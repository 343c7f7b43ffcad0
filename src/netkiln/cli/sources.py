"""What MODEL and the options for compiling name together. The compiler is imported only if it is needed."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import netkiln as nk
from netkiln.api.hub import hub_address, local_file
from netkiln.base.dtypes import as_dtype
from netkiln.base.errors import InputError
from netkiln.base.lazy import cached_property
from netkiln.cli.operators import load_operators
from netkiln.cli.options import Compiling
from netkiln.cli.parsing import parse_shapes, parse_state
from netkiln.formats import calibration
from netkiln.formats.kiln import is_kiln

if TYPE_CHECKING:
    from netkiln.api.sources import Request, Source
    from netkiln.compiler import Build


class ModelFile:
    def __init__(self, given: Path, options: Compiling) -> None:
        self.options, self.shapes = options, parse_shapes(options.shape or [])
        self.precision = "float32" if options.precision is None else options.precision
        self.state = parse_state(options.state) if options.state else None
        if options.calibration and options.weights:
            raise InputError("--calibration and --weights are two ways to quantize. Give one of them.")
        load_operators(options.operators)
        self.name = hub_address(given) or str(given)
        self.path = Path(local_file(given))

    @cached_property
    def is_compiled(self) -> bool:
        compiled = not self.path.is_dir() and (self.path.suffix == ".kiln" or is_kiln(self.path))
        for flag in ("calibration", "precision", "weights", "state"):
            if compiled and getattr(self.options, flag):
                raise InputError(f"'{self.name}' is compiled already, so --{flag} cannot change it. Give the original.")
        return compiled

    @cached_property
    def source(self) -> "Source":
        from netkiln.api.sources import open_source

        return open_source(self.path)

    def compile(self, target: str = "host", threads: int | None = None) -> nk.Model:
        compile = partial(nk.compile, target=target, threads=threads, precision=self.precision)
        if self.options.calibration:
            return compile(self.graph())
        return compile(self.path, shapes=self.shapes, weights=self.options.weights, state=self.state)

    def graph(self, request: "Request | None" = None) -> nk.Graph:
        from netkiln.api.compiling import make_request
        from netkiln.api.sources import graph_of

        request = request or make_request(self.shapes, weights=self.options.weights, state=self.state)
        graph = graph_of(self.source, request)
        if (path := self.options.calibration) is None:
            return graph
        from netkiln.quant.apply import apply

        calibrated = calibration.read(path)
        try:
            return apply(graph, calibrated)
        except InputError as error:
            raise InputError(f"'{path}': {error}") from None

    def build(self, graph: nk.Graph, target: str) -> "Build":
        from netkiln.api.compiling import target_for
        from netkiln.compiler import Build

        return Build(graph, target_for(target, self.precision), as_dtype(self.precision))


def calibration_beside(compiled: Path) -> Path:
    """Where `netkiln quantize` puts it."""
    return compiled.with_name(f"{compiled.stem}.calibration.json")
