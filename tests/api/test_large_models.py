"""A large model's weights are mapped, and packed one at a time."""

import io
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import netkiln as nk
from netkiln.api.compiling import make_request
from netkiln.api.sources import graph_of, open_source
from netkiln.frontends.onnx.large_files import read_without_weights
from tests.frontends.onnx_models import floats, make_model

X = floats(2, 1024)
PEAK = """
import sys, netkiln as nk
from netkiln.demo import MODEL_PATH
def peak():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
nk.compile(MODEL_PATH, cache=False)
before = peak()
nk.compile(sys.argv[1], cache=False)
print(peak() - before)
"""


def layers(count, *more, width=1024):
    weights = {f"w{n}": floats(width, width, seed=n) / 32 for n in range(count)}
    nodes = [helper.make_node("Gemm", [f"x{n}", f"w{n}"], [f"x{n + 1}"], transB=n % 2) for n in range(count)]
    inputs = {"x0": X[:, :width], **({"axes": np.array([0])} if more else {})}
    return make_model([*nodes, *more], inputs, ["y" if more else f"x{count}"], {**weights, "unused": floats(3)})


def expected_of(count):
    x = X
    for n in range(count):
        x = x @ (floats(1024, 1024, seed=n).T if n % 2 else floats(1024, 1024, seed=n)) / 32
    return x


@pytest.mark.parametrize("is_external", [False, True])
def test_the_peak_is_little_more_than_the_weights(is_external, tmp_path):
    onnx.save(layers(32), path := tmp_path / "model.onnx", save_as_external_data=is_external, location="weights")
    growth = int(subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, check=True).stdout)
    assert growth < 1.3 * 32 * 2**22
    graph = graph_of(open_source(path), make_request(None))
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    np.testing.assert_allclose(nk.compile(graph).run({"x0": X})["x32"], expected_of(32), atol=1e-4)


def test_a_model_that_compiles_as_it_runs_outlives_its_file(tmp_path):
    onnx.save(layers(17, helper.make_node("Unsqueeze", ["x17", "axes"], ["y"])), path := tmp_path / "model.onnx")
    model = nk.compile(path, cache=False)
    path.unlink()
    np.testing.assert_allclose(model.run({"x0": X, "axes": [0]})["y"], expected_of(17)[None], atol=1e-4)


def test_a_programs_tied_weights_are_stored_once():
    table, head = torch.nn.Embedding(20_000, 1024), torch.nn.Linear(1024, 20_000)
    head.weight, ids = table.weight, torch.tensor([3, 19_999])
    model = nk.compile(torch.export.export(torch.nn.Sequential(table, head), (ids,)), cache=False)
    assert model.artifact.weights.nbytes < 1.01 * table.weight.nbytes
    np.testing.assert_allclose(model.run({"input": ids.numpy()})["output"], head(table(ids)).detach(), atol=1e-2)


SERIALIZED = layers(2, width=128).SerializeToString()


@given(st.one_of(st.integers(0, 150), st.integers(-150, -1)), st.integers(0, 255), st.booleans())
def test_the_reader_agrees_with_protobufs_or_refuses(position, byte, truncates):
    data = bytearray(SERIALIZED[:position] if truncates else SERIALIZED)
    if not truncates:
        data[position] = byte
    try:
        model = read_without_weights(io.BytesIO(data), len(data), "model.onnx")
    except (DecodeError, UnicodeDecodeError):
        assert data != SERIALIZED
        return
    for tensor in filter(onnx.external_data_helper.uses_external_data, model.graph.initializer):
        _, offset, length = (each.value for each in tensor.external_data)
        tensor.raw_data = bytes(data[int(offset) :][: int(length)])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    assert model == onnx.ModelProto.FromString(bytes(data))
