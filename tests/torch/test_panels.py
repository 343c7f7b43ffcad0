"""Packed weights last while their tensor is unchanged, on the device and across compiled graphs."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import netkiln as nk
from netkiln import ops
from netkiln.base.dtypes import FLOAT32
from netkiln.compiler.lower import lower
from netkiln.ir import Graph
from netkiln.ops.weights import unpack_panels
from netkiln.torch import cache, panels
from netkiln.torch.compile import programs
from tests.support import emulate, random_inputs

SHAPE = 131, 150


@pytest.fixture
def packings(monkeypatch):
    made, pack = [], panels._pack
    monkeypatch.setattr(panels, "_pack", lambda weight, *form: made.append(form) or pack(weight, *form))
    torch._dynamo.reset()
    return made


def expected_of(layer, x):
    return (x.cpu().double() @ layer.weight.cpu().double().T + layer.bias.cpu().double()).to(x.dtype)


def reloaded(layer):
    file = io.BytesIO()
    torch.save(nn.Linear(*SHAPE).state_dict(), file)
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "a view of data": lambda layer: layer.weight.data[1, 2:4].add_(1),
    "out": lambda layer: torch.ones(SHAPE[::-1], out=layer.weight.data),
    "a scatter": lambda layer: layer.weight.data.index_fill_(0, torch.tensor([3], device=layer.weight.device), 1),
    "its storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "a checkpoint": reloaded,
}


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_a_weight_is_packed_once_after_each_change(is_compiled, device, packings):
    place = "cpu" if is_compiled else device
    layer, x = nn.Linear(*SHAPE).to(place), torch.randn(2, 3, SHAPE[0]).to(place)
    run = torch.compile(layer, backend="netkiln") if is_compiled else layer
    for count, (name, change) in enumerate(CHANGES.items(), 1):
        change(layer)
        found = [run(x).cpu() for _ in range(4)]
        assert len(packings) == count, name
        assert_close(found, [expected_of(layer, x)] * 4, rtol=1e-4, atol=1e-4)


def test_training_packs_nothing_to_keep(device, packings):
    layer, x = nn.Linear(*SHAPE).to(device), torch.randn(3, SHAPE[0], device=device, requires_grad=True)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        layer(x).sum().backward()
        optimizer.step()
    assert packings == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.inference_mode()
def test_narrow_weights_are_packed_narrow(dtype, device, packings):
    layer, x = nn.Linear(*SHAPE).to(device, dtype), torch.randn(1, SHAPE[0]).to(device, dtype)
    assert_close([layer(x).cpu() for _ in range(3)], [expected_of(layer, x)] * 3)
    assert [each[1] for each in packings] == [dtype]


@torch.no_grad()
def test_graphs_share_their_matrices_and_the_cache_has_none(packings, monkeypatch):
    artifacts = []
    monkeypatch.setattr(programs, "artifact_for", lambda g: artifacts.append(cache.artifact_for(g)) or artifacts[-1])
    table, head = nn.Embedding(*SHAPE[::-1]), nn.Linear(*SHAPE)
    head.weight = table.weight
    run = torch.compile(nn.Sequential(table, head), backend="netkiln")
    found = [run(torch.arange(length)) for length in (5, 7, 1)]
    assert len(artifacts) == 3 and len(packings) == 1 and all(each.weights.nbytes < 4096 for each in artifacts)
    assert_close(found, [expected_of(head, table.weight[:length]) for length in (5, 7, 1)], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_autocast_rounds_a_compiled_weight_once(packings):
    layer, x = nn.Linear(*SHAPE), torch.randn(4, SHAPE[0])
    run = torch.compile(layer, backend="netkiln")
    with torch.autocast("cpu"):
        found = [run(x), run(x)]
        assert [each[1] for each in packings] == [torch.bfloat16]
        assert_close(found, [layer(x)] * 2, rtol=1.6e-2, atol=4e-3)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("instruction", ["vdpbf16ps", "bfmmla"])
def test_products_of_bfloat16_take_its_instructions(instruction, is_packed, monkeypatch):
    """With their arithmetic spelled out, so that any CPU can run them."""
    emulate(monkeypatch, instruction)
    x, weight = ops.placeholder("x", [9, 67], "bfloat16"), ops.placeholder("w", [67, 50], "bfloat16")
    right = unpack_panels(panels._packing(weight, False, torch.bfloat16), depth=67, columns=50) if is_packed else weight
    graph = Graph([x, weight], {"y": ops.cast(x, FLOAT32) @ ops.cast(right, FLOAT32)})
    tiles = [node.attrs["tile"] for node in lower(graph, cache.host_target(), FLOAT32).nodes if "tile" in node.attrs]
    assert [each.microkernel.instruction for each in tiles] == [instruction]
    inputs = random_inputs(graph)
    found = nk.compile(graph).run(inputs)["y"]
    assert_close(found, inputs["x"].astype("float32") @ inputs["w"].astype("float32"))
