"""`torch.compile(backend="netkiln")` against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from netkiln.torch import cache as backend_cache
from netkiln.torch.compile import backend
from netkiln.torch.compile import programs as backend_programs


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs(monkeypatch):
    """Those that netkiln was given to compile."""
    seen = []
    monkeypatch.setattr(backend_programs, "artifact_for", lambda g: seen.append(g) or backend_cache.artifact_for(g))
    return seen


def compiled(function, **options):
    return torch.compile(function, backend="netkiln", **options)


def test_one_compilation_serves_every_size(graphs):
    def function(x, count):
        return torch.cat([x, x[:1] * count]).softmax(1) / x.shape[1] ** 0.5, x.shape[0] + count

    ours = compiled(function, dynamic=True, fullgraph=True)
    for shape, count in [((3, 4), 5), ((7, 2), 3), ((2, 19), 8)]:
        x = torch.randn(shape)
        assert_close(ours(x, count), function(x, count))
    assert len(graphs) == 1


def test_graph_breaks_and_sizes_that_depend_on_data(graphs):
    def function(x):
        return x.exp()[x > 0].cumsum(0) if x.sum() > 0 else x.abs()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(function)
        for x in torch.tensor([[1.0, -1, 2], [1, -4, 2], [3, 1, 2]]):
            assert_close(ours(x), function(x))
    assert len(graphs) == 3


def test_mutation_views_and_strides_are_as_in_eager():
    def function(x, y):
        x[1:].mul_(2)
        total = y + 1
        return x[0], total, total.t()[1:], y[::2] * x.sum()

    x, y = torch.randn(3, 4), torch.randn(5, 6).t()
    own = x.clone()
    row, total, part, _ = actual = compiled(function)(own, y)
    assert_close((actual, own), (function(x, y), x), check_stride=True)
    assert row._base is own
    assert part.untyped_storage() is total.untyped_storage()


def test_training_follows_eager():
    model = nn.Sequential(
        *(nn.Conv1d(2, 4, 3, groups=2, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Flatten(), nn.Linear(12, 3)),
    )
    twin, batches = copy.deepcopy(model), [(torch.randn(5, 2, 8), torch.randint(3, (5,))) for _ in range(3)]
    for each in compiled(model, fullgraph=True), twin:
        optimiser = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        for x, labels in batches:
            optimiser.zero_grad()
            F.cross_entropy(each(x), labels).backward()
            optimiser.step()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimiser(foreach):
    start, gradients, ends = torch.randn(3), torch.randn(2, 3), []
    for wrap in compiled, lambda step: step:
        weight = nn.Parameter(start.clone())
        step = wrap(torch.optim.AdamW([weight], 0.1, amsgrad=True, foreach=foreach).step)
        for weight.grad in gradients.clone():
            step()
        ends.append(weight)
    assert_close(*ends)


def test_operators_on_lists():
    def function(*xs):
        sums = torch._foreach_add(xs, xs[::-1], alpha=2), torch._foreach_addcmul(xs, xs, xs, [2, 3])
        torch._amp_foreach_non_finite_check_and_unscale_(
            scaled := [xs[0] / 0, xs[1] + 1], found := torch.zeros(1), xs[0][:1]
        )
        return (
            *sums,
            scaled,
            found,
            torch._foreach_norm(xs, 1),
            torch._foreach_pow(2, xs),
            torch._foreach_maximum(xs, 0.5),
        )

    xs = torch.randn(3), torch.randn(3)
    assert_close(compiled(function, fullgraph=True)(*xs), function(*xs))


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_recurrent_layer_that_pytorch_is_told_to_trace():
    layer, x = nn.LSTM(3, 4), torch.randn(2, 2, 3, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x)[0].sum(), x) for each in (compiled(layer, fullgraph=True), layer)))


def test_dropout_is_seeded_and_its_gradient_has_its_mask_under_checkpointing():
    ours = compiled(lambda x: checkpoint(lambda x: F.dropout(x.exp(), 0.5) * 3, x, use_reentrant=False))
    x, results = torch.randn(200, requires_grad=True), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(ours(x))
        assert_close(torch.autograd.grad(results[-1].sum(), x)[0], results[-1])
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_tensors_with_no_elements():
    layer, x = nn.Conv2d(2, 3, 3), torch.randn(0, 2, 5, 5, requires_grad=True)
    result = compiled(layer)(x)
    assert result.shape == (0, 3, 3, 3)
    gradients = torch.autograd.grad(result.sum(), [x, layer.weight])
    assert_close(gradients, (torch.zeros_like(x), torch.zeros(3, 2, 3, 3)))


def step(layer, **options):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam(layer.parameters(), 0.5, **options).step()


CHANGES = {
    "in_place": lambda layer: layer.weight.mul_(2),
    "one_element_of_data": lambda layer: layer.weight.data[1, 2].add_(1),
    "new_data": lambda layer: setattr(layer.weight, "data", torch.randn(3, 4)),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(2),
    "new_parameter": lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(3))),
    "state_dict": lambda layer: layer.load_state_dict(nn.Linear(4, 3).state_dict()),
    "optimiser": step,
    "fused_optimiser": lambda layer: step(layer, fused=True),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_packed_weights_are_dropped_when_they_change(change, graphs):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    ours = compiled(layer)
    before = ours(x)
    assert [len(graph.inputs) for graph in graphs] == [1]
    CHANGES[change](layer)
    assert_close(ours(x), layer(x))
    assert not torch.allclose(ours(x), before)


@torch.no_grad()
def test_weights_are_packed_again_once_they_rest(graphs):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    ours = compiled(layer)
    for call in range(backend.PATIENCE + 5):
        layer.weight.add_(1) if call < 3 else copy.deepcopy(layer)  # reading is no change
        assert_close(ours(x), layer(x))
    assert [len(graph.inputs) for graph in graphs] == [1, 3, 1]


@torch.no_grad()
def test_an_array_that_shares_a_weight_may_write_at_any_time():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    ours, array = compiled(layer), layer.weight.detach().numpy()
    for _ in range(2):
        assert_close(ours(x), layer(x))
        array += 1


@torch.no_grad()
def test_instances_of_one_class_keep_their_own_weights():
    layers, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
    for layer in layers * 2:
        assert_close(compiled(layer)(x), layer(x))


def test_weights_that_are_mapped_from_a_checkpoint_are_packed_too(graphs, tmp_path):
    norm, x = nn.BatchNorm1d(4).eval(), torch.randn(2, 4)
    torch.save(norm.state_dict(), tmp_path / "norm.pt")
    norm.load_state_dict(torch.load(tmp_path / "norm.pt", mmap=True), assign=True)
    norm.running_var = norm.running_var[:]  # as safetensors gives it
    with torch.inference_mode():
        assert_close(compiled(norm)(x), norm(x))
    assert [len(graph.inputs) for graph in graphs] == [1]


@torch.no_grad()
def test_the_cache_tells_weights_apart_and_spares_a_second_compilation(monkeypatch):
    layer, indices = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3, bias=False)), torch.tensor([4, 0])
    for is_new in (True, True, False):
        torch._dynamo.reset()
        layer[1].weight[2, 1] += is_new
        if not is_new:
            monkeypatch.delattr(backend_cache, "Build")
        assert_close(compiled(layer)(indices), layer(indices))
    with pytest.raises(IndexError, match="out of range"):
        compiled(layer)(indices + 1)


def test_a_missing_operator_is_named():
    @torch.library.custom_op("netkiln_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.raises(NotImplementedError, match=r"lacks the operator netkiln_tests\.twice"):
        compiled(lambda x: twice(x) + 1)(torch.ones(2))
