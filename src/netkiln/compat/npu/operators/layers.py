"""Norms, rotary embeddings and activations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from netkiln.compat.npu.registry import Four, Ints, Maybe, Pair, Triple, choose, operator, refuse, writing
from netkiln.frontends.aten.errors import Invalid
from netkiln.torch import fused

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


@operator
def npu_deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-6
) -> Triple:
    y, mean, rstd = fused.deep_norm(x, gx, beta, gamma, alpha, epsilon)
    return mean, rstd, y


@operator
def npu_deep_norm_backward(
    dy: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, alpha: float = 0.3
) -> Four:
    return fused.deep_norm_backward(dy, x, gx, gamma, mean, rstd, alpha)


@operator
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5, additional_output: bool = False
) -> Four:
    return *fused.deep_norm(x1, x2, beta, gamma, 1.0, epsilon), x1 + x2  # type: ignore[return-value]


@operator
def npu_layer_norm_eval(
    input: Tensor, normalized_shape: Sequence[int], weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> Tensor:
    return torch.layer_norm(input, normalized_shape, weight, bias, eps)


@operator
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Pair:
    return fused.rms_norm(self, gamma, epsilon)


@operator
def npu_rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> Pair:
    return fused.rms_norm_backward(dy, x, gamma, rstd)


@operator
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Pair:
    return fused.rms_norm(self, gamma.float() + 1, epsilon)


@operator
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Triple:
    return fused.add_rms_norm(x1, x2, gamma, epsilon)


@operator
def npu_add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Four:
    y, rstd, x = fused.add_rms_norm(x1, x2, gamma, epsilon)
    return y.float(), y, rstd, x


@operator
def npu_add_rms_norm_v2_functional(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Triple:
    y, rstd, x = fused.add_rms_norm(x1, x2, gamma, epsilon)
    return rstd, y, x


@writing("x1", "x2")
def npu_add_rms_norm_v2(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensor:
    rstd, y, x = npu_add_rms_norm_v2_functional(x1, x2, gamma, epsilon)
    x1.copy_(y)
    x2.copy_(x)
    return rstd


@operator
def npu_group_norm_swish(
    input: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float = 1e-5, swish_scale: float = 1.0
) -> Triple:
    y, mean, rstd = fused.group_norm_swish(input, num_groups, weight, bias, eps, swish_scale)
    return y, mean.to(weight.dtype), rstd.to(weight.dtype)


@operator
def npu_group_norm_silu(input: Tensor, weight: Maybe, bias: Maybe, group: int, eps: float = 1e-5) -> Triple:
    y, mean, rstd = fused.group_norm_swish(input, group, weight, bias, eps)
    dtype = input.dtype if weight is None else weight.dtype
    return y, mean.to(dtype), rstd.to(dtype)


def _is_interleaved(mode: str) -> bool:
    if mode not in ("half", "interleave"):
        raise Invalid(f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {mode!r}")
    return mode == "interleave"


@operator
def npu_rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Maybe = None) -> Tensor:
    if rotate is not None:
        return self * r1 + self @ rotate * r2
    return fused.rotary_embedding(self, r1, r2, _is_interleaved(rotary_mode))


@operator
def npu_rotary_mul_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Triple:
    return fused.rotary_embedding_backward(grad, self, r1, r2, _is_interleaved(rotary_mode))


@writing("query", "key")
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> Pair:
    is_interleaved = choose("rotary_mode", rotary_mode, {"half": False, "interleave": True})
    query, key = (each.copy_(fused.rotary_embedding(each, cos, sin, is_interleaved)) for each in (query, key))
    return query, key


@operator
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The pairs come in as neighbours, and go out in halves."""
    return fused.rotary_embedding(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)


def _sources(sections: Sequence[int], cache_mode: str) -> list[int]:
    if cache_mode not in ("default", "interleave"):
        raise Invalid(f"cache_mode only support default or interleave, not {cache_mode!r}")
    if cache_mode == "default":
        return [row for row, count in enumerate(sections) for _ in range(count)]
    return [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(sum(sections))]


@operator
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Ints = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> Pair:
    is_interleaved = choose("rotary_mode", rotary_mode, {"half": False, "interleave": True})
    sources = _sources(mrope_section or (), cache_mode)
    options = positions, cos_sin_cache, is_interleaved, sources if positions.ndim > 1 else None
    query, key = (
        fused.rotary_from_table(x.reshape(positions.shape[-1], -1, head_size), *options).view(x.shape)
        for x in (query, key)
    )
    return query, key


@writing("query", "key")
def _npu_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    mode = "half" if is_neox_style else "interleave"
    turned = npu_mrope(positions.flatten(), query, key, cos_sin_cache, head_size, rotary_mode=mode)
    query.copy_(turned[0])
    key.copy_(turned[1])


@operator
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    return torch.nn.functional.gelu(self, approximate=approximate)


@operator
def npu_gelu_backward(grad_output: Tensor, self: Tensor, *, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_backward(grad_output, self, approximate=approximate)


@operator
def npu_fast_gelu(self: Tensor) -> Tensor:
    return fused.activation(self, "quick_gelu")


@operator
def fast_gelu(self: Tensor) -> Tensor:
    return npu_fast_gelu(self)


@operator
def npu_fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    return torch.ops.netkiln._activation_gradients(grad, [True], self, "quick_gelu")[0]


@operator
def npu_gelu_mul(input: Tensor, *, approximate: str = "none") -> Tensor:
    return fused.gated(input, choose("approximate", approximate, GELUS))


@operator
def npu_geglu(self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> Pair:
    name = choose("approximate", approximate, {0: "gelu", 1: "gelu_tanh"})
    return fused.gated(self, name, dim, activate_left), fused.activation(self.chunk(2, dim)[not activate_left], name)


@operator
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    return fused.swiglu(self, dim)


@operator
def npu_swiglu_backward(dy: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    return fused.swiglu_backward(dy, x, dim)


@operator
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Maybe = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """`group_index` only says how many rows matter, and all are computed."""
    return fused.clipped_swiglu(x, dim, alpha, limit, bias, interleaved)


@operator
def npu_masked_softmax_with_rel_pos_bias(
    x: Tensor, atten_mask: Maybe, relative_pos_bias: Tensor, scale_value: float = 1.0, inner_precision_mode: int = 0
) -> Tensor:
    logits = relative_pos_bias.add(x, alpha=scale_value)
    return (logits if atten_mask is None else logits + atten_mask).softmax(-1)


@operator
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1.0, fixed_triu_mask: bool = False) -> Tensor:
    refuse(fixed_triu_mask=fixed_triu_mask)
    return (x.float() * scale).masked_fill(mask, -10000).softmax(-1).to(x.dtype)


@writing("self")
def npu_attn_softmax_(self: Tensor) -> Tensor:
    return self.copy_(self.softmax(-1))


@writing("self")
def npu_attn_softmax_backward_(self: Tensor, grad_output: Tensor, values: Tensor) -> Tensor:
    return self.copy_(torch._softmax_backward_data(grad_output @ values.mT, self, -1, self.dtype))
