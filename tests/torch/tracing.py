"""Functions under `torch.compile` and `torch.export`."""

import numpy as np
import pytest
import torch

import netkiln as nk


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="netkiln", fullgraph=True, **options)


def exported(function, *examples):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    model = nk.compile(torch.export.export(Model(), examples))

    def call(*inputs):
        arrays = {each.name: np.asarray(x) for each, x in zip(model.inputs, inputs, strict=True)}
        return [torch.tensor(each) for each in model.run(arrays).values()]

    return call
