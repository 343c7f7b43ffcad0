"""Each layer's lowering, forward and backward, against PyTorch's CPU kernel on the arguments that autograd gives it."""

import inspect
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import netkiln as nk
from netkiln import ops
from netkiln.frontends.aten import registry
from netkiln.frontends.aten.dtypes import from_torch
from netkiln.frontends.aten.errors import SymbolicSize
from netkiln.ops.reference import evaluate

aten = torch.ops.aten
MODULES = ("activations", "attention", "convolution", "embedding", "losses", "normalization", "pooling", "resampling")
MODULES += ("softmax", "recurrent")
SAMPLES = 4
LAYERS = """
relu relu6 silu mish hardsigmoid hardswish hardtanh threshold leaky_relu prelu elu selu celu gelu softplus logsigmoid
hardshrink softshrink glu sigmoid tanh softmax log_softmax _softmax_backward_data conv1d conv2d conv3d conv_transpose1d
conv_transpose2d conv_transpose3d unfold max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d
adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d batch_norm instance_norm
layer_norm group_norm embedding embedding_bag nll_loss cross_entropy mse_loss smooth_l1_loss huber_loss
binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss interpolate _upsample_bilinear2d_aa grid_sample
pad scaled_dot_product_attention
""".split()  # noqa: SIM905
INFOS = [info for info in op_db if info.name.removeprefix("nn.functional.") in LAYERS]
INFOS = [info for info in INFOS if info.variant_test_name not in ("circular", "without_cudnn", "lanczos")]
INFOS = [info for info in INFOS if info.name != "unfold"]  # the view


def is_layer(op):
    entry = registry._entry(op)
    entry = inspect.unwrap(getattr(entry, "func", entry))
    return op is not aten.native_dropout.default and getattr(entry, "__module__", "").endswith((*MODULES, "ops.nn"))


def run_lowered(op, args, kwargs, run, symbolic):
    arrays, inputs = {}, []

    def as_input(tensor):
        shape = [f"size{size}" if symbolic and size > 1 else size for size in tensor.shape]
        inputs.append(ops.placeholder(str(len(inputs)), shape, from_torch(tensor.dtype)))
        arrays[inputs[-1].name] = tensor.detach().contiguous().numpy()
        return inputs[-1]

    try:
        results = tree_leaves(registry.lower(op, *tree_map_only(torch.Tensor, as_input, (args, kwargs))))
    except SymbolicSize:
        return run_lowered(op, args, kwargs, run, False)
    found = run(nk.Graph(inputs, {str(n): each for n, each in enumerate(results) if each is not None}), arrays)
    return [None if each is None else torch.tensor(found[str(n)]) for n, each in enumerate(results)]


def compiled(graph, arrays):
    return nk.compile(graph).run(arrays)


class Comparing(TorchDispatchMode):
    def __init__(self, run=evaluate, symbolic=False):
        super().__init__()
        self.run, self.symbolic, self.seen = run, symbolic, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not is_layer(op):
            return op(*args, **kwargs)
        updates = op is aten.native_batch_norm.default and args[5] and args[3] is not None
        lowered = aten._native_batch_norm_legit_functional.default if updates else op
        actual = run_lowered(lowered, args, kwargs, self.run, self.symbolic)
        result = op(*args, **kwargs)
        expected = tree_leaves([result, args[3:5] if updates else []])
        wanted = args[-1] if op._schema.arguments[-1].name == "output_mask" else [True] * len(expected)
        if op._opname.startswith("_embedding_bag") and "backward" not in op._opname:
            wanted = [True, False, False, False]  # the others are for each device's own backward pass
        for ours, theirs, is_wanted in zip(actual, expected, wanted, strict=True):
            if is_wanted and theirs is not None:
                torch.testing.assert_close(ours, theirs, equal_nan=True, msg=f"{op}: {{}}".format, rtol=1e-7, atol=1e-7)
        self.seen.add(op._opname)
        return result


