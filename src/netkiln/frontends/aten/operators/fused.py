"""The operators of `torch.ops.netkiln`."""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from netkiln import ops
from netkiln.base import dtypes
from netkiln.frontends.aten.arguments import axis_of, fixed, floats_only
from netkiln.frontends.aten.dtypes import Scalar, from_torch, promote_all, tensor_of
from netkiln.frontends.aten.library import LIBRARY, declare, define
from netkiln.ir import Value
from netkiln.ops import experts, fused, fused_attention, logits, products, quantizers
from netkiln.ops.activations import activation_named
from netkiln.ops.dynamic import with_shape
from netkiln.ops.fused_attention import Attention
from netkiln.ops.ifmr import ifmr, search_factors
from netkiln.ops.weights import unpack_panels

Maybe = Value | None


def _promoted(x: Value, other: Value) -> Value:
    floats_only(x)
    return ops.cast(x, promote_all([x, other]))


def _factor(alpha: Scalar, x: Value) -> Value:
    return tensor_of(alpha, dtypes.arithmetic_dtype(x.dtype))


@declare(
    "deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, float epsilon=1e-6)"
    " -> (Tensor, Tensor, Tensor)"
)
def deep_norm(
    x: Value, gx: Value, beta: Value, gamma: Value, alpha: Scalar = 0.3, epsilon: float = 1e-6
) -> Sequence[Value]:
    x = _promoted(x, gx)
    return fused.deep_norm(x, gx, beta, gamma, _factor(alpha, x), epsilon)


@declare(
    "deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, Tensor rstd, float alpha=0.3)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def deep_norm_backward(
    gradient: Value, x: Value, gx: Value, gamma: Value, average: Value, inverse: Value, alpha: Scalar = 0.3
) -> Sequence[Value]:
    x = _promoted(x, gx)
    return fused.deep_norm_gradient(gradient, x, gx, gamma, average, inverse, _factor(alpha, x))


@declare("add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)")
def add_rms_norm(x1: Value, x2: Value, gamma: Value, epsilon: float = 1e-6) -> Sequence[Value]:
    return fused.add_rms_norm(_promoted(x1, x2), x2, gamma, epsilon)


@declare("swiglu(Tensor x, int dim=-1) -> Tensor")
def swiglu(x: Value, axis: int = -1) -> Value:
    return fused.swiglu(x, axis_of(axis, x.rank))


@declare("swiglu_backward(Tensor dy, Tensor x, int dim=-1) -> Tensor")
def swiglu_backward(gradient: Value, x: Value, axis: int = -1) -> Value:
    return with_shape(fused.swiglu_gradient(gradient, x, axis_of(axis, x.rank)), x.shape, "the gradient")


@declare(
    "quant_matmul(Tensor x1, Tensor x2, Tensor scale, Tensor? offset=None, Tensor? pertoken_scale=None,"
    " Tensor? bias=None, *, ScalarType? output_dtype=None) -> Tensor"
)
def quant_matmul(
    a: Value,
    b: Value,
    scale: Value,
    offset: Maybe = None,
    row_scale: Maybe = None,
    bias: Maybe = None,
    *,
    output_dtype: torch.dtype | None = None,
) -> Value:
    if a.dtype == dtypes.INT32 and a.rank:
        a = quantizers.unpack_int4(a)
    b = products.weight_levels(b, a.shape[-1]) if min(a.rank, b.rank) > 1 else b
    return quantizers.quantized_matmul(a, b, scale, offset, row_scale, bias, from_torch(output_dtype, dtypes.INT8))


@declare(
    "ifmr(Tensor data, Tensor data_min, Tensor data_max, Tensor cumsum, float min_percentile=0.999999,"
    " float max_percentile=0.999999, float search_start=0.7, float search_end=1.3, float search_step=0.01,"
    " bool with_offset=False) -> (Tensor, Tensor)"
)
def search(
    data: Value,
    data_min: Value,
    data_max: Value,
    cumsum: Value,
    min_percentile: float = 0.999999,
    max_percentile: float = 0.999999,
    start: float = 0.7,
    end: float = 1.3,
    step: float = 0.01,
    with_offset: bool = False,
) -> Sequence[Value]:
    search_factors(start, end, step)  # for its checks
    # PyTorch rounds some of these otherwise than NumPy, and its users compare with its own.
    with _disable_current_modes():  # under tracing too, these are numbers
        factors = ops.constant(torch.arange(start, end, step, dtype=torch.float32, device="cpu").tolist(), "float32")
    percentiles = {"min_percentile": min_percentile, "max_percentile": max_percentile}
    return ifmr(data, data_min, data_max, cumsum, factors, **percentiles, with_offset=with_offset, weights=None)


@declare("_packed_linear(Tensor x, Tensor panels, int columns, Tensor? bias) -> Tensor")
def packed_linear(x: Value, panels: Value, columns: int, bias: Maybe) -> Value:
    """A kernel serves one shape of weights."""
    depth, *_ = (fixed(size, "the weights' shape") for size in (x.shape[-1], *panels.shape))
    matrix = unpack_panels(panels, depth=depth, columns=columns)
    return products.weight_quantized_matmul(x, matrix, None, None, bias, 0)


_SEVERAL = "(Tensor, Tensor, Tensor)"
_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask=None, Tensor? bias=None, float? scale=None,"
    " int? behind=None, int? ahead=None, bool from_end=False, Tensor? query_lengths=None, Tensor? key_lengths=None,"
    " Tensor? block_table=None, Tensor? sink=None, Tensor? kept_bits=None, float keep_probability=1.0"
)
_LEVELS = "ScalarType? dtype=None, bool int4=False"

