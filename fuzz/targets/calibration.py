"""Calibration files, read and then applied to a model whose fingerprints they may keep."""

from dataclasses import replace
from functools import cache

import numpy as np

from fuzz.targets import as_file
from netkiln import ops
from netkiln.formats import calibration
from netkiln.formats.calibration import Activation, Calibration, Layer
from netkiln.ir import Graph
from netkiln.ir.verifier import verify
from netkiln.ops.core import as_array
from netkiln.passes import optimise
from netkiln.quant.apply import apply
from netkiln.quant.sites import Site, find_sites

SPARE_BYTES = 2**23  # for the model's table


@cache
def model() -> Graph:
    """It has a table, a convolution whose input has another reader, and a product."""
    rng = np.random.default_rng(0)
    table, kernel, dense = (rng.standard_normal(shape, np.float32) for shape in [(512, 512), (2, 2, 1, 1), (2, 3)])
    words, x = ops.placeholder("words", [3], "int64"), ops.placeholder("x", [1, 2, 2, 2])
    outputs = {"rows": ops.take(ops.constant(table), words, 0), "y": (ops.conv(x, ops.constant(kernel)) + x) @ dense}
    return optimise(Graph([words, x], outputs))


def seeds() -> list[bytes]:
    def layer(site: Site, mode: calibration.Mode) -> Layer:
        if site.is_table:
            return Layer(site.fingerprint, 0.01)
        activation = Activation("static", 0.02, 3, (1.0, 0.5), replaces_float=True)
        activation = activation if site.is_convolution else replace(activation, mode=mode)
        return Layer(site.fingerprint, 0.01, "", activation, (0.1,) * site.operand.shape[-1], headroom=True)

    files = []
    for mode in ("static", "dynamic", "dynamic-offset"):
        layers = {site.name: layer(site, mode) for site in find_sites(model())}
        calibration.write(Calibration("ifmr", 100, layers), path := as_file(b""))
        files.append(path.read_bytes())
    return files


def parse(data: bytes) -> None:
    graph = apply(model(), calibration.read(as_file(data)))
    try:
        verify(graph)
    except Exception as error:
        raise AssertionError("the calibration was accepted, but its graph is broken") from error
    constants = [as_array(value) for node in graph.nodes for value in node.outputs]
    assert all(np.isfinite(each).all() for each in constants if each is not None)
