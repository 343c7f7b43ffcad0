"""What libraries expect of a device: autocast, generators, attention, and being chosen by a trainer."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import netkiln as nk
import netkiln.torch
from netkiln.torch import releases


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_narrows_products_and_widens_losses(dtype, device):
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    ours = copy.deepcopy(layer).to(device)
    with torch.autocast(device, dtype):
        y = ours(x.to(device))
        others = (
            y.softmax(-1),
            y.sum(dtype=dtype),
            torch.dot(y[0], ours.bias),
            x.double().to(device) @ ours.weight.double().T,
        )
        loss = functional.mse_loss(y, torch.zeros_like(y))
        assert layer(x).dtype == torch.float32
    loss.backward()
    layer(x).square().mean().backward()
    assert [each.dtype for each in (y, loss, *others)] == [
        dtype,
        torch.float,
        torch.float,
        dtype,
        torch.float,
        torch.double,
    ]
    assert_close(ours.weight.grad.cpu(), layer.weight.grad, rtol=0.03, atol=0.01)


def test_a_parameter_is_cast_again_in_the_next_region(device):
    layer, x = nn.Linear(2, 2, bias=False).to(device), torch.ones(1, 2, device=device)
    for value in (1, 2):
        nn.init.constant_(layer.weight, value)
        with torch.autocast(device):
            with torch.no_grad():
                assert layer(x).tolist() == [[2 * value] * 2]
            assert layer(x).requires_grad


def test_autocast_on_the_device_is_compiled(device):
    layer, x = nn.Linear(8, 4).to(device), torch.randn(3, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(torch.compile(layer, backend="netkiln")(x), layer(x))


def test_a_generator_has_a_series_of_its_own(device):
    generator = torch.Generator(device).manual_seed(7)
    twin, state = copy.deepcopy(generator), torch.get_device_module(device).get_rng_state()
    draws = [torch.randn(5, device=device, generator=each) for each in (generator, generator, twin)]
    assert torch.equal(state, torch.get_device_module(device).get_rng_state())
    torch.manual_seed(7)
    assert torch.equal(draws[0], draws[2]) and torch.equal(draws[0], torch.randn(5, device=device))
    assert not torch.equal(draws[0], draws[1])
    assert torch.equal(torch.empty(5, device=device).normal_(generator=twin.clone_state()), draws[1])
    assert (generator.device.type, torch.Generator().device.type) == (device, "cpu")
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.2},
        {"attn_mask": torch.arange(35).view(5, 7) % 3 * torch.arange(5)[:, None] > 0},
    ],
)
def test_attention_is_whole_in_inference_and_has_gradients_otherwise(options, device):
    def results(place):
        torch.manual_seed(0)
        q, k, v = (torch.randn(2, *shape, 8).to(place) for shape in ((4, 5), (2, 7), (2, 7)))
        given = {name: each.to(place) if torch.is_tensor(each) else each for name, each in options.items()}
        first = functional.scaled_dot_product_attention(q, k, v, **given, enable_gqa=True)
        second = functional.scaled_dot_product_attention(q.requires_grad_(), k, v, **given, enable_gqa=True)
        return first, second, *torch.autograd.grad(second.sum(), q)

    assert_close(results(device), results("cpu"), check_device=False)


def test_transforms_see_through_a_packed_layer(device):
    layer, x = nn.Linear(128, 128).to(device).requires_grad_(False), torch.randn(3, 128, device=device)
    expected = [layer(x) for _ in range(3)][-1]
    assert_close(torch.vmap(layer)(x), expected)
    assert_close(torch.func.jvp(layer, (x,), (x,))[1], expected - layer.bias)
    assert_close(layer(torch._neg_view(x)), layer(-x))


def test_corners_that_torch_npus_tests_found(device):
    x = torch.zeros(2, 3, device=device)
    torch.logspace(0, 3, 4, base=2, out=x[:, 1:])
    assert x.tolist() == [[0, 1, 2], [0, 4, 8]]
    assert torch.empty(5000, dtype=torch.float16, device=device).random_(65000, 65504).max() < 65504
    assert nn.LSTMCell(2, 3, bias=False).to(device)(x[:, 1:])[0].shape == (2, 3)
    dropped = [
        (torch.manual_seed(0), functional.dropout(x.new_ones(64), 0.3, inplace=each))[1] for each in (False, True)
    ]
    assert_close(*dropped)


def test_variants_of_other_operators(device):
    def results(place):
        x, weight = torch.arange(-9.0, 9).view(1, 2, 3, 3).to(place), torch.arange(16.0).view(2, 2, 2, 2).to(place)
        slow = torch._C._nn.thnn_conv2d(x, weight, [2, 2]), torch._C._nn.slow_conv_transpose2d(x, weight, [2, 2])
        return *slow, torch._add_relu(x, x, alpha=2), *torch._aminmax(x, 1), torch.range(1, 4, 1.5, device=place)

    with pytest.warns(UserWarning, match="deprecated"):
        assert_close(results(device), results("cpu"), check_device=False)


def test_an_untested_release_refuses_the_device(monkeypatch):
    releases.check_release("2.14.1+cu130")
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    with pytest.raises(nk.Error, match=r"works with 2.13 and 2.14, not with 2.130.0"):
        netkiln.torch.register()


TRAINING = """
import os, subprocess, sys, netkiln.torch, transformers
netkiln.torch.register()
config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
for use_cpu, expected in ((False, "kiln"), (True, "cpu")):
    model = transformers.BertForSequenceClassification(config)
    arguments = transformers.TrainingArguments(sys.argv[1], max_steps=2, use_cpu=use_cpu)
    assert transformers.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2], "labels": 1}] * 2).train()
    assert model.device.type == expected
    assert b"ACCELERATE_TORCH_DEVICE" not in subprocess.check_output("env")
"""


def test_a_trainer_takes_the_device_unless_told_not_to(tmp_path):
    result = subprocess.run([sys.executable, "-c", TRAINING, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_mixture_of_experts_from_transformers_generates_and_trains(device):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes))

    def results(model):
        ids = model.generate(torch.tensor([[1, 5, 9]], device=model.device), max_new_tokens=3, do_sample=False)
        return ids, *torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    assert_close(results(copy.deepcopy(model).to(device)), results(model), check_device=False)
