"""Programs from `torch.export`, and their files, against eager PyTorch."""

import json
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import netkiln as nk
from tests.cli.conftest import netkiln  # noqa: F401
from tests.serve.test_core import Request, in_event_loop, infer, started


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(function, x, sizes=None):
    return torch.export.export(Function(function).eval(), (x,), dynamic_shapes=[sizes])


def assert_agrees(model, function, x):
    actual = model.run({"x": x.numpy()})
    with torch.no_grad():
        expected = tree_leaves(function(x.clone()))
    torch.testing.assert_close([torch.from_numpy(each) for each in actual.values()], expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)).eval()


@pytest.fixture(scope="module")
def file(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "network/1/model.pt2"
    path.parent.mkdir(parents=True)
    torch.export.save(export(network, torch.randn(3, 16), {0: Dim("batch", max=50)}), path)
    return path


def test_a_file_takes_the_sizes_that_it_was_exported_for(network, file):
    model = nk.compile(file)
    for batch in (0, 1, 50):
        assert_agrees(model, network, torch.randn(batch, 16))
    with pytest.raises(nk.Error, match="the size 51, but the model was exported for at most 50"):
        model.run({"x": np.zeros((51, 16), np.float32)})
    with pytest.raises(nk.Error, match="at most 50"):
        nk.compile(file, shapes={"x": (60, 16)})


def test_sizes_that_follow_from_others():
    def function(x):
        return {"picture": F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear") + x}

    model = nk.compile(export(function, torch.randn(1, 2, 8, 6), {2: 2 * Dim("half", min=2, max=99)}))
    assert [each.name for each in model.outputs] == ["picture"]
    assert_agrees(model, function, torch.randn(1, 2, 14, 6))
    with pytest.raises(nk.Error, match="size 7"):
        model.run({"x": np.zeros((1, 2, 7, 6), np.float32)})


def test_branches_and_sizes_that_depend_on_data():
    def function(x):
        return x[x > 0], torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: -x, [x])

    model = nk.compile(export(function, torch.randn(4)))
    for x in (torch.tensor([1.0, -1, 2, 3]), -torch.ones(4)):
        torch.testing.assert_close(
            [torch.from_numpy(each) for each in model.run({"x": x.numpy()}).values()],
            [x[x > 0], x.sin() if x.sum() > 0 else -x],
        )


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_a_recurrent_layer():
    layer = nn.LSTM(3, 4, bidirectional=True, batch_first=True)
    assert_agrees(nk.compile(export(layer, torch.randn(2, 3, 3))), layer, torch.randn(2, 3, 3))


def test_writing_to_an_input_gives_an_output_on_request():
    program, x = export(lambda x: x.relu_() + 1, torch.randn(2)), np.float32([-1, 2])
    results = nk.compile(program, outputs=["output", "x_updated"]).run({"x": x})
    assert [each.tolist() for each in (*results.values(), x)] == [[1, 3], [0, 2], [-1, 2]]


def test_state_that_no_output_reads_is_left_out():
    norm, x = nn.BatchNorm1d(2), torch.randn(3, 2)
    assert_agrees(nk.compile(torch.export.export(Function(norm), (x,))), norm, x)


def test_a_layer_that_changes_its_buffers_runs_in_a_session():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(9, 9)), torch.randn(3, 9)
    layer.parametrizations.weight[0]._v.normal_()
    session = nk.compile(torch.export.export(layer, (x,))).session()
    for _ in range(3):
        np.testing.assert_allclose(session.run({"input": x.numpy()})["output"], layer(x).detach(), atol=1e-5)


def test_a_module_must_be_exported():
    with pytest.raises(nk.Error, match=r"Pass torch\.export\.export"):
        nk.compile(nn.ReLU())


def test_the_cache_sees_a_change_of_weights():
    layer, x = nn.Linear(2, 2), torch.randn(1, 2)
    program = export(layer, x)
    for _ in range(2):
        assert_agrees(nk.compile(program), layer, x)
        layer.weight.data.add_(1)


def test_the_commands(netkiln, network, file):  # noqa: F811
    x = torch.randn(40, 16)
    (samples := file.parents[3] / "pt2-samples").mkdir()
    np.savez(samples / "x.npz", x=x.numpy())
    assert netkiln("check", file, "--input", samples / "x.npz").status == 0
    assert "addmm" in netkiln("inspect", file).out
    assert netkiln("compile", file, "--target", "aarch64", "-o", "arm.kiln").status == 0
    assert netkiln("quantize", file, "--samples", samples, "-o", "int8.kiln").status == 0
    expected = network(x).detach().numpy()
    assert 0 < abs(nk.load("int8.kiln").run({"x": x.numpy()})["output"] - expected).max() < 0.05 * expected.max()


@in_event_loop
async def test_it_is_served(network, file):
    core, x = await started(file.parents[2]), torch.randn(2, 16)
    response = await infer(core, Request("network", inputs={"x": x.numpy()}))
    torch.testing.assert_close(torch.tensor(response.outputs["output"]), network(x))
    await core.stop()


def rewritten(file, folder, old, new):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(folder / "changed.bin", "w") as target:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return folder / "changed.bin"


def test_a_file_from_a_gpu_under_any_name(network, file, tmp_path):
    devices = [json.dumps({"type": kind, "index": index}).encode() for kind, index in (("cpu", None), ("cuda", 0))]
    assert_agrees(nk.compile(rewritten(file, tmp_path, *devices)), network, torch.randn(2, 16))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "as a pickle"),
        (b"aten.relu.default", b"vendor.relu.default", "vendor.relu"),
        (b'"graph_module"', b'"graph"', "is damaged"),
        (b'{"as_int": 32}', b'{"as_int": 64}', "is damaged"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(file, tmp_path, old, new, message):
    with pytest.raises(nk.Error, match=message):
        nk.compile(rewritten(file, tmp_path, old, new))


@settings(max_examples=20)
@given(st.data())
def test_damage_is_found(network, file, data):
    contents, damaged = bytearray(file.read_bytes()), file.parents[3] / "damaged.pt2"
    if data.draw(st.booleans()):
        del contents[data.draw(st.integers(1, len(contents) - 1)) :]
    else:
        weights = network[0].weight.detach().numpy().tobytes()
        contents[contents.index(weights) + data.draw(st.integers(0, len(weights) - 1))] ^= 1
    damaged.write_bytes(contents)
    with pytest.raises(nk.Error, match=r"damaged\.pt2' is damaged"):
        nk.compile(damaged)


def test_a_checkpoint_is_not_a_program(network, tmp_path):
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(nk.Error, match=r"is from torch\.save"):
        nk.compile(tmp_path / "weights.pt")
