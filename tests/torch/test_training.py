"""Small networks learn on the device as they do on PyTorch's CPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import netkiln.demo

BATCH = 40


def digits():
    with np.load(netkiln.demo.HELD_OUT_PATH) as file:
        return torch.from_numpy(file["images"]), torch.from_numpy(file["labels"])


def cnn():
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10)),
    )
    return network, lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9), *digits()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(6, 32), nn.Parameter(torch.randn(5, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(32, 6)

    def forward(self, tokens):
        return self.head(self.layer(self.tokens(tokens) + self.positions)[:, 0])


def transformer():
    """The first position must tell the last one's token, which only attention can bring it."""
    tokens = torch.randint(6, [400, 5])
    return Encoder(), lambda parameters: torch.optim.AdamW(parameters, 0.01), tokens, tokens[:, -1]


def train(network, optimiser_for, inputs, labels):
    """The first step's gradients, and the final accuracy on the 120 examples that were left out."""
    optimiser, first = optimiser_for(network.parameters()), None
    for step in range(60):
        start = 120 + step * BATCH % (len(inputs) - 120 - BATCH)
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[start : start + BATCH]), labels[start : start + BATCH]).backward()
        first = first or {name: each.grad.cpu().clone() for name, each in network.named_parameters()}
        optimiser.step()
    with torch.no_grad():
        return first, (network.eval()(inputs[:120]).cpu().argmax(1) == labels[:120].cpu()).float().mean().item()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"amsgrad": True, "maximize": True}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
    ],
)
def test_a_fused_optimiser_steps_as_the_cpus(kind, options, device):
    def descend(place):
        weight = nn.Parameter(torch.tensor([1.0, -2.0, 3.0], device=place))
        optimiser = kind([weight], lr=0.1, weight_decay=0.3, fused=True, **options)
        for factor in (5, -1, 0.1):
            weight.grad = weight.detach() * factor
            optimiser.step()
        return weight.cpu()

    assert_close(descend(device), descend("cpu"))


@pytest.mark.parametrize("task", [cnn, transformer])
def test_a_network_trains_as_on_the_cpu(task, device):
    torch.manual_seed(0)
    network, optimiser_for, *data = task()
    gradients, accuracy = train(copy.deepcopy(network).to(device), optimiser_for, *(each.to(device) for each in data))
    expected_gradients, expected_accuracy = train(network, optimiser_for, *data)
    assert_close(gradients, expected_gradients, rtol=0, atol=1e-5)
    assert accuracy > 0.85 and abs(accuracy - expected_accuracy) <= 0.01
