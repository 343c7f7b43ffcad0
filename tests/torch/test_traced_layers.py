"""Layers and control flow whose operators only tracing or a backward pass brings up, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.testing import assert_close

from tests.torch.tracing import compiled, exported, fresh  # noqa: F401

SAMPLES = torch.linspace(0.05, 0.95, 6)
# Each takes a tensor of (3, 4, 4).
DIFFERENTIABLE = {
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1, :1] * 2, 0),
    "multi_margin": lambda x: F.multi_margin_loss(x[0], tensor([0, 3, 3, 1]).to(x.device), 2, 0.7, x[1, 0].detach()),
    "multilabel": lambda x: F.multilabel_margin_loss(
        x[:, 0], tensor([[2, -1, 1, 0], [1, 1, 3, -1], [-1] * 4]).to(x.device)
    ),
    "rrelu": lambda x: F.rrelu(x) + F.rrelu(x, 0.25, 0.25, True),
    "fractional": lambda x: F.fractional_max_pool2d(x, 2, (3, 2), _random_samples=SAMPLES.view(1, 3, 2).to(x.device)),
    "ctc": lambda x: F.ctc_loss(
        x.transpose(0, 1), tensor([1, 1, 2, 3, 2, 2, 2]).to(x.device), (4, 3, 4), (2, 2, 3), 0, "none", True
    ),
    "householder": lambda x: torch.linalg.householder_product(x[:, :, :2], x[:, 0, :1]),
    "matrix_exp": lambda x: torch.matrix_exp(x - x.mT),
}


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    result = function(x)
    weights = torch.arange(result.numel()).cos().view(result.shape).to(x.device)
    return result.detach().cpu(), torch.autograd.grad(result, x, weights)[0].cpu()


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name != "ctc"])  # which PyTorch does not trace
def test_compiled(name):
    function, x = DIFFERENTIABLE[name], randn(3, 4, 4)
    assert_close(with_gradient(compiled(function), x), with_gradient(function, x))


@pytest.mark.parametrize("name", ["ctc", "multi_margin", "multilabel"])
def test_losses_on_the_device(name, device):
    function, x = DIFFERENTIABLE[name], randn(3, 4, 4).log_softmax(2)
    assert_close(with_gradient(function, x.to(device)), with_gradient(function, x))


def test_a_loss_over_no_classes_is_refused(device):
    with pytest.raises(RuntimeError, match="at least one class"):
        F.multilabel_margin_loss(randn(0).to(device), torch.zeros(0, dtype=torch.int64).to(device))


def test_upsampling_at_a_second_size():
    layer = nn.Upsample(scale_factor=2)
    ours = compiled(lambda x: layer(x))
    for x in randn(1, 2, 4, 4), randn(1, 2, 5, 7):
        assert_close(ours(x), layer(x))


def test_operators_that_the_device_builds_from_others():
    def function(x):
        tapers = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
        windows = [taper(6, periodic) for taper in tapers for periodic in (True, False)]
        frequencies = torch.fft.fftfreq(5, 0.5), torch.fft.rfftfreq(6)
        rest = torch.conv_tbc(x, x, x[0, 0], 1), *torch._foreach_mul([x, x[0]], 2), DIFFERENTIABLE["multilabel"](x)
        return [torch.cat([*windows, torch.kaiser_window(7, True, 5.0), *frequencies]), *rest]

    x = randn(3, 4, 4)
    assert_close(exported(function, x)(x), function(x))


def test_grouped_products():
    def function(a, b, ends):
        return [torch._grouped_mm(*pair, ends) for pair in ((a, b), (a.T, a), (b, a.T))]

    inputs = randn(24, 8).bfloat16(), randn(3, 8, 8).bfloat16(), tensor([8, 8, 24], dtype=torch.int32)
    assert_close(compiled(function)(*inputs), function(*inputs))


def test_control_flow():
    @torch.compiler.nested_compile_region
    def block(x):
        return x.sin()

    def function(x):
        doubled = torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2 + n), (0, x))[1]
        return doubled, map_rows(torch.cos, x), *scan(lambda s, row: (s + row, s * row), x[0] * 0, x), block(block(x))

    x = randn(3, 2)
    assert_close(compiled(function)(x), (x * 8 + 4, x.cos(), x.sum(0), (x.cumsum(0) - x) * x, x.sin().sin()))


def test_an_exported_recurrent_layer_drops_out_between_its_layers():
    layer, x = nn.RNN(2, 3, 2, dropout=1.0).requires_grad_(False), randn(4, 1, 2)
    assert_close(exported(layer, x)(x), list(layer(x)))


@torch.no_grad()
def test_an_encoder_on_the_device_masks_its_padding(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x, padded = randn(2, 3, 4), tensor([[False, False, False], [False, False, True]])
    expected = encoder(x, None, padded)
    assert_close(encoder.to(device)(x.to(device), None, padded.to(device)).cpu()[~padded], expected[~padded])
