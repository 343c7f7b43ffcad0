"""Models from `transformers`, through `torch.export` and through `torch.compile`, against eager PyTorch."""

import pytest
import torch

import netkiln as nk
from benchmarks import agreement, inputs, pytorch_models

# The inputs, and the options of the call. An exported program cannot return the object that caches keys and values.
MODELS = {
    "minilm": ([inputs.minilm(3, 37), inputs.minilm(1, 16), inputs.minilm(2, 128)], {}),
    "resnet50": ([inputs.pictures(1)], {}),
    "distilgpt2": ([inputs.sentences(2, 9), inputs.sentences(1, 30)], {"use_cache": False}),
}


def exported(model, feeds, options):
    example = {name: torch.from_numpy(array) for name, array in feeds[0].items()}
    free = dict.fromkeys(range(2), torch.export.Dim.DYNAMIC)
    sizes = dict.fromkeys(example, free) | dict.fromkeys(options) if len(feeds) > 1 else None
    run = nk.compile(torch.export.export(model, (), example | options, dynamic_shapes=sizes), cache=False).run
    return [(feed, run(feed)) for feed in feeds]


def compiled(model, feeds, options):
    run = pytorch_models.as_run(torch.compile(model, backend="netkiln", fullgraph=True), **options)
    return [(feeds[0], run(feeds[0]))]


@pytest.mark.parametrize("way", [exported, compiled])
@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_eager(name, way, monkeypatch):
    monkeypatch.setenv("NETKILN_CACHE_MB", "0")
    torch._dynamo.reset()
    model, (feeds, options) = pytorch_models.load(name), MODELS[name]
    eager = pytorch_models.as_run(model, **options)
    differences = [agreement.difference(outputs, eager(feed)) for feed, outputs in way(model, feeds, options)]
    assert max(differences) <= agreement.TOLERANCE
