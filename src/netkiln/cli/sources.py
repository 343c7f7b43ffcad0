"""What MODEL and `--calibration` name together. The compiler is imported only if there is something to compile."""

from pathlib import Path

import netkiln as nk
from netkiln.base.errors import InputError
from netkiln.cli.arrays import Shapes
from netkiln.formats.kiln import is_kiln


def is_compiled(path: Path, calibration: Path | None) -> bool:
    compiled = path.suffix == ".kiln" or is_kiln(path)
    if compiled and calibration:
        raise InputError(f"'{path}' is compiled already, so --calibration cannot change it. Give the original.")
    return compiled


def compile_file(
    path: Path, shapes: Shapes, calibration: Path | None, target: str = "host", threads: int | None = None
) -> nk.Model:
    if calibration is None:
        return nk.compile(path, target=target, shapes=shapes, threads=threads)
    return nk.compile(with_calibration(read_graph(path, shapes), calibration), target=target, threads=threads)


def read_graph(path: Path, shapes: Shapes) -> nk.Graph:
    from netkiln.api.compiling import make_request
    from netkiln.api.sources import open_source

    return open_source(path).graph(make_request(shapes))


def with_calibration(graph: nk.Graph, path: Path | None) -> nk.Graph:
    if path is None:
        return graph
    from netkiln.formats import calibration
    from netkiln.quant.apply import apply

    calibrated = calibration.read(path)
    try:
        return apply(graph, calibrated)
    except InputError as error:
        raise InputError(f"'{path}': {error}") from None
