"""Queued kernels give what they would have given at once, whatever the program does next."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from netkiln.compiler.emit.call_queue import DEPTH
from netkiln.torch import launch, pending

WIDTH = 256


@pytest.fixture
def layer(device, monkeypatch):
    """Its next call is queued."""
    monkeypatch.setattr(launch, "_QUEUED_SECONDS", 60)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with torch.no_grad():
        made = nn.Linear(WIDTH, WIDTH).to(device)
        for _ in range(4):
            made(torch.ones(1, WIDTH, device=device)).tanh()
        assert pending.owners
        yield made
    torch.set_num_threads(before)


def replacing_data(layer, x):
    y, x.data = layer(x), x * 0
    x.new_ones(WIDTH)  # which would take the memory that was freed
    return y


def with_a_changing_scalar(layer, x):
    factor = torch.tensor(0.5)
    y = layer(x) * factor
    factor.zero_()
    return y


def on_another_thread(layer, x):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.neg, layer(x)).result()


STEPS = [
    lambda layer, x: layer(x).tanh(),
    lambda layer, x: torch.cat([-x[:, 100:], x[:, :100]], 1) * 0.9,
    lambda layer, x: layer(x) + x.mul_(0.5),
    lambda layer, x: (layer(x), layer.weight.neg_(), layer.bias.copy_(x[0] / 9))[0],
    lambda layer, x: layer(x) * x[0, 0].sign().item(),
    lambda layer, x: (layer(x), x.resize_(2, WIDTH))[0].clone(),
    lambda layer, x: sum(layer(x) for _ in range(DEPTH)) / DEPTH,
    replacing_data,
    with_a_changing_scalar,
    on_another_thread,
]


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(steps=st.lists(st.sampled_from(STEPS), max_size=30))
def test_queueing_changes_no_bit(steps, layer, device):
    def result(threads):
        torch.set_num_threads(threads)
        own, x = copy.deepcopy(layer), torch.linspace(-1, 1, WIDTH, device=device)[None]
        for step in steps:
            x = step(own, x)
        return x.tolist()

    assert result(2) == result(1)


def test_bad_data_raises_at_its_own_call(layer, device):
    x = torch.ones(1, WIDTH, device=device)
    good, bad = (torch.tensor([each], device=device) for each in (0, 1))
    for _ in range(3):
        layer(x).index_select(0, good), layer(x), good // bad
    with pytest.raises(IndexError):
        layer(x).index_select(0, bad)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        layer(x), bad // good


def test_a_queued_kernel_may_need_more_memory(layer, device, monkeypatch):
    monkeypatch.setattr(launch, "_ARENA_BYTES", 0)
    x, right = torch.ones(3, WIDTH, device=device), torch.ones(WIDTH, 37, device=device)
    found = [layer(x[:1]) * 0 + (x @ right).sum() for _ in range(4)]
    assert [each[0, 0].item() for each in found] == [3 * 37 * WIDTH] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_the_results_and_a_queue_of_its_own(layer, device):
    x = torch.ones(1, WIDTH, device=device)
    expected, queued = layer(x).tolist(), layer(x)
    if not (child := os.fork()):
        try:
            os._exit(not queued.tolist() == layer(x).tolist() == expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