def forward_and_backward(function, *args, mode=None, **kwargs):
    with mode or Comparing() as mode:
        result = tree_leaves(function(*args, **kwargs))[0]
        if result.requires_grad:
            result.backward(torch.randn_like(result))
    return mode.seen


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_layer_and_gradient(info):
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), 400))
    samples = [each for each in samples if not each.kwargs.get("sparse")]
    samples = [each for each in samples if not ("bag" in info.name and each.kwargs.get("scale_grad_by_freq"))]
    seen = set()
    for number, sample in enumerate(samples[:: max(len(samples) // SAMPLES, 1) | 1]):
        mode = Comparing(symbolic=number % 2)
        seen |= forward_and_backward(partial(info.op, **sample.kwargs), sample.input, *sample.args, mode=mode)
    assert seen


def small(low, high, count):
    return st.tuples(*[st.integers(low, high)] * count)


@settings(max_examples=12)
@given(st.data(), st.integers(1, 3), st.booleans(), st.integers(1, 3), small(1, 3, 2), st.integers(0, 2))
def test_compiled_convolution_and_gradients(data, rank, transposed, groups, channels, batch):
    kernel, stride, dilation, extra = (data.draw(small(1, high, rank)) for high in (3, 3, 2, 4))
    padding = data.draw(small(0, 2, rank))
    spatial = [
        (size - 1) * gap + more + 4 * transposed for size, gap, more in zip(kernel, dilation, extra, strict=True)
    ]
    output_padding = [
        data.draw(st.integers(0, max(pair) - 1)) * transposed for pair in zip(stride, dilation, strict=True)
    ]
    first, second = channels if transposed else channels[::-1]
    tensors = random(batch, channels[0] * groups, *spatial), random(first * groups, second, *kernel)
    options = stride, padding, dilation, transposed, output_padding, groups
    seen = forward_and_backward(
        torch.convolution, *tensors, random(channels[1] * groups), *options, mode=Comparing(compiled)
    )
    assert seen == {"convolution", "convolution_backward"}


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("batch", "channels"), [(2, 0), (0, 3), (0, 0)])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_of_nothing(rank, batch, channels, transposed):
    if transposed and not channels:
        with pytest.raises(RuntimeError, match="expected weight to be at least 1"), Comparing():
            torch.convolution(random(batch, 0, 5), random(0, 4, 3), None, [1], [0], [1], True, [0], 1)
        return
    weights = random(*((channels, 4) if transposed else (4, channels)), *[3] * rank)
    options = [2] * rank, [0] * rank, [1] * rank, transposed, [0] * rank, 1
    seen = forward_and_backward(torch.convolution, random(batch, channels, *[7] * rank), weights, random(4), *options)
    assert "convolution_backward" in seen


def attend(mask, **options):
    return F.scaled_dot_product_attention(random(2, 4, 3, 8), random(2, 2, 5, 8), random(2, 2, 5, 8), mask, **options)


def encode(mask_name, **options):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, dtype=torch.float64, **options).eval()
    mask = torch.tensor([[0, 0, 1], [0, 1, 0], [0, 0, 0]]).bool()
    with torch.no_grad():
        x = random(3, 3, 8)
        return layer(x, **{mask_name: mask}) + layer.self_attn(x, x, x, key_padding_mask=mask)[0]


CASES = {
    "max_pool": lambda: F.max_pool2d(random(2, 3, 9, 8), 3, 2, 1, ceil_mode=True),
    "avg_pool": lambda: F.avg_pool3d(random(2, 3, 5, 6, 7), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive": lambda: F.adaptive_max_pool2d(F.adaptive_avg_pool2d(random(2, 3, 9, 8), (5, 4)), (3, 6)),
    "batch_norm": lambda: F.batch_norm(random(4, 3, 5), *torch.ones(2, 3).double(), random(3), random(3), True),
    "group_norm": lambda: F.group_norm(random(2, 6, 5), 3, random(6), random(6)),
    "empty_norm": lambda: F.layer_norm(random(0, 4), [4], random(4), random(4)),
    "embedding": lambda: F.embedding(torch.tensor([[1, 0, 1], [4, 2, 2]]), random(5, 3), 2, scale_grad_by_freq=True),
    "shrinking": lambda: F.interpolate(random(1, 2, 9, 7), scale_factor=0.6, mode="bicubic", antialias=True),
    "nearest": lambda: F.interpolate(random(1, 2, 9, 7), scale_factor=(1.7, 2)),
    "grid": lambda: F.grid_sample(
        random(2, 3, 4, 5), random(2, 3, 2, 2), padding_mode="reflection", align_corners=True
    ),
    "affine_grid": lambda: F.affine_grid(random(2, 2, 3), [2, 1, 3, 4], align_corners=False),
    "fold": lambda: F.fold(random(2, 8, 12), (4, 5), 2),
    "causal": lambda: attend(None, is_causal=True, enable_gqa=True),
    "query_without_keys": lambda: attend(torch.arange(15).reshape(3, 5) > 6, scale=0.3, enable_gqa=True),
    "encoder": lambda: encode("src_key_padding_mask"),
    "encoder_norm_first": lambda: encode("src_mask", norm_first=True, activation="gelu"),
}


@pytest.mark.parametrize("name", CASES)
def test_compiled_for_any_sizes(name):
    torch.manual_seed(0)
    assert forward_and_backward(CASES[name], mode=Comparing(compiled, symbolic=True))


def test_dropout_keeps_the_mean():
    x = torch.ones(20_000)
    result, kept = run_lowered(aten.native_dropout.default, (x, 0.25, True), {}, compiled, True)
    assert abs(kept.float().mean() - 0.75) < 0.02
    torch.testing.assert_close(result, kept / 0.75)


@pytest.mark.parametrize("index", [-1, 5])
def test_indices_do_not_wrap(index):
    table, indices = torch.ones(2, 5), torch.tensor([0, index])
    calls = [
        (aten.embedding.default, (table.T, indices)),
        (aten.nll_loss_forward.default, (table, indices, None, 1, -100)),
    ]
    for op, args in calls:
        with pytest.raises(nk.Error, match="out of range"):
            run_lowered(op, args, {}, compiled, False)
