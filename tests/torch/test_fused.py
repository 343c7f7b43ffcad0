"""The fused operators, against their formulas in PyTorch's own operators and float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import netkiln as nk
from netkiln import ops
from netkiln.ops import fused as composites
from netkiln.torch import fused
from tests.support import check, each_width, graph_of, kernel_kinds


def deep_norm(x, gx, beta, gamma, alpha=0.3, epsilon=1e-6):
    return torch.native_layer_norm(alpha * x + gx, gamma.shape, gamma, beta, epsilon)


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd.detach()


def add_rms_norm(x1, x2, gamma):
    return *rms_norm(x1 + x2, gamma), x1 + x2


def rotary_embedding(x, cos, sin, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return x * cos + torch.stack([-b, a], -1 if interleaved else -2).flatten(-2) * sin


def swiglu(x, dim=-1):
    gate, value = x.chunk(2, dim)
    return functional.silu(gate) * value


# A tuple is the shape of a random tensor.
LAYERS = {
    "deep_norm": (deep_norm, (3, 5, 22), (3, 5, 22), (5, 22), (5, 22), 1.7, 1e-3),
    "rms_norm": (rms_norm, (3, 5, 22), (22,), 1e-2),
    "add_rms_norm": (add_rms_norm, (3, 5, 22), (3, 5, 22), (22,)),
    "rotary halves": (rotary_embedding, (3, 5, 22), (5, 22), (3, 1, 22)),
    "rotary neighbours": (rotary_embedding, (5, 22), (22,), (22,), True),
    "swiglu": (swiglu, (3, 22)),
    "swiglu of the first axis": (swiglu, (6, 11), 0),
}


def random(*shape):
    return torch.randn(shape)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def arguments_for(forms):
    return [random(*each) if isinstance(each, tuple) else each for each in forms]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def with_gradients(function, arguments, **conversion):
    """The results, then the gradients of the tensors, in float64."""
    arguments = [x.to(**conversion, copy=True).requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    results = as_tuple(function(*arguments))
    varying = [each for each in results if each.requires_grad]
    weights = [torch.arange(each.numel()).cos().reshape(each.shape).to(**conversion) for each in varying]
    gradients = torch.autograd.grad(varying, list(filter(torch.is_tensor, arguments)), weights)
    return [each.detach().cpu().double() for each in (*results, *gradients)]


def assert_follows(formula, operator, arguments, tolerance=1e-5, **conversion):
    expected = with_gradients(formula, arguments, dtype=torch.float64)
    assert_close(with_gradients(operator, arguments, **conversion), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients_follow_the_formula(name, device):
    formula, *forms = LAYERS[name]
    for place in ("cpu", device):
        assert_follows(formula, getattr(fused, formula.__name__), arguments_for(forms), device=place)


@settings(max_examples=15)
@given(rows=st.integers(2, 9), columns=st.integers(10, 3000))
def test_deep_norm_takes_any_size(rows, columns):
    arguments = arguments_for([(rows, columns), (rows, columns), (columns,), (columns,)])
    assert_follows(deep_norm, fused.deep_norm, arguments, device="cpu")


def test_deep_norm_keeps_a_small_variance_beside_a_large_mean():
    x, ones = random(3, 20_000) + 10_000, torch.ones(20_000)
    expected = deep_norm(x.double(), 0, ones.double(), ones.double(), 1.0)
    assert_close([each.double() for each in fused.deep_norm(x, 0 * x, ones, ones, 1.0)], expected, rtol=1e-5, atol=1e-5)


def test_narrow_floats_round_once_and_keep_wide_statistics():
    x, gamma = random(3, 300).bfloat16(), random(300)
    y, rstd = rms_norm(x.float(), gamma)
    assert_close(fused.rms_norm(x, gamma), (y.bfloat16(), rstd))


def test_a_batch_of_no_rows_has_gradients_of_zero():
    assert_follows(deep_norm, fused.deep_norm, arguments_for([(0, 4), (0, 4), (4,), (4,)]), device="cpu")


def test_a_second_derivative_is_refused():
    x = random(3, 22).requires_grad_()
    (gradient,) = torch.autograd.grad(fused.swiglu(x), x, random(3, 11), create_graph=True)
    with pytest.raises(NotImplementedError, match="swiglu_backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("groups", [None, [2, 2, 6]])
def test_dynamic_quantization_scales_each_row(groups):
    x, smoothing = random(2, 3, 37), random(3, 37) if groups else random(37)
    x[0, 1] = 0
    smoothed = x * (smoothing[[0, 0, 2, 2, 2, 2]].reshape(x.shape) if groups else smoothing)
    scale = smoothed.abs().amax(-1) / 127
    expected = (smoothed / scale[..., None]).nan_to_num().round().to(torch.int8)
    assert_close(fused.dynamic_quant(x, smoothing, groups and torch.tensor(groups)), (expected, scale))


def test_the_quantized_product_is_exact_before_it_is_scaled(device):
    a, b = (random(*shape).mul(90).clamp(-128, 127).to(torch.int8) for shape in [(2, 5, 67), (67, 19)])
    scale, offset, rows, bias = random(19) / 500, random(19), random(5), random(19).mul(999).int()
    sums = a.int() @ b.int() + bias
    assert_close(fused.quant_matmul(a, b, scale, bias=bias, output_dtype=torch.int32), sums)
    found = fused.quant_matmul(*(each.to(device) for each in (a, b, scale, offset)), bias=bias.to(device))
    assert_close(found.cpu(), (sums * scale + offset).round().clamp(-128, 127).to(torch.int8))
    found = fused.quant_matmul(a, b, scale[:1], pertoken_scale=rows, bias=offset, output_dtype=torch.float16)
    assert_close(found, ((sums - bias) * scale[0] * rows[:, None] + offset).half())


def histogram_of(data):
    return data, data.min()[None], data.max()[None], data.histc(128).cumsum(0).int()


def test_ifmr_picks_the_scale_with_the_least_error():
    data = random(500)
    low, width = data.min(), data.max() - data.min()
    scales = max(-low, low + width * 127 / 128) * torch.arange(0.7, 1.3, 0.01) / 127
    errors = [(torch.fake_quantize_per_tensor_affine(data, each.item(), 0, -128, 127) - data).norm() for each in scales]
    assert_close(fused.ifmr(*histogram_of(data)), (scales[np.argmin(errors)][None], torch.zeros(1)))


BYTES = torch.ones(2, 3, dtype=torch.int8)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: fused.deep_norm(x, x[:2], x[0], x[0]), r"gx has the shape \(2, 5\), but must have \(3, 5\)"),
        (lambda x: fused.rms_norm(x, x[0, :4]), r"gamma has the shape \(4\), but must have \(5\)"),
        (lambda x: fused.rms_norm(x[0], x), "last axes"),
        (lambda x: fused.rms_norm(x.int(), x[0]), "floating point"),
        (lambda x: fused.rms_norm(x, x[0].to("kiln")), "same device"),
        (lambda x: fused.swiglu(x), "even size"),
        (lambda x: fused.rotary_embedding(x[0, :4], x[:, :4], x[:, :4]), "must broadcast to x"),
        (lambda x: fused.quant_matmul(x, x.T, x[0, :1]), "int8 matrices"),
        (lambda x: fused.quant_matmul(BYTES, BYTES, x[0, :1]), "3 columns meet 2 rows"),
        (lambda x: fused.ifmr(*histogram_of(x), search_start=1.0, search_end=1.0), "must end above its start"),
    ],
)
def test_misuse_is_a_runtime_error(misuse, message, device):
    with pytest.raises(RuntimeError, match=message):
        misuse(random(3, 5))


def block(layers, x, gamma):
    y, mean, _ = layers["deep_norm"](x, layers["rotary_embedding"](x, gamma.cos(), gamma.sin()), gamma, gamma)
    y, _, total = layers["add_rms_norm"](y, x, gamma)
    return layers["swiglu"](layers["rms_norm"](y + total, gamma)[0]) + mean


def test_the_layers_train_under_torch_compile(device):
    compiled = torch.compile(lambda *tensors: block(vars(fused), *tensors), backend="netkiln", fullgraph=True)
    arguments = arguments_for([(3, 22), (22,)])
    assert_follows(lambda *tensors: block(globals(), *tensors), compiled, arguments, device=device)


class Quantized(nn.Module):
    def forward(self, x, gamma, weights, *histogram):
        steps, scales = fused.dynamic_quant(block(vars(fused), x, gamma))
        scale, _ = fused.ifmr(*histogram)
        return fused.quant_matmul(steps, weights, scale, pertoken_scale=scales, output_dtype=torch.float32)


def test_an_exported_program_keeps_the_operators():
    arguments = random(3, 22), random(22), random(11, 4).mul(30).to(torch.int8), *histogram_of(random(500))
    model = nk.compile(torch.export.export(Quantized(), arguments))
    outputs = model.run({each.name: x.numpy() for each, x in zip(model.inputs, arguments, strict=True)})
    assert_close(torch.from_numpy(outputs["output"]), Quantized()(*arguments))


def deep_norm_values(columns):
    x, gamma = ops.placeholder("x", ["rows", columns]), ops.placeholder("gamma", [columns])
    return composites.deep_norm(x, ops.placeholder("gx", x.shape), gamma, gamma, 0.3, 1e-6)


def test_deep_norm_is_one_kernel_that_also_stores_its_statistics():
    assert kernel_kinds(graph_of(*deep_norm_values("columns"))) == ["Standardize"]


@each_width
def test_statistics_are_stored_before_they_are_read(width):
    y, mean, rstd = deep_norm_values(37)
    feed = {"x": random(3, 37).numpy(), "gx": random(3, 37).numpy(), "gamma": random(37).numpy()}
    check(graph_of(y * rstd, mean + 1), feed, width=width)


def test_a_statistic_may_be_all_that_is_wanted():
    x = ops.placeholder("x", [3, 37])
    check(graph_of(composites.rms_norm(x, ops.placeholder("gamma", [37]), 1e-6)[1]))