# Norms, rotary embeddings and activations.
define("rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)", fused.rms_norm)
define("rms_norm_backward(Tensor dy, Tensor x, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)", fused.rms_norm_gradient)
define(
    "group_norm_swish(Tensor x, int groups, Tensor? weight=None, Tensor? bias=None, float epsilon=1e-5,"
    f" float beta=1.0) -> {_SEVERAL}",
    fused.group_norm_swish,
    gradients=True,
)
define("rotary_embedding(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor", fused.rotary_embedding)
define(
    f"rotary_embedding_backward(Tensor dy, Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> {_SEVERAL}",
    fused.rotary_embedding_gradient,
)
define(
    "rotary_from_table(Tensor x, Tensor positions, Tensor table, bool interleaved=False, int[]? sources=None)"
    " -> Tensor",
    fused.rotary_from_table,
    gradients=True,
)
define("activation(Tensor x, str name) -> Tensor", lambda x, name: activation_named(name)(x), gradients=True)
define("gated(Tensor x, str activation, int dim=-1, bool gate_first=True) -> Tensor", fused.gated, gradients=True)
define(
    "clipped_swiglu(Tensor x, int dim=-1, float alpha=1.702, float limit=7.0, float shift=1.0, bool interleaved=True)"
    " -> Tensor",
    fused.clipped_swiglu,
    gradients=True,
)

# Attention.
define(
    f"attention({_ATTENTION}) -> Tensor",
    lambda *args: fused_attention.attend(Attention(*args)),
    lambda gradient, *args: fused_attention.gradients(gradient, Attention(*args), None, None),
)
define(
    f"attention_backward(Tensor dy, {_ATTENTION}, Tensor? y=None, Tensor? log_sums=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fused_attention.attention_backward,
)
define(f"attention_statistics({_ATTENTION}) -> (Tensor, Tensor)", lambda *a: fused_attention.statistics(Attention(*a)))
define(
    f"merge_attention(Tensor y1, Tensor max1, Tensor sum1, Tensor y2, Tensor max2, Tensor sum2) -> {_SEVERAL}",
    fused_attention.merge_attention,
)
define("pad_sequences(Tensor x, Tensor ends, SymInt longest) -> Tensor", fused_attention.pad_sequences, gradients=True)
define("join_sequences(Tensor x, Tensor ends, SymInt rows) -> Tensor", fused_attention.join_sequences, gradients=True)
define("dropout_bits(Tensor state, SymInt count, float probability) -> Tensor", fused_attention.dropout_bits)
define("write_slots(Tensor cache, Tensor x, Tensor slots) -> Tensor", fused_attention.write_slots)
LIBRARY.define("write_slots_(Tensor(a!) cache, Tensor x, Tensor slots) -> ()")
torch.library.register_fake("netkiln::write_slots_", lambda cache, x, slots: None, lib=LIBRARY)

# Products.
define(
    "weight_quant_matmul(Tensor x, Tensor weight, Tensor? scale, Tensor? offset=None, Tensor? bias=None,"
    " int group_size=0) -> Tensor",
    products.weight_quantized_matmul,
    gradients=True,
)
define(
    "grouped_matmul(Tensor x, Tensor weight, Tensor group_ends, Tensor? bias=None, Tensor? scale=None,"
    " Tensor? offset=None, Tensor? pertoken_scale=None, ScalarType? dtype=None) -> Tensor",
    products.grouped_matmul,
)
define(
    "feed_forward(Tensor x, Tensor weight1, Tensor weight2, str activation, Tensor? group_ends=None,"
    " Tensor? bias1=None, Tensor? scale1=None, Tensor? offset1=None, Tensor? bias2=None, Tensor? scale2=None,"
    " Tensor? offset2=None) -> Tensor",
    products.feed_forward,
    gradients=True,
)

# Quantization.
define(
    "dynamic_quant(Tensor x, Tensor? smooth_scales=None, Tensor? group_index=None) -> (Tensor, Tensor)",
    quantizers.dynamic_quantize,
)
define(
    f"quantize_rows(Tensor x, Tensor? smooth_scales=None, Tensor? group_ends=None, bool asymmetric=False, {_LEVELS})"
    f" -> {_SEVERAL}",
    quantizers.quantize_rows,
)
define(
    f"quantize(Tensor x, Tensor scale, Tensor? offset=None, Tensor? group_ends=None, bool divides=True, {_LEVELS})"
    " -> Tensor",
    quantizers.quantize,
)
define(
    "dequantize(Tensor x, Tensor scale, Tensor? offset=None, ScalarType? dtype=None) -> Tensor", quantizers.dequantize
)
define("pack_int4(Tensor x) -> Tensor", quantizers.pack_int4)

# Mixtures of experts, and sampling.
define(
    "route_tokens(Tensor logits, int k, str activation='softmax', Tensor? bias=None, int groups=1, int kept_groups=1,"
    f" int best_of_group=1, float? epsilon=None, float factor=1.0) -> {_SEVERAL}",
    experts.route_tokens,
    gradients=True,
)
define(f"permute_tokens(Tensor x, Tensor experts) -> {_SEVERAL}", experts.permute_tokens, gradients=True)
define(
    "unpermute_tokens(Tensor rows, Tensor places, Tensor? weights=None) -> Tensor",
    experts.unpermute_tokens,
    gradients=True,
)
define("count_tokens(Tensor experts, SymInt count) -> Tensor", experts.count_tokens)
define("top_k_top_p(Tensor logits, Tensor? k=None, Tensor? p=None) -> Tensor", logits.top_k_top_p)
